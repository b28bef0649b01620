"""Hindsight batches beside plain ones, and beside Stable-Baselines3's."""

from typing import Any

import numpy as np

import trajectories as tj

from .. import peers, work
from ..contenders import ours
from ..ratios import Pair
from ..work import Case, Steps

SIZE, SHARE, NEAR = 256, 0.8, 5


def reward(achieved: Any, desired: Any, _steps: Any) -> Any:
    """Sparse, as in the Fetch tasks."""
    return -(np.linalg.norm(achieved - desired, axis=-1) > NEAR).astype(np.float32)


def goal_steps(count: int, episode: int) -> Steps:
    """Step t achieves a goal that begins with t + 1, and desires one that is never achieved."""
    steps = work.vectors(count, episode)
    achieved, desired = np.zeros((count + 1, 3), np.float32), np.full((count, 3), -9, np.float32)
    achieved[:, 0] = np.arange(count + 1)

    def state(observation: Any, achieved: Any) -> dict[str, Any]:
        return {"observation": observation, "achieved_goal": achieved, "desired_goal": desired}

    return steps._replace(
        state=state(steps.state, achieved[:-1]),
        next_state=state(steps.next_state, achieved[1:]),
        reward=reward(achieved[1:], desired, None),
    )


def check(steps: Steps, episode: int, case: Case) -> None:
    state, next_state, rewards = case.read(case.run())
    index = np.asarray(state["observation"])[:, 0].astype(int)
    goal = np.asarray(state["desired_goal"])
    new = goal[:, 0] > 0
    source = goal[new, 0].astype(int) - 1
    assert len(index) == SIZE, f"{len(index)} samples, not {SIZE}"
    assert abs(new.mean() - SHARE) < 0.1, f"{new.mean():.0%} have a new goal"
    assert (source >= index[new]).all(), "a goal is from the past"
    assert (source // episode == index[new] // episode).all(), "a goal is from another episode"
    assert np.array_equal(next_state["desired_goal"], goal), "the next state has another goal"
    expected = reward(steps.next_state["achieved_goal"][index], goal, None)
    assert np.array_equal(np.asarray(rewards).ravel(), expected), "wrong reward"


def hindsight(traces: tj.CircularTraces) -> Case:
    sampler = tj.HindsightSampler(batch_size=SIZE, reward=reward, share=SHARE, seed=0)
    return Case(lambda: sampler.sample(traces), ours.read)


def beside_plain(episode: int) -> Pair:
    steps = goal_steps(1_000_000, episode)
    traces, plain = ours.filled(steps), tj.BatchSampler(batch_size=SIZE, seed=0)
    check(steps, episode, case := hindsight(traces))
    return case.run, lambda: plain.sample(traces)


def of_sb3(episode: int, count: int) -> Pair:
    steps = goal_steps(count, episode)
    theirs = peers.module("Stable-Baselines3").hindsight(steps, SIZE, reward)
    own = ours.as_tensors(hindsight(ours.filled(steps)))
    for case in (theirs, own):
        check(steps, episode, case)
    return theirs.run, own.run
