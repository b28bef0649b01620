"""The buffer that a model adds to and samples from."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from ... import BatchSampler, CircularTraces, MultiStepSampler, NStepBatchSampler, Trace
from ..._util import checks
from ..._util.trees import leaves, map_leaves, part_at
from ...errors import NotEnoughData, SchemaError, warn
from ...traces.backstage import store_of, writer_of
from .._stacks import as_frames, frame_of, is_done, join

Ints = NDArray[np.int64]

_ADOPT = "trajectories.integrations.sb3.adopt"
_REBUILT = {
    *("_traces", "_whole", "_frame", "_slots", "_shapes", "_no_timeouts"),
    *("_settings", "_sampler", "_rewards", "_powers"),
}


class ReplayBuffer(buffers.ReplayBuffer):
    """Give it to DQN, SAC, TD3 or DDPG with `adopt`, or as their `replay_buffer_class`.

    It stands in for SB3's plain, dict and n-step buffers, and like them draws from numpy's global
    random state. Observations are stored once, whatever `optimize_memory_usage` is.

    SB3's arrays `observations`, `next_observations`, `actions`, `rewards`, `dones` and `timeouts`
    are read-only copies, made anew at each access. In them and in `_get_samples`, the few rows of a
    full buffer whose steps have gone repeat newer ones. The steps themselves are in `traces`.

    An `obs` that is not the last `next_obs` cuts the episode, and n-step returns stop there. That
    gives a warning, except at the reset of a second `learn()`. If most transitions are unrelated,
    the buffer doubles its rows to keep them all.

    Saving, loading and adopting briefly hold further copies of the steps.

    Args:
        handle_timeout_termination: whether a step that hit a time limit bootstraps.
        n_steps: the most rewards that a return sums. 1 gives way to the model's `n_steps`, and any
            other number that is not the model's is refused when it trains.
        gamma: the discount factor, which `n_steps` above 1 needs. A model's own takes its place.
        stack: the `n_stack` of a `VecFrameStack`, to store each frame once.
        compressed: True compresses the observations. It also takes what `CircularTraces` does.
    """

    stack: int | None = None
    compressed: Any = ()
    _settings: tuple[Any, ...] = ()  # those that the samplers were built for
    _told_of_cuts = False
    _last: Any = None  # with `stack`, the newest `next_obs` and `done`

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        stack: int | None = None,
        compressed: bool | str | Iterable[Any] = False,
    ) -> None:
        rows = max(checks.integer("buffer_size", buffer_size) // n_envs, 1)
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = checks.integer("n_steps", n_steps), gamma
        self.stack = None if stack is None else checks.integer("stack", stack)
        if isinstance(compressed, bool):
            compressed = ["state"] if compressed else []
        self.compressed = checks.paths("compressed", compressed)
        if (model := _calling_model("_setup_model")) is not None:
            self.n_steps = self.n_steps if self.n_steps > 1 else model.n_steps
            self.gamma = model.gamma
        self._build_samplers(1)  # which checks the settings now

        whole = observation_of(self)
        schema = {
            "state": frame_of(whole, self.stack) if self.stack else whole,
            "action": Trace(self.action_dim, self._maybe_cast_dtype(action_space.dtype)),
            "reward": Trace(),
        }
        self.traces = _empty(self, schema, (rows + (self.stack or 1) - 1) * n_envs)

    @property
    def traces(self) -> CircularTraces:
        """The steps. With `stack`, a state is one frame."""
        return self._traces

    @traces.setter
    def traces(self, traces: CircularTraces) -> None:
        if traces.device is not None:
            raise ValueError("SB3 reads arrays on the host, so its traces take no device=.")
        # SB3's environments have no reset steps, and `_note_cut` knows which cuts to report.
        store_of(traces).trust_boundaries()
        self._traces, self._whole = traces, observation_of(self)
        self._frame = (traces.schema or {}).get("state")
        self._slots: Ints | None = None  # the key in each of SB3's places, once somebody asks
        shape, lead = map_leaves(lambda x: (self.n_envs, *x.shape), self._whole), (self.n_envs,)
        self._shapes = {"state": shape, "next_state": shape, "reward": lead, "terminated": lead}
        self._no_timeouts = np.zeros(lead, bool)

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Store one step of each environment."""
        count, done = self.n_envs, np.asarray(done)
        if done.size != count:
            raise SchemaError(
                f"this replay buffer has n_envs={count}, but got a step of {done.size} "
                f"environments. After load_replay_buffer, call {_ADOPT}(model) to deal its "
                "episodes to the model's."
            )
        step = {
            "state": obs,
            "next_state": next_obs,
            "action": np.asarray(action).reshape(count, self.action_dim),
            "reward": reward,
            "terminated": done,
            "truncated": self._no_timeouts,
        }
        for name, shape in self._shapes.items():
            if getattr(step[name], "shape", None) != shape:
                step[name] = _fit(step[name], shape, name)
        if self.handle_timeout_termination:
            timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
            if any(timeouts):
                step["truncated"] = np.array(timeouts, bool)
                step["terminated"] = step["terminated"].astype(bool) & ~step["truncated"]
        if self.stack:
            cut = self._push_frames(step, self.stack)
        else:
            cut = writer_of(self._traces).add(step, where=None, priority=None, many=False)
        if self._slots is not None:
            self._slots[self.pos] = store_of(self._traces).newest_keys()
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True
        if cut:
            self._note_cut()

    def _push_frames(self, step: dict[str, Any], depth: int) -> bool:
        """Store the newest frames. Returns whether a stack did not follow the one before."""
        if self._last is None:
            fit_frames(self, step)
        frames, cuts = as_frames(step, self._last or self._last_stored(step), self._frame, depth)
        if cut := bool(np.count_nonzero(cuts)):
            trial = CircularTraces(self.n_envs, self._traces.schema, num_envs=self.n_envs)
            trial.push(**frames)  # a bad step must end no episode
            self._traces.end_episode(cuts)
        self._traces.push(**frames)
        self._last = map_leaves(np.copy, step["next_state"]), is_done(step)
        return cut

    def _last_stored(self, step: dict[str, Any]) -> tuple[Any, NDArray[np.bool_]]:
        """`_last`, from the traces. A stream with no open episode counts as done."""
        episodes, last = self._traces.episodes(), map_leaves(np.zeros_like, step["state"])
        streams = episodes.stream[episodes.open]
        keys = self._traces.advance(episodes.key, episodes.steps - 1)[episodes.open]
        stored = steps_at(self, keys)["next_state"]
        for path, rows in leaves(last):
            rows[streams] = part_at(stored, path)
        return last, ~np.isin(np.arange(self.n_envs), streams)

    def _note_cut(self) -> None:
        model = _calling_model("collect_rollouts")
        if model and model.num_timesteps - model._num_timesteps_at_start == model.n_envs:  # noqa: SLF001
            return  # each `learn()` begins with a reset
        traces, rows = self._traces, self.buffer_size
        nearly_full = 2 * (self.size() + 1) > rows
        capacity = (2 * rows + (self.stack or 1) - 1) * self.n_envs
        if nearly_full and (traces.capacity or 0) < capacity and 2 * traces.cuts >= len(traces):
            # Unrelated transitions take two rows each, as in SB3's own buffer.
            self.traces = resized(self, traces, capacity)
        if not self._told_of_cuts:
            self._told_of_cuts = True
            warn(
                "`obs` is not the `next_obs` of the step before, which was not done, so that "
                "episode was cut there. An n-step return stops at a cut, which takes a row of the "
                "buffer. Add each environment's steps in order, with `done` at every episode's end."
            )

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch in SB3's form, normalized by `env` if that is a `VecNormalize`."""
        if (model := _calling_model("train")) is not None:
            if self.n_steps not in (1, wanted := steps_wanted(model)):
                raise ValueError(
                    f"the model has n_steps={wanted}, but its replay buffer has {self.n_steps}. "
                    f"Call {_ADOPT}(model, n_steps=...) to give both the one that you mean."
                )
            self.n_steps, self.gamma = wanted, model.gamma
        self._build_samplers(batch_size)
        self._sampler.random_stream[0] = int(np.random.random() * 2**53)  # noqa: NPY002
        return self._as_samples(self._sampler.sample(self._traces), env)

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        """The steps in these rows of SB3's ring, each from a random environment."""
        rows = np.asarray(batch_inds)
        if not len(self._traces):
            raise NotEnoughData("no step is stored yet.")
        if not self.full and (empty := rows % self.buffer_size >= self.pos).any():
            raise IndexError(f"row {rows[empty][0]} is empty: the buffer has {self.pos} so far.")
        self._build_samplers(len(rows))
        envs = np.random.randint(0, self.n_envs, size=len(rows))  # noqa: NPY002
        return self._as_samples(self._sampler.gather(self._traces, self._keys(rows, envs)), env)

    def _as_samples(self, batch: Any, env: Any) -> Any:
        state, next_state, reward = batch.state, batch.next_state, batch.reward
        if self.stack:
            state, next_state = join(state, self._whole), join(next_state, self._whole)
        if env is not None:
            state, next_state = env.normalize_obs(state), env.normalize_obs(next_state)
            if self.n_steps == 1:
                reward = env.normalize_reward(reward)
            elif env.norm_reward:  # each reward is clipped before the sum
                windows = self._rewards.gather(self._traces, batch.key).reward
                padded, _ = windows.with_values(env.normalize_reward(windows.values)).padded()
                reward = padded @ self._powers[: padded.shape[1]]

        tensor = torch.from_numpy if self.device.type == "cpu" else self.to_torch
        kind: Any = ReplayBufferSamples
        if isinstance(state, dict):
            kind = DictReplayBufferSamples
            state, next_state = ({k: tensor(x[k]) for k in x} for x in (state, next_state))
        else:
            state, next_state = tensor(state), tensor(next_state)
        dones = tensor(batch.terminated.astype(np.float32)[:, None])
        # With None, SB3 discounts by the model's gamma.
        discounts = None if self.n_steps == 1 else tensor(self._powers[batch.steps][:, None])
        return kind(
            state, tensor(batch.action), next_state, dones, tensor(reward[:, None]), discounts
        )

    def _build_samplers(self, size: int) -> None:
        n, gamma = self.n_steps, self.gamma
        if self._settings == (size, n, gamma):
            return
        if n > 1 and gamma is None:
            raise ValueError(f"n_steps={n} needs the model's gamma too, such as gamma=0.99.")
        options: Any = {"batch_size": size, "stack": self.stack, "padding": "zero"}
        self._sampler = NStepBatchSampler(n=n, gamma=1 if gamma is None else gamma, **options)
        self._rewards = MultiStepSampler(n=n, batch_size=size, names="reward")
        self._powers = (self._sampler.gamma ** np.arange(n + 1)).astype(np.float32)
        self._settings = size, n, gamma

    def size(self) -> int:
        """The stored steps for each environment, on average."""
        return min(len(self._traces) // self.n_envs, self.buffer_size)

    def reset(self) -> None:
        """Forget every step."""
        super().reset()
        self._traces.clear()
        self._slots = self._last = None

    observations: Any = property(lambda self: self._array("state"))
    next_observations: Any = property(lambda self: self._array("next_state"))
    actions: Any = property(lambda self: self._array("action"))
    rewards: Any = property(lambda self: self._array("reward"))
    timeouts: Any = property(lambda self: _frozen(self._array("truncated").astype(np.float32)))

    @property
    def dones(self) -> Any:  # type: ignore[override]
        dones = (self._array("terminated") | self._array("truncated")).astype(np.float32)
        if _calling_model("_setup_learn") is None:
            return _frozen(dones)
        self._traces.end_episode()  # which SB3 means by setting the newest, before it resets
        return dones

    def _keys(self, rows: Ints, envs: Ints) -> Ints:
        """The steps in these places of SB3's ring. For one that has gone, a newer one stands in."""
        traces, size, pos = self._traces, self.buffer_size, self.pos
        if self._slots is None:
            self._slots = np.full((size, self.n_envs), -1)
            for env, keys in enumerate(keys_by_stream(traces, self.stack)):
                self._slots[np.arange(pos - len(keys), pos)[-size:], env] = keys[-size:]
        oldest = store_of(traces).oldest_keys(self.stack or 1)
        first = np.minimum(oldest, store_of(traces).newest_keys())
        ages, keys = (pos - 1 - rows) % size, self._slots[rows, envs]
        for _ in range(size.bit_length() + self.n_envs):
            gone: Any = (keys < 0) | (keys < first[envs])
            if not gone.any():
                break
            envs = np.where(gone & (ages == 0), (envs + 1) % self.n_envs, envs)  # it has no step
            ages = np.where(gone, ages // 2, ages)
            keys = self._slots[pos - 1 - ages, envs]
        return keys

    def _array(self, name: str) -> Any:
        """One trace as `[buffer_size, n_envs, …]`, with zeros in the rows that are not used yet."""
        used = (self.buffer_size if self.full else self.pos) if len(self._traces) else 0
        keys = self._keys(*np.divmod(np.arange(used * self.n_envs), self.n_envs))

        def spread(values: Any) -> Any:
            array = np.zeros((self.buffer_size * self.n_envs, *values.shape[1:]), values.dtype)
            array[: len(values)] = values
            return _frozen(array.reshape(self.buffer_size, self.n_envs, *values.shape[1:]))

        return map_leaves(spread, steps_at(self, keys, [name])[name])

    def __getstate__(self) -> dict[str, Any]:
        """SB3's attributes and the traces: a pickle names no inner class of ours."""
        kept = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return kept | {"traces": self._traces}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        traces = vars(self).pop("traces")
        if not isinstance(traces, CircularTraces):  # version 0.3 kept just their checkpoint
            traces = CircularTraces.__new__(CircularTraces)
            traces.__setstate__({"_checkpoint": state["traces"]})
        self.traces = traces


def steps_wanted(model: Any) -> int:
    """The `n_steps` that a model was given, in either of the two places."""
    return model.n_steps if model.n_steps > 1 else model.replay_buffer_kwargs.get("n_steps", 1)


def _calling_model(method: str) -> Any:
    """The model whose `method` has led to this call, or None.

    SB3 hands a buffer of another class neither `gamma` nor `n_steps`, and resets for a second
    `learn()` without a flag. The model is on the call stack, though.
    """
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self") if frame.f_code.co_name == method else None
        if isinstance(model, OffPolicyAlgorithm):
            return model
        frame = frame.f_back
    return None


def resized(buffer: ReplayBuffer, source: CircularTraces, capacity: int | None) -> CircularTraces:
    """Traces for `buffer`, with the steps of `source`."""
    traces = _empty(buffer, source.schema, capacity)
    traces.extend_from(source)
    return traces


def fit_frames(buffer: ReplayBuffer, steps: dict[str, Any]) -> None:
    """Let a buffer that is still empty take its stacks apart along the axis that `steps` show."""
    traces, schema = buffer.traces, buffer.traces.schema or {}
    if buffer.stack and not len(traces):
        frame = frame_of(observation_of(buffer), buffer.stack, steps)
        if frame != schema["state"]:
            buffer.traces = _empty(buffer, schema | {"state": frame}, traces.capacity)


def _empty(buffer: ReplayBuffer, schema: Any, capacity: int | None) -> CircularTraces:
    return CircularTraces(capacity, schema, num_envs=buffer.n_envs, compressed=buffer.compressed)


def observation_of(buffer: Any) -> Any:
    """The trace, or the dict of them, of a whole observation in any of SB3's buffers."""
    shape, space = buffer.obs_shape, buffer.observation_space
    if isinstance(shape, dict):
        return {key: Trace(shape[key], space[key].dtype) for key in shape}
    return Trace(shape, space.dtype)


def keys_by_stream(traces: CircularTraces, stack: int | None) -> list[Ints]:
    """For each stream, the keys of the steps that have their stacks, oldest first."""
    keys = BatchSampler(batch_size=1, stack=stack).eligible(traces)
    counts = np.bincount(traces.locate(keys).stream, minlength=traces.num_envs or 1)
    return np.split(keys, counts.cumsum()[:-1])


def steps_at(buffer: ReplayBuffer, keys: Ints, names: list[str] | None = None) -> dict[str, Any]:
    """The steps at `keys`, with observations as the model sees them."""
    sampler = BatchSampler(batch_size=1, stack=buffer.stack, padding="zero", names=names)
    steps = {name: x for name, x in sampler.gather(buffer.traces, keys).items() if name != "key"}
    if buffer.stack:
        for name in steps.keys() & {"state", "next_state"}:
            steps[name] = join(steps[name], observation_of(buffer))
    return steps


def _fit(value: Any, shape: Any, name: str) -> Any:
    """`value` in `shape`, from which it may differ only in axes of length 1."""
    if type(shape) is dict:
        return {key: _fit(value[key], shape[key], name) for key in shape}
    array = np.asarray(value)
    if array.shape == shape:
        return array
    if array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise SchemaError(f"trace {name!r} takes shape {shape}, but got shape {array.shape}.")
    return array.reshape(shape)


def _frozen(array: Any) -> Any:
    array.flags.writeable = False
    return array
