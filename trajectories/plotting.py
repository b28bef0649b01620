"""Drawing a buffer: its episodes and priorities, a batch's windows, and an episode's frames."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._util import checks
from ._util.extras import needs
from ._util.trees import indexed, label, leaves
from .batch import Batch
from .ragged import Ragged
from .traces.circular import CircularTraces, check_traces
from .transforms.values import to_numpy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_STREAMS, _MOST_ROWS, _MOST_LABELS, _MOST_LANES = 16, 2000, 60, 12
_MOST_FRAMES, _LEAST_SIDE = 10, 5
_EPISODE_COLOURS = np.array([[0.55, 0.72, 0.88], [0.70, 0.85, 0.68]])
_ENDS = {
    "terminated": {"marker": "X", "color": "firebrick"},
    "truncated": {"marker": "s", "color": "darkorange"},
    "cut": {"marker": "d", "color": "dimgrey"},
    "open": {"marker": ">", "color": "black"},
}
_LINES = {
    "window": {"colors": "crimson"},
    "burn-in": {"colors": "royalblue"},
    "earlier frames": {"colors": "seagreen"},
    "padding": {"colors": "grey", "linestyles": "dotted"},
}


def plot(
    traces: CircularTraces,
    batch: Batch | None = None,
    *,
    labels: bool | Callable[[Any], Any] = False,
    stack: int | None = None,
    episode: int | None = None,
    ax: Any = None,
) -> "Figure":
    """Draw each stream as a band of its rows, oldest on the left, and return the figure.

    Episodes alternate in colour. The grey row after each one holds its last `next_state`, and a
    marker there says what ended it. Bars show how likely each step is to be drawn, if the traces
    have priorities. Lines under the band show the windows or sequences of `batch`, or the starts
    of an `OffsetSampler`'s. Only the first 16 streams and their newest 2,000 rows are drawn, or 60
    with labels. Needs the `plot` extra.

    Args:
        traces: the buffer.
        batch: one that was sampled from it.
        labels: write each row's state in it: True for states that are one number, or else a
            function from a state to its label.
        stack: the sampler's, to show the earlier frames in each window's first stack.
        episode: a key. In place of the bands, draw the episode that holds it: for each image trace
            a strip of up to 10 frames, evenly spread from its first stored step to its last.
        ax: the matplotlib axes to draw on; by default those of a new pyplot figure.
    """
    if not isinstance(traces, CircularTraces):
        raise TypeError(f"plot takes CircularTraces, but got {type(traces).__name__}.")
    if batch is not None and not (isinstance(batch, Mapping) and "key" in batch):
        raise TypeError(f"plot takes one batch, with its keys, but got {batch!r:.200}.")
    if not (isinstance(labels, bool) or callable(labels)):
        raise TypeError(f"labels must be a bool or a function of a state, but got {labels!r}.")
    if episode is not None:
        if batch is not None or labels or stack is not None:
            raise ValueError("episode= draws frames, so it takes no batch, labels or stack.")
        return _plot_frames(traces, checks.integer("episode", episode, least=0), ax)
    stack = 1 if stack is None else checks.integer("stack", stack)
    count = traces.num_envs or 1
    shown, most = min(count, _MOST_STREAMS), _MOST_LABELS if labels else _MOST_ROWS

    with traces.lock:
        title = f"{len(traces):,} steps"
        episodes = to_numpy(traces.episodes())
        bands = [_Band(traces, episodes, i, most) for i in range(shown)] if traces.schema else []
        texts = [band.labels(traces, labels) if labels else {} for band in bands]
        windows = _Spans(traces, batch, stack) if batch is not None and bands else None
    ax = _new_axes(1.6 + 0.7 * shown) if ax is None else ax

    width = max((len(band.steps) for band in bands), default=0)
    tallest = max((band.masses.max(initial=0) for band in bands), default=0)
    size = float(np.clip(2500 / max(width, 1), 12, 45))
    for band, text in zip(bands, texts, strict=True):
        band.draw(ax, tallest, size, text)
    reach = [x for band in bands for x in windows.draw(ax, band)] if windows else []

    if count > shown:
        title += f", {shown} of {count} streams shown"
    if any(band.clipped for band in bands):
        title += f", the newest {most:,} rows shown"
    ax.set(
        xlim=(min([0, *reach]), max([width, 1, *reach])),
        ylim=(shown - (0.65 if batch is None else 0.3), -0.35),
        yticks=range(shown),
    )
    ax.set(title=title, xlabel="row, oldest first", ylabel="stream")
    ax.xaxis.get_major_locator().set_params(integer=True)
    artists, names = ax.get_legend_handles_labels()
    handles = dict(zip(names, artists, strict=True))  # one for each name
    if handles:
        ax.legend(handles.values(), handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax.figure


def ends_of(episodes: Batch) -> NDArray[np.str_]:
    """What ended each episode, in a word."""
    names = ["terminated", "truncated", "open"]
    return np.select([episodes[name] for name in names], names, "cut")


def _new_axes(height: float) -> Any:
    with needs("plot"):
        from matplotlib import pyplot
    return pyplot.subplots(figsize=(10, height), layout="constrained")[1]


def _plot_frames(traces: CircularTraces, key: int, ax: Any) -> "Figure":
    shapes = {path: trace.shape for path, trace in leaves(traces.schema or {})}
    paths = [
        path for path, x in shapes.items() if len(x) in (2, 3) and sorted(x)[-2] >= _LEAST_SIDE
    ]
    if not paths:
        raise ValueError(
            "episode= draws image traces, of shape (H, W), (C, H, W) or (H, W, C) with sides of "
            f"{_LEAST_SIDE} or more, but the schema is {traces.schema}."
        )
    with traces.lock:
        found = traces.locate([key])
        if not found.stored[0]:
            raise KeyError(
                f"key {key} is not stored any more. traces.episodes() has those that are."
            )
        length = int(found.before[0] + found.after[0]) + 1
        steps = np.linspace(0, length - 1, min(length, _MOST_FRAMES)).round().astype(np.int64)
        keys = traces.advance([key], steps - found.before)
        arrays = dict(leaves(to_numpy(traces.at(keys, paths))))
    ax = _new_axes(1.2 + len(paths)) if ax is None else ax
    for row, path in enumerate(paths):
        for place, frame in enumerate(_as_rgb(arrays[path])):
            ax.imshow(frame, extent=(place - 0.48, place + 0.48, row + 0.48, row - 0.48))
    ax.set_xticks(range(len(steps)), steps)
    ax.set_yticks(range(len(paths)), map(label, paths), parse_math=False)
    ax.set(xlim=(-0.5, len(steps) - 0.5), ylim=(len(paths) - 0.5, -0.5), xlabel="step")
    ax.set_title(f"the episode of key {key}, {length:,} steps")
    return ax.figure


def _as_rgb(frames: NDArray[Any]) -> NDArray[Any]:
    """Of stacked frames it keeps the newest. All but bytes are scaled to their own range."""
    if frames.ndim == 3:
        frames = frames[..., None]
    elif frames.shape[1] < frames.shape[3]:
        frames = np.moveaxis(frames, 1, 3)
    frames = frames[..., [-1, -1, -1] if frames.shape[3] % 3 else [-3, -2, -1]]
    if frames.dtype == np.uint8:
        return frames
    frames = np.nan_to_num(frames.astype(np.float64), posinf=0, neginf=0)
    return (frames - frames.min()) / (np.ptp(frames) or 1)


class _Band:
    """A copy of what there is to draw of one stream."""

    def __init__(self, traces: CircularTraces, episodes: Batch, index: int, most: int) -> None:
        store, streams = check_traces(traces), traces.num_envs or 1
        oldest = int(store.oldest_keys(1)[index]) // streams
        end = int(store.newest_keys()[index]) // streams + 2  # the last state has a row too
        self.index, self.first, self.clipped = index, max(oldest, end - most), end - oldest > most
        self.keys = np.arange(self.first, end) * streams + index

        rows, own = np.arange(len(self.keys)), episodes.stream == index
        firsts = episodes.key[own] // streams - self.first
        lasts = firsts + episodes.steps[own]  # the rows of the last states
        self.episodes = firsts.searchsorted(rows, "right")
        self.steps = self.episodes > lasts.searchsorted(rows, "right")
        self.dropped = ~self.steps & ~np.isin(rows, lasts)
        self.dropped[:1] &= self.dropped[1:2].any()  # alone, it ends an overwritten episode
        self.masses = np.zeros(len(rows))
        if store.priorities:
            self.masses[self.steps] = store.masses(self.keys[self.steps])

        ends = ends_of(episodes)[own]
        self.ends = {name: lasts[(ends == name) & (lasts > 0)] for name in _ENDS}

    def labels(self, traces: CircularTraces, labels: Any) -> dict[int, str]:
        """The text of each row's state."""
        names = ("state", "next_state") if traces.transitions else ("state",)
        steps, rows = to_numpy(traces.at(self.keys[self.steps], names)), np.flatnonzero(self.steps)
        if labels is True and getattr(steps.state, "ndim", None) != 1:
            raise ValueError(
                "labels=True is for states that are one number. Pass a function from a state to "
                "its label, such as labels=lambda state: state[0]."
            )
        states = {
            row + later: indexed(steps[name], i)
            for later, name in enumerate(names)
            for i, row in enumerate(rows.tolist())
        }
        return {row: _text(x if labels is True else labels(x)) for row, x in states.items()}

    def draw(self, ax: Any, tallest: float, size: float, labels: dict[int, str]) -> None:
        edges, y = np.arange(len(self.steps) + 1), self.index
        if len(edges) == 1:
            return
        colours = np.where(self.steps[:, None], _EPISODE_COLOURS[self.episodes % 2], 0.92)
        lines = {"edgecolors": "white", "linewidth": 0.8} if len(edges) < 150 else {}
        ax.pcolormesh(edges, [y - 0.25, y + 0.25], colours[None], **lines)
        if self.dropped.any():
            style: Any = {"facecolor": "white", "hatch": "///", "edgecolor": "silver"}
            runs = np.flatnonzero(np.diff(self.dropped, prepend=False, append=False)).reshape(-1, 2)
            ax.broken_barh([(a, b - a) for a, b in runs], (y - 0.25, 0.5), label="dropped", **style)
        if tallest:
            tops = y + 0.25 - 0.5 * self.masses / tallest
            style = {"color": "indigo", "alpha": 0.5, "label": "chance of a draw"}
            ax.stairs(tops, edges, baseline=y + 0.25, fill=True, **style)
        for row, text in labels.items():
            ax.text(row + 0.5, y, text, ha="center", va="center", size=min(10, size / 6.5))
        for name, rows in self.ends.items():
            if len(rows):
                heights = np.full(len(rows), y - 0.22 if labels else y)
                ax.scatter(rows + 0.5, heights, size, label=name, **_ENDS[name])


class _Spans:
    """The rows that a batch's distinct windows cover, as six edges each.

    | padding | earlier frames | burn-in | window | padding |
    """

    _PARTS = ("padding", "earlier frames", "burn-in", "window", "padding")

    def __init__(self, traces: CircularTraces, batch: Batch, stack: int) -> None:
        count, keys = traces.num_envs or 1, to_numpy(batch["key"])
        start, before, after = keys // count, 0, 0
        if _is_of_sequences(batch):
            places, valid = to_numpy(batch["step_key"]), to_numpy(batch["valid"])
            before, after = valid.argmax(1), valid[:, ::-1].argmax(1)
            oldest, end = places[np.arange(len(keys)), before], places.max(1) // count + 1
        else:
            oldest, end = keys, start + (to_numpy(batch["steps"]) if "steps" in batch else 1)
        frames: Any = 0
        if stack > 1:
            found = traces.locate(oldest)
            frames = np.clip(found.before, 0, stack - 1)
            before = np.maximum(before, (stack - 1 - frames) * found.stored)
        begin = oldest // count
        edges = [begin - frames - before, begin - frames, begin, start, end, end + after]
        distinct = np.unique(np.column_stack([keys % count, *edges]), axis=0)
        self.streams, self.edges = distinct[:, 0], distinct[:, 1:]

    def draw(self, ax: Any, band: _Band) -> list[int]:
        """Lines under a band. Returns the rows that their padding reaches."""
        edges = self.edges[self.streams == band.index] - band.first
        edges = edges[edges[:, 3] >= 0]
        if len(edges) == 0:
            return []
        lanes = _lanes(edges[:, 0], edges[:, -1])
        heights = band.index + 0.33 + 0.33 * lanes / max(lanes.max() + 1, 3)
        for name, left, right in zip(self._PARTS, edges.T[:-1], edges.T[1:], strict=True):
            if (has := left < right).any():
                # Only a line's outer ends are drawn in, so that its parts touch.
                left = left + 0.15 * (left == edges[:, 0])
                right = right - 0.15 * (right == edges[:, -1])
                ax.hlines(heights[has], left[has], right[has], label=name, **_LINES[name])
        return [*edges[edges[:, 1] >= 0, 0], edges[:, -1].max()]


def _is_of_sequences(batch: Batch) -> bool:
    """Traces of the user's own may have the same names."""
    if not {"steps", "valid", "step_key"} <= batch.keys():
        return False
    return "discount" not in batch and not isinstance(batch["step_key"], Ragged)


def _lanes(lefts: NDArray[Any], rights: NDArray[Any]) -> NDArray[np.int64]:
    """For lines from left to right, the first lane that is free, or the one that is so soonest."""
    taken_until, lanes = np.full(_MOST_LANES, lefts[0]), np.empty(len(lefts), np.int64)
    for i, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        lanes[i] = np.maximum(taken_until, left).argmin()
        taken_until[lanes[i]] = right
    return lanes


def _text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float | np.floating) else str(value)
