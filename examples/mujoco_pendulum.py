"""Balance MuJoCo's inverted pendulum, and plot how good the model is. Needs the `mujoco` and `plot` extras."""

import sys

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pcmlp import PCMLP
from sb3_pcmlp.plotting import plot_diagnostics

ENV_ID = "InvertedPendulum-v5"


def main(steps: int = 5_000) -> None:
    model = PCMLP("MlpPolicy", ENV_ID, seed=0, verbose=1).learn(steps)
    print("Mean return:", evaluate_policy(model, make_vec_env(ENV_ID, n_envs=10, seed=0))[0])
    plot_diagnostics(model).savefig("diagnostics.png")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
