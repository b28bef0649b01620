"""A table in which each row times one piece of work beside its reference."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from . import tables
from .timing import Run, repeated

#: The work and its reference, ready to be timed.
Pair = tuple[Run, Run]


class Row(NamedTuple):
    """`prepare` builds the pair and checks its results. `most` and `least` limit the ratio."""

    title: str
    reference: str
    prepare: Callable[[], Pair]
    most: float | None = None
    least: float | None = None


def command_line(description: str | None, titles: Iterable[str]) -> tuple[list[str], int]:
    """The titles that the user chose, and the number of runs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", nargs="*", help="only the rows whose title has one of these")
    parser.add_argument("--runs", type=int, default=3, help="figures are the median over these")
    parser.add_argument("--list", action="store_true", help="print the titles and stop")
    args = parser.parse_args()
    chosen = [x for x in titles if any(text.lower() in x.lower() for text in args.text or [""])]
    if not chosen:
        parser.error(f"no title has any of {args.text}. See them with --list.")
    if args.runs < 1:
        parser.error(f"--runs must be at least 1, but got {args.runs}.")
    if args.list:
        print(*chosen, sep="\n")
        parser.exit()
    return chosen, args.runs


def measure(row: Row, runs: int) -> list[str]:
    work, reference = row.prepare()
    timings = repeated({"work": work, "reference": reference}, runs, seconds=0.01)
    ratio = timings.ratio("work", "reference")
    return [
        row.title,
        tables.microseconds(timings.time("work")),
        row.reference,
        tables.microseconds(timings.time("reference")),
        tables.times(ratio),
        tables.verdict(ratio, most=row.most, least=row.least),
    ]


def main(description: str | None, rows: Sequence[Row]) -> None:
    chosen, runs = command_line(description, (row.title for row in rows))
    print(tables.header(["work", "µs", "reference", "µs", "ratio", "limit"]))
    for row in rows:
        if row.title in chosen:
            print(tables.line(measure(row, runs)), flush=True)
