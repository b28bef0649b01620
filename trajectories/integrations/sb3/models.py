"""What a buffer can learn from the model that calls it.

SB3 hands a buffer of another class neither `gamma` nor `n_steps`, and resets for a second
`learn()` without a flag. The model is on the call stack, though. It is looked for only at rare
moments, and a buffer works without one.
"""

import inspect
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ...errors import warn


def calling_model(method: str) -> Any:
    """The model whose `method` has led to this call, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self") if frame.f_code.co_name == method else None
        if isinstance(model, OffPolicyAlgorithm):
            return model
        frame = frame.f_back
    return None


def begins_to_learn() -> bool:
    """Whether a model is storing the first step of a `learn()`."""
    model = calling_model("collect_rollouts")
    if model is None:
        return False
    return model.num_timesteps - model._num_timesteps_at_start == model.n_envs  # noqa: SLF001


def steps_wanted(model: Any) -> int:
    """The `n_steps` that a model was given, in either of the two places."""
    return model.n_steps if model.n_steps > 1 else model.replay_buffer_kwargs.get("n_steps", 1)


def compare(model: Any, n_steps: int, gamma: float | None) -> None:
    """Warn if a buffer's returns are not those that its model was set up for."""
    wanted = steps_wanted(model)
    if wanted not in (1, n_steps) or (n_steps > 1 and gamma != model.gamma):
        warn(
            f"the model has n_steps={wanted} and gamma={model.gamma}, but its replay buffer sums "
            f"rewards with n_steps={n_steps} and gamma={gamma}. Call "
            "trajectories.integrations.sb3.adopt(model) to give the buffer the model's.",
            UserWarning,
        )
