"""Ragged windows."""

from .base import Names, Padding, SettableLength


class MultiStepSampler(SettableLength):
    """Draws windows of up to `n` steps, cut at their episode's end.

        rewards of one episode   1 2 3 4
        windows, n = 3           [1, 2, 3]  [2, 3, 4]  [3, 4]  [4]

    Every trace is a `Ragged`, and `steps` holds the windows' lengths. The other arguments are
    those of `BatchSampler`.
    """

    _form = "ragged"

    def __init__(
        self,
        *,
        n: int,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        self.n = n
