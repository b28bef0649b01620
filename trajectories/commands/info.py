"""`python -m trajectories info PATH` describes a checkpoint or a robot dataset.

It reads no checkpoint into memory, and decodes no video.
"""

import importlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.trees import label, leaves
from ..batch import Batch
from ..checkpoints import container
from ..integrations._datasets import Choice, outline
from ..plotting import ends_of, plot
from ..traces.address import in_pieces
from ..traces.circular import CircularTraces, store_of
from ..traces.prioritized import traces_over
from ..traces.saving import checkpoint
from ..traces.storage.index import used
from ..traces.storage.schema import Trace, name_of, twin

_MOST_LINES = 20  # of episodes, in the text


def pieces(traces: CircularTraces, episodes: Batch) -> Iterator[tuple[NDArray[np.int64], Any]]:
    """Every stored value once, a few steps at a time, with their keys and by the schema's names."""
    lasts = traces.advance(episodes.key, episodes.steps)
    for keys, which in in_pieces(store_of(traces), episodes.key, episodes.steps):
        yield keys, traces.at(keys, list(traces.schema or {}))
        for name in traces.shifted:
            finals = keys[keys == lasts[which]]
            yield finals, {name: traces.at(finals, twin(name))[twin(name)]}


def describe(path: Any, trace: Trace) -> dict[str, Any]:
    return {"path": path, "shape": trace.shape, "dtype": name_of(trace.dtype)}


def describe_traces(traces: CircularTraces, episodes: Batch) -> list[dict[str, Any]]:
    """Each array's shape and dtype, and of numbers the range, the NaNs and the first key of one."""
    found = {path: describe(path, trace) for path, trace in leaves(traces.schema or {})}
    for keys, piece in pieces(traces, episodes):
        for path, values in leaves(piece):
            if path not in found or values.dtype.kind == "U" or not values.size:
                continue
            leaf, nans = found[path], np.isnan(values)
            for name, extreme in ("min", np.fmin), ("max", np.fmax):
                value = extreme.reduce(values, axis=None)
                leaf[name] = extreme(leaf.setdefault(name, value), value).item()
            leaf["nans"] = leaf.get("nans", 0) + int(np.count_nonzero(nans))
            if nans.any():
                first = int(keys[nans.reshape(len(keys), -1).any(1)].min())
                leaf["first_nan"] = min(leaf.get("first_nan", first), first)
    return list(found.values())


def compression(traces: CircularTraces) -> float | None:
    """How many times as many bytes the compressed traces would take raw, if there are any."""
    ring = store_of(traces).ring
    columns, rows = [x for x in ring.columns if x.leaf.compressed], used(ring.index.streams).sum()
    if not (columns and len(traces)):
        return None
    raw = rows * sum(x.leaf.width for x in columns)
    return float(raw / sum(x.nbytes + 8 * rows for x in columns))


def statistics(values: NDArray[Any]) -> dict[str, float] | None:
    if len(values) == 0:
        return None
    with np.errstate(all="ignore"):
        return {name: float(getattr(values, name)()) for name in ("mean", "std", "min", "max")}


def summarize(traces: CircularTraces) -> tuple[dict[str, Any], NDArray[np.float64]]:
    """All that is printed, and the returns of the finished episodes that are stored whole."""
    episodes = traces.episodes()
    table = {name: episodes[name] for name in ("key", "stream", "steps", "whole")}
    table["end"], whole, returns = ends_of(episodes), episodes.whole & ~episodes.open, np.zeros(0)
    if getattr(episodes.get("reward"), "ndim", None) == 1:
        table["return"] = episodes.reward.astype(np.float64)
        returns = table["return"][whole]
    return {
        "kind": type(traces).__name__,
        "steps": len(traces),
        "capacity": traces.capacity,
        "full": traces.full,
        "streams": traces.num_envs or 1,
        "episodes": len(whole),
        "whole_episodes": int(whole.sum()),
        "cuts": traces.cuts,
        "lengths": statistics(episodes.steps[whole]),
        "returns": statistics(returns),
        "schema": describe_traces(traces, episodes),
        "shifted": traces.shifted,
        "compression": compression(traces),
        "each_episode": table,
    }, returns


def for_json(value: Any) -> Any:
    """JSON has no NaN and no infinity: they become null."""
    if isinstance(value, dict):
        return {name: for_json(x) for name, x in value.items()}
    if isinstance(value, list | np.ndarray):
        return [for_json(x) for x in (value if isinstance(value, list) else value.tolist())]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_text(summary: dict[str, Any]) -> str:
    def short(value: Any) -> str:
        return format(value, "g" if isinstance(value, float) else "")

    def trace(leaf: dict[str, Any]) -> str:
        text = f"{label(leaf['path'])}: {leaf['dtype']} {leaf['shape']}"
        if "nans" in leaf:
            text += f", from {short(leaf['min'])} to {short(leaf['max'])}, {leaf['nans']:,} NaN"
        return text + (f", the first at key {leaf['first_nan']}" if "first_nan" in leaf else "")

    table, below = summary["each_episode"], "\n" + " " * 16
    rows = [list(table), *zip(*(x[-_MOST_LINES:] for x in table.values()), strict=True)]
    lines = [" ".join(f"{short(x):>11}" for x in row) for row in rows]
    if summary["episodes"] > _MOST_LINES:
        lines.append(f"These are the last {_MOST_LINES}. --json lists them all.")
    shown = summary | {
        "capacity": summary["capacity"] or "unbounded",
        "shifted": ", ".join(map(repr, summary["shifted"])) or "none",
        "compression": f"{ratio:.1f} to 1" if (ratio := summary["compression"]) else "none",
        "schema": below.join(map(trace, summary["schema"])),
        "each_episode": below.join(lines) if summary["episodes"] else "none",
    }
    for name in "lengths", "returns":
        shown[name] = ", ".join(f"{k} {x:g}" for k, x in (summary[name] or {}).items()) or "none"
    return "\n".join(
        f"{name.replace('_', ' '):16}{format(value, ',' if type(value) is int else '')}"
        for name, value in shown.items()
    )


def save_picture(traces: CircularTraces, returns: NDArray[np.float64], path: Path) -> None:
    figure: Any = plot(traces)
    if len(returns):
        figure.set_figheight(figure.get_figheight() + 2.5)
        top, bottom = figure.add_gridspec(2, 1)
        figure.axes[0].set_subplotspec(top)
        below = figure.add_subplot(bottom, xlabel="whole episode, by stream", ylabel="return")
        below.plot(returns, ".")
    figure.savefig(path)


def read(path: Path) -> tuple[CircularTraces, dict[str, Any], dict[Any, Trace]]:
    """The steps, what to say of the file, and the cameras that were left out of the steps."""
    if path.is_dir() or path.suffix.lower() in (".hdf5", ".h5"):
        name = "LeRobot" if path.is_dir() else "robomimic"
        module = importlib.import_module(f"..integrations.{name.lower()}", __package__)
        with module.opened(path, Choice()) as source:
            traces, cameras = outline(source)
        nbytes = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
        decoded = traces.nbytes + len(traces) * sum(x.nbytes for x in cameras.values())
        about = {"holds": f"a {name} dataset", "bytes": nbytes, "decoded_bytes": decoded}
        return traces, about, cameras
    with container.reading(path) as reader:
        traces = traces_over(checkpoint.read(reader, mapped=True))
        holds = "traces" if reader.manifest["trajectory"] is None else "a trajectory"
    return traces, {"holds": holds, "bytes": reader.nbytes}, {}


def run(path: Path, as_json: bool, picture: Path | bool | None) -> None:
    traces, about, cameras = read(path.expanduser())
    summary, returns = summarize(traces)
    summary = about | summary
    summary["schema"] += [describe(*each) for each in cameras.items()]
    if picture:
        image = Path(f"{path}.png") if picture is True else picture
        if image.exists() and image.samefile(path):
            raise FileExistsError(f"{image} is the checkpoint itself. Name another image.")
        save_picture(traces, returns, image)
        summary["plot"] = str(image)
    print(json.dumps(for_json(summary), indent=2) if as_json else as_text(summary))
