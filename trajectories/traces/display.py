"""How traces look in a notebook."""

from html import escape
from typing import Any

from .._util.trees import label, leaves


def as_html(traces: Any) -> str:
    """A line on the fill, and a table of the schema."""
    capacity, count = traces.capacity, len(traces)
    facts = [f"{count:,} steps", f"capacity {capacity:,}" if capacity else "unbounded"]
    if traces.num_envs is not None:
        facts.append(f"{traces.num_envs} streams")
    facts += [f"{traces.cuts:,} cuts", f"{traces.nbytes:,} bytes"]
    bar = f' <progress value="{capacity if traces.full else count}" max="{capacity}"></progress>'
    rows = [
        (label(path), trace.shape, trace.dtype, "yes" if path[0] in traces.shifted else "")
        for path, trace in leaves(traces.schema or {})
    ]
    cells = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    return (
        f"<p><b>{type(traces).__name__}</b>: {', '.join(facts)}{bar if capacity else ''}</p>"
        "<table><tr><th>trace</th><th>shape</th><th>dtype</th><th>shifted</th></tr>"
        + "".join(f"<tr>{row}</tr>" for row in cells)
        + "</table>"
    )
