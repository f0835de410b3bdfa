"""Every switch of every planner trains, for each reason to plan, and goes on once loaded."""

import pytest

from sb3_pcmlp import PCMLP
from sb3_pcmlp.core import checks
from sb3_pcmlp.planners import PLANNERS
from tests.envs import TINY_TRPO, VARIANTS, Reach, tiny

BASES = {
    "trpo": TINY_TRPO,
    "trpo-slope": VARIANTS["trpo-slope"]["planner_kwargs"],
    "mppi": VARIANTS["mppi"]["planner_kwargs"],
}
CHOICES = {"averaging": [0], "gae_lambda": [0.5], "n_updates": [0]}
SWITCHES = [
    (planner, name, value)
    for planner in BASES
    for name, default in checks.defaults(PLANNERS[planner]).items()
    for value in ([not default] if isinstance(default, bool) else CHOICES.get(name, []))
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("purpose", [{}, {"bonus_coef": 0}, {"reward_free": True}], ids=["both", "task", "bonus"])
@pytest.mark.parametrize(("planner", "name", "value"), SWITCHES)
def test_a_switch_trains_and_resumes(planner, name, value, purpose, tmp_path):
    options = BASES[planner] | {name: value}
    if name == "terminal_value":
        with pytest.raises(ValueError, match="Remove `critic_kwargs`"):
            tiny(Reach(), planner=planner, planner_kwargs=options)
        del options["critic_kwargs"]
    tiny(Reach(), planner=planner, planner_kwargs=options, **purpose).learn(20).save(tmp_path / "a")
    agent = PCMLP.load(tmp_path / "a", Reach(), device="cpu")
    n_updates = agent._n_updates
    assert agent.learn(20, reset_num_timesteps=False)._n_updates > n_updates > 0
    assert agent.settings.planner_kwargs[name] == value
