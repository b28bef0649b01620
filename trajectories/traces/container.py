"""A checkpoint's bytes: a safetensors file with a manifest and checksums. See docs/saving.md.

What the tensors mean is in `saving`. Reading raises ValueError for whatever is wrong.
"""

import json
import math
import os
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

VERSION = 1
MAX_HEADER = 1 << 26

_MAGIC = b'{"__metadata__":{"format":"trajectories",'
_LENGTH_BYTES = 8
_CHECKSUMS = "checksums"
_CRC = np.dtype("<u4")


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


def is_checkpoint(file: BinaryIO) -> bool:
    return file.read(_LENGTH_BYTES + len(_MAGIC))[_LENGTH_BYTES:] == _MAGIC


class _Cursors:
    """How far each tensor has been read or written, and its checksum so far."""

    def __init__(self, file: BinaryIO, header: bytes, entries: dict[str, Any]) -> None:
        self.file = file
        #: Where each tensor begins in the file.
        self.offsets = {name: len(header) + e["data_offsets"][0] for name, e in entries.items()}
        self.nbytes = len(header) + entries[_CHECKSUMS]["data_offsets"][1]
        self._next = dict(self.offsets)
        self._sums = dict.fromkeys(entries, 0) | {_CHECKSUMS: zlib.crc32(header)}

    def _seek(self, name: str, array: NDArray[Any]) -> Any:
        self.file.seek(self._next[name])
        self._next[name] += array.nbytes
        return array.reshape(-1).view(np.uint8)


class Writer(_Cursors):
    """Writes the tensors a piece at a time, each in order, but interleaved as the caller likes."""

    def __init__(self, file: BinaryIO, manifest: Any, tensors: Mapping[str, Tensor]) -> None:
        entries = _entries(tensors)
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

    def write(self, name: str, array: NDArray[Any]) -> None:
        data = self._seek(name, np.ascontiguousarray(array))
        self.file.write(data)
        self._sums[name] = zlib.crc32(data, self._sums[name])

    def finish(self) -> None:
        self.write(_CHECKSUMS, np.array(list(self._sums.values()), _CRC))


class Reader(_Cursors):
    """Reads the tensors as `Writer` writes them. Nothing is trusted until `verify` has returned."""

    def __init__(self, file: BinaryIO) -> None:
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
        if metadata["version"] != str(VERSION):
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
        self._expected = dict(zip(self._entries, sums, strict=True))
        if self._sums[_CHECKSUMS] != self._expected.pop(_CHECKSUMS):
            raise ValueError("its header is damaged: the checksum does not match.")
        self.manifest = json.loads(metadata["manifest"])

    def length(self, name: str) -> int:
        """What the header claims for a tensor's first axis."""
        return self._entries[name]["shape"][0]

    def expect(self, tensors: Mapping[str, Tensor]) -> None:
        """Check that the header lists exactly these tensors, where they would have been written."""
        expected = _entries(tensors)
        for name in expected | self._entries:
            if json.dumps(found := self._entries.get(name)) != json.dumps(expected.get(name)):
                raise ValueError(
                    f"its manifest implies {expected.get(name)} for tensor {name!r:.200}, "
                    f"but its header has {found!r:.200}."
                )

    def read(self, name: str, out: NDArray[Any]) -> None:
        """Fill a contiguous array with the tensor's next bytes."""
        data = self._seek(name, out)
        if self.file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError("it was cut short while it was being read.")
        self._sums[name] = zlib.crc32(data, self._sums[name])

    def verify(self, *names: str) -> None:
        """Check the checksums of these tensors, or of all, which must have been read to the end."""
        for name in names or self._expected:
            if self._sums[name] != self._expected[name]:
                raise ValueError(f"tensor {name} is damaged: the checksum does not match.")
