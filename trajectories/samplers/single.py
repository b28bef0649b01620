"""Plain transitions."""

from .base import Names, Padding, WindowSampler


class BatchSampler(WindowSampler):
    """Draws single steps: a batch has every trace at the drawn step, and its `key`.

    Args:
        batch_size: how many steps to draw.
        stack: make every leaf of `state` and `next_state` its last `stack` frames, oldest first,
            on a new axis just before the frame's own.
        padding: what comes before an episode's first frame: "repeat" repeats it, "zero" is zeros.
        names: the traces to gather; all by default.
        seed: of this sampler's own random stream.
    """

    _form = "step"

    def __init__(
        self,
        *,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
