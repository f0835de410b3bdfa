"""Whatever else a table holds, its steps are the true ones, or it is refused."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_pcmlp import PCMLP
from tests.envs import TINY, stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TIMES = pd.date_range("2026-03-15 08:00", periods=100, freq="30min")
LOG = pd.DataFrame({"x": np.arange(100.0), "a": np.sin(np.arange(100)), "r": 0.0, "rig": 0})
RIGS = pd.concat([LOG[:n].assign(x=LOG.x + 1000 * rig, rig=rig) for rig, n in enumerate([100, 60])])


def newest_first(**columns):
    return LOG.assign(**columns)[::-1].reset_index(drop=True)


def changes(frame):
    agent = PCMLP.from_spaces(spaces.Box(-1e4, 1e4, (1,)), spaces.Box(-1, 1, (1,)), **TINY)
    agent.add_table(frame, obs="x", action="a", reward="r", episode="rig")
    steps = stored(agent)
    return (steps.next_obs - steps.obs)[:, 0].tolist()


FORMATS = "%b %d %Y %H:%M:%S", "%c", "%Y%m%dT%H%M%S", "%Y%m%d_%H%M%S", "%Y-%m-%d_%H:%M:%S", "%d/%b/%Y:%H:%M:%S"
TABLES = {
    **{form: (newest_first(when=TIMES.strftime(form)), 99) for form in FORMATS},
    "date and time": (newest_first(Date=TIMES.strftime("%Y-%m-%d"), Time=TIMES.strftime("%H:%M")), 99),
    "months": (newest_first(when=pd.period_range("2020-01", periods=100, freq="M")), 99),
    "a few alarms": (LOG.assign(alarm=pd.Series(TIMES).where(LOG.x % 30 == 0)), 99),
    "durations": (LOG.assign(cycle=pd.to_timedelta(1 + LOG.a / 10, "s")), 99),
    "durations as text": (LOG.assign(elapsed=(TIMES - TIMES[0]).astype(str)), 99),
    "not times": (LOG.assign(host="10.0.12.5", batch="2024-A-17", time_left=100 - LOG.x), 99),
    "the index goes first": (LOG.set_index(TIMES).assign(inserted=TIMES[::-1]), 99),
    "holes in a counter": (LOG.assign(timestamp=1.7e9 + LOG.x).drop([20, 50]).reset_index(drop=True), 95),
    "an index of text": (LOG.set_axis(LOG.index.astype(str)).drop(["20", "50"]), 95),
    "steps as the index": (RIGS.sort_index(kind="stable"), 158),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_step_is_true(name):
    frame, n_steps = TABLES[name]
    assert changes(frame) == [1] * n_steps


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (LOG.assign(measured=TIMES, inserted=TIMES[::-1]), "different orders"),
        (newest_first(ts=1.7e9 + LOG.x), "'ts' falls"),
        (LOG.assign(timestamp=LOG.x).sample(frac=1, random_state=0).reset_index(drop=True), "'timestamp' falls"),
    ],
)
def test_an_ambiguous_order_is_refused(frame, cause):
    with pytest.raises(ValueError, match=cause):
        changes(frame)
