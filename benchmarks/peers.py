"""Finding each library's way to do a kind of work."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType

from .work import Case, Steps

OURS, NUMPY = "trajectories", "plain numpy"
PEERS = {
    "cpprb": "with_cpprb",
    "Stable-Baselines3": "with_sb3",
    "Tianshou": "with_tianshou",
    "TorchRL": "with_torchrl",
    "flashbax": "with_flashbax",
}
MODULES = {OURS: "ours", **PEERS, NUMPY: "plain"}
PACKAGES = ("torch", "cpprb", "stable-baselines3", "tianshou", "torchrl", "flashbax", "jax")


def module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.contenders.{MODULES[name]}")


def cases(work: str, steps: Steps, size: int, names: Iterable[str]) -> Iterator[tuple[str, Case]]:
    """The case of each named library that is installed and has this work."""
    for name in names:
        try:
            if make := getattr(module(name), work, None):
                yield name, make(steps, size)
        except ImportError as error:
            print(f"{name} is absent from {work!r}: {str(error).splitlines()[0]}", file=sys.stderr)
