"""The wrapper that pushes every real step."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper

from ..._util.arrays import as_numpy, differs
from ..._util.devices import download, is_ordinary
from ..._util.trees import leaves
from ...errors import warn
from . import autoreset
from .autoreset import Flags, as_flags, layers
from .recorder import Recorder, filled_from

_SAME_STEP = AutoresetMode.SAME_STEP
_NO_FINAL = (
    "info has no 'final_obs'. To keep every step, have the environment give it, as Isaac Lab 3 "
    "does with compute_final_obs=True in its config."
)
_REUSED = (
    "info['final_obs'] equals the next episode's first observation, as it does in an "
    "AsyncVectorEnv whose environment reuses one array. Return copies, or use next-step autoreset."
)


class Record:
    """Wraps a plain or a vector environment, and pushes every real step that it takes.

    A step has `state`, `action`, `reward`, `next_state` and the two flags. Reset steps are left
    out, an episode ends on its true last observation in every autoreset mode, and a manual reset
    cuts the episodes that it interrupts. The result is a `gymnasium.Wrapper` or a `VectorWrapper`.
    Make it the outermost, but for a `Transformed` with the trajectory's own transform. The other
    order is refused, but not seen in an `AsyncVectorEnv` or for a transform that is set later.

    The action and the keywords of `step` are checked before the environment moves. If a step that
    was taken cannot be stored, the error is raised, and recording goes on from the next `reset()`.
    A step before the first reset, or after an end without autoreset, raises `ResetNeeded`.

    Rare cases:

    - With `episodic_life=True`, EnvPool keeps its stack over a lost life. Sampled stacks then reach
      back as the agent's did, while windows still stop there. A client refuses this, and
      `extend_from` keeps it only with equal `num_envs`.
    - After `traces.clear()` in the middle of an episode, a sampler pads for the lost frames.
    - After a manual reset of an `AsyncVectorEnv` with `shared_memory=False`, or of one that changes
      observations outside the `reset_mask`, it is unknown whether an autoreset is still due. The
      next step is then left out if it has reward 0 and no flag.
    - A same-step environment may give no final observation, and an `AsyncVectorEnv` overwrites it
      if its environments reuse one array. `Record` then warns, and leaves out truncated steps.
    - It may call its final observation `terminal_observation`, as SuperSuit does.
    - ManiSkill with `auto_reset=False` steps on after an end, which begins a new episode.

    What is refused, and what to do instead:

    - Traces with more `shifted` than `state`: put a mask of legal actions in a Dict observation.
    - Sequence, Graph and OneOf spaces: turn them into arrays with a wrapper.
    - A `batch_size` below `num_envs` in ale-py or EnvPool, and EnvPool's `reset_mask`: step and
      reset every environment.
    - ale-py's `life_loss_info=True`, at the first lost life at the latest: use `episodic_life`.

    Args:
        env: its spaces are Box, Discrete, MultiDiscrete, MultiBinary, Text, or Dicts and Tuples of
            them, or else the traces' schema declares them. A plain one with `is_vector_env`, as in
            Isaac Lab, counts as a vector environment.
        into: traces, a trajectory or a client, with the `num_envs` of a vector environment.
            A plain environment may also have one `stream(index)` of traces or of a trajectory.
        stacked: observations are stacks of frames along their first axis, oldest first. Only the
            newest frame is stored, and a sampler's `stack=` restores the rest. Another `stack` or
            `padding` is refused: a trajectory's whenever an episode begins, any other when it first
            samples these traces. A copy or a checkpoint of them does not remember the stacks.
    """

    _mode: AutoresetMode | None = None  # of a vector environment

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> "Record":
        if cls is not Record:
            return object.__new__(cls)
        if isinstance(env, VectorEnv):
            return object.__new__(RecordVector)
        if not isinstance(env, gym.Env):
            raise TypeError(f"env must be a Gymnasium Env or VectorEnv, but got {env!r}.")
        if getattr(env.unwrapped, "is_vector_env", False):
            return object.__new__(RecordBatched)
        return object.__new__(RecordPlain)

    def __init__(self, env: Any, into: Any, *, stacked: bool = False) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        # What the agent was last shown. It is None whenever that is unknown, as after an error.
        self._state: Any = None
        self._ended: Any = False  # whether that is an episode's last observation
        self._set_up(into, stacked)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Reset as the environment does. Recording begins here, so call it before any step."""
        before, self._state = self._state, None
        self._recorder.into.end_episode()
        observation, info = self.env.reset(seed=seed, options=options)
        state = self._recorder.observe(observation)
        self._recorder.begin(before, state, None)
        self._state, self._ended = state, False
        return observation, info

    def step(self, action: Any, **extras: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Step as the environment does, and push the step.

        Keywords, such as `log_prob=`, become further traces, the same at every step, and
        `priority=` sets a priority. For a vector environment each has the environments on axis 0.
        """
        if self._state is None:
            raise ResetNeeded(
                "call reset() on the Record before step(): it has not seen the state to step from."
            )
        real = self._before_step()
        step = self._recorder.prepare(action, extras, real)
        if self._mode is _SAME_STEP:
            outcome = autoreset.step_keeping_finals(self.env, action)
        else:
            outcome = self.env.step(action)
        observation, step["reward"], step["terminated"], step["truncated"], info = outcome
        state, self._state = self._state, None
        shown = self._recorder.observe(observation)
        self._push(state, shown, real, step, info)
        self._state = shown
        return outcome

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the subclasses' methods and Gymnasium's


class RecordPlain(Record, gym.Wrapper[Any, Any, Any, Any]):
    """`Record` of one environment."""

    def _set_up(self, into: Any, stacked: bool) -> None:
        self._recorder = Recorder(self, into, None, stacked)

    def _before_step(self) -> None:
        if self._ended and not any(isinstance(x, gym.wrappers.Autoreset) for x in layers(self.env)):
            raise ResetNeeded("the episode has ended. Call reset() before the next step().")

    def _push(self, state: Any, shown: Any, real: None, step: dict[str, Any], info: Any) -> None:
        if self._ended:
            self._recorder.begin(state, shown, None)
        else:
            self._recorder.push(state, shown, None, step)
        self._ended = bool(step["terminated"] or step["truncated"])


class RecordMany(Record):
    """`Record` of many environments that step together, whatever their base class."""

    _told_of_loss = False

    def _set_up(self, into: Any, stacked: bool) -> None:
        autoreset.check_whole_batches(self.env)
        self._mode = autoreset.mode_of(self.env)
        self._atari = autoreset.AtariWatch(self.env)
        self._recorder = Recorder(self, into, self.num_envs, stacked)
        self._ended = np.zeros(self.num_envs, bool)
        self._doubtful = self._ended.copy()  # whose next step may or may not be a reset step
        # Whether final observations may be overwritten. The first that is whole clears them all.
        self._check_reuse = isinstance(self.env.unwrapped, AsyncVectorEnv)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        asked = autoreset.reset_mask(options, self.num_envs)  # first: the environment may pop it
        if self._state is None and not asked.all():
            raise ResetNeeded("reset every environment before you reset some with reset_mask.")
        observation, info = self.env.reset(seed=seed, options=options)
        before, self._state = self._state, None
        state = self._recorder.observe(observation)
        self._atari.see(info)

        # Some environments, such as CartPole's own vector one, reset all despite the mask.
        fresh = asked if asked.all() else asked | differs(before, state)
        if self._mode is AutoresetMode.NEXT_STEP:
            base = self.env.unwrapped
            may_reset_again = isinstance(base, AsyncVectorEnv) and not base.shared_memory
            certain = asked & (not may_reset_again)
            self._doubtful = (self._doubtful | (self._ended & fresh)) & ~certain
        self._ended = self._ended & ~fresh
        self._recorder.into.end_episode(fresh)
        self._recorder.begin(before, state, fresh)
        self._state = state
        return observation, info

    def _before_step(self) -> Flags:
        """The streams whose next step is no reset step."""
        if self._mode is AutoresetMode.DISABLED and self._ended.any():
            raise ResetNeeded(
                f"environments {np.flatnonzero(self._ended).tolist()} have ended, and autoreset is "
                "disabled. Call reset(options={'reset_mask': ended}) before the next step()."
            )
        if self._mode is None and self._ended.any():  # they go on, in new episodes
            self._recorder.begin(None, self._state, self._ended)
            self._ended[:] = False
        return ~self._ended

    def _push(self, state: Any, shown: Any, real: Flags, step: dict[str, Any], info: Any) -> None:
        """Push a step, in which some episodes may end or begin."""
        recorder, same_step = self._recorder, self._mode is _SAME_STEP
        flags = [step["terminated"], step["truncated"]]
        if recorder.device is not None and all(map(is_ordinary, flags)):
            step["terminated"], step["truncated"] = download([x.to(flags[0].device) for x in flags])
        terminated = as_flags(step["terminated"])
        ended = terminated | as_flags(step["truncated"])
        if np.count_nonzero(self._doubtful):
            rewarded = as_numpy(step["reward"], borrow=True).reshape(self.num_envs, -1).any(1)
            real &= ~self._doubtful | ended | rewarded
            self._doubtful[:] = False
        begun = ended if same_step else ~real
        self._ended = ended & ~begun
        self._atari.see(info, begun)
        if same_step and np.count_nonzero(ended):
            next_state, lost = self._with_finals(state, shown, ended, info)
            # A terminal step needs no next state. Any other would bootstrap from a false one.
            recorder.push(state, next_state, terminated | ~lost, step, ~lost)
            if lost.any():
                recorder.into.end_episode(lost)
            state = next_state
        else:
            recorder.push(state, shown, real, step)
        if np.count_nonzero(begun):
            recorder.begin(state, shown, begun)

    def _with_finals(self, state: Any, shown: Any, ended: Flags, info: Any) -> tuple[Any, Flags]:
        """`shown` with the final observations, and the streams that got `state` for lack of one."""
        finals, found = autoreset.final_observations(info, ended)
        result = self._recorder.with_finals(shown, finals, found)
        lost, cause = ended & ~found, _NO_FINAL
        if self._check_reuse and found.any():
            arrays = [tuple(x for _, x in leaves(tree) if x.ndim > 1) for tree in (result, shown)]
            self._check_reuse = bool(arrays[0]) and not differs(arrays[0], arrays[1]).any()
            if self._check_reuse:
                lost, cause = ended, _REUSED
        if lost.any() and not self._told_of_loss:
            self._told_of_loss = True
            warn(
                f"environment {lost.argmax()} reset within the step that ended its episode, and "
                f"{cause} Until then a truncated step is left out, and the one before it "
                "bootstraps. A terminated step is stored, with its state as next_state."
            )
        return filled_from(result, state, lost), lost


class RecordVector(RecordMany, VectorWrapper):  # type: ignore[misc]
    """`Record` of a vector environment."""


class RecordBatched(RecordMany, gym.Wrapper[Any, Any, Any, Any]):
    """`Record` of a plain `Env` that steps many environments."""

    is_vector_env = True

    def _set_up(self, into: Any, stacked: bool) -> None:
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, self.env.get_wrapper_attr(name))
        super()._set_up(into, stacked)
