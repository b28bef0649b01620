import json
import zlib

import numpy as np

import trajectories as tj

from ..helpers import assert_same, everything


def feed(into, times, start=0):
    """Two streams of unequal fill, with every kind of leaf and of episode end."""
    for t in range(start, start + times):
        state, after = (
            {"pixels": np.full((2, 6, 6), i % 256, np.uint8), "a/b.c": (np.float32([i, -i]),)}
            for i in (t, t + 1)
        )
        into.push(
            state=state,
            next_state=after,
            reward=[t + 1, -t - 1],
            **{"../ключ 🙂": np.int16([t, t])},
            terminated=[t % 5 == 4, False],
            truncated=[False, t % 7 == 3],
            priority=[t % 3 + 1, 0.5],
            where=[True, t % 20 < 6],
        )
        if t % 20 == 5:
            into.end_episode([False, True])
    return into


def filled(capacity=24, times=17, **options):
    return feed(tj.CircularPrioritizedTraces(capacity, num_envs=2, alpha=0.7, **options), times)


def assert_same_traces(actual, expected):
    assert repr(actual) == repr(expected)
    assert (actual.full, actual.cuts) == (expected.full, expected.cuts)
    for sampler in (tj.MultiStepSampler(n=3, batch_size=1, stack=2), tj.EpisodesSampler()):
        assert_same(everything(sampler, actual), everything(sampler, expected))


def take_apart(data):
    """A checkpoint's header, with its manifest parsed, and its tensors' bytes."""
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    header["__metadata__"]["manifest"] = json.loads(header["__metadata__"]["manifest"])
    body = data[8 + length :]
    return header, {k: body[slice(*v["data_offsets"])] for k, v in header.items() if k[0] != "_"}


def put_together(header, tensors):
    """The inverse, with checksums that match, as docs/saving.md describes them."""
    metadata = header["__metadata__"]
    metadata = metadata | {"manifest": json.dumps(metadata["manifest"])}
    text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    head = len(text).to_bytes(8, "little") + text
    parts = [data for name, data in tensors.items() if name != "checksums"]
    return head + b"".join(parts) + np.array([*map(zlib.crc32, [*parts, head])], "<u4").tobytes()
