"""Steps that the agent did not take itself: arrays from the user, and saved replay buffers."""

import hashlib
import io
import pathlib
import pickle
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl

from sb3_pcmlp.core.codec import Codec
from sb3_pcmlp.data import replay, transitions
from sb3_pcmlp.data.replay import RawSteps
from sb3_pcmlp.data.transitions import Transitions


def checked_inputs(codec: Codec, obs: Any, action: Any) -> tuple[np.ndarray, np.ndarray]:
    """A batch of observations and actions in env form, as flat rows and action vectors."""
    rows, vectors = codec.obs.encode(obs), codec.action.to_vector(th.as_tensor(codec.action.from_env(action))).numpy()
    if len(rows) != len(vectors):
        raise ValueError(f"Got {len(rows)} observations and {len(vectors)} actions. Pass one action for each.")
    refuse_non_finite({"obs": rows, "action": vectors})
    return rows, vectors


def checked_steps(
    codec: Codec, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any
) -> RawSteps:
    """The arguments of ``add_transitions`` in the form that replay holds."""
    columns = {"reward": np.asarray(reward), "terminated": np.asarray(terminated), "truncated": np.asarray(truncated)}
    flat = {"obs": codec.obs.encode(obs), "next_obs": codec.obs.encode(next_obs), "action": np.asarray(action)}
    policy_action = codec.action.from_env(action)
    lengths = {name: len(rows) for name, rows in flat.items()}
    shapes = {name: column.shape for name, column in columns.items()}
    n_steps = lengths["obs"]
    if n_steps == 0 or set(lengths.values()) != {n_steps} or set(shapes.values()) != {(n_steps,)}:
        raise ValueError(
            f"Logged data needs the same number B > 0 of steps in every argument, with rewards and flags of shape "
            f"(B,). Got lengths {lengths} and shapes {shapes}."
        )
    for name in ("terminated", "truncated"):
        if not np.isin(columns[name], (0, 1)).all():
            raise ValueError(f"`{name}` must hold only True and False. Check the order of the arguments.")
    refuse_non_finite(flat | {"reward": columns["reward"].astype(np.float32)})
    ends, timeouts = columns["terminated"].astype(bool), columns["truncated"].astype(bool)
    obs, next_obs = codec.obs.decode(flat["obs"]), codec.obs.decode(flat["next_obs"])
    return RawSteps(obs, policy_action, columns["reward"], next_obs, ends | timeouts, timeouts & ~ends)


def refuse_non_finite(fields: dict[str, np.ndarray]) -> None:
    if found := transitions.first_non_finite(fields):
        raise ValueError(f"`{found[0]}` is NaN or infinite in row {found[1]}. Remove or repair that row.")


def read_buffer(path: str | pathlib.Path | io.BufferedIOBase, codec: Codec) -> ReplayBuffer:
    """Unpickle a replay buffer, and check that it belongs to the same spaces."""
    try:
        buffer = load_from_pkl(path)
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise ValueError(f"{path} is damaged or not a replay buffer ({error}). Load another copy of it.") from error
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}. Load a file that `save_replay_buffer` wrote.")
    shapes = [
        {key: f.shape for key, f in c.obs.fields.items()}
        for c in (codec, Codec(buffer.observation_space, buffer.action_space))
    ]
    # VecNormalize may widen the bounds of observations, but those of actions give the stored values their meaning.
    if shapes[0] != shapes[1] or buffer.action_space != codec.action.space:
        raise ValueError(
            f"The buffer holds steps of {buffer.observation_space} and {buffer.action_space}, but the agent has "
            f"{codec.obs.space} and {codec.action.space}. Load a buffer from the same env."
        )
    return buffer


def origin(buffer: ReplayBuffer) -> tuple[str, int]:
    """Who filled a buffer, and how many steps they had seen by then. A stranger's is known by its content."""
    if hasattr(buffer, "pcmlp_origin"):
        return buffer.pcmlp_origin
    return hashlib.sha256(buffer.actions.tobytes() + buffer.rewards.tobytes()).hexdigest(), replay.count(buffer)


def newest_steps(buffer: ReplayBuffer, codec: Codec, n_steps: int) -> Transitions:
    n_rows = min(buffer.size(), -(-n_steps // buffer.n_envs))
    steps = replay.read(buffer, codec, np.arange(buffer.size() - n_rows, buffer.size()))
    refuse_non_finite({name: getattr(steps, name) for name in ("obs", "action", "reward", "next_obs")})
    return steps
