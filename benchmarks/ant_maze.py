"""Explore AntMaze_UMaze from one end with no reward, until every cell has been visited."""

from typing import Any

import rows
from stable_baselines3.common.callbacks import ConvertCallback
from visits import MAZES, Visits

from sb3_pcmlp import PCMLP
from sb3_pcmlp.compare.agent_settings import settings_in_force

STEPS = 100_000


def run(arm: str, seed: int) -> dict[str, Any]:
    env, settings = Visits(MAZES["ant-maze"]), None

    def goes_on(*_: Any) -> bool:
        return env.n_steps < STEPS and len(env.cells) < env.n_cells

    if arm == "random":
        env.wander(seed, goes_on)
    else:
        model = PCMLP("MultiInputPolicy", env, reward_free=True, seed=seed, device="cpu")
        settings = settings_in_force(model.learn(STEPS, ConvertCallback(goes_on)), {})
    row = {f"Cells of {env.n_cells}": len(env.cells), "The last one at step": f"{max(env.cells.values()):,}"}
    return row | {"settings": settings, "tiles": sorted(env.tiles)}


if __name__ == "__main__":
    rows.main(__doc__, "ant-maze", ["pcmlp", "random"], run)
