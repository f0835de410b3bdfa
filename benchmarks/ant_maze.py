"""Explore AntMaze_UMaze from one end with no reward, until every cell has been reached along the corridor."""

from typing import Any

import rows
from stable_baselines3.common.callbacks import ConvertCallback
from visits import MAZES, Visits

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force

STEPS = 50_000


class AntVisits(Visits):
    n_upside_down = 0

    def step(self, action: Any) -> Any:
        result = super().step(action)
        # The last entry of the torso's rotation matrix is the height of its own upward axis.
        self.n_upside_down += bool(self.unwrapped.ant_env.data.body("torso").xmat[-1] < 0)
        return result


def run(arm: str, seed: int) -> dict[str, Any]:
    env, settings = AntVisits(MAZES["ant-maze"]), None

    def goes_on(*_: Any) -> bool:
        return env.n_steps < STEPS and len(env.cells_by_corridor) < env.n_cells

    if arm == "random":
        env.wander(seed, goes_on)
    else:
        model = PCMLP("MultiInputPolicy", env, reward_free=True, seed=seed, device="cpu")
        settings = settings_in_force(model.learn(STEPS, ConvertCallback(goes_on)), {})
    row = {
        "Steps": f"{env.n_steps:,}",
        f"Cells of {env.n_cells}": len(env.cells),
        "Without crossing a wall": len(env.cells_by_corridor),
        "Steps on its back": f"{env.n_upside_down / env.n_steps:.0%}",
    }
    return row | {"settings": settings, "tiles": sorted(env.tiles)}


if __name__ == "__main__":
    rows.main(__doc__, "ant-maze", ["pcmlp", "random"], run)
