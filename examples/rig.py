"""
Learning on a rig whose control loop never waits: another process trains, and each new policy takes over
between two steps.

    python examples/rig.py [steps in a batch]

The plant's own PI controller gives the first log, and stays on as the fallback. It needs the `onnx` extra.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import onnxruntime
import torch as th

from sb3_pcmlp import PCMLP
from sb3_pcmlp.export import export_onnx
from sb3_pcmlp.tasks.tanks import FourTanks, TankController, tank_reward

#: In seconds. The real plant would allow 5.
PERIOD = 0.1
N_POLICIES = 2
# Arguments of `add_transitions`.
Step = tuple[np.ndarray, np.ndarray, None, np.ndarray, bool, bool]


def train(steps: list[Step]) -> None:
    """Runs in the other process. Saving is atomic, so the loop never reads half a file."""
    th.set_num_threads(1)
    model = PCMLP.load("rig")
    obs, action, _, next_obs, terminated, truncated = map(np.array, zip(*steps, strict=True))
    model.add_transitions(obs, action, None, next_obs, terminated, truncated)
    model.update().save("rig")


def deploy() -> str:
    """Likewise."""
    model = PCMLP.load("rig")
    export_onnx(model, "rig.onnx", guards=True)
    return str(model.diagnose())


def main(batch_size: int) -> None:
    plant, controller = FourTanks(), TankController()
    obs, steps = plant.reset(seed=0)[0], []
    # This stands in for the historian's log.
    for _ in range(6 * batch_size):
        action = controller(obs)
        steps.append((obs, action, None, obs := plant.step(action)[0], False, False))
    settings = {"reward_fn": tank_reward, "lookahead": 4, "fallback_policy": controller, "max_deviation": 0.5}
    PCMLP.from_spaces(plant.observation_space, plant.action_space, seed=0, **settings).save("rig")

    # Loading shares Python's lock with the loop, so the lock has to change hands quickly.
    sys.setswitchinterval(1e-4)
    th.set_num_threads(1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer, ThreadPoolExecutor(1) as loader:

        def next_policy(batch: list[Step]) -> PCMLP:
            trainer.submit(train, batch).result()
            # The zip holds a stale copy of the controller. The live one has the right integrator.
            return PCMLP.load("rig", fallback_policy=controller)

        model, state, n_policies, delays = None, None, 0, []
        coming, steps, due = loader.submit(next_policy, steps), [], time.monotonic()
        exporting = None
        while not (exporting and exporting.done()):
            # `state` passes from one policy to the next, so the filter and the bias carry on.
            action, state = model.explore(obs, state) if model else (controller(obs), None)
            delays.append(time.monotonic() - due)
            due += PERIOD
            time.sleep(max(due - time.monotonic(), 0))
            steps.append((obs, action, None, obs := plant.step(action)[0], False, False))
            if coming and coming.done():
                model, coming, n_policies = coming.result(), None, n_policies + 1
                print(f"Policy {n_policies} takes over at step {len(delays)}")
                if n_policies == N_POLICIES:
                    exporting = trainer.submit(deploy)
            elif not (coming or exporting) and len(steps) >= batch_size:
                coming, steps = loader.submit(next_policy, steps), []
        print(f"Of {len(delays)} actions, {sum(delay > PERIOD for delay in delays)} took longer than a period")
        print(exporting.result())

    # From here on, only onnxruntime is needed. The PI takes any step that the guards refuse.
    session = onnxruntime.InferenceSession("rig.onnx")
    state, errors = np.zeros((1, session.get_inputs()[1].shape[1])), []
    for _ in range(batch_size):
        (action,), state, (ok,) = session.run(None, {"obs": obs[None], "state": state})
        own = controller(obs[None])[0]
        if not ok:
            # The state assumes that the plant took the file's own action, so it has to start anew.
            action, state = own, np.zeros_like(state)
        obs, *_, info = plant.step(action)
        errors.append(info["error"])
    print(f"Mean error with the exported controller: {np.mean(errors):.3f} cm")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
