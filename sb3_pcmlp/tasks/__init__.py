"""Envs for tests and benchmarks. Importing this package registers them with Gymnasium, as ``pcmlp/<Name>-v0``."""

import gymnasium as gym


def _register(module: str, name: str, max_episode_steps: int | None, reward_threshold: float | None) -> None:
    gym.register(
        f"pcmlp/{name}-v0",
        entry_point=f"{__name__}.{module}:{name}",
        max_episode_steps=max_episode_steps,
        reward_threshold=reward_threshold,
    )


_register("sparse", "SparseSwingUp", 200, 100.0)
_register("sparse", "DecoyField", 100, 9.0)
_register("sparse", "PressureVessel", 200, 4e-3)
_register("held_out", "RiverCrossing", 150, 0.8)
_register("held_out", "DoubleWell", 200, 50.0)
_register("messy", "Kiln", 80, -25.0)
_register("messy", "Gantry", 80, -15.0)
_register("messy", "Upkeep", 100, 60.0)
_register("contexts", "Tutor", 10, 9.0)
_register("contexts", "House", 24, -2.0)
_register("tanks", "FourTanks", None, None)
_register("exchanger", "HeatExchanger", None, None)
_register("operations", "Store", 100, None)
_register("operations", "Queues", 100, None)
_register("board", "TicTacToe", None, None)
_register("lock", "CombinationLock", None, 1.0)
_register("upstream", "Upstream", None, 3.0)
_register("robotics", "CornerMaze", 800, None)
_register("robotics", "CornerAntMaze", 700, None)
_register("robotics", "HandEgg", 100, None)
