"""Reading and writing Minari datasets. It needs the `minari` extra."""

import copy
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import (
    CircularTraces,
    EpisodesSampler,
    MultiStepSampler,
    NotEnoughData,
    SchemaError,
    Trace,
    to_numpy,
)
from .._util.extras import needs
from .._util.trees import Path, label, leaves, map_leaves, part_at
from ..traces import backstage
from . import _datasets as datasets

with needs("minari"):
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import DATASET_ID_RE
    from minari.storage import get_dataset_path

__all__ = ["load_dataset", "save_dataset"]

#: Each trace's name in a Minari episode.
_FIELDS = {
    "state": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def load_dataset(
    dataset: str | minari.MinariDataset, traces: CircularTraces | None = None
) -> CircularTraces:
    """The observations, actions, rewards and flags of a dataset, as traces.

    The dataset is read twice, so that every episode is checked before the first is stored. An
    episode that ends with neither flag is cut there, and its last step bootstraps.

    Args:
        dataset: a dataset, or the id of a local one. Nothing is downloaded.
        traces: where to add the steps. By default, new traces that hold exactly the dataset, in
            its own dtypes. With `transitions=False` they leave out each final observation.

    Raises:
        SchemaError: if an episode is malformed or does not fit `traces`. It names the episode.
        ValueError: if `traces` are too small. It gives the capacity that would do.
    """
    if not isinstance(dataset, str | minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or its id, but got {dataset!r}.")
    opened = minari.load_dataset(_checked_id(dataset)) if isinstance(dataset, str) else dataset
    return datasets.load(
        lambda _: (_episode(episode, opened) for episode in opened if len(episode)),
        traces,
        transitions=traces is None,
    )


def save_dataset(traces: CircularTraces, dataset_id: str, **options: Any) -> minari.MinariDataset:
    """Write `state`, `action`, `reward` and the flags of every step as a new local dataset.

    Open and half-overwritten episodes are written as far as they are stored. A last step with
    neither flag is marked truncated, since other readers find episodes by the flags. Other threads
    wait meanwhile. After an error, no dataset is left.

    Args:
        traces: the steps.
        dataset_id: such as "cartpole/random-v0".
        **options: for `minari.create_dataset_from_buffers`, which needs `env`, or else both
            `observation_space` and `action_space`. Here `jpeg_encoding`, which loses detail,
            defaults to False.
    """
    if not isinstance(traces, CircularTraces):
        raise TypeError(f"traces must be CircularTraces, but got {traces!r}.")
    if not traces.transitions:
        raise SchemaError(
            "a Minari dataset needs each episode's final observation, but these traces have "
            "transitions=False."
        )
    if len(traces) == 0:
        raise NotEnoughData("no step is stored yet.")
    folder = get_dataset_path(_checked_id(dataset_id))
    if folder.exists():
        raise FileExistsError(f"dataset {dataset_id!r} exists, so it was left alone: {folder}")
    options.setdefault("jpeg_encoding", False)
    try:
        dataset = minari.create_dataset_from_buffers(dataset_id, [], **options)
        with traces.lock:
            _check_space(traces, "state", dataset.observation_space)
            _check_space(traces, "action", dataset.action_space)
            dataset.storage.update_episodes(_episodes(traces))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return minari.load_dataset(dataset_id)


def _checked_id(dataset_id: str) -> str:
    """Minari makes a path of an id before it checks it."""
    match = DATASET_ID_RE.fullmatch(dataset_id)
    if not match or match["version"] is None:
        raise ValueError(f"a dataset id looks like 'cartpole/random-v0', but got {dataset_id!r}.")
    return dataset_id


def _episode(episode: minari.EpisodeData, dataset: minari.MinariDataset) -> datasets.Recording:
    spaces: Any = {"state": dataset.observation_space, "action": dataset.action_space}
    length, arrays = len(episode), {}
    with datasets.blaming(source := f"episode {episode.id} of {dataset.id!r}"):
        for path, leaf in leaves({name: getattr(episode, x) for name, x in _FIELDS.items()}):
            if isinstance(leaf, list) and leaf and isinstance(leaf[0], str):
                space = part_at(spaces, path)
                trace = Trace((), f"U{max(getattr(space, 'max_length', 0), *map(len, leaf), 1)}")
                arrays[path] = backstage.exact_copy(leaf, trace, path, (len(leaf),))
            else:
                arrays[path] = backstage.numbers(leaf, path)
            expected = length + (path[0] == "state")
            if arrays[path].shape[:1] != (expected,):
                raise SchemaError(
                    f"{length} rewards need {expected} {_FIELDS[str(path[0])]}, but trace "
                    f"{label(path)} has shape {arrays[path].shape}."
                )
        terminated, truncated = (
            backstage.exact_copy(arrays.pop(path), Trace((), "bool"), path, (length,))
            for path in [("terminated",), ("truncated",)]
        )
    last = np.arange(length) == length - 1
    return datasets.Recording(source, arrays, {}, terminated, truncated, last, final=True)


def _shapes(tree: Any) -> dict[Path, Any]:
    """The shape of each trace or value, and whether it is text."""
    arrays = [(path, x if isinstance(x, Trace) else np.asarray(x)) for path, x in leaves(tree)]
    return {path: (array.shape, array.dtype.kind == "U") for path, array in arrays}


def _check_space(traces: CircularTraces, name: str, space: Any) -> None:
    stored = (traces.schema or {}).get(name)
    example = copy.deepcopy(space).sample()  # of a copy, since a space has a random stream
    if stored is None or _shapes(stored) != _shapes(example):
        raise SchemaError(f"trace {name!r} is {stored or 'missing'}, but its space is {space}.")


def _episodes(traces: CircularTraces) -> Iterator[EpisodeBuffer]:
    """One at a time, so that writing takes little memory."""
    whole = MultiStepSampler(n=len(traces), batch_size=1, names=[*_FIELDS, "next_state"])
    for index, key in enumerate(EpisodesSampler(partial=True).eligible(traces)):
        batch = to_numpy(whole.gather(traces, [key]))
        fields = {
            field: map_leaves(lambda ragged: ragged.values, batch[name])
            for name, field in _FIELDS.items()
        }
        fields["truncations"][-1] |= not fields["terminations"][-1]
        fields["observations"] = _observations(batch.state, batch.next_state)
        as_lists = map_leaves(lambda x: x.tolist() if x.dtype.kind == "U" else x, fields)
        yield EpisodeBuffer(id=index, **as_lists)


def _observations(state: Any, next_state: Any) -> Any:
    lasts = (ragged.values[-1:] for _, ragged in leaves(next_state))
    return map_leaves(lambda ragged: np.concatenate([ragged.values, next(lasts)]), state)
