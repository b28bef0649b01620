"""The loader behind every `load_dataset`: check all episodes, see that they fit, and store them."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import JPEG, CircularTraces, NotEnoughData, SchemaError, Trace
from .._util import checks
from .._util.trees import Path, label, leaves
from ..traces import backstage

PIECE_BYTES = 1 << 24
_MOST_JOINED = 64

Flags = NDArray[np.bool_]
Size = tuple[int, int] | None


@dataclass
class Pictures:
    """One camera's part of an episode. `read(numbers)` gives them in turn, with channels last."""

    source: str
    trace: Trace  # of one picture, with channels first
    is_colour: bool  # or else it holds depths or labels, which no averaging may mix
    read: Callable[[Any], Iterator[NDArray[Any]]]
    numbers: NDArray[np.int64]
    external: backstage.External | None = None  # with it, the traces store only the numbers

    def stored(self, size: Size) -> Trace:
        return Trace((self.trace.shape[0], *(size or self.trace.shape[1:])), self.trace.dtype)


@dataclass
class Recording:
    """Rows that go into one stream. Flags before the last row part them into several episodes."""

    source: str
    arrays: dict[Path, Any]  # each is sliced from front to back; `next_state` may be among them
    pictures: dict[Path, Pictures]
    terminated: Flags
    truncated: Flags
    last: Flags  # the rows from which the next one does not follow
    final: bool = False  # whether `state` has one row more, for the last step's `next_state`


#: What a reader is: given whether the traces have transitions, it goes through its episodes anew.
Source = Callable[[bool], Iterable[Recording]]


def ends(terminal: Flags, transitions: bool) -> tuple[Flags, Flags, Flags]:
    """The flags of a demonstration. Plain steps never bootstrap, so they keep it whole."""
    last = np.arange(len(terminal)) == len(terminal) - 1
    terminated = terminal if transitions else terminal & last
    return terminated, last & ~terminated, last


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
    if np.iterable(asked) and not isinstance(asked, str) and not hasattr(asked, "shape"):
        asked = list(asked)
    listed = np.atleast_1d(asked).tolist()
    for item in listed:
        if isinstance(item, bool | list) or item not in there:
            raise ValueError(f"{name}= has {item!r}, but {source} has {list(there)!r:.600}.")
    return list(filter(set(listed).__contains__, there))


def path_of(feature: str, observed: str, renamed: Mapping[str, str]) -> Path:
    """That of a feature's trace. The names of observations begin with `observed`."""
    if feature.startswith(observed):
        return "state", feature.removeprefix(observed)
    return (renamed.get(feature, f"{feature}_" if backstage.is_reserved(feature) else feature),)


def is_colour(name: str, channels: int) -> bool:
    """Simulators also draw labels in colours, and only the name tells those."""
    return channels >= 3 and not re.search("mask|segment", name, re.IGNORECASE)


@dataclass
class Choice:
    """The arguments of a robot's reader that say what to read."""

    episodes: Any = None
    cameras: Any = None
    features: Any = None
    terminated: Any = None

    def __post_init__(self) -> None:
        if self.terminated is not False and not isinstance(self.terminated, str | None):
            raise TypeError(
                f"terminated must name a feature or be False, but got {self.terminated!r}."
            )

    def among(
        self, paths: dict[str, Path], cameras: list[str], usual: list[str], source: object
    ) -> dict[str, Path]:
        """The chosen features and cameras, with the paths of their traces."""
        if self.features is not None:  # by the dataset's names, or by those of their traces
            others = [name for name in paths if name not in cameras]
            known = {paths[name][-1]: name for name in sorted(others, key=lambda x: -len(paths[x]))}
            known |= {name: name for name in others}
            wanted = {known[name] for name in chosen("features", self.features, known, source)}
            usual = [name for name in others if name in wanted]
        keys = {paths[name][-1]: name for name in cameras}
        names = [*usual, *(keys[key] for key in chosen("cameras", self.cameras, keys, source))]
        taken = [paths[name] for name in names]
        for name, path in zip(names, taken, strict=True):
            if taken.count(path) > 1 or (path[1:] and path[:1] in taken):
                raise SchemaError(
                    f"{source}: feature {name!r} and another are both {label(path[:1])}. Choose "
                    "with features=."
                )
        return dict(zip(names, taken, strict=True))


def outline(source: Source) -> tuple[CircularTraces, dict[Path, Trace]]:
    """Traces of all but the pictures, and the traces that those would be."""
    traces = load(lambda transitions: (replace(x, pictures={}) for x in source(transitions)))
    return traces, {path: x.trace for path, x in next(iter(source(False))).pictures.items()}


def load(
    source: Source,
    into: Any = None,
    size: Any = None,
    jpeg: int | None = None,
    directory: Any = None,
    transitions: bool = False,
    first_cure: str = "",
) -> Any:
    """The rest of a reader's `load_dataset`. `first_cure` is its own for a lack of memory."""
    if size is not None:
        if np.shape(size) != (2,):
            raise TypeError(f"size must be (height, width), but got {size!r}.")
        size = tuple(checks.integer("each side of size", side) for side in size)
    transitions = checks.flag("transitions", transitions)
    given = None if into is None else backstage.traces_of(into)
    if into is not None:
        if not isinstance(given, CircularTraces):
            raise TypeError(f"into must be traces, a Trajectory or a stream, but got {into!r}.")
        if jpeg is not None or directory is not None or transitions > given.transitions:
            raise ValueError(
                "into= decides how steps are stored, so jpeg=, directory= and transitions= cannot. "
                "Build those traces with compressed={path: JPEG()}, directory= or transitions=."
            )
        transitions = given.transitions
    episodes = partial(source, transitions)
    cameras = next((episode.pictures for episode in episodes()), {})
    # A camera beside `state`, as openpi names them, has a next picture too.
    shifted = ("state", *(str(x[0]) for x in cameras if len(x) == 1)) if transitions else ()
    shifted = shifted if given is None else given.shifted

    external: Any = {path: x.external for path, x in cameras.items() if x.external}
    schema, steps, rows = _survey(episodes(), size, shifted, given)
    if into is None:
        colours = [path for path, x in cameras.items() if x.is_colour and _takes_jpeg(x.trace)]
        compressed = {} if jpeg is None else dict.fromkeys(colours, JPEG(jpeg))
        into = CircularTraces(
            sum(rows),
            shifted=shifted,
            directory=directory,
            compressed=external or compressed,
            transitions=transitions,
        )
    traces = backstage.traces_of(into)
    streams = _deal(into, steps, rows)
    cure = "Give its traces a directory=."
    if cameras:
        cure = (
            f"Pass {first_cure}jpeg=90 to compress its pictures, size=(height, width) to shrink "
            "them, or directory= to keep it on disk."
        )
    if not external:
        purpose = f"this dataset of {steps:,} steps"
        backstage.require_memory(traces, _nested(schema), sum(rows), purpose, cure)

    pieces = partial(_steps, schema=schema, shifted=shifted, size=size)
    if cameras.keys() & schema.keys() and (backstage.owner_of(into) is not traces or traces.full):
        # What is learnt or overwritten cannot be taken back, and only decoding finds some damage.
        for _ in itertools.chain.from_iterable(map(pieces, episodes())):
            pass
    backstage.store_of(traces).declare(_nested(schema))
    backstage.store_of(traces).widen_text(schema)
    writes = ((index, pieces(episode)) for index, episode in _joined(streams, episodes()))
    _store(backstage.owner_of(into), streams, writes)
    return into


def _takes_jpeg(trace: Trace) -> bool:
    return trace.dtype == np.uint8 and trace.shape[0] == 3


def _survey(
    episodes: Iterable[Recording],
    size: Size,
    shifted: tuple[str, ...],
    given: CircularTraces | None,
) -> tuple[dict[Path, Trace], int, list[int]]:
    """Check all but the pictures' insides. It gives the schema, the steps and each one's rows."""
    declared = dict(leaves(given.schema or {})) if given is not None else {}
    schema, steps, rows = dict(declared), 0, []
    for episode in episodes:
        paths = [x for x in (*episode.arrays, *episode.pictures) if x[0] != "next_state"]
        before = list(schema or paths)
        for path in set(before) - set(paths) if declared else set(before) ^ set(paths):
            raise SchemaError(
                f"{episode.source}: the traces have {', '.join(map(label, before))}, but this "
                f"episode has {', '.join(map(label, paths))}: they differ in {label(path)}."
            )
        for piece in _pieces(replace(episode, pictures={}), before, size):
            with blaming(episode.source):
                for path, array in piece.items():
                    _fit(schema, path, array, bool(declared))
        for path in filter(before.__contains__, episode.pictures):
            found = episode.pictures[path].stored(size)
            if schema.setdefault(path, found) != found:
                raise SchemaError(
                    f"{episode.pictures[path].source}: trace {label(path)} is {schema[path]}, but "
                    f"these pictures are {found}. size= gives them another shape."
                )
        is_step = _are_steps(episode, shifted)
        closes = episode.terminated | episode.truncated | episode.last | _before(~is_step)
        steps += (count := int(np.count_nonzero(is_step)))
        rows.append(count + int(np.count_nonzero(is_step & closes)))
    if not steps:
        raise NotEnoughData("the chosen episodes have no step, or none with a next state.")
    if given is not None and not declared and ("reward",) in schema:  # as a first push would fix it
        schema["reward",] = Trace(schema["reward",].shape)
    return schema, steps, rows


def _fit(schema: dict[Path, Trace], path: Path, array: NDArray[Any], is_declared: bool) -> None:
    """See that the schema holds this array. A declared one only lets its text get wider."""
    stored = ("state", *path[1:]) if path[0] == "next_state" else path
    trace = schema[stored] = schema.get(stored) or Trace(array.shape[1:], array.dtype)
    if (array.shape[1:], array.dtype) != (trace.shape, trace.dtype):
        if path == stored and (not is_declared or trace.dtype.kind == "U"):
            trace = schema[path] = Trace(trace.shape, np.result_type(trace.dtype, array.dtype))
        backstage.exact_copy(array, trace, path, array.shape[:1])


def _are_steps(episode: Recording, shifted: tuple[str, ...]) -> Flags:
    """No transition is invented: a row with no next state is a step only if it is terminal."""
    has_next = episode.final or any(path[0] == "next_state" for path in episode.arrays)
    if all(name == "state" and has_next for name in shifted):
        return np.ones(len(episode.last), bool)
    return ~episode.last | episode.terminated


def _before(flags: Flags) -> Flags:
    """The rows before those that are flagged."""
    return np.concatenate([flags[1:], [False]])


def _deal(into: Any, steps: int, rows: list[int]) -> list[int]:
    """A stream for each episode: the emptiest of those of `into` in its turn.

    The steps that are stored must fit too, unless the traces already overwrite their oldest.
    """
    traces, among = backstage.traces_of(into), None
    if backstage.owner_of(into) is not into:
        among = np.atleast_1d(into.index)
    store, lengths = backstage.store_of(traces), [max(count - 1, 0) for count in rows]
    streams = store.deal(lengths, among, by_rows=True)  # since it is rows that must fit
    store.check_free(np.unique(streams))
    given, added = store.rows_given(), np.bincount(streams, rows, store.streams)
    most = int((added if traces.full else added + given)[streams].max()) - 1  # one row is spare
    if traces.capacity is not None and most > math.ceil(traces.capacity / len(added)):
        what = f"the dataset's {steps} steps"
        if len(traces) and not traces.full:
            what += f" and the {len(traces)} stored ones"
        if (used := len(set(streams))) < store.streams:
            what += f", in {used} of the {store.streams} streams,"
        raise ValueError(
            f"{what} do not fit into traces of capacity {traces.capacity}, so nothing was stored. "
            f"A capacity of {most * len(added)} would hold them all."
        )
    return streams


def _joined(streams: list[int], episodes: Iterable[Recording]) -> Iterator[tuple[int, Recording]]:
    """Each with its stream. A write has a fixed cost, so small ones of one form come as one."""

    def kind(item: tuple[int, int, Recording]) -> Any:
        number, stream, episode = item
        nbytes = sum(getattr(x, "nbytes", PIECE_BYTES) for x in episode.arrays.values())
        if episode.pictures or episode.final or nbytes * _MOST_JOINED > PIECE_BYTES:
            return number
        return number // _MOST_JOINED, stream, [(x, y.dtype) for x, y in episode.arrays.items()]

    items = zip(range(len(streams)), streams, episodes, strict=True)
    for _, group in itertools.groupby(items, kind):
        _, (stream, *_), parts = zip(*group, strict=True)
        episode = parts[0]
        if len(parts) > 1:
            arrays = {key: np.concatenate([x.arrays[key] for x in parts]) for key in episode.arrays}
            flags = np.hstack([(x.terminated, x.truncated, x.last) for x in parts])
            episode = Recording(episode.source, arrays, {}, *flags)
        yield stream, episode


def _store(owner: Any, streams: list[int], writes: Iterable[tuple[int, Iterable[Any]]]) -> None:
    """Extend a stream by each episode's pieces. After any error or a Ctrl-C, drop them again."""
    traces = backstage.traces_of(owner)
    newest = backstage.store_of(traces).newest_keys()
    used = {x: owner.stream(x) for x in set(streams)}
    try:
        for index, pieces in writes:
            used[index].end_episode()
            for steps in pieces:
                used[index].extend(**steps)
        for stream in used.values():
            stream.end_episode()
    except BaseException:
        stored = traces.episodes()
        is_new = np.isin(stored.stream, streams) & (stored.key > newest[stored.stream])
        traces.drop(stored.key[is_new])
        raise


def _steps(
    episode: Recording, schema: dict[Path, Trace], shifted: tuple[str, ...], size: Size
) -> Iterator[dict[str, Any]]:
    """The arguments of one `extend` after another."""
    is_step, low = _are_steps(episode, shifted), 0
    # A time limit on a row that is left out goes to the step before it.
    inherits = _before(episode.truncated & ~is_step) & ~episode.terminated
    flags = {("terminated",): episode.terminated, ("truncated",): episode.truncated | inherits}
    pieces = itertools.chain(_pieces(episode, schema, size), [None])
    for piece, following in itertools.pairwise(pieces):
        assert piece is not None
        rows = slice(low, low + max(map(len, piece.values())))
        low, last, kept = rows.stop, episode.last[rows], is_step[rows]
        steps = {path: piece[path][: len(last)] for path in schema}
        for path in (path for path in schema if path[0] in shifted):
            twin = backstage.twin_path(path)
            if twin in piece:
                steps[twin] = piece[twin]
                continue
            window = np.concatenate([piece[path], (following or piece)[path][:1]])
            goes_on = ~last | (episode.final and path[0] == "state")
            steps[twin] = window[np.arange(len(last)) + goes_on]
        steps |= {path: flag[rows] for path, flag in flags.items()}
        if not kept.all():
            steps = {path: x[kept] for path, x in steps.items()}
        for path in (path for path, x in episode.pictures.items() if x.external):
            for each in steps.keys() & {path, backstage.twin_path(path)}:
                steps[each] = backstage.Codes(steps[each])
        if kept.any():
            yield _nested(steps)


def _pieces(episode: Recording, paths: Collection[Path], size: Size) -> Iterator[dict[Path, Any]]:
    """The rows of these paths and of their given twins, a few megabytes at a time."""
    twins = [backstage.twin_path(path) for path in paths if path[0] == "state"]
    arrays = {path: episode.arrays[path] for path in (*paths, *twins) if path in episode.arrays}
    arrays |= {path: x.numbers for path, x in episode.pictures.items() if x.external}
    cameras = {path: x for path, x in episode.pictures.items() if path in paths and not x.external}
    frames = {path: x.read(x.numbers) for path, x in cameras.items()}
    nbytes = sum(8 * math.prod(x.shape[1:]) for x in arrays.values())
    nbytes += sum(x.stored(size).nbytes for x in cameras.values())
    span = max(PIECE_BYTES // max(nbytes, 1), 4)
    for low in range(0, len(episode.last) + episode.final, span):
        with blaming(episode.source):
            piece = {path: _array(x[low : low + span], path) for path, x in arrays.items()}
        jobs = []
        for path, pictures in cameras.items():
            trace, count = pictures.stored(size), len(pictures.numbers[low : low + span])
            piece[path] = np.empty((count, *trace.shape), trace.dtype)
            jobs.append(partial(_decode, piece[path], frames[path], pictures))
        backstage.share_each(lambda job: job(), jobs)
        yield piece


def _array(rows: Any, path: Path) -> NDArray[Any]:
    is_ready = type(rows) is np.ndarray and rows.dtype.kind in "biufU"
    array = rows if is_ready else backstage.numbers(rows, path)
    return array[:, 0] if path == ("reward",) and array.shape[1:] == (1,) else array


def _decode(block: NDArray[Any], frames: Iterator[Any], pictures: Pictures) -> None:
    with blaming(pictures.source):
        for place in block:
            fill(place, next(frames), pictures.trace, pictures.is_colour)


def fill(place: NDArray[Any], frame: NDArray[Any], due: Trace, is_colour: bool) -> None:
    """Put a frame there, with channels first. Each is resized as it comes, so none pile up."""
    planes = frame.transpose(2, 0, 1)
    if planes.shape != due.shape or not np.can_cast(frame.dtype, due.dtype, "equiv"):
        raise SchemaError(f"a picture is {Trace(planes.shape, frame.dtype)}, not {due}.")
    if place.shape != due.shape:
        place[:] = _resized(planes, place.shape[1:], is_colour)
    elif _takes_jpeg(due):
        backstage.to_planes(frame, place)
    else:
        place[:] = planes


def _resized(planes: NDArray[Any], size: Any, is_colour: bool) -> NDArray[Any]:
    """As torchvision's `Resize` does it, so that a robot's own frames can be made to match."""
    if not is_colour:  # by "nearest-exact"
        sides = zip(planes.shape[1:], size, strict=True)
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides)
        return planes[:, rows[:, None], columns]
    import torch

    pixels = torch.from_numpy(planes.astype(np.uint8 if planes.dtype == np.uint8 else np.float32))
    small = torch.nn.functional.interpolate(pixels[None], size, mode="bilinear", antialias=True)
    return (small if planes.dtype.kind == "f" else small.float().round())[0].numpy()


def _nested(flat: dict[Path, Any]) -> Any:
    """The dicts and tuples that have these leaves."""
    if () in flat:
        return flat[()]
    parts: dict[Any, dict[Path, Any]] = {}
    for path, value in flat.items():
        parts.setdefault(path[0], {})[path[1:]] = value
    nested = {key: _nested(part) for key, part in parts.items()}
    return tuple(nested.values()) if 0 in nested else nested
