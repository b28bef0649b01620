"""Sequences, hindsight, single streams and updates: `python -m benchmarks.sequences`.

Sequences come 64 at a time, with 16 steps each, and hindsight batches have 256 steps. A peer that
gives tensors is set against our time with `ToDevice("cpu")`.
"""

from functools import partial

from . import ratios
from .pairs import addressing, goals, windows
from .ratios import Row

ENDS = ("inside", "pad", "cross")
EPISODES = (50, 1_000)
OURS, TENSORS = "ours", "ours with tensors"

ROWS = [
    *(
        Row(f"sequences, {ends}", "MultiStepSampler", partial(windows.beside_ragged, ends), 1.3)
        for ends in ENDS
    ),
    Row("flashbax's trajectory buffer", OURS, partial(windows.of_peer, "flashbax"), least=5),
    Row("TorchRL's slices", TENSORS, partial(windows.of_peer, "TorchRL", tensors=True), least=10),
    *(Row(f"10M steps, {ends}", "1M", partial(windows.tenfold, ends), 1.5) for ends in ENDS),
    *(
        Row(f"10M steps with 1% eligible, {x}", "1M", partial(windows.tenfold_with_few, x), 1.5)
        for x in ENDS
    ),
    *(
        Row(f"1M steps with {10 / x:.3%} eligible, inside", "1%", partial(windows.with_fewer, x))
        for x in (10_000, 1_000_000)
    ),
    *(
        Row(f"hindsight, episodes of {x:,}", "a plain batch", partial(goals.beside_plain, x), 4)
        for x in EPISODES
    ),
    *(
        Row(
            f"SB3's HerReplayBuffer, {count:,} steps in episodes of {episode:,}",
            TENSORS,
            partial(goals.of_sb3, episode, count),
            least=5,
        )
        for episode, count in ((50, 1_000_000), (1_000, 1_000_000), (50, 100_000))
    ),
    Row(
        "extend one stream of 64 by 200",
        "a single stream",
        partial(addressing.one_stream_of, 64, extend=True),
        1.5,
    ),
    Row(
        "push to one stream of 64",
        "a single stream",
        partial(addressing.one_stream_of, 64, extend=False),
    ),
    *(
        Row(f"update 64×16 latents of {x}", "gathering them", partial(addressing.update, x), 2)
        for x in (8, 256)
    ),
]

if __name__ == "__main__":
    ratios.main(__doc__, ROWS)
