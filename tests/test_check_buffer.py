"""`check_buffer` passes right buffers of every style, and names the fault of wrong ones."""

import collections
import functools
import inspect
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given

import trajectories as tj
from benchmarks import verdicts
from trajectories import testing
from trajectories.testing import check_buffer, episode_streams, lockstep_streams

from .helpers import ROOT

N, GAMMA, SEEDS = 3, 0.9, range(20)
FIELDS = "state", "reward", "next_state", "discount"
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _with_fewer_histories(monkeypatch):
    monkeypatch.setattr(testing, "HISTORIES", 100)


def draw(samples, size=32):
    if not samples:
        return None
    index = rng.integers(len(samples), size=size)
    columns = zip(*samples, strict=True)
    return {name: np.array(x)[index] for name, x in zip(FIELDS, columns, strict=True)}


def ended(step):
    return step["terminated"] or step["truncated"]


def window_from(steps, start, bug):
    window = []
    for t in range(start, start + N):
        step = steps[t % len(steps)]
        window.append(step)
        stops = step["terminated"] if bug == "runs through a time limit" else ended(step)
        if stops or (t == len(steps) - 1 and bug != "runs over the write head"):
            break
    return window


def stack_at(steps, start, later, stack, bug):
    """The frames up to `start`, and `later` ones, padded with zeros."""
    first = start
    while first and (bug == "stacks two episodes" or not ended(steps[first - 1])):
        first -= 1
    frames = [step["state"] for step in steps[first : start + 1]] + later
    frames = ([0 * frames[0]] * stack + frames)[-stack:]
    return frames[::-1] if bug == "stacks newest first" else frames


def ring(steps, capacity, bug=None, stack=None):
    """It keeps raw steps, and shortens a window at an episode's end and at the newest step."""
    steps, samples = steps[-capacity:], []
    for start, step in enumerate(steps):
        window = window_from(steps, start, bug)
        last, state, after = window[-1], step["state"], window[-1]["next_state"]
        if bug == "loses the last starts" and len(window) < N:
            continue
        if bug == "takes the following state" and start + len(window) < len(steps):
            after = steps[start + len(window)]["state"]
        terminal = {
            "ignores terminated": False,
            "lets truncated win": last["terminated"] and not last["truncated"],
            "has one done flag": ended(last),
        }.get(bug, last["terminated"])
        power = N if bug == "always discounts n steps" else len(window)
        reward = sum(GAMMA**i * x["reward"] for i, x in enumerate(window))
        if stack:
            state = stack_at(steps, start, [], stack, bug)
            after = stack_at(steps, start, [x["next_state"] for x in window], stack, bug)
        samples.append((state, reward, after, 0 if terminal else GAMMA**power))
    return draw(samples, 128)


def folding(steps, capacity):
    """It folds as steps come, drops short windows at a time limit, and gives (B, 1) tensors."""
    pending, samples = [], collections.deque(maxlen=capacity)
    for step in steps:
        pending.append(step)
        while len(pending) == N or (pending and step["terminated"]):
            reward = sum(GAMMA**i * x["reward"] for i, x in enumerate(pending))
            after = step["next_state"] * (np.nan if step["terminated"] else 1)
            discount = GAMMA**N * (not step["terminated"])
            samples.append((pending.pop(0)["state"], [reward], after, [discount]))
        if step["truncated"]:
            pending.clear()
    batch = draw(samples, 128)
    return batch and {name: torch.tensor(x).float().requires_grad_() for name, x in batch.items()}


def episodic(steps, capacity):
    """It keeps so many finished episodes, picks one of them first, and draws the same each time."""
    ends = [0, *(t + 1 for t, step in enumerate(steps) if ended(step))]
    episodes = [steps[a:b] for a, b in itertools.pairwise(ends)][-capacity:]
    if not episodes:
        return None
    seeded, samples = np.random.default_rng(0), []
    for which, where in seeded.random((12, 2)):
        episode = episodes[int(which * len(episodes))]
        x = episode[int(where * len(episode))]
        samples.append((x["state"], x["reward"], x["next_state"], GAMMA * (not x["terminated"])))
    return dict(zip(FIELDS, zip(*samples, strict=True), strict=True))


def interleaved(steps, capacity):
    """It takes the steps of a vector environment for one stream."""
    rows = [{name: x[i] for name, x in step.items()} for step in steps for i in range(2)]
    return ring(rows, capacity)


@pytest.mark.parametrize(
    ("replay", "stack"),
    [(functools.partial(ring, stack=3), 3), (folding, None), (episodic, None)],
    ids=["ring", "folding", "episodic"],
)
def test_a_right_buffer_passes_on_every_seed(replay, stack, monkeypatch):
    for seed in SEEDS:
        monkeypatch.setattr(testing, "SEED", seed)
        assert check_buffer(replay, n=N, gamma=GAMMA, stack=stack) is None


BUGS = {
    "runs through a time limit": "window",
    "lets truncated win": "termination",
    "has one done flag": "truncation",
    "always discounts n steps": "discount",
    "stacks two episodes": "stack",
    "loses the last starts": "lost",
    "runs over the write head": "window",
    "takes the following state": "window",
    "ignores terminated": "termination",
    "stacks newest first": "stack",
}


@pytest.mark.parametrize(("bug", "fault"), BUGS.items())
def test_a_fault_is_caught_named_and_can_be_skipped(bug, fault, monkeypatch):
    stack = 3 if fault == "stack" else None
    replay = functools.partial(ring, bug=bug, stack=stack)
    first_of_its_kind = list(BUGS.values()).index(fault) == list(BUGS).index(bug)
    for seed in SEEDS if first_of_its_kind else SEEDS[:2]:
        monkeypatch.setattr(testing, "SEED", seed)
        with pytest.raises(AssertionError, match=f'^fault "{fault}"') as caught:
            check_buffer(replay, n=N, gamma=GAMMA, stack=stack)
        assert str(caught.value).count("->") <= 6
    if bug not in ("stacks newest first", "runs over the write head"):  # these mislead further
        check_buffer(replay, n=N, gamma=GAMMA, stack=stack, skip=fault)


def test_a_window_over_two_streams_is_caught():
    with pytest.raises(AssertionError, match=r'(?s)^fault "window".*stream 1:'):
        check_buffer(interleaved, n=N, gamma=GAMMA, num_envs=2)


def test_a_fault_that_only_a_full_ring_shows_is_caught():
    def in_storage_order(steps, capacity):
        slots = {t % capacity: step for t, step in enumerate(steps)}
        return ring(list(slots.values()), capacity)

    with pytest.raises(AssertionError, match=r'^fault "window"'):
        check_buffer(in_storage_order, n=N, gamma=GAMMA)


def test_the_message_has_the_history_the_sample_and_the_right_one():
    with pytest.raises(AssertionError) as caught:
        check_buffer(functools.partial(ring, bug="has one done flag"), n=N, gamma=GAMMA)
    lines = str(caught.value).splitlines()
    assert "  came:   state 1, reward 1, next_state 2, discount 0" in lines
    assert "  right:  state 1, reward 1, next_state 2, discount 0.9" in lines
    assert "  stream 0:  1 -> 2 truncated" in lines


def ours(sampler, num_envs=None, kind=tj.CircularTraces, **options):
    def replay(steps, capacity):
        traces = kind(capacity, num_envs=num_envs, **options)
        for step in steps:
            traces.push(**step)
        try:
            batch = sampler.sample(traces)
        except tj.NotEnoughData:
            return None
        return batch if "discount" in batch else {**batch, "discount": GAMMA * ~batch.terminated}

    return replay


@pytest.mark.parametrize(
    ("n", "gamma", "settings", "options"),
    [
        (1, GAMMA, {"shape": ()}, {}),
        (3, 0, {"num_envs": 1}, {}),
        (5, 1, {"num_envs": 3, "stack": 2}, {}),
        (8, 0.1, {}, {"kind": tj.CircularPrioritizedTraces}),
        (3, GAMMA, {"shape": (6, 6), "dtype": "uint8", "stack": 4}, {"compressed": "state"}),
    ],
)
def test_our_samplers_pass(n, gamma, settings, options):
    shared = {"batch_size": 128, "stack": settings.get("stack"), "seed": 0}
    sampler = tj.NStepBatchSampler(n=n, gamma=gamma, **shared)
    if n == 1:
        sampler = tj.BatchSampler(**shared)
    replay = ours(sampler, settings.get("num_envs"), **options)
    assert check_buffer(replay, n=n, gamma=gamma, **settings) is None


@pytest.mark.parametrize(("n", "num_envs"), [(1, 1), (3, 2), (7, 4)])
def test_the_n_step_buffer_of_stable_baselines3_passes(n, num_envs):
    pytest.importorskip("stable_baselines3")
    assert verdicts.reports(verdicts.sb3, {"n": n, "num_envs": num_envs}) == {}


@pytest.mark.parametrize("adapter", [verdicts.sb3, verdicts.cpprb, verdicts.torchrl])
def test_the_manual_shows_the_adapters_that_gave_its_verdicts(adapter):
    source = inspect.getsource(adapter)
    assert source in (ROOT / "docs/checking.md").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 15


def changed(**changes):
    def replay(steps, capacity):
        batch = ring(steps, capacity)
        batch |= {name: change(batch[name]) for name, change in changes.items()}
        return {name: x for name, x in batch.items() if x is not None}

    return replay


@pytest.mark.parametrize(
    ("replay", "error", "message"),
    [
        (changed(discount=lambda x: None), TypeError, r"discount, but got \['state', 'reward', 'n"),
        (lambda *_: (1, 2), TypeError, "None or a dict of .* but got tuple"),
        (changed(state=lambda x: x[:, :2]), ValueError, r"'state' must have shape \(128, 4\)"),
        (changed(reward=lambda x: x[:5]), ValueError, r"'reward' .* \(128,\), but has \(5,\)"),
        (changed(state=lambda x: x / 255), ValueError, "a state that was never pushed"),
        (changed(state=np.zeros_like), ValueError, "a state that was never pushed"),
        (lambda *_: None, ValueError, "gave no sample for any history"),
        (lambda *_: dict.fromkeys(FIELDS, ()), ValueError, "gave no sample for any history"),
    ],
)
def test_a_replay_that_breaks_the_contract_is_told_so(replay, error, message):
    with pytest.raises(error, match=message):
        check_buffer(replay, n=N, gamma=GAMMA)


def test_its_own_exception_comes_through_with_the_smallest_history():
    def replay(steps, capacity):
        if any(step["truncated"] for step in steps):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        check_buffer(replay)
    assert "  stream 0:  1 -> 2 truncated\n" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"skip": ["windows"]}, "skip takes some of window, termination"),
        ({"gamma": 2}, "gamma must be in"),
        ({"num_envs": 17}, "num_envs must be at most 16"),
        ({"dtype": bool}, "a state must hold numbers"),
        ({"dtype": "uint8", "num_envs": 16, "n": 9}, "or a wider dtype"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        check_buffer(ring, **settings)


@given(lockstep_streams(num_envs=3, max_steps=9), episode_streams(cuts=False))
def test_the_strategies_keep_in_step_and_leave_cuts_out(lockstep, loose):
    (steps,) = {sum(len(episode.steps) for episode in stream) for stream in lockstep}
    assert (len(lockstep), 1 <= steps <= 9) == (3, True)
    for stream in lockstep + loose:
        for episode in stream:
            assert ended(episode.steps[-1]) or (episode is stream[-1] and episode.end == "open")
            assert episode.steps[-1]["terminated"] == (episode.end == "terminated")
