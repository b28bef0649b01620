"""What the write kernel should find in a push."""

from typing import Any

import numpy as np

from ..._util.trees import Path, walk
from ...kernels.native.intake import make_intake
from ...kernels.native.objects import ABSENT, INPUT, OPTIONAL, Intake
from ..storage.schema import FLAGS, Schema, Trace, twin
from .steps import PRIORITY, WHERE
from .values import Lead


def value_indices(schema: Schema) -> dict[Path, int]:
    """The row in `Intake.values` of each part of a step."""
    return {path: index for index, path in enumerate(_nodes(schema))}


def intake_of(schema: Schema, lead: Lead, many: bool, prioritized: bool) -> Intake:
    index, stored, reward = value_indices(schema), schema.leaves, schema.step.get("reward")
    allowed = {"where": bool(lead), "priority": prioritized} | dict.fromkeys(FLAGS, True)
    inputs = [(index[path], index.get((twin(str(path[0])), *path[1:]), 0)) for path, *_ in stored]
    is_number = isinstance(reward, Trace) and not reward.shape and reward.dtype.kind != "U"
    return make_intake(
        _nodes(schema),
        {(name,): OPTIONAL if may_come else ABSENT for name, may_come in allowed.items()},
        lead,
        many=many,
        inputs=np.array(inputs, INPUT),
        shifted=sum(leaf.shifted for leaf in stored),
        state=sum(leaf.shifted and leaf.path[0] == "state" for leaf in stored),
        reward=index[("reward",)] if is_number else -1,
    )


def _nodes(schema: Schema) -> dict[Path, Any]:
    nodes: dict[Path, Any] = {("where",): WHERE, ("priority",): PRIORITY}
    walk(
        lambda *_: None,
        schema.step,
        opens=lambda path, node: not isinstance(nodes.setdefault(path, node), Trace),
    )
    return nodes
