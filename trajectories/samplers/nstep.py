"""n-step transitions."""

from .. import checks
from .base import Names, Padding, SettableLength


class NStepBatchSampler(SettableLength):
    """Folds the window from each start `t` into one transition.

    With k = min(n, steps from t to the end of its episode):

        reward    = Σ gamma^i · r[t+i] for i < k
        discount  = gamma^k, or 0 if step t+k-1 is terminated
        steps     = k

    Every `next_…` trace and both flags come from step t+k-1, and the rest from t. So the target is
    `batch.reward + batch.discount * value(batch.next_state)`, whatever ended the window. The other
    arguments are those of `BatchSampler`.
    """

    _form = "folded"

    def __init__(
        self,
        *,
        n: int,
        gamma: float,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        self.n, self.gamma = n, gamma

    @property
    def gamma(self) -> float:
        """The discount factor. It can be set at any time."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = checks.number("gamma", value, high=1)
