"""Setting the coefficient of the exploration bonus."""

from sb3_pcmlp.agent.extension import Extension
from sb3_pcmlp.cover.bonus import BonusSimulator
from sb3_pcmlp.cover.covariance import Cover
from sb3_pcmlp.data.experience import Experience
from sb3_pcmlp.exploration.balance import FULL_COEF, Balance
from sb3_pcmlp.imagination.starts import bonus_scale
from sb3_pcmlp.sb3.settings import PcmlpSettings
from sb3_pcmlp.world_model.model import WorldModel


def coef_in_force(setting: float | str, balance: Balance | None) -> float:
    """The user's number or, for ``"auto"``, what the balance has made of the real steps."""
    if not isinstance(setting, str):
        return setting
    return balance.coef if balance else FULL_COEF


class BonusWeight:
    """Shows the real steps to the :class:`Balance`, and hands the coefficient to the bonus."""

    def __init__(
        self,
        balance: Balance,
        exploring: BonusSimulator,
        world_model: WorldModel,
        cover: Cover,
        experience: Experience,
        extensions: Extension,
    ) -> None:
        self._balance, self._exploring, self._extensions = balance, exploring, extensions
        self._world_model, self._cover, self._experience = world_model, cover, experience

    def update(self, settings: PcmlpSettings) -> None:
        """Weigh the bonus for the coming iteration."""
        experience = self._experience
        if settings.bonus_coef != "auto" or settings.reward_free:
            self._balance.hold()
        else:
            steps, weights = self._cover.reservoir.view()
            rewards = self._world_model.task_rewards(steps)
            self._balance.follow(steps, rewards, weights, experience.returns.progress(), experience.n_seen)
            if self._extensions.needs_exploration():
                self._balance.explore_in_full()
        self.apply(settings)

    def apply(self, settings: PcmlpSettings) -> None:
        """Give the bonus its coefficient, which takes effect when it is next calibrated."""
        self._exploring.bonus.coef = coef_in_force(settings.bonus_coef, self._balance)

    def calibrate(self, settings: PcmlpSettings) -> None:
        """Outside an iteration, let the bonus catch up with the cover, the task and the settings."""
        self.apply(settings)
        self._exploring.bonus.calibrate(bonus_scale(self._exploring, self._world_model, self._cover))

    def metrics(self, settings: PcmlpSettings) -> dict[str, float]:
        return {
            "cover/bonus_coef": coef_in_force(settings.bonus_coef, self._balance),
            "cover/explorer_share": self._balance.share,
        }
