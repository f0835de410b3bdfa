"""Draw the first episode that ``egg.py`` evaluated its arm ``pcmlp`` on. With no display, set ``MUJOCO_GL=osmesa``."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import rows
from egg import ENV_ID
from matplotlib.figure import Figure

from sb3_pcmlp import PCMLP

ROOT = Path(__file__).resolve().parents[1]
SHOWN_STEPS = [0, 5, 15, 40, 100]

if __name__ == "__main__":
    model = PCMLP.load(ROOT / "logs" / "egg" / f"pcmlp-{rows.FIRST_SEED}")
    env = gym.make(ENV_ID, render_mode="rgb_array", width=240, height=240)
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    panels = dict(zip(SHOWN_STEPS, figure.subplots(1, len(SHOWN_STEPS)), strict=True))
    obs, state = env.reset(seed=1000 * rows.FIRST_SEED)[0], None
    for step in range(SHOWN_STEPS[-1] + 1):
        if step in panels:
            metres = np.linalg.norm((obs["achieved_goal"] - obs["desired_goal"])[:3])
            panels[step].imshow(env.render())
            panels[step].set(xticks=[], yticks=[], title=f"Step {step}: {100 * metres:.1f} cm")
        action, state = model.predict(obs, state, deterministic=True)
        obs, *_ = env.step(action)
    env.close()
    figure.savefig(ROOT / "docs" / "img" / "hand.png", dpi=80)
