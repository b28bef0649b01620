"""Reading and writing Minari datasets. It needs the `minari` extra."""

import contextlib
import copy
import functools
import operator
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._util.extras import needs
from .._util.trees import Path, label, leaves, map_leaves, walk
from ..errors import NotEnoughData, SchemaError
from ..samplers.episodes import EpisodesSampler
from ..samplers.windows import MultiStepSampler
from ..traces.circular import CircularTraces, store_of
from ..traces.fitting import warn_unless_they_fit
from ..traces.storage.schema import FLAGS, Trace, check_transitions
from ..traces.writing.values import convert, numbers
from ..transforms import to_numpy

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
            its own dtypes. Too small ones get a warning. With `transitions=False` they leave out
            each episode's final observation.

    Raises:
        SchemaError: if an episode is malformed or does not fit `traces`. It names the episode.
    """
    if not isinstance(dataset, str | minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or its id, but got {dataset!r}.")
    if traces is not None and (not isinstance(traces, CircularTraces) or traces.num_envs):
        raise TypeError(f"traces must be CircularTraces without num_envs, but got {traces!r}.")
    if isinstance(dataset, str):
        dataset = minari.load_dataset(_checked_id(dataset))

    schema, steps, episodes = None, 0, 0
    for episode in filter(len, dataset):
        with _blaming(f"episode {episode.id} of {dataset.id!r}"):
            fields = _fields(episode, dataset)
            schema = _widened(schema, fields)
            if traces is not None:
                layout: Any = {"shifted": traces.shifted, "transitions": traces.transitions}
                _store(CircularTraces(1, traces.schema or _inferred(schema), **layout), fields)
        steps, episodes = steps + len(episode), episodes + 1
    if schema is None:
        raise NotEnoughData(f"dataset {dataset.id!r} has no steps.")

    if traces is None:
        declared = {name: schema[name] for name in ("state", "action", "reward")}
        traces = CircularTraces(steps + episodes, declared)
    warn_unless_they_fit(traces, steps, [steps + episodes])
    with (store := store_of(traces)).lock:
        store.declare(_inferred(schema))
        traces.end_episode()
        for episode in filter(len, dataset):
            _store(traces, _fields(episode, dataset))
    return traces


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
    check_transitions(traces.shifted, "a Minari dataset, for each episode's final observation,")
    if len(traces) == 0:
        raise NotEnoughData("no step is stored yet.")
    folder = get_dataset_path(_checked_id(dataset_id))
    if folder.exists():
        raise FileExistsError(f"dataset {dataset_id!r} exists, so it was left alone: {folder}")
    options.setdefault("jpeg_encoding", False)
    try:
        dataset = minari.create_dataset_from_buffers(dataset_id, [], **options)
        with store_of(traces).lock:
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


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"{source}: {error}") from None


def _fields(episode: minari.EpisodeData, dataset: minari.MinariDataset) -> dict[str, Any]:
    """An episode's arrays by trace name, with their lengths checked."""
    spaces: Any = {"state": dataset.observation_space, "action": dataset.action_space}

    def checked(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, list) and leaf and isinstance(leaf[0], str):
            space = functools.reduce(operator.getitem, path, spaces)
            width = max(getattr(space, "max_length", 0), *map(len, leaf), 1)
            array = convert(leaf, Trace((), f"U{width}"), path, (len(leaf),))
        else:
            array = numbers(leaf, path)
        expected = len(episode) + (path[0] == "state")
        if array.shape[:1] != (expected,):
            raise SchemaError(
                f"{len(episode)} rewards need {expected} {_FIELDS[str(path[0])]}, but trace "
                f"{label(path)} has shape {array.shape}."
            )
        return convert(array, Trace((), "bool"), path, (expected,)) if path[0] in FLAGS else array

    return walk(checked, {name: getattr(episode, field) for name, field in _FIELDS.items()})


def _inferred(schema: Any) -> dict[str, Any]:
    """For traces that have no schema yet: what a first push would fix, with text as well."""
    return {"state": schema["state"], "action": schema["action"], "reward": Trace()}


def _widened(schema: Any, fields: dict[str, Any]) -> Any:
    """The schema that holds both. Minari stores each episode in the dtypes that it came in."""
    found = map_leaves(lambda array: Trace(array.shape[1:], array.dtype), fields)
    if schema is None:
        return found
    if _shapes(found) != _shapes(schema):
        raise SchemaError(f"it has {found}, but the episodes before have {schema}.")
    before = dict(leaves(schema))
    dtypes = (np.result_type(trace.dtype, before[path].dtype) for path, trace in leaves(found))
    return map_leaves(lambda trace: Trace(trace.shape, next(dtypes)), found)


def _shapes(tree: Any) -> dict[Path, Any]:
    """The shape of each trace or value, and whether it is text."""
    arrays = [(path, x if isinstance(x, Trace) else np.asarray(x)) for path, x in leaves(tree)]
    return {path: (array.shape, array.dtype.kind == "U") for path, array in arrays}


def _store(traces: CircularTraces, fields: dict[str, Any]) -> None:
    steps = fields | {"state": map_leaves(lambda array: array[:-1], fields["state"])}
    if traces.transitions:
        steps["next_state"] = map_leaves(lambda array: array[1:], fields["state"])
    traces.extend(**steps)
    traces.end_episode()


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
