"""Images to compress: Atari games under random play, drawn scenes, and noise.

`python -m benchmarks.footage` plays the games ahead of time. They are kept under results/.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trajectories.commands.harness import StepArrays, first

from .timing import RESULTS

GAMES = (
    "pong",
    "breakout",
    "seaquest",
    "space_invaders",
    "ms_pacman",
    "enduro",
    "riverraid",
    "qbert",
)
GAME_STEPS, SCENE_STEPS, SIDE = 5_000, 1_000, 84
STACK = 4


def recording(name: str) -> Path:
    """The file of a game's steps, which is played if there is none yet."""
    path = RESULTS / "footage" / f"{name}-{GAME_STEPS}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez_compressed(partial, **play(name))
        partial.replace(path)
    return path


def play(name: str) -> dict[str, Any]:
    """Grey 84×84 frames, with DQN's preprocessing and sticky actions."""
    import ale_py

    env = ale_py.AtariVectorEnv(name, 1, num_threads=1, stack_num=1, repeat_action_probability=0.25)
    action = np.random.default_rng(0).integers(env.single_action_space.n, size=GAME_STEPS)
    frames = np.empty((GAME_STEPS + 1, SIDE, SIDE), np.uint8)
    reward, ended = np.empty(GAME_STEPS, np.float32), np.empty(GAME_STEPS, bool)
    frames[0] = env.reset(seed=0)[0][0, 0]
    for t in range(GAME_STEPS):
        stacks, rewards, terminated, truncated, _ = env.step(action[t : t + 1])
        frames[t + 1], reward[t], ended[t] = stacks[0, 0], rewards[0], terminated[0] | truncated[0]
    env.close()
    return {"frames": frames, "action": action, "reward": reward, "ended": ended}


def game(name: str) -> StepArrays:
    with np.load(recording(name)) as file:
        frames, action, reward, ended = (file[x] for x in ("frames", "action", "reward", "ended"))
    real = np.append(True, ~ended[:-1])  # the step after an episode's last only resets
    steps = {name: x[real] for name, x in as_steps(frames).items()}
    steps |= {"action": action[real], "reward": reward[real], "terminated": ended[real]}
    steps["truncated"][:] = False
    return first(steps, real.sum())


def scene(*, pan: float = 0, noise: float = 0) -> StepArrays:
    """Three shaded balls that move over a textured floor, in 3×84×84 bytes.

    The camera pans by `pan` pixels a step. `noise` is its sensor's standard deviation.
    """
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:SIDE, :SIDE].astype(np.float32)
    floor, colours = rng.uniform(0.5, 1, (3, 1, 1)), rng.uniform(80, 255, (3, 3, 1, 1))
    speeds = rng.uniform(0.01, 0.05, (3, 2))
    frames = np.empty((SCENE_STEPS, 3, SIDE, SIDE), np.uint8)
    for t in range(SCENE_STEPS):
        image = floor * (70 + y + 30 * np.sin((x + pan * t) / 5) * np.sin(y / 4))
        for colour, (row, column) in zip(colours, 42 + 32 * np.sin(speeds * t), strict=True):
            height = np.sqrt(np.maximum(1 - ((y - row) ** 2 + (x - column) ** 2) / 64, 0))
            image = np.where(height > 0, colour * (0.4 + 0.6 * height), image)
        if noise:
            image += noise * rng.standard_normal(image.shape, np.float32)
        frames[t] = image.round().clip(0, 255)
    return as_steps(frames)


def random_bytes() -> StepArrays:
    rng = np.random.default_rng(0)
    return as_steps(rng.integers(256, size=(SCENE_STEPS, SIDE, SIDE), dtype=np.uint8))


def as_steps(frames: Any) -> StepArrays:
    """One episode through these frames."""
    times = np.arange(len(frames) - 1)
    return {
        "state": frames[:-1],
        "action": times % 6,
        "reward": np.zeros(len(times), np.float32),
        "next_state": frames[1:],
        "terminated": np.zeros(len(times), bool),
        "truncated": times == times[-1],
    }


CONTENTS: dict[str, Callable[[], StepArrays]] = {
    **{name: functools.partial(game, name) for name in GAMES},
    "rendered, fixed camera": scene,
    "rendered, moving camera": functools.partial(scene, pan=0.7),
    "fixed camera with sensor noise": functools.partial(scene, noise=2),
    "random bytes": random_bytes,
}

if __name__ == "__main__":
    for each in GAMES:
        print(recording(each), flush=True)
