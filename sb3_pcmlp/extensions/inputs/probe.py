"""
Which inputs matter: small networks that each see some of them are compared on steps that they were not fitted on.

This finds hidden state, which the past gives away, and distractors, which nothing explains and which explain nothing.
It runs each time the real steps have doubled. A history counts as helping if it removes about half of the error in a
column that is otherwise poorly predicted. Less will do where an old action moves that column more than the present one.
"""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.core.nets import StackedMlp, draw_batches, minimize, take
from sb3_pcmlp.data.transitions import Transitions
from sb3_pcmlp.extensions.inputs.redundancy import redundant_columns

#: Fewer steps show nothing, and more only cost time.
FEWEST_STEPS, MOST_STEPS = 200, 4000
_STEPS_FOR_A_VARIABLE = 40
_LENGTHS = (1, 2, 4, 8, 16)
_MOST_INPUTS = 400
_HIDDEN_WIDTHS = (64, 64)
_GRADIENT_STEPS, _BATCH_SIZE, _LEARNING_RATE = 400, 64, 2e-2
# What relying on an input costs. Most of a long history is of no use, and would only be fitted to noise.
_INPUT_COST = 0.02
# The past helps if it leaves at most this share of the error, in a column where that error is this share of the change.
_HELPED, _WORTH_HELPING = 0.5, 0.3
# On few steps, the last change also makes up for a poor fit. Where an action acts late, far less is proof enough.
_FEW_STEPS, _HELPED_ON_FEW, _HELPED_IF_LATE = 1500, 0.4, 0.9
# Errors within this factor of each other count as equal.
_EQUAL = 1.15
# Columns are hidden only if, without them, at most this share of the reward's variation is left unexplained.
_UNEXPLAINED_REWARD = 0.5
# In standard errors of a correlation.
_SIGNIFICANT = 4.5
# Redundant columns are looked for in an observation this wide, once there are these steps, and two for each column.
_WIDE, _STEPS_FOR_REDUNDANCY = 64, 1000
# As shares of a target's variation: what the kept columns must explain of the reward, and what hiding the rest may add
# to the error in any target.
_LEAST_EXPLAINED, _MOST_LOST = 0.1, 0.25
# The reward and the termination are each this many targets, or the changes would outweigh them.
_OUTCOME_COPIES = 5


class Verdict(NamedTuple):
    #: The past steps that clearly lower the error; 0 if none do.
    history: int
    #: For the column that they help most, the error with them over that without.
    gain: float
    #: Of the env's columns: those that no action moves, and those of them that nothing else depends on either.
    inert: list[int]
    useless: list[int]


def longest_history(codec: Codec) -> int:
    """The most that is tried."""
    return max((n for n in _LENGTHS if n * codec.obs.history.block_size <= _MOST_INPUTS), default=0)


def find_redundant(steps: Transitions, rewards: np.ndarray, codec: Codec, hidden: list[int]) -> list[int]:
    """
    The columns of a wide observation that can be hidden. Least squares proposes them, and networks may refuse them all.

    :param hidden: The last result. If there is one, no other column is returned.
    """
    obs, n_actions = codec.obs, codec.action.size
    is_plain = not (obs.has_goal or obs.has_discrete or obs.encoders)
    if not (is_plain and obs.n_read >= _WIDE and steps.size >= max(_STEPS_FOR_REDUNDANCY, 2 * obs.n_read)):
        return hidden
    now, after = steps.obs[:, : obs.n_read], steps.next_obs[:, : obs.n_read]
    # The price of an ending would drown the other rewards.
    usual_rewards = np.where(steps.terminated, np.median(rewards), rewards)
    tables = steps.action, now, after, after - now, np.column_stack([usual_rewards, steps.terminated, rewards])
    action, now, after, change, outcomes = map(_standardized, tables)
    if not (redundant := redundant_columns(action, now, after, change, outcomes[:, 1:], hidden)):
        return []
    # Least squares misses curved effects, and many small ones that add up.
    is_kept, is_held_out = ~np.isin(np.arange(obs.n_read), redundant), _held_out(steps.size)
    masks = np.pad(
        [np.ones_like(is_kept), is_kept, np.zeros_like(is_kept)], ((0, 0), (n_actions, 0)), constant_values=1
    )
    targets = np.column_stack([np.tile(outcomes, _OUTCOME_COPIES), change[:, is_kept]])
    errors = _held_out_errors(np.column_stack([action, now]), targets, masks, is_held_out)
    variation = np.abs(targets[is_held_out]).mean(axis=0)
    with_all, with_kept, with_action = errors / np.where(variation > 0, variation, np.inf)
    # A reward that the state does not explain yet, such as a sparse one, may turn out to depend on any column.
    is_known = with_action[0] - with_kept[0] > _LEAST_EXPLAINED
    return redundant if is_known and (with_kept - with_all).max() < _MOST_LOST else []


def examine(
    steps: Transitions, rewards: np.ndarray, codec: Codec, model_errors: np.ndarray | None, redundant: list[int]
) -> Verdict:
    """
    :param steps: In order, and in the form of a ``codec`` that has the :func:`longest_history`
    :param model_errors: Those of the world model, if known, for each of the env's columns and then the reward. It is
        larger than these networks, and the past has to beat it too.
    :param redundant: Columns for whose sake no history is added
    """
    obs, history = codec.obs, codec.obs.history
    inputs = _standardized(np.column_stack([steps.action, steps.obs]))
    outcomes = np.column_stack([(steps.next_obs - steps.obs)[:, : obs.n_read], rewards])
    targets = _standardized(outcomes)
    is_held_out = _held_out(steps.size)
    n_present = codec.action.size + history.offset
    suspects = _unexplained(inputs, targets, codec)

    lengths = [0, *(n for n in _LENGTHS if n <= history.length)]
    masks = np.array([np.arange(inputs.shape[1]) < n_present + n * history.block_size for n in lengths])
    is_suspect = np.isin(np.arange(targets.shape[1]), suspects)
    errors = _held_out_errors(inputs, targets, masks, is_held_out)
    no_change = np.abs(targets[is_held_out]).mean(axis=0)
    # Where most steps are alike, a few rare ones make up the error, so a difference may be chance.
    is_common = np.median(np.abs(targets), axis=0) > 0.1
    without_past = (
        errors[0] if model_errors is None else np.fmin(errors[0], model_errors / outcomes.std(axis=0).clip(min=1e-300))
    )
    has_enough = steps.size >= min(_STEPS_FOR_A_VARIABLE * (obs.n_variables - len(suspects)), MOST_STEPS / 2)
    is_open = is_common & (without_past > _WORTH_HELPING * no_change) & has_enough
    is_open[redundant] = False
    gains = np.where(is_open, errors / without_past.clip(min=1e-9), 1.0)
    delays, is_late = _delays(inputs, targets, codec)
    needed = np.where(is_late, _HELPED_IF_LATE, _HELPED_ON_FEW if steps.size < _FEW_STEPS else _HELPED)
    helped = gains.min(axis=0) <= needed
    is_enough = (gains <= _EQUAL * gains.min(axis=0) + 0.02) & (np.array(lengths)[:, None] >= delays)
    chosen = int(is_enough.argmax(axis=0)[helped].max(initial=0))
    gain = float(gains.min(axis=0)[helped].min(initial=1.0))
    if not suspects:
        return Verdict(lengths[chosen], gain, [], [])

    own_errors = np.abs(_own_residuals(inputs[:, codec.action.size :], targets, obs.n_read)[is_held_out]).mean(axis=0)
    inert = [column for column in suspects if errors[:, column].min() * _EQUAL > own_errors[column]]
    without = masks[chosen] & ~np.isin(np.arange(inputs.shape[1]) - codec.action.size, obs.copies(inert))
    pair = _held_out_errors(inputs, targets * ~is_suspect, np.stack([masks[chosen], without]), is_held_out)
    is_needed = (pair[1] > _EQUAL * pair[0] + 0.02 * no_change)[~is_suspect].any()
    # Where much of the reward is unexplained, any column may be what these small networks have missed.
    is_needed |= pair[1, -1] > _UNEXPLAINED_REWARD * no_change[-1] > 0
    useless = [column for column in inert if not _explains_others(inputs, targets, column, inert, codec)]
    is_all_of_it = len(inert) >= (np.ptp(targets[:, :-1], axis=0) > 0).sum()
    return Verdict(lengths[chosen], gain, inert, [] if is_needed or is_all_of_it else useless)


def _held_out(n_steps: int) -> np.ndarray:
    """Single steps: whole stretches would test how well a network extrapolates, which the past always helps."""
    return np.arange(n_steps) % 4 == 3


def _standardized(values: np.ndarray) -> np.ndarray:
    centred = values - np.median(values, axis=0)
    spread = centred.std(axis=0)
    return (centred / np.where(spread > 0, spread, 1.0)).clip(-6, 6).astype(np.float32)


def _delays(inputs: np.ndarray, targets: np.ndarray, codec: Codec) -> tuple[np.ndarray, np.ndarray]:
    """
    For each target, the age of an action that clearly moves it more than the present one does, or else 0; and whether
    that action moves nothing as clearly at once. In a jointed body, past actions also stand in for unseen contacts.
    """
    history, n_actions = codec.obs.history, codec.action.size
    past = history.blocks(inputs[:, n_actions:])[..., history.n_read : -1].reshape(len(inputs), -1)
    table = np.column_stack([inputs[:, :n_actions], past, inputs[:, n_actions : n_actions + history.offset]])
    table = table.astype(np.float64) - table.mean(axis=0)
    inverse = np.linalg.inv(table.T @ table + np.eye(table.shape[1]))
    slopes = inverse @ table.T @ targets
    variance = ((targets - table @ slopes) ** 2).sum(axis=0) / max(len(table) - table.shape[1], 1)
    errors = np.sqrt(inverse.diagonal()[:, None] * variance).clip(min=1e-9)
    by_age = np.abs(slopes / errors)[: n_actions + past.shape[1]].reshape(history.length + 1, n_actions, -1)
    strongest, at_once = by_age.max(axis=1), by_age[0, :, :-1].max(axis=1, keepdims=True)
    delays = np.where(strongest.max(axis=0) > np.maximum(_SIGNIFICANT, 2 * strongest[0]), strongest.argmax(axis=0), 0)
    return delays, (delays > 0) & (by_age.max(axis=0) > at_once).any(axis=0)


def _own_residuals(obs: np.ndarray, changes: np.ndarray, n_read: int) -> np.ndarray:
    """What is left of each column's change after a line through its own value."""
    obs, changes = (part[:, :n_read] - part[:, :n_read].mean(axis=0) for part in (obs, changes))
    return changes - obs * (obs * changes).sum(axis=0) / (obs**2).sum(axis=0).clip(min=1e-9)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between the columns of two tables, in standard errors."""
    first, second = ((part - part.mean(axis=0)) / part.std(axis=0).clip(min=1e-9) for part in (first, second))
    return np.abs(first.T @ second) / np.sqrt(len(first))


def _unexplained(inputs: np.ndarray, targets: np.ndarray, codec: Codec) -> list[int]:
    """The columns that move in most steps, and whose change has no sign of depending on any other input."""
    obs, n_actions = codec.obs, codec.action.size
    residuals = _own_residuals(inputs[:, n_actions:], targets, obs.n_read)
    evidence = np.maximum(_correlations(residuals, inputs), _correlations(np.abs(residuals), np.abs(inputs)))
    for column in range(obs.n_read):
        evidence[column, n_actions + np.array(obs.copies([column]))] = 0.0
    moves = np.median(np.abs(targets[:, : obs.n_read]), axis=0) > 0.1
    return np.flatnonzero(moves & obs.is_dynamic[: obs.n_read] & (evidence.max(axis=1) < _SIGNIFICANT)).tolist()


def _explains_others(inputs: np.ndarray, targets: np.ndarray, column: int, inert: list[int], codec: Codec) -> bool:
    others, values = np.delete(targets, inert, axis=1), inputs[:, [codec.action.size + column]]
    return bool(_correlations(others, np.column_stack([values, np.abs(values)])).max() > _SIGNIFICANT)


def _held_out_errors(inputs: np.ndarray, targets: np.ndarray, masks: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """For each of the input ``masks``, the mean absolute error in each target."""
    table, wanted, seen = th.as_tensor(inputs), th.as_tensor(targets), th.as_tensor(masks).float()[:, None]
    net = StackedMlp(len(masks), [table.shape[1], *_HIDDEN_WIDTHS, wanted.shape[1]])
    # Each is scaled for the inputs that it sees. Else one with no history would start almost linear, and look worse.
    net.weights[0].mul_(seen * (table.shape[1] / seen.sum(dim=2, keepdim=True)).sqrt())

    def loss_on(rows: th.Tensor) -> th.Tensor:
        misses = th.nn.functional.smooth_l1_loss(
            net(take(table, rows) * seen), take(wanted, rows), reduction="sum", beta=0.1
        )
        return misses / _BATCH_SIZE + _INPUT_COST * net.input_norms().sum()

    batches = draw_batches(th.as_tensor(~is_held_out), _GRADIENT_STEPS, (len(masks), _BATCH_SIZE))
    minimize(net, map(loss_on, batches), _GRADIENT_STEPS, _LEARNING_RATE)
    return (net(table[is_held_out] * seen) - wanted[is_held_out]).abs().mean(dim=1).numpy()
