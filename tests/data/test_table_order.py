"""Which row of a table follows which."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import tables
from tests.envs import Slider

CODEC = Codec(Slider().observation_space, Slider().action_space)
START = pd.Timestamp("2026-10-25 00:59:30")


def table(ticks, run=0):
    """A true step adds 1 to ``x``."""
    ticks = np.array(ticks)
    return pd.DataFrame({"run": run, "t": ticks, "x": 1000.0 * run + ticks, "u": np.sin(ticks), "r": ticks})


def read(frame, episode="run", time=None):
    """The steps, and the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = tables.from_table(frame, CODEC, tables.Names("x", "u", "r", episode, None, None, time), False)
    return steps, "\n".join(str(warning.message) for warning in caught)


def starts(steps):
    assert (steps["next_obs"] - steps["obs"] == 1).all()
    return steps["obs"][:, 0].tolist()


RUNS = st.lists(st.tuples(st.integers(0, 30), st.sets(st.integers(6, 14), max_size=5)), min_size=1, max_size=4)


@given(RUNS, st.randoms(use_true_random=False))
def test_shuffling_and_repeating_rows_changes_nothing_and_no_step_crosses_a_hole_or_a_run(runs, random):
    frame = pd.concat(
        [table([start + t for t in range(16) if t not in lost], run) for run, (start, lost) in enumerate(runs)]
    )
    frame["t"] += [random.uniform(-0.1, 0.1) for _ in range(len(frame))]
    rows = [*range(len(frame)), *random.choices(range(len(frame)), k=10)]
    random.shuffle(rows)
    (plain, _), (mixed, _) = read(frame, time="t"), read(frame.iloc[rows], time="t")
    np.testing.assert_equal(mixed, plain)
    assert sorted(starts(plain)) == sorted(set(frame.x) & set(frame.x - 1))


@given(st.integers(2, 4), st.integers(0, 1000))
def test_rigs_may_take_turns_in_any_order_with_no_times(n_rigs, seed):
    turns = np.random.default_rng(seed).permutation(np.arange(n_rigs).repeat(40))
    frame = pd.concat([table(range(40), run) for run in range(n_rigs)], ignore_index=True)
    steps, said = read(frame.set_axis(np.argsort(turns, kind="stable")).sort_index())
    assert len(starts(steps)) == 39 * n_rigs and steps["truncated"].sum() == n_rigs and not said


def stamps(frame):
    return START + pd.to_timedelta(5 * frame.t, "s")


def local(frame):
    """The clocks go back an hour in the middle of these."""
    return stamps(frame).dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")


@pytest.mark.parametrize(
    "as_time",
    [stamps, local, lambda f: local(f).astype(str), lambda f: stamps(f) - START, lambda f: 1.8e18 + 1e6 * f.t],
    ids=["naive", "zoned", "text", "elapsed", "number"],
)
def test_any_kind_of_time_puts_the_rows_in_order_and_shows_the_holes(as_time):
    frame = table([12, 11, 10, 7, 6, 5, 4, 2, 1, 0])
    steps, said = read(frame.assign(t=as_time), None, "t")
    assert starts(steps) == [0, 1, 4, 5, 6, 10, 11] and said.count("2 hole(s)") == len(said.splitlines()) == 1


def test_a_datetime_index_serves_as_the_time_and_a_blank_time_is_a_gap():
    frame = table(range(7, -1, -1))
    steps, said = read(frame.set_index(stamps(frame).mask(frame.t == 3)), None)
    assert starts(steps) == [0, 1, 4, 5, 6] and "1 row(s) with a blank cell" in said


def test_times_that_can_be_read_in_two_ways_are_refused():
    with pytest.raises(ValueError, match=r"'01/02/2026' in row 0.*pandas\.to_datetime"):
        read(table(range(2)).assign(t=["01/02/2026", "01/03/2026"]), time="t")
    with pytest.raises(ValueError, match=r"positions 0 and 4.*same time, but differ.*`episode`"):
        read(pd.concat([table(range(4), run) for run in (0, 1)]), None, "t")


def test_an_index_that_is_coarser_than_the_steps_leaves_the_rows_in_their_order():
    frame = table(range(30))
    steps, said = read(frame.set_index(stamps(frame).dt.floor("min")))
    assert starts(steps) == list(range(29)) and "in their own order" in said


@pytest.mark.parametrize("ignore_index", [False, True])
@pytest.mark.parametrize("time", [None, "t"])
def test_two_files_that_use_the_same_labels_hold_different_episodes(ignore_index, time):
    files = [pd.concat([table(range(t + 10 * run, t + 10 * run + 5), run) for run in (0, 1)]) for t in (0, 100)]
    steps, said = read(pd.concat([file.reset_index() for file in files], ignore_index=ignore_index), time=time)
    assert len(starts(steps)) == 16 and steps["truncated"].sum() == 4 and ("comes back" in said) == (time is None)


@pytest.mark.parametrize("n_rigs", [1, 2])
def test_an_index_that_starts_again_parts_two_files(n_rigs):
    files = [pd.concat([table(range(t, t + 5), run) for run in range(n_rigs)]).sort_values("t") for t in (0, 100)]
    steps, said = read(pd.concat([file.reset_index() for file in files]))
    assert len(starts(steps)) == 8 * n_rigs and "index jumps" in said


def test_a_frame_for_each_tick_is_no_file():
    steps, said = read(pd.concat([pd.concat([table([t], 0), table([t], 1)], ignore_index=True) for t in range(5)]))
    assert len(starts(steps)) == 8 and not said


@pytest.mark.parametrize("turn", [2, 3, 10])
def test_rigs_may_write_several_rows_at_a_time(turn):
    frame = pd.concat([table(range(100), run) for run in (0, 1)])
    steps, said = read(frame.iloc[np.argsort(frame.t.to_numpy() // turn, kind="stable")].reset_index())
    assert len(starts(steps)) == 198 and steps["truncated"].sum() == 2
    assert "read as rigs" in said if turn > 2 else not said


@pytest.mark.parametrize(("n_files", "ignore_index"), [(3, True), (4, True), (9, False)])
def test_more_files_with_the_same_labels_are_no_rigs(n_files, ignore_index):
    files = [pd.concat([table(range(20 * n, 20 * n + 5), run) for run in (0, 1)]) for n in range(n_files)]
    steps, said = read(pd.concat([file.reset_index() for file in files], ignore_index=ignore_index))
    assert len(starts(steps)) == 8 * n_files and steps["truncated"].sum() == 2 * n_files and "comes back" in said


HOLDERS = {
    "column": lambda f: f.assign(when=stamps(f)).reset_index(drop=True),
    "ISO text": lambda f: f.assign(when=stamps(f).astype("string")).reset_index(drop=True),
    "local text": lambda f: f.assign(when=stamps(f).dt.strftime("%d.%m.%Y %H:%M:%S")).reset_index(drop=True),
    "time of day": lambda f: f.assign(day="2026-10-25", when=stamps(f).dt.strftime("%H:%M:%S")).reset_index(drop=True),
    "text index": lambda f: f.set_index(stamps(f).astype(str).rename(None)),
    "periods": lambda f: f.set_index(stamps(f).dt.to_period("s").rename(None)),
    "objects": lambda f: f.set_index(stamps(f).astype(object).rename(None)),
    "level": lambda f: f.set_index(["run", stamps(f).rename("when")]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_times_that_were_not_named_put_a_log_in_order_and_show_its_holes(holder):
    frame = HOLDERS[holder](table([12, 11, 10, 7, 6, 5, 4, 2, 1, 0])).drop(columns="t")
    assert starts(read(frame)[0]) == [0, 1, 4, 5, 6, 10, 11]


@pytest.mark.parametrize("n_rigs", [1, 3])
@pytest.mark.parametrize("n_files", [1, 2])
@pytest.mark.parametrize(
    "indexed",
    [lambda f: f, lambda f: f.set_axis(0.1 * f.index), lambda f: pd.concat({"plant": f})],
    ids=["whole", "float", "keys"],
)
def test_no_step_spans_rows_that_were_dropped(indexed, n_files, n_rigs):
    def file(number):
        rigs = [table(range(100 * number, 100 * number + 60), run) for run in range(n_rigs)]
        return indexed(
            pd.concat(rigs).sort_values("t", kind="stable").reset_index(drop=True).drop([number, 20 + number])
        )

    steps, said = read(pd.concat(map(file, range(n_files))))
    assert len(starts(steps)) >= 55 * n_files * n_rigs and "index jumps" in said


def test_the_keys_of_joined_files_part_them_and_so_does_an_index_of_episodes():
    files = {name: table(range(t, t + 5)).set_axis(range(t // 20, t // 20 + 5)) for name, t in (("a", 0), ("b", 100))}
    assert len(starts(read(pd.concat(files), None)[0])) == 8
    assert len(starts(read(pd.concat(files.values()).set_axis(np.repeat([0, 1], 5)), None)[0])) == 8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f.drop(columns="t")[::-1], "index is not in the order"),
        (lambda f: f.drop(columns="t").sample(frac=1, random_state=0), "index is not in the order"),
        (lambda f: f[::-1].reset_index(drop=True), "'t' falls.*oldest first"),
        (lambda f: f.assign(run=np.where(f.t == 7, "Kiln", "kiln")), "'Kiln' and 'kiln'.*letter case"),
        (lambda f: f.assign(run=[1] * 10 + ["1"] * 10 + [1] * 10), "letter case or type"),
        (lambda f: f.assign(when=stamps(f) - pd.to_timedelta(32 * (f.t >= 15), "s")), "jumps back.*clock"),
        (lambda f: f.assign(when=START + pd.to_timedelta(f.t % 15 + 0.5 * (f.t >= 15), "s")), "jumps back.*runs"),
    ],
    ids=["reversed", "shuffled", "falling", "case", "type", "clock", "overlap"],
)
def test_an_order_that_is_in_doubt_is_refused_with_the_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        read(change(table(range(30))))


def test_a_late_row_finds_its_place_and_a_stray_one_is_joined_to_nothing():
    frame = table([*range(7), *range(8, 20), 7])
    assert starts(read(frame, time="t")[0]) == list(range(19))
    assert starts(read(table([*range(7), 6.3, *range(7, 20)]), time="t")[0]) == [*range(5), *range(7, 19)]
