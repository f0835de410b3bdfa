"""
Learning on a rig that the agent cannot drive: a log to start from, a limit, and one batch at a time.

    python examples/rig.py [steps in a batch]

The plant runs in a process of its own. It needs the `onnx` extra, and pandas.
"""

import json
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import onnxruntime
import pandas as pd
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from sb3_pcmlp.export import export_onnx
from sb3_pcmlp.tasks.messy import kiln_controller, kiln_overheats

FIRING_STEPS = 80
# Stands in for the machine: it takes a line with a power, or "null" to start a firing, and answers with its readings.
PLANT = """
import json, sys
from sb3_pcmlp.tasks.messy import Kiln
kiln = Kiln()
kiln.reset(seed=0)
for line in sys.stdin:
    obs = kiln.reset()[0] if json.loads(line) is None else kiln.step([json.loads(line)])[0]
    print(json.dumps(obs.tolist()), flush=True)
"""


def reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    return -np.abs(next_obs[:, 0] - next_obs[:, 1]) / 100


def fire(plant: subprocess.Popen, act: Callable, state: object = None) -> pd.DataFrame:
    """One firing under ``power, state = act(obs, state)``, as the plant's logger would write it."""
    rows, power = [], None
    for _ in range(FIRING_STEPS + 1):
        print(json.dumps(power), file=plant.stdin, flush=True)
        obs = np.array([json.loads(plant.stdout.readline())], dtype=np.float32)
        action, state = act(obs, state)
        power = action.item()
        rows.append({"temperature": obs[0, 0], "target": obs[0, 1], "power": power})
    return pd.DataFrame(rows)


def add(model: PCMLP, firings: list[pd.DataFrame]) -> None:
    log = pd.concat([firing.assign(firing=number) for number, firing in enumerate(firings)], ignore_index=True)
    model.add_table(log, obs=["temperature", "target"], action="power", episode="firing")


def error(firings: list[pd.DataFrame]) -> float:
    return float(np.mean([(firing.temperature - firing.target).abs().mean() for firing in firings]))


def main(plant: subprocess.Popen, n_firings: int) -> None:
    # The old controller's log. A little noise on its actions shows what they do.
    rng = np.random.default_rng(0)
    old = [
        fire(plant, lambda obs, _: (rng.normal(kiln_controller(obs), 3).clip(0, 40), None)) for _ in range(n_firings)
    ]
    model = PCMLP.from_spaces(
        spaces.Box(0, 1400, (2,)),
        spaces.Box(0, 40, (1,)),
        reward_fn=reward,
        constraint_fn=kiln_overheats,
        fallback_policy=kiln_controller,
        seed=0,
    )
    add(model, old)
    model.update().save("kiln")

    for day in range(1, 4):
        model = PCMLP.load("kiln")
        firings = [fire(plant, model.explore) for _ in range(n_firings)]
        add(model, firings)
        model.update().save("kiln")
        print(f"Day {day}: at most {max(firing.temperature.max() for firing in firings):.0f} degrees")
    print(model.diagnose())

    # From here on, only onnxruntime is needed.
    export_onnx(model, "kiln.onnx")
    session = onnxruntime.InferenceSession("kiln.onnx")
    # An agent that has found the delay has a state, which starts at zero.
    start = [np.zeros((1, given.shape[1])) for given in session.get_inputs()[1:]]

    def exported(obs: np.ndarray, state: list) -> tuple:
        action, *state = session.run(None, dict(zip(["obs", "state"], [obs, *state], strict=False)))
        return action, state

    new = [fire(plant, exported, start) for _ in range(n_firings)]
    print(f"Mean error: {error(old):.0f} degrees in the log, {error(new):.0f} with the exported controller")


if __name__ == "__main__":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PLANT], **pipes) as process:
        main(process, -(-int(sys.argv[1] if len(sys.argv) > 1 else 480) // FIRING_STEPS))
