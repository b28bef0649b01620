"""A replay buffer for Stable-Baselines3's off-policy algorithms. It needs the `sb3` extra."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import CircularTraces, SchemaError
from ..._util.extras import needs
from ..._util.trees import indexed, leaves, part_at, walk
from ...traces.backstage import store_of
from .._stacks import as_frames, is_done

with needs("sb3"):
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

    from . import buffer
    from .buffer import ReplayBuffer, keys_by_stream, observation_of, resized

ReplayBuffer.__module__ = __name__  # which saved models and buffers name

__all__ = ["ReplayBuffer", "adopt"]

_PIECE_BYTES = 1 << 24
_CARRIED = ("handle_timeout_termination", "stack", "compressed")


def adopt(model: OffPolicyAlgorithm, **keywords: Any) -> ReplayBuffer:
    """Replace whatever replay buffer `model` has by a `ReplayBuffer` with the same steps.

    The new one has the model's `gamma`, `n_steps` and `n_envs`. Call this on a new model, and
    again after `load_replay_buffer`. With another `n_envs`, whole episodes are dealt out. Unless
    you give a `buffer_size`, the buffer is made large enough for every step. After an error the
    model is as it was. With `stack`, the first stacks of a half-overwritten episode get zeros for
    their oldest frames.

    Args:
        model: a DQN, SAC, TD3 or DDPG. Once saved, it loads with this kind of buffer.
        **keywords: for `ReplayBuffer`, such as `n_steps`, `stack` and `compressed`. By default,
            those that the model or its buffer had.

    Returns:
        The new `model.replay_buffer`.
    """
    if not isinstance(model, OffPolicyAlgorithm):
        raise TypeError(f"model must be off-policy, such as DQN or SAC, but got {model!r}.")
    old: Any = model.replay_buffer
    if isinstance(old, HerReplayBuffer):
        raise TypeError("adopt cannot replace a HerReplayBuffer: goals would not be relabelled.")
    if (gamma := keywords.pop("gamma", model.gamma)) != model.gamma:
        raise ValueError(f"gamma must be the model's {model.gamma}, but got {gamma}. Leave it out.")
    size = asked = keywords.pop("buffer_size", None)
    if asked is None:
        size = max(model.buffer_size, 0 if old is None else old.buffer_size * old.n_envs)
    given = model.replay_buffer_kwargs
    keywords = (
        {name: getattr(old, name) for name in _CARRIED if hasattr(old, name)}
        | {name: given[name] for name in _CARRIED if name in given}
        | {"n_steps": buffer.steps_wanted(model)}
        | keywords
    )
    arguments = size, model.observation_space, model.action_space, model.device, model.n_envs
    new = ReplayBuffer(*arguments, model.optimize_memory_usage, gamma=gamma, **keywords)
    if old is not None:
        _fill(new, old, keep_all=asked is None)

    model.replay_buffer, model.replay_buffer_class = new, ReplayBuffer
    model.replay_buffer_kwargs, model.buffer_size = keywords, size
    model.n_steps = new.n_steps if model.n_steps > 1 else 1
    return new


def _fill(new: ReplayBuffer, old: Any, keep_all: bool) -> None:
    forms = [(observation_of(each), each.action_dim) for each in (new, old)]
    if forms[0] != forms[1]:
        raise SchemaError(
            f"the model's observations and action size are {forms[0]}, but its replay buffer has "
            f"{forms[1]}."
        )
    ours = isinstance(old, ReplayBuffer) and old.stack == new.stack
    source = old.traces if ours else _as_traces(old, new)
    if len(source) == 0:
        return
    settings = "n_envs", "buffer_size", "compressed"
    if ours and all(getattr(old, name) == getattr(new, name) for name in settings):
        new.traces, new.pos, new.full = source, old.pos, old.full
        return

    if old.n_envs != new.n_envs:  # deal the episodes first, to see how many rows they take
        source = resized(new, source, None)
    capacity: Any = new.traces.capacity
    if keep_all:
        episodes = source.episodes()
        rows = np.bincount(episodes.stream, episodes.steps + 1).max()
        capacity = max(capacity, (int(rows) - 1) * new.n_envs)
    new.traces = resized(new, source, capacity)

    steps = max(map(len, keys_by_stream(new.traces, None)))
    new.pos, new.full = steps % new.buffer_size, steps >= new.buffer_size
    if (old.n_envs, old.buffer_size) == (new.n_envs, new.buffer_size):
        new.pos, new.full = old.pos, old.full


def _as_traces(old: Any, new: ReplayBuffer) -> CircularTraces:
    """The steps of `old`, with its environments, in the form that `new` stores."""
    if new.stack and (first := next(_pieces(old, 0), None)):
        buffer.fit_frames(new, first)
    schema: Any = new.traces.schema
    rows = old.traces.capacity if hasattr(old, "traces") else old.buffer_size * old.n_envs
    traces = CircularTraces(2 * rows, schema, num_envs=old.n_envs, compressed=new.compressed)
    store_of(traces).trust_boundaries()  # each learn() began with a reset
    for env in range(old.n_envs):
        stream, last = traces.stream(env), None
        for steps in _pieces(old, env):
            if not new.stack:
                stream.extend(**steps)
                continue
            # The oldest step may be in mid-episode, so it counts as following on.
            last = last or (indexed(steps["state"], slice(1)), np.zeros(1, bool))
            ends = _concatenate(last, (steps["next_state"], is_done(steps)))
            frames, cuts = as_frames(steps, indexed(ends, slice(-1)), schema["state"], new.stack)
            last = indexed(ends, slice(-1, None))
            for low, high in itertools.pairwise(sorted({0, *np.flatnonzero(cuts), len(cuts)})):
                if cuts[low]:
                    stream.end_episode()
                stream.extend(**indexed(frames, slice(low, high)))
    return traces


def _concatenate(one: Any, other: Any) -> Any:
    return walk(lambda path, array: np.concatenate([array, part_at(other, path)]), one)


def _pieces(old: Any, env: int) -> Iterator[dict[str, Any]]:
    """The steps of one environment in any buffer, oldest first, a few megabytes at a time."""
    length = max(_PIECE_BYTES // sum(x.nbytes for _, x in leaves(observation_of(old))), 1)
    if isinstance(old, ReplayBuffer):
        keys = keys_by_stream(old.traces, old.stack)[env]
        for low in range(0, len(keys), length):
            yield buffer.steps_at(old, keys[low : low + length])
        return
    shared = old.optimize_memory_usage  # the next row has the next observation
    afters = old.observations if shared else old.next_observations
    order = np.arange(old.pos + shared - old.buffer_size if old.full else 0, old.pos)
    for low in range(0, len(order), length):
        rows = order[low : low + length]
        truncated = old.timeouts[rows, env] != 0
        yield {
            "state": indexed(old.observations, (rows, env)),
            "next_state": indexed(afters, (rows + shared, env)),
            "action": old.actions[rows, env],
            "reward": old.rewards[rows, env],
            "terminated": (old.dones[rows, env] != 0) & ~truncated,
            "truncated": truncated,
        }
