"""
Goal envs, whose observations hold an ``achieved_goal`` and a ``desired_goal``.

As in HER, half of the real steps that the task policy's critic draws get a goal that was reached later in their
episode, though seldom one already met. Steps that move ``achieved_goal`` are oversampled.

Where ``achieved_goal`` is an object that rests until it is touched:

- The agent finds the states in which the object moved, such as those with a gripper near it. While the policies train,
  the imagined object moves only in such states, and both policies are penalised for keeping away.
- The task policy is also penalised for the object's distance from its goal.
- The model's networks and the critics skip steps with the object far from all starts and goals, such as off the table.
"""

from sb3_pcmlp.extensions.goals.extension import Goals

__all__ = ["Goals"]
