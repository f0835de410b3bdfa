"""Two sparse tasks that were held out from the tuning of version 0.1.0."""

import numpy as np
from gymnasium import spaces

from sb3_pcmlp.tasks.sparse import StateTask, Step, box


class RiverCrossing(StateTask):
    """A boat that turns and rows against a current. Landing upstream on the far bank pays 1; rowing costs a little."""

    start_low, start_high = (0.05, 0.25, -0.3), (0.1, 0.35, 0.3)

    def __init__(self) -> None:
        self.observation_space = box([0, 0, -1, -1], [1, 1, 1, 1])
        self.action_space = box([0, -1], [1, 1])

    def observe(self) -> np.ndarray:
        x, y, heading = self.state
        return np.array([x, y, np.cos(heading), np.sin(heading)], dtype=np.float32)

    def step(self, action: np.ndarray) -> Step:
        stroke, rudder = np.clip(action, [0, -1], [1, 1])
        x, y, heading = self.state
        current = 0.06 * x * (1 - x)
        heading += 0.3 * rudder
        x = np.clip(x + 0.03 * stroke * np.cos(heading), 0, 1)
        y = np.clip(y + 0.03 * stroke * np.sin(heading) - current, 0, 1)
        self.state = np.array([x, y, heading])
        landed = bool(x > 0.9 and y > 0.7)
        return self.observe(), float(landed - 1e-3 * stroke), landed, False, {}


class DoubleWell(StateTask):
    """A ball in the left of two wells, pushed left, right or not at all. Each slow step in the right well pays 1."""

    start_low, start_high = (-1.05, -0.05), (-0.95, 0.05)

    def __init__(self) -> None:
        self.observation_space = box([-3, -3], [3, 3])
        self.action_space = spaces.Discrete(3)

    def step(self, action: int) -> Step:
        position, speed = self.state
        speed += 0.15 * (position - position**3 + 0.15 * (int(action) - 1) - 0.05 * speed)
        self.state = np.clip([position + 0.15 * speed, speed], -3, 3)
        settled = abs(self.state[0] - 1) < 0.3 and abs(speed) < 0.3
        return self.observe(), float(settled), False, False, {}
