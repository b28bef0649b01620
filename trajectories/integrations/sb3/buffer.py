"""A replay buffer for Stable-Baselines3's off-policy algorithms. It needs the `sb3` extra."""

from typing import Any

import numpy as np
import torch

from .._util import checks
from .._util.extras import needs
from .._util.trees import map_leaves
from ..samplers.windows import MultiStepSampler, NStepBatchSampler
from ..traces import saving
from ..traces.circular import CircularTraces, store_of
from ..traces.prioritized import traces_over
from ..traces.schema import Trace

with needs("sb3"):
    from stable_baselines3.common import buffers
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

__all__ = ["ReplayBuffer"]

_TIMEOUT = "TimeLimit.truncated"
_REBUILT = ("dones", "_no_timeouts", "_shape", "_settings", "_sampler", "_rewards", "_powers")


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass this class as `replay_buffer_class` to DQN, SAC, TD3 or DDPG.

    It stands in for SB3's plain, dict and n-step buffers, and like them draws from numpy's global
    random state, which the model's `seed` sets. The arguments below go in `replay_buffer_kwargs`;
    the model passes the others. Observations are stored once, whatever `optimize_memory_usage` is.

    Args:
        handle_timeout_termination: whether a step that hit a time limit bootstraps.
        n_steps: the most rewards that a return sums.
        gamma: the model's discount factor, which `n_steps` above 1 needs.

    Attributes:
        traces: the steps. There are no arrays `observations`, `actions` and so on.
    """

    _settings: tuple[Any, ...] = ()  # those that the samplers were built for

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
    ) -> None:
        rows = max(checks.integer("buffer_size", buffer_size) // n_envs, 1)
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = checks.integer("n_steps", n_steps), gamma
        self._build_samplers(1)  # which checks the settings now

        shape: Any = self.obs_shape
        schema = {
            "state": {key: Trace(shape[key], observation_space[key].dtype) for key in shape}
            if isinstance(shape, dict)
            else Trace(shape, observation_space.dtype),
            "action": Trace(self.action_dim, self._maybe_cast_dtype(action_space.dtype)),
            "reward": Trace(),
        }
        self._adopt(CircularTraces(rows * n_envs, schema, num_envs=n_envs))

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Store one step of each environment."""
        shape, each, truncated = self._shape, self._no_timeouts.shape, self._no_timeouts
        terminated = _fit(done, each)
        if self.handle_timeout_termination:
            for info in infos:
                if info.get(_TIMEOUT):
                    truncated = np.array([info.get(_TIMEOUT, False) for info in infos], bool)
                    terminated = terminated > truncated
                    break
        self.traces.push(
            state=_fit(obs, shape),
            next_state=_fit(next_obs, shape),
            action=np.asarray(action).reshape(self.n_envs, self.action_dim),
            reward=_fit(reward, each),
            terminated=terminated,
            truncated=truncated,
        )
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch in SB3's form, normalized by `env` if that is a `VecNormalize`."""
        if self._settings != (batch_size, self.n_steps, self.gamma):
            self._build_samplers(batch_size)
        self._sampler.random_stream[0] = int(np.random.random() * 2**53)  # noqa: NPY002
        batch = self._sampler.sample(self.traces)
        state, next_state, reward = batch.state, batch.next_state, batch.reward
        if env is not None:
            state, next_state = env.normalize_obs(state), env.normalize_obs(next_state)
            if self.n_steps == 1:
                reward = env.normalize_reward(reward)
            elif env.norm_reward:  # each reward is clipped before the sum
                windows = self._rewards.gather(self.traces, batch.key).reward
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

    def size(self) -> int:
        """The stored steps for each environment, on average."""
        return len(self.traces) // self.n_envs

    def reset(self) -> None:
        """Forget every step."""
        super().reset()
        self.traces.clear()

    def __getstate__(self) -> dict[str, Any]:
        """SB3's attributes and a checkpoint: a pickle names nothing of ours but this class."""
        kept = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return kept | {"traces": saving.dumps(store_of(self.traces))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(traces_over(saving.loads(state["traces"], "replay buffer")))

    def _adopt(self, traces: CircularTraces) -> None:
        # Each `learn()` resets without a flag, and SB3's environments have no reset steps.
        store_of(traces).warned.update(("cut", "reset"))
        self.traces, self._no_timeouts = traces, np.zeros(self.n_envs, bool)
        self._shape = map_leaves(lambda x: (self.n_envs, *x.shape), (traces.schema or {})["state"])
        if self.optimize_memory_usage:
            self.dones = _Ending(traces)  # type: ignore[assignment]

    def _build_samplers(self, size: int) -> None:
        n, gamma = self.n_steps, self.gamma
        if n > 1 and gamma is None:
            raise ValueError(
                f"n_steps={n} needs the model's gamma too, such as "
                f'replay_buffer_kwargs={{"n_steps": {n}, "gamma": 0.99}}.'
            )
        self._sampler = NStepBatchSampler(n=n, gamma=1 if gamma is None else gamma, batch_size=size)
        self._rewards = MultiStepSampler(n=n, batch_size=size, names="reward")
        self._powers = (self._sampler.gamma ** np.arange(n + 1)).astype(np.float32)
        self._settings = size, n, gamma


class _Ending:
    """With `optimize_memory_usage`, SB3 sets `dones[newest] = True` before it resets."""

    def __init__(self, traces: CircularTraces) -> None:
        self._traces = traces

    def __setitem__(self, row: int, value: bool) -> None:
        self._traces.end_episode()


def _fit(value: Any, shape: Any) -> Any:
    """`value` in `shape` if only axes of length 1 differ. The traces refuse the rest."""
    if type(shape) is dict:
        return {key: _fit(value[key], shape[key]) for key in shape}
    array = np.asarray(value)
    if array.shape != shape and array.squeeze().shape == tuple(n for n in shape if n != 1):
        return array.reshape(shape)
    return array
