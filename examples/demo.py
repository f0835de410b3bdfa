"""Solve MountainCarContinuous on the defaults, and plot the learning curve and the states visited."""

import sys

import gymnasium as gym
from matplotlib import pyplot as plt
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pcmlp import PCMLP
from sb3_pcmlp.plotting import plot_coverage

ENV_ID = "MountainCarContinuous-v0"


class LearningCurve(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.env = make_vec_env(ENV_ID, n_envs=10, seed=0)
        self.returns: dict[int, float] = {}

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self.returns[self.num_timesteps] = evaluate_policy(self.model, self.env)[0]


def main(steps: int = 3_000) -> None:
    curve = LearningCurve()
    model = PCMLP("MlpPolicy", gym.make(ENV_ID), seed=0).learn(steps, curve, progress_bar=True)
    print(f"Mean return after {steps} real steps: {curve.returns[steps]:.1f} (90 counts as solved)")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    left.plot(list(curve.returns), list(curve.returns.values()), marker="o")
    left.axhline(90, color="grey", linestyle="--")
    left.set(xlabel="real steps", ylabel="mean return", title=ENV_ID)
    plot_coverage(model, ax=right).set(xlabel="position", ylabel="velocity")
    figure.savefig("demo.png")
    print("Wrote demo.png")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
