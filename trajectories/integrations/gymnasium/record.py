"""The wrapper that pushes every real step."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from ..._util.arrays import as_numpy
from ..._util.trees import leaves, map_leaves
from ...errors import warn
from ...trajectory import Trajectory
from . import autoreset
from .recorder import Into, Recorder
from .spaces import differs
from .transformed import check_not_twice

Outcome = tuple[Any, Any, Any, Any, Any]

_NO_STATE = "call reset() on the Record before step(): it has not seen the state to step from."


class Record:
    """Wraps a plain or a vector environment, and pushes every real step that it takes.

    A step has `state`, `action`, `reward`, `next_state` and the two flags, with the shapes and
    dtypes of the spaces unless the traces have a schema already. Reset steps are left out, an
    episode ends on its true last observation in every autoreset mode, and a manual reset cuts the
    episodes that it interrupts. The result is a `gymnasium.Wrapper` or a `VectorWrapper`, as `env`
    needs. Make it the outermost, so that it stores what the agent sees. Only a `Transformed` with
    the trajectory's own transform goes outside it.

    Args:
        env: its spaces are Box, Discrete, MultiDiscrete, MultiBinary, or Dicts and Tuples of them.
        into: traces, a trajectory or a Ray `Client`, with the `num_envs` of a vector environment.
        stacked: observations are stacks of frames along their first axis, oldest first. Only the
            newest frame is stored, and a sampler's `stack=` restores the rest.
    """

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> "Record":
        if cls is Record:
            return object.__new__(RecordVector if isinstance(env, VectorEnv) else RecordPlain)
        return object.__new__(cls)

    def __init__(self, env: Any, into: Into, *, stacked: bool = False) -> None:
        if not isinstance(env, gym.Env | VectorEnv):
            raise TypeError(f"env must be a Gymnasium Env or VectorEnv, but got {env!r}.")
        if isinstance(into, Trajectory) and into.transform is not None:
            check_not_twice(env, into.transform)
        super().__init__(env)  # type: ignore[call-arg]
        # What the agent was last shown. It is None whenever that is unknown, as after an error.
        self._state: Any = None
        self._set_up(into, stacked)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Reset as the environment does. Recording begins here, so call it before any step."""
        return self._reset(seed, options)

    def step(self, action: Any, **extras: Any) -> Outcome:
        """Step as the environment does, and push the step.

        Args:
            action: passed on as it is.
            **extras: further traces of this step, such as `log_prob=`, and `priority=`. For a
                vector environment each has the environments on axis 0.
        """
        if self._state is None:
            raise ResetNeeded(_NO_STATE)
        return self._step(action, extras)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the subclasses' methods and Gymnasium's


class RecordPlain(Record, gym.Wrapper[Any, Any, Any, Any]):
    """`Record` of one environment."""

    def _set_up(self, into: Into, stacked: bool) -> None:
        self._recorder = Recorder(into, self.observation_space, self.action_space, None, stacked)
        self._resets_itself = autoreset.resets_itself(self.env)
        self._ended = False

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, Any]:
        self._state = None
        self._recorder.into.end_episode()
        observation, info = self.env.reset(seed=seed, options=options)
        state = self._recorder.observe(observation)
        self._recorder.begin(state, None)
        self._state, self._ended = state, False
        return observation, info

    def _step(self, action: Any, extras: dict[str, Any]) -> Outcome:
        if self._ended and not self._resets_itself:
            raise ResetNeeded("the episode has ended. Call reset() before the next step().")
        recorder = self._recorder
        step = recorder.prepare(action, extras, None)
        outcome = observation, reward, terminated, truncated, _ = self.env.step(action)
        state, self._state = self._state, None
        shown = recorder.observe(observation)
        if self._ended:
            recorder.begin(shown, None)
        else:
            step.update(reward=reward, terminated=terminated, truncated=truncated)
            recorder.push(state, shown, None, step)
        self._state, self._ended = shown, bool(terminated or truncated)
        return outcome


class RecordVector(Record, VectorWrapper[Any, Any, Any, Any, Any]):  # type: ignore[misc]
    """`Record` of a vector environment."""

    def _set_up(self, into: Into, stacked: bool) -> None:
        self._mode = autoreset.mode_of(self.env)
        self._atari = autoreset.AtariWatch(self.env)
        spaces = self.single_observation_space, self.single_action_space
        self._recorder = Recorder(into, *spaces, self.num_envs, stacked)
        # The streams that show an episode's last observation, and have not been reset since.
        self._ended: NDArray[np.bool_] = np.zeros(self.num_envs, bool)
        # The streams whose next step may or may not be a reset step.
        self._doubtful = self._ended.copy()
        self._check_reuse = isinstance(self.env.unwrapped, AsyncVectorEnv)

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, Any]:
        recorder = self._recorder
        mask = (options or {}).get("reset_mask")  # first, because the environment may pop it
        if self._state is None and mask is not None and not as_numpy(mask).all():
            raise ResetNeeded("reset every environment before you reset some with reset_mask.")
        observation, info = self.env.reset(seed=seed, options=options)
        before, self._state = self._state, None
        state = recorder.observe(observation)
        self._atari.see(info)

        asked = fresh = np.ones(self.num_envs, bool)
        if mask is not None and before is not None:
            # Some environments, such as CartPole's own vector one, reset all despite the mask.
            asked = _flags(mask)
            fresh = asked | differs(before, state, recorder.lead)
        if self._mode is AutoresetMode.NEXT_STEP:
            certain = asked & (not autoreset.may_reset_twice(self.env))
            self._doubtful = (self._doubtful | (self._ended & fresh)) & ~certain
        self._ended = self._ended & ~fresh
        recorder.into.end_episode(fresh)
        recorder.begin(state, fresh)
        self._state = state
        return observation, info

    def _step(self, action: Any, extras: dict[str, Any]) -> Outcome:
        recorder, same_step = self._recorder, self._mode is AutoresetMode.SAME_STEP
        if self._mode is AutoresetMode.DISABLED and self._ended.any():
            raise ResetNeeded(
                f"environments {np.flatnonzero(self._ended).tolist()} have ended, and autoreset is "
                "disabled. Call reset(options={'reset_mask': ended}) before the next step()."
            )
        real = ~self._ended
        step = recorder.prepare(action, extras, real)
        if same_step:
            with autoreset.keeping_final_observations(self.env):
                outcome = self.env.step(action)
        else:
            outcome = self.env.step(action)
        observation, reward, terminated, truncated, info = outcome
        state, self._state = self._state, None
        next_state = shown = recorder.observe(observation)
        ended = _flags(terminated) | _flags(truncated)
        if self._doubtful.any():
            real &= ~self._doubtful | ended | as_numpy(reward).reshape(self.num_envs, -1).any(1)
            self._doubtful[:] = False
        begun = ended if same_step else ~real
        self._ended = ended & ~begun
        self._atari.see(info, begun)
        if same_step and ended.any():
            next_state = self._with_finals(shown, ended, info)
        step.update(reward=reward, terminated=terminated, truncated=truncated)
        recorder.push(state, next_state, real, step)
        if begun.any():
            recorder.begin(shown, begun)
        self._state = shown
        return outcome

    def _with_finals(self, shown: Any, ended: NDArray[np.bool_], info: Any) -> Any:
        """`shown`, with each ended episode's last observation in place of the next one's first."""
        result = map_leaves(np.copy, shown)
        for stream in np.flatnonzero(ended).tolist():
            final = self._recorder.observe(autoreset.final_observation(info, stream), ())
            for (_, rows), (_, row) in zip(leaves(result), leaves(final), strict=True):
                rows[stream] = row
        if self._check_reuse:  # once is enough: a reused array shows at the end of every episode
            self._check_reuse = False
            arrays = tuple(
                tuple(x for _, x in leaves(tree) if x.ndim > 1) for tree in (result, shown)
            )
            if arrays[0] and not differs(arrays[0], arrays[1], self._recorder.lead).any():
                warn(
                    "info['final_obs'] equals the next episode's first observation. If the "
                    "environment reuses one array, AsyncVectorEnv's same-step autoreset overwrites "
                    "it before Record can see it. Return copies, or use next-step autoreset."
                )
        return result


def _flags(value: Any) -> NDArray[np.bool_]:
    return as_numpy(value).astype(bool)
