"""Plain transitions, n-step transitions and ragged windows."""

from .._util import checks
from .._util.parts import built_in
from ..traces.reading.plans import FoldedPlan, RaggedPlan, Request, StepsPlan
from .base import Names, Padding, StepSampler


class _SettableLength(StepSampler):
    """A sampler whose windows have up to `n` steps."""

    @property
    def n(self) -> int:
        """The most steps that a window has. It can be set at any time."""
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        self._n = checks.integer("n", value)


@built_in
class BatchSampler(StepSampler):
    """Draws single steps: a batch has every trace at the drawn step, and its `key`.

    Args:
        batch_size: how many steps to draw.
        stack: make every leaf of `state` and `next_state` its last `stack` frames, oldest first,
            on a new axis just before the frame's own.
        padding: what comes before an episode's first frame: "repeat" repeats it, "zero" is zeros.
        names: the traces to gather; all by default. In a list, a tuple is a nested path.
        newest: draw only among so many of the newest steps, shared evenly among the streams.
        seed: of this sampler's own random stream.
    """

    _form = Request(StepsPlan)

    def __init__(
        self,
        *,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        self.newest = newest


@built_in
class NStepBatchSampler(_SettableLength):
    """Folds the window from each start `t` into one transition.

    With k = min(n, steps from t to the end of its episode):

        reward    = Σ gamma^i · r[t+i] for i < k
        discount  = gamma^k, or 0 if step t+k-1 is terminated
        steps     = k

    Every `next_…` trace and both flags come from step t+k-1, and the rest from t. So the target is
    `batch.reward + batch.discount * value(batch.next_state)`, whatever ended the window. The other
    arguments are those of `BatchSampler`.
    """

    _form = Request(FoldedPlan, ("NStepBatchSampler",))

    def __init__(
        self,
        *,
        n: int,
        gamma: float,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        self.newest = newest
        self.n, self.gamma = n, gamma

    @property
    def gamma(self) -> float:
        """The discount factor. It can be set at any time."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = checks.number("gamma", value, high=1)


@built_in
class MultiStepSampler(_SettableLength):
    """Draws windows of up to `n` steps, cut at their episode's end.

        rewards of one episode   1 2 3 4
        windows, n = 3           [1, 2, 3]  [2, 3, 4]  [3, 4]  [4]

    Every trace is a `Ragged`, and `steps` holds the windows' lengths. The other arguments are
    those of `BatchSampler`.
    """

    _form = Request(RaggedPlan)

    def __init__(
        self,
        *,
        n: int,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        self.newest = newest
        self.n = n
