"""Figures as markdown."""

from collections.abc import Iterable, Mapping, Sequence

from .timing import BASELINE, OURS, Timings

ABSENT = "–"


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def header(columns: Sequence[str]) -> str:
    return f"{line(columns)}\n{line(['---'] + ['---:'] * (len(columns) - 1))}"


def markdown(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([header(columns), *map(line, rows)])


def microseconds(time: float | None) -> str:
    return ABSENT if time is None else f"{time:,.{int(time < 100) + int(time < 0.3)}f}"


def times(ratio: float) -> str:
    return f"{ratio:,.{int(ratio < 10) + int(ratio < 100)}f}×"


def verdict(
    value: float, *, most: float | None = None, least: float | None = None, unit: str = "×"
) -> str:
    """The limit, and whether `value` keeps it."""
    if most is not None:
        return f"≤ {most:g}{unit} {'ok' if value <= most else 'MISSED'}"
    if least is not None:
        return f"≥ {least:g}{unit} {'ok' if value >= least else 'MISSED'}"
    return ABSENT


def against_fastest(leads: Mapping[str, float]) -> str:
    """The smallest of our leads, and over whom."""
    if not leads:
        return ABSENT
    name = min(leads, key=leads.__getitem__)
    return f"**{leads[name]:.1f}×** {name}"


def beside_baseline(results: Mapping[str, Timings]) -> str:
    rows = [
        [
            title,
            *(microseconds(x.time(name)) for name in (OURS, BASELINE)),
            times(x.ratio(OURS, BASELINE)),
        ]
        for title, x in results.items()
    ]
    return markdown(["µs a call", OURS, BASELINE, "ours as a multiple of the baseline"], rows)
