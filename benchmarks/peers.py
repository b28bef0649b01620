"""The libraries in contenders/, and the check of what each gives before it is timed.

Each file there is one that `python -m trajectories bench --against` takes. Its classes also have
`read(batch)`, which gives the state, action, reward and next state for the check. `Sac`, `Drq` and
`Parallel` are whole pipelines.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trajectories._util.trees import map_leaves
from trajectories.commands import harness
from trajectories.commands.harness import Work

from .timing import OURS, chosen

FOLDER = Path(__file__).parent / "contenders"
NUMPY = "plain numpy"
PEERS = {
    "cpprb": "with_cpprb.py",
    "Stable-Baselines3": "with_sb3.py",
    "Tianshou": "with_tianshou.py",
    "TorchRL": "with_torchrl.py",
    "flashbax": "with_flashbax.py",
}
PACKAGES = ("torch", "cpprb", "stable-baselines3", "tianshou", "torchrl", "flashbax", "jax")


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers", nargs="*", help="only those whose name has one of these, or none"
    )


def picked(texts: list[str] | None, names: list[str]) -> list[str]:
    return [] if texts == [] else chosen(names, texts or [])


@functools.cache
def classes(name: str) -> dict[str, Any]:
    """Of a library by its name, or of a file by its path."""
    files = {OURS: "ours.py", NUMPY: "plain.py", **PEERS}
    try:
        return harness.read_contenders(FOLDER / files[name] if name in files else Path(name))
    except ModuleNotFoundError as error:
        if name not in PEERS:
            raise
        print(f"{name} is left out: {error}", file=sys.stderr)
        return {}


def filled(kind: str, work: Work, names: list[str]) -> Iterator[tuple[str, Any]]:
    """A full buffer of each of these contenders that can do the work."""
    for name in names:
        if kind in classes(name):
            try:
                yield name, harness.filled(classes(name)[kind], work)
            except NotImplementedError as error:
                print(f"{name} is left out of {kind}: {error}", file=sys.stderr)


def same(found: Any, expected: Any) -> bool:
    return np.array_equal(found.ravel(), expected.ravel())


def check(
    name: str, kind: str, work: Work, buffer: Any, batch: Any, matches: Callable[..., bool] = same
) -> None:
    """Exit unless the batch is right, with `matches` to say whether its states are.

    Some peers leave episode ends to the user, so only samples away from one are judged.
    """
    if hasattr(buffer, "read"):
        found = buffer.read(batch)
    elif name in (OURS, NUMPY):
        found = [batch[trace] for trace in ("state", "action", "reward", "next_state")]
    else:
        print(f"{name} has no `read`, so its batches are not checked.", file=sys.stderr)
        return
    state, action, reward, next_state = (
        np.asarray(x.cpu() if hasattr(x, "cpu") else x) for x in found
    )
    steps = work.steps if work.num_envs else map_leaves(lambda x: x[:, None], work.steps)
    numbers = action.reshape(len(action), -1)[:, 0].astype(int)
    time, stream = np.divmod(numbers[:, None], work.num_envs or 1)
    n, stack = work.n if kind in ("NStep", "Sequences") else 1, work.stack or 1
    episode = steps["terminated"][:, 0].argmax() + 1
    inside = (time[:, 0] % episode >= stack - 1) & (time[:, 0] % episode < episode - n)
    window, stream = time[inside] + np.arange(n), stream[inside]
    rewards, starts, lasts = steps["reward"][window, stream], window, window
    if kind == "NStep":
        rewards, starts, lasts = rewards @ work.gamma ** np.arange(n), window[:, :1], window[:, -1:]

    def stacks(trace: str, times: Any) -> Any:
        return steps[trace][times[..., None] + np.arange(1 - stack, 1), stream[..., None]]

    faults = {
        "size": len(numbers) != work.batch_size,
        "spread": len(set(numbers)) < min(work.batch_size, steps["reward"].size) // 4,
        "state": not matches(state[inside], stacks("state", starts)),
        "next state": not matches(next_state[inside], stacks("next_state", lasts)),
        "reward": not np.allclose(reward[inside].ravel(), rewards.ravel(), atol=1e-5),
    }
    for fault in filter(faults.get, faults):
        raise SystemExit(f"{name} gave a {kind} batch with a wrong {fault}.")
