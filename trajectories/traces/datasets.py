"""From a robot dataset's episodes to traces: check everything, then store it piece by piece."""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .._util import checks
from .._util.trees import Path, label, leaves
from ..errors import NotEnoughData, SchemaError, warn
from ..kernels.native.jit import entry
from ..kernels.planes import to_planes
from ..kernels.threads import Job, Worker
from .circular import CircularTraces, store_of
from .fitting import deal, traces_of, warn_unless_they_fit
from .storage import memory
from .storage.jpeg import JPEG
from .storage.schema import FLAGS, Trace, twin
from .stream import owner_of
from .writing.inference import text_of
from .writing.values import convert

_PIECE_BYTES = 1 << 24
_JPEG_RATIO = 30  # hopeful, so that what might fit is not refused


class Pictures(NamedTuple):
    """One camera's part of an episode. `read(low, high)` is quickest from front to back."""

    source: str
    trace: Trace  # height, width, channels
    read: Callable[[int, int], Iterable[NDArray[Any]]]


class Episode(NamedTuple):
    """`arrays()` and `pictures` have `length` entries, and `state` one more if it is `final`."""

    source: str
    length: int
    terminated: bool
    arrays: Callable[[], dict[Path, NDArray[Any]]]
    pictures: dict[Path, Pictures]
    final: bool = False


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Name a file in whatever its decoder or its contents cause."""
    try:
        yield
    except (MemoryError, Warning):
        raise
    except FileNotFoundError:
        raise FileNotFoundError(f"{source}: the file is missing.") from None
    except Exception as error:
        cause = f"{error} is missing." if isinstance(error, KeyError) else error
        raise SchemaError(f"{source}: {cause}") from error


def downloaded(path: str | os.PathLike[str]) -> str:
    """The path of a file that is really there."""
    with open(path, "rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise SchemaError("this is a Git LFS pointer. Run `git lfs pull` to get the file.")
    return os.fspath(path)


def chosen(name: str, asked: Any, there: Collection[Any], source: object) -> list[Any]:
    """Those that an argument asks for, or all, in the dataset's order."""
    if asked is None:
        return list(there)
    listed = np.atleast_1d(asked if hasattr(asked, "shape") else _listed(asked)).tolist()
    for item in listed:
        if isinstance(item, bool | list) or item not in there:
            raise ValueError(f"{name}= has {item!r}, but {source} has {list(there)!r:.300}.")
    return list(filter(set(listed).__contains__, there))


def _listed(value: Any) -> Any:
    return list(value) if np.iterable(value) and not isinstance(value, str) else value


def outline(episodes: list[Episode]) -> tuple[CircularTraces, dict[Path, Trace]]:
    """Traces of all but the pictures, and the traces that those would be."""
    traces = load([x._replace(pictures={}) for x in episodes], None, None, None, None, False)
    return traces, {path: _stored(x.trace, None) for path, x in episodes[0].pictures.items()}


def load(
    episodes: list[Episode], into: Any, size: Any, jpeg: Any, directory: Any, transitions: Any
) -> Any:
    """The rest of a reader's `load_dataset`, whose arguments these are."""
    if size is not None:
        if np.shape(size) != (2,):
            raise TypeError(f"size must be (height, width), but got {size!r}.")
        size = tuple(checks.integer("each side of size", side) for side in size)
    if into is not None and not isinstance(traces_of(into), CircularTraces):
        raise TypeError(f"into must be traces, a Trajectory or a stream, but got {into!r}.")
    shifted = ("state",) * checks.flag("transitions", transitions)
    shifted = shifted if into is None else traces_of(into).shifted
    episodes = [episode for episode in episodes if _steps(episode, shifted) > 0]
    if not episodes:
        raise NotEnoughData("the chosen episodes have no step.")
    rows = [_steps(episode, shifted) + 1 for episode in episodes]

    schema = _checked(episodes, size, None if into is None else traces_of(into).schema)
    if into is None:
        cameras = [path for path in episodes[0].pictures if _takes_jpeg(schema[path])]
        coded = {} if jpeg is None else dict.fromkeys(cameras, JPEG(quality=jpeg))
        into = CircularTraces(
            sum(rows), directory=directory, compressed=coded, transitions=transitions
        )
    elif (jpeg and not traces_of(into).compressed) or (transitions and not shifted) or directory:
        warn(
            "jpeg=, directory= and transitions= do nothing with into=, which decides.", UserWarning
        )
    traces, owner = traces_of(into), owner_of(into)
    store = store_of(traces)
    store.check_writable()
    with blaming(episodes[0].source):
        stored = (store.schema or store.schema_of(_nested(schema))).leaves
    if not store.directory and not (traces.capacity and store.schema):
        nbytes = sum(x.width // (_JPEG_RATIO if x.compressed else 1) for x in stored)
        memory.require(
            nbytes * min(sum(rows), traces.capacity or sum(rows)),
            f"this dataset of {sum(rows) - len(rows):,} steps",
            "Pass jpeg=90 to compress its pictures, size=(height, width) to shrink them, or "
            "directory= to keep it on disk.",
        )

    spares_all = warn_unless_they_fit(into, sum(rows) - len(rows), rows) or not len(traces)
    pieces = partial(_pieces, episodes, schema, shifted, size)
    if owner is not traces or not spares_all:  # what is learnt or overwritten cannot be taken back
        for _ in pieces("checking"):
            pass
    store.declare(_nested(schema))
    streams, added = [owner.stream(index) for index in deal(into, rows)], []
    try:
        with contextlib.closing(pieces("loading")) as each:
            for number, is_first, steps in each:
                if is_first:
                    streams[number].end_episode()
                streams[number].extend(**steps)
                added.append(store.newest_keys()[streams[number].index])
    except BaseException:
        traces.drop(np.array(added, np.int64))
        raise
    return into


def _steps(episode: Episode, shifted: tuple[str, ...]) -> int:
    """By the rule of `add_episode`: no transition is invented."""
    lacking = any(name != "state" or not episode.final for name in shifted)
    return episode.length - (lacking and not episode.terminated)


def _takes_jpeg(trace: Trace) -> bool:
    return trace.dtype == np.uint8 and trace.shape[0] in (1, 3)


def _checked(episodes: list[Episode], size: Any, declared: Any) -> dict[Path, Trace]:
    """The traces to read: those that hold every episode, or the `declared` ones if they do."""
    schema: dict[Path, Trace] = dict(leaves(declared or {}))
    for episode in episodes:
        with blaming(episode.source):
            arrays = episode.arrays()
            found = {path: _trace_for(array, path) for path, array in arrays.items()}
            found |= {path: _stored(x.trace, size) for path, x in episode.pictures.items()}
            schema = schema or found
            for path in schema.keys() - found.keys() if declared else schema.keys() ^ found.keys():
                raise SchemaError(
                    f"the traces have {', '.join(map(label, schema))}, but this episode has "
                    f"{', '.join(map(label, found))}: they differ in {label(path)}."
                )
            for path in arrays.keys() & schema.keys():
                if not declared:
                    dtype = np.result_type(schema[path].dtype, found[path].dtype)
                    schema[path] = Trace(schema[path].shape, dtype)
                convert(arrays[path], schema[path], path, arrays[path].shape[:1])
        for path in episode.pictures.keys() & schema.keys():
            if found[path] != schema[path]:
                raise SchemaError(
                    f"{episode.pictures[path].source}: trace {label(path)} is {schema[path]}, but "
                    f"these pictures are {found[path]}. size= gives them another shape."
                )
    return schema


def _stored(picture: Trace, size: Any) -> Trace:
    return Trace((picture.shape[2], *(size or picture.shape[:2])), picture.dtype)


def _trace_for(array: NDArray[Any], path: Path) -> Trace:
    if path[0] in FLAGS:
        raise SchemaError(f"{path[0]!r} cannot name a feature, since it is a flag of every step.")
    text = text_of(array.itemsize // 4)
    return Trace(array.shape[1:], text if array.dtype.kind == "U" else array.dtype)


def _nested(flat: dict[Path, Any]) -> dict[str, Any]:
    tree: dict[Any, Any] = {}
    for path, value in flat.items():
        (tree.setdefault(path[0], {}) if path[1:] else tree)[path[-1]] = value
    return tree


def _pieces(
    episodes: list[Episode], schema: dict[Path, Trace], shifted: Any, size: Any, title: str
) -> Any:
    """An episode's place, whether it begins, and the arguments of an `extend`, in order.

    Each camera has a thread, which decodes the next piece while this one is stored.
    """
    workers = {path: Worker("trajectories-camera") for path in episodes[0].pictures.keys() & schema}
    read = [*schema.values(), *(episodes[0].pictures[path].trace for path in workers)]
    span = max(_PIECE_BYTES // sum(trace.nbytes for trace in read), 4)

    def begun() -> Iterator[Any]:
        for number, episode in enumerate(episodes):
            arrays, count = episode.arrays(), _steps(episode, shifted)
            for low in range(0, count, span):
                high = min(low + span, count)
                parts: dict[Path, Any] = {}
                for path in schema:
                    there = episode.length + (episode.final and path[0] == "state")
                    end = min(high + (path[0] in shifted), there)
                    if path in workers:
                        decode = partial(_decoded, episode.pictures[path], low, end, size)
                        parts[path] = workers[path].submit(Job(decode))
                    else:
                        parts[path] = arrays[path][low:end]
                yield number, low, high - low, np.arange(low, high) == count - 1, parts

    with contextlib.ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.close)
        total = sum(_steps(episode, shifted) for episode in episodes)
        bar = stack.enter_context(tqdm(desc=title, total=total, unit="step", delay=1))
        for piece, _ in itertools.pairwise(itertools.chain(begun(), [None])):
            assert piece is not None
            number, low, count, last, parts = piece
            flag = "terminated" if episodes[number].terminated else "truncated"
            steps: dict[Path, Any] = {(flag,): last}
            for path, part in parts.items():
                array = part.result() if path in workers else part
                steps[path] = array[:count]
                if path[0] in shifted:
                    later = array[1:] if len(array) > count else np.r_[array[1:], array[-1:]]
                    steps[(twin(path[0]), *path[1:])] = later
            yield number, low == 0, _nested(steps)
            bar.update(count)


def _decoded(pictures: Pictures, low: int, high: int, size: Any) -> NDArray[Any]:
    """Channels first, and resized one by one, so that large ones never pile up."""
    due, stored = pictures.trace, _stored(pictures.trace, size)
    block = np.empty((high - low, *stored.shape), stored.dtype)
    with blaming(pictures.source):
        for place, frame in zip(block, pictures.read(low, high), strict=True):
            if frame.shape != due.shape or not np.can_cast(frame.dtype, due.dtype, "equiv"):
                raise SchemaError(f"a picture is {Trace(frame.shape, frame.dtype)}, not {due}.")
            if due.shape[:2] != stored.shape[1:]:
                place[:] = _resized(frame.transpose(2, 0, 1), size)
            elif due.shape[2] == 3 and frame.dtype == np.uint8:
                entry(to_planes)(frame.ravel(), place.ravel())
            else:
                place[:] = frame.transpose(2, 0, 1)
    return block


def _resized(frame: NDArray[Any], size: Any) -> NDArray[Any]:
    """As torchvision's `Resize` does it, so that a robot's own frames can be made to match."""
    import torch

    pixels = torch.from_numpy(frame.astype(np.uint8 if frame.dtype == np.uint8 else np.float32))
    small = torch.nn.functional.interpolate(pixels[None], size, mode="bilinear", antialias=True)
    return (small if frame.dtype.kind == "f" else small.float().round())[0].numpy()
