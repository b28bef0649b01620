"""`python -m trajectories info PATH` describes a checkpoint, without reading it into memory."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.trees import label, leaves
from ..checkpoints import container
from ..plotting import plot
from ..samplers.episodes import EpisodesSampler
from ..traces.circular import CircularTraces, store_of
from ..traces.prioritized import traces_over
from ..traces.saving import checkpoint
from ..traces.storage.index import used
from ..traces.storage.schema import Trace, name_of

_STEPS_AT_ONCE = 1 << 20


def episode_returns(traces: CircularTraces) -> NDArray[np.float64]:
    """The undiscounted return of each episode that is stored whole, if rewards are scalars."""
    reward = (traces.schema or {}).get("reward")
    if not isinstance(reward, Trace) or reward.shape or reward.dtype.kind == "U":
        return np.zeros(0)
    sampler = EpisodesSampler(names="reward")
    returns = [np.zeros(0)]
    for keys in np.array_split(sampler.eligible(traces), 1 + len(traces) // _STEPS_AT_ONCE):
        rewards = sampler.gather(traces, keys).reward
        returns.append(np.add.reduceat(rewards.values, rewards.offsets[:-1], dtype=np.float64))
    return np.concatenate(returns)


def compression(traces: CircularTraces) -> float | None:
    """How many times as many bytes the compressed traces would take raw, if there are any."""
    store = store_of(traces)
    columns, rows = [x for x in store.ring.kinds if x.leaf.compressed], used(store.ring.index).sum()
    if not (columns and len(traces)):
        return None
    return float(
        rows * sum(x.leaf.width for x in columns) / sum(x.nbytes + 8 * rows for x in columns)
    )


def summarize(traces: CircularTraces, returns: NDArray[np.float64]) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        functions = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
        figures = {name: float(f(returns)) for name, f in functions.items() if len(returns)}  # type: ignore[operator]
    return {
        "kind": type(traces).__name__,
        "steps": len(traces),
        "capacity": traces.capacity,
        "full": traces.full,
        "streams": traces.num_envs or 1,
        "episodes": len(EpisodesSampler(partial=True).eligible(traces)),
        "whole_episodes": len(EpisodesSampler().eligible(traces)),
        "cuts": traces.cuts,
        "returns": {k: v if math.isfinite(v) else None for k, v in figures.items()} or None,
        "schema": [
            {"path": path, "shape": trace.shape, "dtype": name_of(trace.dtype)}
            for path, trace in leaves(traces.schema or {})
        ],
        "shifted": traces.shifted,
        "compression": compression(traces),
    }


def as_text(summary: dict[str, Any]) -> str:
    returns = (summary["returns"] or {}).items()
    shown = summary | {
        "capacity": summary["capacity"] or "unbounded",
        "returns": ", ".join(f"{k} {math.nan if v is None else v:g}" for k, v in returns) or "none",
        "shifted": ", ".join(map(repr, summary["shifted"])),
        "compression": f"{ratio:.1f} to 1" if (ratio := summary["compression"]) else "none",
        "schema": ("\n" + " " * 16).join(
            f"{label(leaf['path'])}: {leaf['dtype']} {leaf['shape']}" for leaf in summary["schema"]
        ),
    }
    return "\n".join(
        f"{name.replace('_', ' '):16}{format(value, ',' if type(value) is int else '')}"
        for name, value in shown.items()
    )


def save_picture(traces: CircularTraces, returns: NDArray[np.float64], path: Path) -> None:
    figure: Any = plot(traces)
    if len(returns):
        figure.set_figheight(figure.get_figheight() + 2.5)
        grid = figure.add_gridspec(2, 1)
        figure.axes[0].set_subplotspec(grid[0])
        axes = figure.add_subplot(
            grid[1], xlabel="whole episode, stream after stream", ylabel="return"
        )
        axes.plot(returns, ".")
    figure.savefig(path)


def run(path: Path, as_json: bool, picture: Path | bool | None) -> None:
    with container.reading(path) as reader:
        traces = traces_over(checkpoint.read(reader, mapped=True))
        holds = "traces" if reader.manifest["trajectory"] is None else "a trajectory"
    returns = episode_returns(traces)
    summary = {"holds": holds, "bytes": reader.nbytes} | summarize(traces, returns)
    if picture:
        image = Path(f"{path}.png") if picture is True else picture
        if image.exists() and image.samefile(path):
            raise FileExistsError(f"{image} is the checkpoint itself. Name another image.")
        save_picture(traces, returns, image)
        summary["plot"] = str(image)
    print(json.dumps(summary, indent=2) if as_json else as_text(summary))
