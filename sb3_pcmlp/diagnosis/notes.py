"""What an agent has found out about its env and about its own learning."""

from typing import TypedDict


class Notes(TypedDict):
    """Saved in the agent's zip as plain data. Times are counts of real steps."""

    #: When the inputs were last probed, and the fields of that ``Verdict``.
    probed_at: int
    verdict: tuple | None
    #: The columns of the flat observation that are hidden from every network, and those that earn no bonus.
    ignored: list[int]
    inert: list[int]
    #: The fields of the ``Errors`` on the latest batch that the model had not seen, and the ``ratio`` of the last few.
    errors: tuple | None
    error_ratios: list[float]
    #: The typical error on familiar steps in the last few batches.
    surprises: list[float]
    #: For each change of the plant: the time, the error before and after, and whether old steps were put aside.
    changes: list[tuple[int, float, float, bool]]
    #: Now and then: the time, and the task policy's imagined and real returns.
    checks: list[tuple[int, float, float]]
    #: How much the logged actions vary about what their states predict.
    action_spread: float | None
    #: That of the env's spec.
    time_limit: int | None
    #: What planning pays for a forbidden step.
    violation_cost: float
    #: Real steps that were forbidden, and proposed actions that were replaced.
    n_violations: int
    n_hand_backs: int
    #: The kinds of finding that have been given as a warning.
    warned: list[str]
    #: When they were last all looked for.
    judged_at: int


def new_notes() -> Notes:
    return Notes(
        probed_at=0,
        verdict=None,
        ignored=[],
        inert=[],
        errors=None,
        error_ratios=[],
        surprises=[],
        changes=[],
        checks=[],
        action_spread=None,
        time_limit=None,
        violation_cost=0.0,
        n_violations=0,
        n_hand_backs=0,
        warned=[],
        judged_at=0,
    )
