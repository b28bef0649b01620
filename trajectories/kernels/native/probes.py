"""Trying an assumption once, and saying what it was tried on."""

import platform
import sys
from collections.abc import Callable


class Probe:
    """Call it to learn whether its assumption holds. A trial that raises has failed."""

    def __init__(self, trial: Callable[[], bool], assumption: str, otherwise: str) -> None:
        self._trial, self.assumption, self.otherwise = trial, assumption, otherwise
        self.outcome: bool | None = None

    def __call__(self) -> bool:
        if self.outcome is None:
            try:
                self.outcome = bool(self._trial())
            except Exception:
                self.outcome = False
        return self.outcome

    def require(self) -> None:
        if not self():
            raise RuntimeError(
                f"trajectories needs that {self.assumption}, which is not so with {versions()}. "
                "Its README lists the versions that it has run on."
            )


#: Every probe, for `python -m trajectories check`.
PROBES: list[Probe] = []


def probe(assumption: str, otherwise: str = "") -> Callable[[Callable[[], bool]], Probe]:
    """Make a `Probe` of a trial. `otherwise` is the plain way round, where there is one."""

    def register(trial: Callable[[], bool]) -> Probe:
        PROBES.append(made := Probe(trial, assumption, otherwise))
        return made

    return register


def versions() -> str:
    """Of Python, of the system, and of those libraries that are imported."""
    libraries = [
        f"{name} {getattr(sys.modules[name], '__version__', '(unknown)')}"
        for name in ("trajectories", "numpy", "numba", "llvmlite", "torch")
        if name in sys.modules
    ]
    python = f"{platform.python_implementation()} {platform.python_version()}"
    python += " (free-threaded)" * ("t" in getattr(sys, "abiflags", ""))
    return f"{', '.join(libraries)} and {python} on {platform.system()} {platform.machine()}"
