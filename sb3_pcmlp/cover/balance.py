"""How much to explore: the weight of the bonus and the explorer's share of the real steps, from the evidence."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from sb3_pcmlp.core.snapshots import Snapshot, Stateful
from sb3_pcmlp.data.returns import Progress
from sb3_pcmlp.data.transitions import Transitions, moves, telling_share

#: While rewards are rare, or the task policy has stalled.
FULL_COEF, FULL_SHARE = 15.0, 0.75
# While rewards guide every step and the return is climbing, the explorer waits: it would lead a body that has yet to
# learn to walk into states from which it never gets up. The weight is then this share of the full one.
_LEAST_WEIGHT = 0.15
# A return has stalled once it has not risen for this share of all steps.
_PATIENCE = 0.2
# If rare rewards have stalled, they may be a decoy that holds the explorer too. The weight then grows by up to this.
_STALLED_GROWTH = 8.0
# Between these shares of the steps, a reward that depends on the state turns from rare into a guide.
_RARE, _COMMON = 0.02, 0.15
# While reward tells nothing, the weight doubles in this many steps, until it has outgrown any cost of acting.
_DOUBLING_STEPS = 500
_MAX_DOUBLINGS = 4
# With hindsight: between these shares, moves of `achieved_goal`, or goals beyond its range, turn from few to many.
_FEW, _MANY = 0.1, 0.4


class BalanceRecord(TypedDict):
    """Saved in the agent's zip as plain data."""

    coef: float
    #: The explorer's share of the real steps.
    share: float
    #: Whether rewards guide most steps, so that the explorer is best planned from the task policy's skills.
    is_guided: bool
    #: The real steps that the task policy is owed; negative if the explorer is.
    credit: float
    #: Whether the explorer is in the middle of an episode, and whether it was planned in the last iteration.
    is_exploring: bool
    has_explorer: bool


def new_balance_record() -> BalanceRecord:
    return BalanceRecord(coef=FULL_COEF, share=1.0, is_guided=False, credit=0.0, is_exploring=True, has_explorer=True)


class Balance(Stateful):
    """Whole episodes go to the task policy or to the explorer, whichever is behind on its share."""

    def __init__(self, steps_per_iteration: int) -> None:
        self.record, self._steps_per_iteration = new_balance_record(), steps_per_iteration

    def snapshot(self) -> Snapshot:
        return dict(self.record)

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.record.update(snapshot)  # type: ignore[typeddict-item]

    def follow(
        self, steps: Transitions, rewards: np.ndarray, weights: np.ndarray, progress: Progress | None, time: int
    ) -> None:
        """
        :param steps: A sample of all real steps, with what the task pays for them and how many each stands for
        :param time: The real steps so far
        """
        telling = telling_share(steps, rewards, weights)
        if telling == 0 and not steps.terminated.any():
            doublings = min(max(weights.sum() / _DOUBLING_STEPS - 1, 0), _MAX_DOUBLINGS)
            self.record.update({"coef": float(FULL_COEF * 2**doublings), "share": 1.0, "is_guided": False})
            return
        stall = np.interp(1 - progress.rise_time / time, (_PATIENCE, 1), (0, 1)) if progress else 0.0
        rarity = np.interp(telling, (_RARE, _COMMON), (1, 0))
        need = float(max(rarity, stall))
        coef = float(FULL_COEF * max(need, _LEAST_WEIGHT) * _STALLED_GROWTH ** (rarity * stall))
        self.record.update({"coef": coef, "share": FULL_SHARE * need, "is_guided": telling > _COMMON})

    def follow_goals(self, steps: Transitions, weights: np.ndarray, achieved: slice, desired: slice) -> None:
        """Hindsight pays for every move, so explore only for as long as moves are rare or goals lie beyond them."""
        reached, goals = steps.next_obs[:, achieved], steps.obs[:, desired]
        is_move = moves(reached - steps.obs[:, achieved])
        is_beyond = ((goals < reached.min(axis=0)) | (goals > reached.max(axis=0))).any(axis=1)
        moving, beyond = np.interp(np.average([is_move, is_beyond], axis=1, weights=weights), (_FEW, _MANY), (0, 1))
        need = float(max(1 - moving, beyond, _LEAST_WEIGHT))
        self.record.update({"coef": FULL_COEF * need, "share": FULL_SHARE * need, "is_guided": False})

    def hold(self) -> None:
        """The weight is given, so the shares are fixed too."""
        self.record.update({"share": FULL_SHARE, "is_guided": False})

    def needs_explorer(self) -> bool:
        """Whether it may act in the next iteration."""
        record = self.record
        lead = record["credit"] + self._steps_per_iteration * (0.5 - 2 * record["share"])
        record["has_explorer"] = record["share"] > 0 and (record["is_exploring"] or record["share"] == 1 or lead < 0)
        return record["has_explorer"]

    def dismiss_explorer(self) -> None:
        """There is no bonus, or just one policy."""
        self.record.update({"share": 0.0, "has_explorer": False})

    def assign(self, is_tasks: np.ndarray, episode_start: np.ndarray) -> np.ndarray:
        """Which envs the task policy takes the next step in, given those of the last."""
        record, n_envs = self.record, len(episode_start)
        task_share = 1 - record["share"]
        # Each env has a threshold of its own, or all that start together would go the same way.
        leads = record["credit"] + self._steps_per_iteration * (task_share - (np.arange(n_envs) + 0.5) / n_envs)
        is_tasks = np.where(episode_start, leads >= 0, is_tasks) & (task_share > 0) | (not record["has_explorer"])
        record["credit"] += task_share * n_envs - int(is_tasks.sum())
        record["is_exploring"] = not is_tasks.all()
        return is_tasks
