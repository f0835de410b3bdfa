import pytest

from sb3_pcmlp.compare.curve import next_step, solved_at
from tests.compare.samples import make_curve, make_run


@pytest.mark.parametrize(
    ("returns", "step"),
    [([5, 5], 100), ([9, 0, 9, 9, 0], 300), ([9, 0, 9, 0], None), ([0, 0, 0, 9], None), ([4.99, 4.99], None)],
)
def test_solved_at_the_first_of_two_passes_in_a_row(returns, step):
    first = solved_at(make_run(), make_curve(returns))
    assert (first and first.step) == step


@pytest.mark.parametrize(
    ("returns", "changes", "step"),
    [
        ([], {}, 100),
        ([9, 9], {}, 300),
        ([9, 9], {"stop_when_solved": True}, None),
        ([0, 0, 0, 0], {}, None),
        ([0, 0, 0, 9], {}, 500),
        ([0, 0, 0, 9, 0], {}, None),
        ([9, 9, 0, 9], {}, None),
        ([0, 0, 0, 9], {"threshold": None}, None),
        ([0, 0], {"steps": 250}, 250),
    ],
)
def test_next_evaluation(returns, changes, step):
    assert next_step(make_run(**changes), make_curve(returns)) == step
