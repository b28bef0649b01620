"""Warnings for a first push that is stored as told, but is seldom what was meant."""

import re
from collections.abc import Mapping
from typing import Any

from ..._util.trees import leaves
from ...errors import warn

_USUAL_NAMES = {
    "terminated": r"(is_?|next_|not_?)?(done|term|terminal|terminated?|termination)s?"
    r"|is_last|episode_ends?",
    "truncated": r"(is_?|next_)?(trunc|truncated?|truncation|time_?out|time_?limit(.truncated)?)s?",
}


def check_flag_names(step: Mapping[str, Any]) -> None:
    for flag, pattern in _USUAL_NAMES.items():
        for name in step if flag not in step else ():
            if re.fullmatch(pattern, name, re.IGNORECASE):
                warn(f"{name!r} is an ordinary trace, and ends no episode. Push {flag}=.")


def check_lone_axis(step: Mapping[str, Any]) -> None:
    """For a push without `num_envs` that fixes the schema."""
    shapes = [tuple(getattr(value, "shape", ())) for _, value in leaves(step)]
    if "reward" in step and all(x[:1] == (1,) for x in shapes) and max(map(len, shapes)) > 1:
        warn(
            "every value of this first push has an axis of length 1 in front, as a vector "
            "environment of one gives. The traces keep that axis, so batches will have it too. "
            "Pass num_envs=1 if it counts environments, or else declare a schema.",
            UserWarning,
        )
