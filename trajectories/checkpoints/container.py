"""A checkpoint's bytes: a safetensors file with a manifest and checksums. See docs/saving.md.

What the tensors mean is in `traces/saving/`. Reading raises ValueError for whatever is wrong.
"""

import contextlib
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.trees import part_at, walk
from ..errors import CheckpointError
from ..kernels import threads
from . import atomic

PathLike = str | os.PathLike[str]

VERSION = 4
MAX_HEADER = 1 << 26

_MAGIC = b'{"__metadata__":{"format":"trajectories",'
_LENGTH_BYTES = 8
_LARGE = 1 << 19  # bytes that take long enough to move for others to be summed meanwhile
_CHECKSUMS = "checksums"
_CRC, _FLOAT = np.dtype("<u4"), np.dtype(np.float64)
_LIST, _LONG = "manifest", 1024  # how such a tensor's name begins, and the fewest floats in it


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The header's entry for each tensor. Wide dtypes go first, which keeps all of them aligned."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    ordered[_CHECKSUMS] = Tensor((len(tensors) + 1, _CRC.itemsize), np.dtype("u1"))
    entries, end = {}, 0
    for name, (shape, dtype) in ordered.items():
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        code = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        entries[name] = {"dtype": code, "shape": list(shape), "data_offsets": [begin, end]}
    return entries


def _take_long_lists(manifest: Any) -> tuple[Any, dict[str, NDArray[Any]]]:
    """The manifest with None for each long list of floats, and those by their tensors' names."""
    lists = {}

    def opens(path: Any, node: Any) -> bool:
        long = type(node) is list and len(node) >= _LONG and set(map(type, node)) == {float}
        return isinstance(node, dict | list) and not long

    def take(path: Any, leaf: Any) -> Any:
        if type(leaf) is not list:
            return leaf
        lists[_LIST + json.dumps(path)] = np.array(leaf, _FLOAT)
        return None

    return walk(take, manifest, opens=opens), lists


def stamp_of(file: int | Path) -> tuple[int, int]:
    """What changes when a file, open or not, is written to. Its size is first."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def is_checkpoint(file: BinaryIO) -> bool:
    return file.read(_LENGTH_BYTES + len(_MAGIC))[_LENGTH_BYTES:] == _MAGIC


def creating(path: PathLike) -> contextlib.AbstractContextManager[BinaryIO]:
    """The file for a new checkpoint, which may take the place of an older one but nothing else."""
    path = Path(os.path.realpath(os.path.expanduser(path)))
    if path.exists():
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            if not is_checkpoint(file):
                raise FileExistsError(
                    f"{path} exists and is not a checkpoint, so it was left alone. A checkpoint "
                    "is one file: give the name of a new one, or of an older checkpoint."
                )
    return atomic.replacing(path)


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator["FileReader"]:
    source = Path(path).expanduser()
    if source.exists() and not source.is_file():  # opening a pipe would wait for ever
        raise CheckpointError(f"cannot load {source}: a checkpoint is a plain file.")
    with open(source, "rb") as file, blaming(path):
        yield FileReader(file, stamp_of(file.fileno()))


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Whatever goes wrong with a manifest's values in this block is the checkpoint's fault."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"cannot load {source}: {error}") from None
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"cannot load {source}: {error}") from None
    except (LookupError, AttributeError) as error:
        raise CheckpointError(f"cannot load {source}: its header is malformed: {error!r}") from None


class _Cursors:
    """How far each tensor has been read or written, and its checksum so far."""

    def __init__(self, file: BinaryIO, header: bytes, entries: dict[str, Any]) -> None:
        self.file = file
        #: Where each tensor begins in the file.
        self.offsets = {name: len(header) + e["data_offsets"][0] for name, e in entries.items()}
        self.nbytes = len(header) + entries[_CHECKSUMS]["data_offsets"][1]
        self._next = dict(self.offsets)
        self._unsummed, self._unsummed_bytes = list[tuple[str, Any]](), 0
        self._sums = dict.fromkeys(entries, 0) | {_CHECKSUMS: zlib.crc32(header)}

    def place(self, name: str) -> int:
        """Where in the file the tensor's next bytes are."""
        return self._next[name]

    def _move(self, name: str, array: NDArray[Any], move: Callable[[Any], Any]) -> None:
        """Read or write a tensor's next bytes. They must stay as they are until they are summed.

        That takes about as long, so another thread sums the earlier ones meanwhile.
        """
        data = array.reshape(-1).view(np.uint8)
        self.file.seek(self._next[name])
        self._next[name] += len(data)
        if self._unsummed_bytes >= threads.WORTHWHILE * (1 if len(data) > _LARGE else 4):
            threads.share_each(lambda job: job(), [lambda: move(data), self._sum])
        else:
            move(data)
        self._unsummed.append((name, data))
        self._unsummed_bytes += len(data)

    def _sum(self) -> None:
        for name, data in self._unsummed:
            self._sums[name] = zlib.crc32(data, self._sums[name])
        self._unsummed, self._unsummed_bytes = [], 0


class FileWriter(_Cursors):
    """Writes the tensors a piece at a time, each in order, but interleaved as the caller likes."""

    def __init__(self, file: BinaryIO, manifest: Any, tensors: Mapping[str, Tensor]) -> None:
        manifest, lists = _take_long_lists(manifest)
        entries = _entries({**tensors, **{x: Tensor(lists[x].shape, _FLOAT) for x in lists}})
        metadata = {
            "format": "trajectories",
            "version": str(VERSION),
            "manifest": json.dumps(manifest),
        }
        text = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % 64)
        if len(text) > MAX_HEADER:
            raise ValueError(
                f"a manifest may have {MAX_HEADER:,} bytes, but this has {len(text):,}."
            )
        header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        super().__init__(file, header, entries)
        file.write(header)
        for name, numbers in lists.items():
            self.write(name, numbers)

    def write(self, name: str, array: NDArray[Any]) -> None:
        self._move(name, np.ascontiguousarray(array), self.file.write)

    def finish(self) -> None:
        self._sum()
        self.write(_CHECKSUMS, np.array(list(self._sums.values()), _CRC))


class FileReader(_Cursors):
    """Reads the tensors as they were written. Nothing is trusted until `verify` has returned."""

    def __init__(self, file: BinaryIO, stamp: Any = None) -> None:
        self.stamp = stamp  # of the file, before any of it was read
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if not is_checkpoint(file):
            raise ValueError("it does not begin as a checkpoint of trajectories does.")
        file.seek(0)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if not len(_MAGIC) < length <= min(size - _LENGTH_BYTES, MAX_HEADER):
            raise ValueError(
                f"it is cut short or damaged: a header of {length:,} bytes in {size:,}."
            )
        file.seek(0)
        header = file.read(_LENGTH_BYTES + length)
        try:
            self._entries = json.loads(header[_LENGTH_BYTES:])
        except ValueError as error:
            raise ValueError(f"its header is damaged: {error}.") from None
        metadata = self._entries.pop("__metadata__")
        if metadata["version"] not in map(str, range(1, VERSION + 1)):
            raise ValueError(
                f"it has format version {metadata['version']!r:.40}, but this release reads only "
                f"up to {VERSION}. Upgrade trajectories."
            )
        super().__init__(file, header, self._entries)
        if self.nbytes != size:
            raise ValueError(f"it is cut short or damaged: {size:,} bytes, not {self.nbytes:,}.")

        count = len(self._entries)
        file.seek(max(size - count * _CRC.itemsize, 0))
        sums = np.frombuffer(file.read(count * _CRC.itemsize), _CRC).tolist()
        #: What the file gives as each tensor's checksum.
        self.checksums = dict(zip(self._entries, sums, strict=True))
        if self._sums[_CHECKSUMS] != self.checksums.pop(_CHECKSUMS):
            raise ValueError("its header is damaged: the checksum does not match.")
        self.manifest = json.loads(metadata["manifest"])
        self._lists = {
            name: self._put_back(name) for name in self._entries if name.startswith(_LIST)
        }

    def _put_back(self, name: str) -> Tensor:
        """Read a long list into its place in the manifest."""
        if not 0 <= self.length(name) <= self.nbytes // _FLOAT.itemsize:
            raise ValueError(f"tensor {name!r:.200} is longer than the file.")
        self.read(name, numbers := np.empty(self.length(name), _FLOAT))
        self.verify(name)
        *trail, key = json.loads(name.removeprefix(_LIST))
        part_at(self.manifest, tuple(trail))[key] = numbers.tolist()
        return Tensor(numbers.shape, _FLOAT)

    def length(self, name: str) -> int:
        """What the header claims for a tensor's first axis."""
        return self._entries[name]["shape"][0]

    def bytes_of(self, name: str) -> slice:
        """Where in the file a tensor lies."""
        begin, end = self._entries[name]["data_offsets"]
        return slice(self.offsets[name], self.offsets[name] + end - begin)

    def expect(self, tensors: Mapping[str, Tensor]) -> None:
        """Check that the header lists exactly these tensors, where they would have been written."""
        expected = _entries({**tensors, **self._lists})
        for name in expected | self._entries:
            if json.dumps(found := self._entries.get(name)) != json.dumps(expected.get(name)):
                raise ValueError(
                    f"its manifest implies {expected.get(name)} for tensor {name!r:.200}, "
                    f"but its header has {found!r:.200}."
                )

    def read(self, name: str, out: NDArray[Any]) -> None:
        """Fill a contiguous array with the tensor's next bytes."""
        self._move(name, out, self._fill)

    def _fill(self, data: NDArray[np.uint8]) -> None:
        if self.file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError("it was cut short while it was being read.")

    def verify(self, *names: str) -> None:
        """Check the checksums of these tensors, or of all, which must have been read to the end."""
        self._sum()
        for name in names or self.checksums:
            if self._sums[name] != self.checksums[name]:
                raise ValueError(f"tensor {name} is damaged: the checksum does not match.")
