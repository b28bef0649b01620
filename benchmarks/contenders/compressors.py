"""Other ways to compress frames: lz4 and zstd frame by frame, and TorchRL's compressed storage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import lz4.block
import numpy as np
import torch
import zstandard
from tensordict import TensorDict
from torchrl.data import CompressedListStorage, ReplayBuffer

from trajectories.commands.harness import StepArrays

from ..footage import STACK
from ..timing import Run

ZSTD_LEVEL = 1
#: TorchRL's storage counts its items in every call, so it gets few, spread over the steps.
TORCHRL_ITEMS = 1_000


class Compressed(NamedTuple):
    """`run` gives some steps' indices, and for each the `STACK + 1` frames of its two stacks."""

    run: Run
    bytes_a_step: float


def stack_rows(steps: StepArrays) -> tuple[Any, Any]:
    """Every frame once, and for each step the rows of its `STACK + 1` frames among them."""
    ended = steps["terminated"] | steps["truncated"]
    episode, last = ended.cumsum() - ended, np.flatnonzero(ended)
    first = np.append(0, last + 1)[episode]
    frames = np.insert(steps["state"], last + 1, steps["next_state"][last], axis=0)
    index = np.arange(len(ended))[:, None] + np.arange(1 - STACK, 2)
    return frames, np.maximum(index, first[:, None]) + episode[:, None]


def frame_by_frame(
    steps: StepArrays, size: int, compress: Callable[[Any], bytes], expand: Callable[[bytes], bytes]
) -> Compressed:
    """The two stacks share their frames, and no other trace is kept."""
    (frames, rows), rng = stack_rows(steps), np.random.default_rng(0)
    packed, shape = [compress(frame) for frame in frames], (size, STACK + 1, *frames.shape[1:])

    def run() -> Any:
        index = rng.integers(len(rows), size=size)
        joined = b"".join([expand(packed[row]) for row in rows[index].ravel().tolist()])
        return index, np.frombuffer(joined, np.uint8).reshape(shape)

    return Compressed(run, sum(map(len, packed)) / len(rows))


def with_lz4(steps: StepArrays, size: int) -> Compressed:
    return frame_by_frame(steps, size, lz4.block.compress, lz4.block.decompress)


def with_zstd(steps: StepArrays, size: int) -> Compressed:
    compressor, decompressor = zstandard.ZstdCompressor(ZSTD_LEVEL), zstandard.ZstdDecompressor()
    return frame_by_frame(steps, size, compressor.compress, decompressor.decompress)


def with_torchrl(steps: StepArrays, size: int) -> Compressed:
    """It compresses each item alone, so an item holds all its frames, in one tensor, under zstd."""
    compressor, decompressor = zstandard.ZstdCompressor(ZSTD_LEVEL), zstandard.ZstdDecompressor()

    def compress(tensor: torch.Tensor) -> torch.Tensor:
        return torch.frombuffer(bytearray(compressor.compress(tensor.numpy())), dtype=torch.uint8)

    def expand(packed: torch.Tensor, metadata: dict[str, Any]) -> torch.Tensor:
        raw = bytearray(decompressor.decompress(packed.numpy()))
        return torch.frombuffer(raw, dtype=metadata["dtype"]).reshape(metadata["shape"])

    frames, rows = stack_rows(steps)
    kept = np.linspace(0, len(rows) - 1, TORCHRL_ITEMS).astype(int)
    items = torch.from_numpy(frames[rows[kept]])
    storage = CompressedListStorage(len(kept), compression_fn=compress, decompression_fn=expand)
    buffer = ReplayBuffer(storage=storage, batch_size=size)
    buffer.extend(TensorDict({"frames": items}, len(kept)))

    def run() -> Any:
        batch, info = buffer.sample(return_info=True)
        return kept[info["index"].numpy()], batch["frames"]

    return Compressed(run, sum(len(compress(item)) for item in items) / len(kept))


COMPRESSORS = {"lz4": with_lz4, "zstd": with_zstd, "TorchRL": with_torchrl}
