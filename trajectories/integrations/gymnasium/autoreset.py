"""How each kind of environment resets itself, and where it leaves an episode's last observation."""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from ..._util.arrays import as_numpy
from ..._util.trees import indexed, leaves

Flags = NDArray[np.bool_]

#: A final observation in `info`: Gymnasium's name, its former one, and SuperSuit's and SB3's.
_FINAL = ("final_obs", "final_observation", "terminal_observation")
_LIFE_LOSS = (
    "Record cannot follow life_loss_info=True, which reports `terminated` without a reset. "
    "Use episodic_life=True, or neither."
)


def layers(env: Any) -> Iterator[Any]:
    """`env`, and all that it wraps."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)


def mode_of(env: Any) -> AutoresetMode | None:
    """None is for an environment that neither resets itself nor stops at an episode's end."""
    if not all(getattr(layer, "auto_reset", True) for layer in layers(env)):
        return None  # ManiSkill declares same-step autoreset even then
    # The attribute comes first, because ale-py's environments share one `metadata`.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None and not isinstance(env, VectorEnv):  # older versions of Isaac Lab name none
        return AutoresetMode.SAME_STEP
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ValueError(
            f"Record needs metadata['autoreset_mode'] to be an AutoresetMode, but got {mode!r}."
        ) from None


def reset_mask(options: dict[str, Any] | None, num_envs: int) -> Flags:
    """The environments that these options ask to reset, in Gymnasium's or ManiSkill's words."""
    options = options or {}
    if options.get("reset_mask") is not None:
        return as_flags(options["reset_mask"])
    mask = np.ones(num_envs, bool)
    if options.get("env_idx") is not None:
        mask[:] = False
        mask[as_numpy(options["env_idx"], borrow=True)] = True
    return mask


def as_flags(value: Any) -> Flags:
    return as_numpy(value, borrow=True).astype(bool).reshape(-1)


def check_whole_batches(env: Any) -> None:
    """ale-py and EnvPool can step only the environments that are ready first."""
    base = env.unwrapped
    size = base.batch_size if _is_atari(base) else None
    settings = getattr(base, "config", None)
    if isinstance(settings, Mapping) and "num_envs" in settings:
        size = settings.get("batch_size")
    if size is not None and size != base.num_envs:
        raise ValueError(
            f"Record cannot follow batch_size={size} with num_envs={base.num_envs}: "
            "it needs every environment in every step. Leave batch_size out."
        )


def final_observations(info: Any, ended: Flags) -> tuple[Any, Flags]:
    """The last observations that a same-step autoreset has handed over, and whose they are.

    They are batched as an observation is, or a list of one for each of those streams.
    """
    streams = np.flatnonzero(ended)
    if isinstance(info, list):  # from DictInfoToList or SuperSuit
        finals = [_final(info[stream])[1] for stream in streams.tolist()]
    else:
        name, batched = _final(info)
        if batched is None:
            return [], np.zeros_like(ended)
        batched = _without_masks(batched)
        if not any(type(x) is list or getattr(x, "dtype", 0) == "O" for _, x in leaves(batched)):
            return batched, ended & as_numpy(info.get(f"_{name}", True)).astype(bool)
        if isinstance(batched, np.ndarray):
            finals = batched[streams].tolist()
        else:
            finals = [indexed(batched, stream) for stream in streams.tolist()]
    found = ended.copy()
    found[streams] = [final is not None for final in finals]
    return [final for final in finals if final is not None], found


def _final(info: Any) -> tuple[str, Any]:
    return next(((x, info[x]) for x in _FINAL if info.get(x) is not None), ("", None))


def _without_masks(node: Any) -> Any:
    """Gymnasium puts a mask `_x` beside each `x` of a dict that it batches in `info`."""
    if not isinstance(node, dict):
        return node
    masks = {f"_{key}" for key in node}
    return {key: _without_masks(x) for key, x in node.items() if key not in masks}


def step_keeping_finals(env: Any, action: Any) -> Any:
    """A same-step `step`, whose reset would overwrite a reused observation array."""
    base = env.unwrapped
    if not isinstance(base, SyncVectorEnv):
        return env.step(action)
    originals = base.envs
    base.envs = [_CopyFinal(each) for each in originals]
    try:
        return env.step(action)
    finally:
        base.envs = originals


class _CopyFinal(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def _is_atari(base: Any) -> bool:
    return isinstance(base, getattr(sys.modules.get("ale_py"), "AtariVectorEnv", ()))


class AtariWatch:
    """Refuses the mode of ale-py's vector environment that cannot be recorded.

    The environment does not keep its `life_loss_info`, so unless a spec has it, it shows only when
    an episode ends and the game goes on.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        base: Any = env.unwrapped
        self._atari = _is_atari(base)
        self._began: Any = None  # the emulator's frame at the start of each stream's episode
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
