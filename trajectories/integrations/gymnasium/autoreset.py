"""How each kind of environment resets itself, and where it leaves an episode's last observation."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ..._util.trees import map_leaves

_LIFE_LOSS = (
    "Record cannot follow life_loss_info=True, which reports `terminated` without a reset. "
    "Use episodic_life=True, or neither."
)


def resets_itself(env: gym.Env[Any, Any]) -> bool:
    """Whether a plain environment answers the step after an episode's last with a reset."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False


def mode_of(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first, because ale-py's environments share one `metadata`.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ValueError(
            f"Record needs metadata['autoreset_mode'] to be an AutoresetMode, but got {mode!r}."
        ) from None


def may_reset_twice(env: VectorEnv[Any, Any, Any]) -> bool:
    """Whether an autoreset that was due can still come after a manual reset."""
    return isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory


def final_observation(info: Any, stream: int) -> Any:
    """The last observation of an episode that a same-step autoreset has ended."""
    if isinstance(info, list):  # from DictInfoToList
        final = info[stream].get("final_obs")
    elif isinstance(finals := info.get("final_obs"), Mapping | tuple):
        final = map_leaves(lambda batched: batched[stream], finals)
    else:
        final = None if finals is None else finals[stream]
    if final is None:
        raise ValueError(
            f"environment {stream} ended under same-step autoreset, but info has no 'final_obs'."
        )
    return final


@contextlib.contextmanager
def keeping_final_observations(env: VectorEnv[Any, Any, Any]) -> Iterator[None]:
    """Around a same-step `step`, whose reset would overwrite a reused observation array."""
    base = env.unwrapped
    if not isinstance(base, SyncVectorEnv):
        yield
        return
    originals = base.envs
    base.envs = [_CopyFinal(each) for each in originals]
    try:
        yield
    finally:
        base.envs = originals


class _CopyFinal(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


class AtariWatch:
    """Refuses the modes of ale-py's vector environment that cannot be recorded.

    The environment does not keep its `life_loss_info`, so unless a spec has it, it shows only when
    an episode ends and the game goes on.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        base: Any = env.unwrapped
        self._atari = isinstance(base, getattr(sys.modules.get("ale_py"), "AtariVectorEnv", ()))
        self._began: Any = None  # the emulator's frame at the start of each stream's episode
        if self._atari and base.batch_size != base.num_envs:
            raise ValueError(
                f"Record cannot follow batch_size={base.batch_size} with num_envs={base.num_envs}: "
                "it needs every environment in every step. Leave batch_size out."
            )
        if self._atari and base.spec is not None and base.spec.kwargs.get("life_loss_info"):
            raise ValueError(_LIFE_LOSS)

    def see(self, info: Any, autoreset: Any = False) -> None:
        """Check that the streams in `autoreset` have begun a new game."""
        if not self._atari:
            return
        if isinstance(info, list):
            began = np.array([x["frame_number"] - x["episode_frame_number"] for x in info])
        else:
            began = np.asarray(info["frame_number"] - info["episode_frame_number"])
        if np.any(autoreset) and (autoreset & (began == self._began)).any():
            raise ValueError(_LIFE_LOSS)
        self._began = began
