"""
Goal envs, whose observations hold an ``achieved_goal`` and a ``desired_goal``.

As in HER, some imagined episodes start from a real step with a goal that was reached later in its episode, though
seldom one already met. Steps that move ``achieved_goal`` are oversampled. Where steps away from the goal have a cost,
an episode that terminates there goes on paying it.

Where ``achieved_goal`` is an object that rests until it is touched:

- The agent finds the states in which the object moved, such as those with a gripper near it. While the policy trains,
  the imagined object moves only in such states, and the policy is penalised for keeping away.
- Unless it only explores, it is also penalised for the object's distance from its goal.
- The model and the start states skip steps with the object far from all starts and goals, such as off the table.
"""

from sb3_pcmlp.extensions.goals.extension import Goals

__all__ = ["Goals"]
