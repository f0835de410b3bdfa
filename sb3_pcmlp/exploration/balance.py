"""How much to explore: the weight of the bonus and the explorer's share of the real steps, from the evidence."""

import numpy as np

from sb3_pcmlp.core.snapshots import Stateful
from sb3_pcmlp.data.returns import Progress
from sb3_pcmlp.data.transitions import Transitions, telling_share

#: The most that the bonus weighs, and the explorer's largest share once the task policy has something to aim for.
FULL_COEF, FULL_SHARE = 15.0, 0.75
# While rewards guide every step and the return is climbing, the weight is this share of the full one.
_LEAST_WEIGHT = 0.15
# A return has stalled once it has not risen for this share of all steps.
_PATIENCE = 0.2
# Between these shares of the steps, a reward that depends on the state turns from rare into a guide.
_RARE, _COMMON = 0.02, 0.15


class Balance(Stateful):
    """Whole episodes go to the task policy or to the explorer, whichever is behind on its share."""

    saved = "coef", "share", "credit", "is_exploring", "has_explorer"

    def __init__(self, steps_per_iteration: int) -> None:
        self._steps_per_iteration = steps_per_iteration
        #: The weight of the bonus, and the explorer's share of the real steps.
        self.coef, self.share = FULL_COEF, 1.0
        #: The real steps that the task policy is owed; negative if the explorer is.
        self.credit = 0.0
        #: Whether the explorer is in the middle of an episode, and whether it was planned in the last iteration.
        self.is_exploring = self.has_explorer = True

    def follow(
        self, steps: Transitions, rewards: np.ndarray, weights: np.ndarray, progress: Progress | None, time: int
    ) -> None:
        """
        :param steps: A sample of all real steps, with what the task pays for them and how many each stands for
        :param time: The real steps so far
        """
        telling = telling_share(steps, rewards, weights)
        if telling == 0 and not steps.terminated.any():
            self.coef, self.share = FULL_COEF, 1.0
            return
        stall = np.interp(1 - progress.rise_time / time, (_PATIENCE, 1), (0, 1)) if progress else 0.0
        rarity = np.interp(telling, (_RARE, _COMMON), (1, 0))
        self.coef = FULL_COEF * float(max(rarity, stall, _LEAST_WEIGHT))
        # A reward for each step is learned fastest from the task policy's own steps, and exploring would lead a body
        # that cannot walk yet into states from which it never gets up. So the explorer waits until the return stalls.
        # If only terminations tell anything, it does not wait: the reward found first may hide a larger one.
        self.share = FULL_SHARE * (float(stall) if telling else 1.0)

    def explore_in_full(self) -> None:
        """Give the bonus its full weight, and the explorer at least its full share, whatever the returns say."""
        self.coef, self.share = FULL_COEF, max(self.share, FULL_SHARE)

    def hold(self) -> None:
        """The weight is given, so the shares are fixed too."""
        self.share = FULL_SHARE

    def give_all_to_explorer(self) -> None:
        """The task policy has nothing to aim for."""
        self.share = 1.0

    def needs_explorer(self) -> bool:
        """Whether it may act in the next iteration."""
        lead = self.credit + self._steps_per_iteration * (0.5 - 2 * self.share)
        self.has_explorer = self.share > 0 and (self.is_exploring or self.share == 1 or lead < 0)
        return self.has_explorer

    def dismiss_explorer(self) -> None:
        """There is no bonus, or just one policy."""
        self.share, self.has_explorer = 0.0, False

    def assign(self, is_tasks: np.ndarray, episode_start: np.ndarray) -> np.ndarray:
        """Which envs the task policy takes the next step in, given those of the last."""
        n_envs = len(episode_start)
        task_share = 1 - self.share
        # Each env has a threshold of its own, or all that start together would go the same way.
        leads = self.credit + self._steps_per_iteration * (task_share - (np.arange(n_envs) + 0.5) / n_envs)
        is_tasks = np.where(episode_start, leads >= 0, is_tasks) & (task_share > 0) | (not self.has_explorer)
        self.credit += task_share * n_envs - int(is_tasks.sum())
        self.is_exploring = not is_tasks.all()
        return is_tasks
