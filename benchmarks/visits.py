"""Where an agent has been in a maze of Gymnasium-Robotics, and a picture of that."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import rows
from matplotlib.figure import Figure

import sb3_pcmlp.tasks  # noqa: F401

#: By folder of results.
MAZES = {"maze": "pcmlp/CornerMaze-v0", "ant-maze": "pcmlp/CornerAntMaze-v0"}
_TILES_IN_A_CELL = 5
_ARMS = {"pcmlp": "PCMLP", "random": "Random actions"}


class Visits(gym.Wrapper):
    def __init__(self, env_id: str) -> None:
        super().__init__(gym.make(env_id))
        self.maze, self.n_steps = self.unwrapped.maze, 0
        self._free = set(map(tuple, np.argwhere(np.array(self.maze.maze_map) != 1).tolist()))
        self.n_cells = len(self._free)
        self.cells: set[tuple[int, ...]] = set()
        #: The cells that an episode has reached without ever being over a wall.
        self.cells_by_corridor: set[tuple[int, ...]] = set()
        self._has_left_corridor = False
        self.tiles: set[tuple[int, ...]] = set()

    def reset(self, **arguments: Any) -> Any:
        self._has_left_corridor = False
        return super().reset(**arguments)

    def step(self, action: Any) -> Any:
        result = super().step(action)
        x, y = result[0]["achieved_goal"]
        place = np.array([self.maze.y_map_center - y, x + self.maze.x_map_center]) / self.maze.maze_size_scaling
        self.n_steps += 1
        # A body can jump onto a wall, or out of the maze.
        if (cell := tuple(place.astype(int).tolist())) in self._free:
            self.cells.add(cell)
        else:
            self._has_left_corridor = True
        if not self._has_left_corridor:
            self.cells_by_corridor.add(cell)
        self.tiles.add(tuple((place * _TILES_IN_A_CELL).astype(int).tolist()))
        return result

    def wander(self, seed: int, goes_on: Callable[[], bool]) -> None:
        """Take random actions."""
        self.reset(seed=seed)
        self.action_space.seed(seed)
        while goes_on():
            if any(self.step(self.action_space.sample())[2:4]):
                self.reset()


def figure(results: Path) -> Figure:
    """Return the places that the first seed visited in each maze, beside those of random actions."""
    picture = Figure(figsize=(11, 2.6), layout="constrained")
    panels = iter(picture.subplots(1, 4, width_ratios=[4, 4, 3, 3]))
    for name, env_id in MAZES.items():
        is_wall = np.array(gym.make(env_id).unwrapped.maze.maze_map) == 1
        for record in rows.load(results / name):
            if record["row"]["Seed"] == rows.FIRST_SEED and record["row"]["Agent"] in _ARMS:
                colors = np.kron(np.where(is_wall, 0.3, 1.0)[..., None], np.ones([_TILES_IN_A_CELL] * 2 + [3]))
                tiles = np.array(record["tiles"])
                inside = tuple(tiles[((tiles >= 0) & (tiles < colors.shape[:2])).all(axis=1)].T)
                colors[inside] *= 0.35, 0.7, 1.0
                axes = next(panels)
                axes.imshow(colors)
                axes.set(xticks=[], yticks=[], title=f"{_ARMS[record['row']['Agent']]}, {name.replace('-', ' ')}")
    return picture
