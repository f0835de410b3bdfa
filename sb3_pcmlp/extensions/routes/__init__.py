"""
Planning on a map of where real steps have led, for envs that are slow to cross.

The task policy's imagined steps stay on the map. If the reward is sparse, progress towards it is rewarded. With up to
four continuous actions, and no cost or failure anywhere on the map, the policy also imitates the shortest route.

The explorer is rewarded for progress towards the least visited places, and may leave the map there.
"""

from sb3_pcmlp.extensions.routes.extension import Routes

__all__ = ["Routes"]
