"""Compressed columns in a checkpoint: the bytes as they are, with references that count from 0."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ..._util.trees import label
from ...checkpoints.container import Reader, Tensor, Writer
from ...kernels.coder import first_damaged
from ...kernels.native.jit import entry
from ...kernels.tables import Ring
from ..storage import layout, memory
from ..storage.memory import PIECE_BYTES
from ..storage.pages import Page, new_page
from ..storage.schema import Schema


def _coded(schema: Schema) -> list[tuple[int, str, str]]:
    """Each compressed leaf's index, and the names of its tensors of sizes and of bytes."""
    paths = [(i, json.dumps(x.path)) for i, x in enumerate(schema.leaves) if x.compressed]
    return [(index, f"sizes{path}", f"bytes{path}") for index, path in paths]


def _tensors(sizes: str, data: str, streams: int, nbytes: int) -> dict[str, Tensor]:
    return {sizes: Tensor((streams,), np.dtype(np.int64)), data: Tensor((nbytes,), np.dtype("u1"))}


class Saving:
    """What there is to write of a ring's logs.

    Attributes:
        tensors: the further ones that it needs.
        views: `layout.views`, with the references as the file has them.
    """

    def __init__(self, schema: Schema, ring: Ring) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.views, self._pieces = layout.views(ring), list[tuple[str, NDArray[Any]]]()
        for index, sizes_name, bytes_name in _coded(schema):
            column, sizes = ring.columns[index], np.zeros(len(ring.streams), np.int64)
            references = self.views[2 + index] = self.views[2 + index].copy()
            for owner, run in enumerate(layout.runs(ring)):
                if live := ring.pages.live(ring, column, owner):
                    starts, lengths = np.array([(x.ctypes.data, len(x)) for x in live]).T
                    starts -= ring.logs.table["base"][column["log"] + owner]
                    order, moves = np.argsort(starts), np.cumsum(lengths) - lengths - starts
                    pieces = np.searchsorted(starts[order], references[run] >> 8, side="right") - 1
                    references[run] += moves[order[pieces]] << 8
                    sizes[owner] = lengths.sum()
                    self._pieces += [(bytes_name, piece) for piece in live]
            self._pieces.append((sizes_name, sizes))
            self.tensors |= _tensors(sizes_name, bytes_name, len(sizes), int(sizes.sum()))

    def write(self, writer: Writer) -> None:
        for name, piece in self._pieces:
            writer.write(name, piece)


def expected(reader: Reader, schema: Schema, streams: int) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for _, sizes, data in _coded(schema):
        nbytes = checks.integer("the compressed bytes", reader.length(data), least=0)
        tensors |= _tensors(sizes, data, streams, nbytes)
    return tensors


def read(reader: Reader, schema: Schema, ring: Ring) -> dict[int, NDArray[np.int64]]:
    """Give each log one page, in the file itself if the ring is. Returns each column's sizes."""
    found, mapped = {}, not ring.memory.flags.writeable
    for index, sizes_name, name in _coded(schema):
        reader.read(sizes_name, sizes := np.empty(len(ring.streams), np.int64))
        if sizes.min() < 0 or sum(sizes.tolist()) != reader.length(name):
            raise ValueError(f"the sizes in tensor {sizes_name} do not add up to its bytes.")
        found[index], offset = sizes, reader.offsets[name]
        memory.require(
            0 if mapped else reader.length(name), "its compressed traces", "Pass mmap=True."
        )
        for log, size in enumerate(sizes.tolist(), ring.columns["log"][index]):
            page = Page(ring.memory[offset : offset + size], size) if mapped else new_page(size)
            for begin in range(0, size, PIECE_BYTES):
                piece = page.data[begin : min(begin + PIECE_BYTES, size)]
                reader.read(name, np.empty_like(piece) if mapped else piece)
            page.used, offset, ring.logs.table["base"][log] = size, offset + size, page.address
            ring.pages.of_log[log].append(page)
    return found


def check(schema: Schema, ring: Ring, sizes: dict[int, NDArray[np.int64]]) -> None:
    """Refuse logs that would mislead a kernel. In memory, references then become addresses."""
    for index, each in sizes.items():
        if (stream := entry(first_damaged)(ring, index, each)) >= 0:
            path = label(schema.leaves[index].path)
            raise ValueError(
                f"the compressed bytes of trace {path} in stream {stream} are damaged."
            )
        if ring.memory.flags.writeable:
            references = layout.views(ring)[2 + index]
            bases = ring.logs.table["base"][ring.columns["log"][index] :]
            for owner, run in enumerate(layout.runs(ring)):
                references[run] += bases[owner] << 8
                bases[owner] = 0
