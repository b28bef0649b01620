"""Drawing a buffer: its streams, episodes and priorities, and a batch's windows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._util.arrays import as_numpy
from ._util.extras import needs
from .batch import Batch
from .kernels.tables import OPEN, STEP
from .traces import columns
from .traces.circular import CircularTraces, store_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_STREAMS, _MOST_ROWS, _MOST_LANES = 16, 2000, 12
_EPISODE_COLOURS = np.array([[0.55, 0.72, 0.88], [0.70, 0.85, 0.68]])
_ENDS = {
    "terminated": {"marker": "X", "color": "firebrick"},
    "truncated": {"marker": "s", "color": "darkorange"},
    "cut": {"marker": "d", "color": "dimgrey"},
    "open": {"marker": ">", "color": "black"},
}


def plot(traces: CircularTraces, batch: Batch | None = None, *, ax: Any = None) -> "Figure":
    """Draw each stream as a band of its rows, oldest on the left, and return the figure.

    Episodes alternate in colour. The blank row after each one holds its last `next_state`, and a
    marker there says what ended it. Bars show how likely each step is to be drawn, if the traces
    have priorities, and lines under the band show the windows of `batch`. Only the first 16
    streams and their newest 2,000 rows are drawn. Needs the `plot` extra.

    Args:
        traces: the buffer.
        batch: one that was sampled from it.
        ax: the matplotlib axes to draw on; by default those of a new pyplot figure.
    """
    if not isinstance(traces, CircularTraces):
        raise TypeError(f"plot takes CircularTraces, but got {type(traces).__name__}.")
    if batch is not None and not (isinstance(batch, Mapping) and "key" in batch):
        raise TypeError(f"plot takes one batch, with its keys, but got {batch!r:.200}.")
    count = traces.num_envs or 1
    shown = min(count, _MOST_STREAMS)
    if ax is None:
        with needs("plot"):
            from matplotlib import pyplot
        ax = pyplot.subplots(figsize=(10, 1.6 + 0.7 * shown), layout="constrained")[1]

    with store_of(traces).lock:
        title = f"{len(traces):,} steps"
        bands = [_Band(traces, stream) for stream in range(shown)] if traces.schema else []
    width = max((len(band.steps) for band in bands), default=0)
    tallest = max((band.masses.max(initial=0) for band in bands), default=0)
    for stream, band in enumerate(bands):
        band.draw(ax, stream, tallest, size=float(np.clip(2500 / max(width, 1), 12, 45)))
        if batch is not None:
            keys = as_numpy(batch["key"])
            steps = as_numpy(batch["steps"]) if "steps" in batch else np.ones_like(keys)
            mine = (keys % count == stream) & (keys // count >= band.first)
            _draw_windows(ax, stream, keys[mine] // count - band.first, steps[mine])

    title += f", {shown} of {count} streams shown" if count > shown else ""
    title += f", the newest {_MOST_ROWS:,} rows shown" if any(x.clipped for x in bands) else ""
    ax.set(
        xlim=(0, max(width, 1)),
        ylim=(shown - (0.65 if batch is None else 0.3), -0.35),
        yticks=range(shown),
    )
    ax.set(title=title, xlabel="row, oldest first", ylabel="stream")
    ax.xaxis.get_major_locator().set_params(integer=True)
    handles = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    if handles:
        ax.legend(handles.values(), handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax.figure


class _Band:
    """A copy of what there is to draw of one stream."""

    def __init__(self, traces: CircularTraces, index: int) -> None:
        ring = store_of(traces).ring
        stream, used = ring.streams[index], int(columns.used(ring)[index])
        self.clipped = used > _MOST_ROWS
        self.first = int(stream["end"]) - min(used, _MOST_ROWS)
        rows = columns.rows_at(
            ring, np.arange(self.first, stream["end"]) * len(ring.streams) + index
        )
        marks, self.episodes, *views = (view[rows] for view in columns.views(ring))
        self.masses = views.pop() if len(ring.levels) else np.zeros(0)
        self.steps = marks & STEP > 0

        terminated, truncated = (view.view(bool) for view in views[-2:])
        lasts = np.flatnonzero(self.steps[:-1] & ~self.steps[1:])
        is_open = (lasts == len(rows) - 2) & (stream["status"] == OPEN)
        causes = [terminated[lasts], truncated[lasts], is_open]
        ends = np.select(causes, ["terminated", "truncated", "open"], "cut")
        self.ends = {name: lasts[ends == name] + 1 for name in _ENDS}

    def draw(self, ax: Any, y: int, tallest: float, size: float) -> None:
        edges = np.arange(len(self.steps) + 1)
        if len(edges) == 1:
            return
        colours = np.where(self.steps[:, None], _EPISODE_COLOURS[self.episodes % 2], 1.0)
        lines = {"edgecolors": "white", "linewidth": 0.8} if len(edges) < 150 else {}
        ax.pcolormesh(edges, [y - 0.25, y + 0.25], colours[None], **lines)
        if tallest:
            tops = y + 0.25 - 0.5 * self.masses / tallest
            style = {"color": "indigo", "alpha": 0.5, "label": "chance of a draw"}
            ax.stairs(tops, edges, baseline=y + 0.25, fill=True, **style)
        for name, rows in self.ends.items():
            if len(rows):
                ax.scatter(rows + 0.5, np.full(len(rows), y), size, label=name, **_ENDS[name])


def _draw_windows(ax: Any, y: int, starts: NDArray[Any], steps: NDArray[Any]) -> None:
    """Lines under a band, spread over lanes so that neighbours stay apart."""
    if len(starts):
        starts, steps = np.unique(np.stack([starts, steps]), axis=1)
        lanes = min(int(steps.max()), len(starts), _MOST_LANES)
        heights = y + 0.33 + 0.33 * (np.arange(len(starts)) % lanes) / lanes
        ax.hlines(heights, starts + 0.15, starts + steps - 0.15, "crimson", label="window")
