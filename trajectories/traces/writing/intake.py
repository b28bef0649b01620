"""What the write kernel should find in a push."""

from typing import Any

import numpy as np

from ..._util.trees import Path, leaves, walk
from ...kernels.native.intake import make_intake
from ...kernels.native.objects import ABSENT, INPUT, OPTIONAL, Intake
from ..storage.column import Outside
from ..storage.schema import FLAGS, Trace, twin_path
from ..storage.store import Store
from .steps import PRIORITY, WHERE
from .values import Lead


def value_indices(store: Store) -> dict[Path, int]:
    """The row in `Intake.values` of each part of a step that the write kernel is given."""
    nodes, hidden = (
        _nodes(store),
        {x.site.place for x in store.ring.kinds if isinstance(x, Outside)},
    )
    seen = {x for x, _ in leaves(store.schema.step) if store.schema.column(x) not in hidden}
    return {path: index for index, path in enumerate(nodes) if path in seen}


def intake_of(store: Store, lead: Lead, many: bool) -> Intake:
    nodes, stored, reward = _nodes(store), store.schema.leaves, store.schema.step.get("reward")
    index, prioritized = {path: i for i, path in enumerate(nodes)}, store.priorities is not None
    allowed = {"where": bool(lead), "priority": prioritized} | dict.fromkeys(FLAGS, True)
    inputs = [(index[path], index.get(twin_path(path), 0)) for path, *_ in stored]
    is_number = isinstance(reward, Trace) and not reward.shape and reward.dtype.kind != "U"
    return make_intake(
        nodes,
        {(name,): OPTIONAL if may_come else ABSENT for name, may_come in allowed.items()},
        lead,
        many=many,
        inputs=np.array(inputs, INPUT),
        shifted=sum(leaf.shifted for leaf in stored),
        state=sum(leaf.shifted and leaf.path[0] == "state" for leaf in stored),
        reward=index[("reward",)] if is_number else -1,
    )


def _nodes(store: Store) -> dict[Path, Any]:
    columns, schema = store.ring.kinds, store.schema
    nodes: dict[Path, Any] = {("where",): WHERE, ("priority",): PRIORITY}
    walk(
        lambda *_: None,
        walk(lambda path, _: columns[schema.column(path)].given, schema.step),
        opens=lambda path, node: not isinstance(nodes.setdefault(path, node), Trace),
    )
    return nodes
