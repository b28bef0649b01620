"""Moving a model's steps into our buffer."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ... import CircularTraces, SchemaError
from ..._util.arrays import differs
from ..._util.trees import indexed, leaves
from ...traces import backstage
from .buffer import ReplayBuffer, fit_stacks, resized, steps_wanted
from .layout import VecStacks, keys_by_stream, observation_of, stacks_of, steps_at

_PIECE_BYTES = 1 << 24
_CARRIED = ("handle_timeout_termination", "stack", "compressed")

Piece = dict[str, Any]  # steps of one environment, in order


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
        | {"n_steps": steps_wanted(model)}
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
    ours = isinstance(old, ReplayBuffer)
    length = max(_PIECE_BYTES // sum(x.nbytes for _, x in leaves(observation_of(old))), 1)
    pieces = _our_pieces if ours else _pieces
    stacks = stacks_of(new)
    if stacks and (first := next(pieces(old, 0, length), None)):
        stacks = fit_stacks(new, first["state"], first["next_state"])
    rows = old.traces.capacity if ours else old.buffer_size * old.n_envs
    options: Any = {"num_envs": old.n_envs, "compressed": new.compressed}
    traces = CircularTraces(2 * rows, new.traces.schema, **options)
    backstage.trust_boundaries(traces)  # each learn() began with a reset
    for env in range(old.n_envs):
        stream, last = traces.stream(env), None
        for piece in pieces(old, env, length):
            if stacks is None:
                stream.extend(**piece)
            else:
                _extend_with_frames(stream, stacks, piece, last)
                last = indexed(piece, slice(-1, None))
    return traces


def _extend_with_frames(stream: Any, stacks: VecStacks, piece: Piece, last: Piece | None) -> None:
    """Store the newest frames of `piece`, which comes after the step `last`."""
    stacks.check_steps(piece["state"], piece["next_state"], _done(piece))
    cuts = np.zeros(len(piece["reward"]), bool)
    pairs = [(indexed(piece, slice(-1)), slice(1, None))]
    if last is not None:
        pairs.append((last, slice(1)))
    for before, rows in pairs:
        states = indexed(piece["state"], rows)
        cuts[rows] = differs(before["next_state"], states)
        stacks.check_firsts(states, _done(before) | cuts[rows])
    piece = piece | {name: stacks.newest(piece[name]) for name in ("state", "next_state")}
    for low, high in itertools.pairwise(sorted({0, *np.flatnonzero(cuts), len(cuts)})):
        if cuts[low]:
            stream.end_episode()
        stream.extend(**indexed(piece, slice(low, high)))


def _done(piece: Any) -> Any:
    return piece["terminated"] | piece["truncated"]


def _our_pieces(old: ReplayBuffer, env: int, length: int) -> Iterator[Piece]:
    keys = keys_by_stream(old.traces, old.stack)[env]
    for low in range(0, len(keys), length):
        yield steps_at(old, keys[low : low + length])


def _pieces(old: Any, env: int, length: int) -> Iterator[Piece]:
    """The steps in one of SB3's own buffers, oldest first."""
    shared = old.optimize_memory_usage  # the next row has the next observation
    order = np.arange(old.pos)
    if old.full:
        order = np.arange(old.pos + shared, old.pos + old.buffer_size) % old.buffer_size
    for low in range(0, len(order), length):
        rows = order[low : low + length]
        truncated = old.timeouts[rows, env] != 0
        afters = old.observations if shared else old.next_observations
        yield {
            "state": indexed(old.observations, (rows, env)),
            "next_state": indexed(afters, ((rows + shared) % old.buffer_size, env)),
            "action": old.actions[rows, env],
            "reward": old.rewards[rows, env],
            "terminated": (old.dones[rows, env] != 0) & ~truncated,
            "truncated": truncated,
        }
