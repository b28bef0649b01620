"""The package's harness, run several times over, and the flags that these scripts share."""

import argparse
import importlib.metadata
import os
import platform
import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from trajectories.commands.bench import positive
from trajectories.commands.harness import Timer, in_turns, timer

RESULTS = Path(__file__).parent / "results"
OURS, BASELINE = "trajectories", "baseline"

Run = Callable[[], Any]


class Timings(list[dict[str, float]]):
    """Microseconds a call by name, for each of several runs."""

    def time(self, name: str) -> float:
        """The first name's median, times the ratio to it. So a row's times agree with its lead."""
        first = next(iter(self[0]))
        return statistics.median(run[first] for run in self) * self.ratio(name, first)

    def get(self, name: str) -> float | None:
        return self.time(name) if name in self[0] else None

    def ratio(self, name: str, reference: str) -> float:
        """Taken within each run, so that a drift between runs cancels."""
        return statistics.median(run[name] / run[reference] for run in self)


def timed(
    timers: Mapping[str, Timer], runs: int = 3, rounds: int = 5, seconds: float = 0.015
) -> Timings:
    return Timings(in_turns(timers, rounds, seconds) for _ in range(runs))


def repeated(
    functions: Mapping[str, Run], runs: int = 3, rounds: int = 9, seconds: float = 0.03
) -> Timings:
    return timed({name: timer(x) for name, x in functions.items()}, runs, rounds, seconds)


def command_line(description: str | None, baseline: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", nargs="*", help="only the rows whose title has one of these")
    parser.add_argument("--runs", type=positive, default=3, help="figures are their median")
    if baseline:
        parser.add_argument(
            "--baseline", type=Path, metavar="FOLDER", help="another checkout, timed in turns too"
        )
    return parser


def chosen(titles: Iterable[str], texts: list[str]) -> list[str]:
    """The titles that have one of these texts, or all if there is none."""
    titles = list(titles)
    for text in texts:
        if not any(text.lower() in title.lower() for title in titles):
            raise SystemExit("\n".join([f"none of these has {text!r}:", *titles]))
    return [x for x in titles if any(text.lower() in x.lower() for text in texts or [""])]


def environment(*packages: str) -> dict[str, Any]:
    """The hardware, and the versions of those `packages` that are installed."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    installed = {x.name.replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    versions = {name: installed.get(name, "absent") for name in ("numpy", "numba", *packages)}
    cpu = models[0] if models else platform.processor()
    return {"cpu": cpu, "cores": os.cpu_count(), "python": platform.python_version()} | versions
