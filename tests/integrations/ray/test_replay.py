"""Starting shards takes seconds, so a test follows one replay through several rules."""

import contextlib
import gc
import itertools
import os
import pickle
import re
import signal
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

import trajectories as tj
from tests.helpers import assert_frequencies, assert_same, everything, play
from trajectories.integrations.gymnasium import Record
from trajectories.integrations.ray import ShardedReplay, ShardWarning

pytestmark = pytest.mark.xdist_group("ray")

SCHEMA = {"state": tj.Trace((), "int64"), "reward": tj.Trace()}


def stored(replay, directory):
    """Both shards' traces."""
    replay.save()
    return [tj.load(directory / f"shard-{i}.checkpoint") for i in range(2)]


def newest(batch):
    """The state of each sample's start, from stacked windows."""
    return batch.state.values[batch.state.offsets[:-1], -1]


def assert_windows_match(batch, single, sampler):
    """The batch is what one buffer gives for the same starts. A reward names its step."""
    keys = tj.BatchSampler(batch_size=1).eligible(single)
    key_of = dict(zip(single["reward"].tolist(), keys.tolist(), strict=True))
    expected = sampler.gather(single, [key_of[state] for state in newest(batch).tolist()])
    assert list(batch) == list(expected)
    assert batch.state.offsets is batch.reward.offsets
    for name in expected.keys() - {"key", "weight"}:
        assert_same(batch[name], expected[name], name)
    if "weight" in expected:
        assert batch.weight.dtype == np.float32
        np.testing.assert_allclose(batch.weight, expected.weight, rtol=1e-6)


class Stream:
    """One stream of vector traces, to push into like plain ones."""

    def __init__(self, into, index, count):
        self.into, self.where = into, np.arange(count) == index

    def push(self, **step):
        self.into.push(where=self.where, **{k: [v] * len(self.where) for k, v in step.items()})


@pytest.mark.parametrize("kind", [tj.CircularTraces, tj.CircularPrioritizedTraces])
def test_uneven_shards_give_the_frequencies_windows_and_weights_of_one_buffer(ray, tmp_path, kind):
    sampler = tj.MultiStepSampler(n=3, stack=4, batch_size=20_000, seed=0)
    traces, single = kind(24, SCHEMA, num_envs=2), kind(48, SCHEMA, num_envs=4)
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path, prefetch=0) as replay:
        with pytest.raises(tj.NotEnoughData, match="2 of 2 shards are up, with 0 steps"):
            replay.sample()
        big, small = replay.client(2, chunk=5), replay.client()
        for streams in (
            [Stream(big, 0, 2), Stream(big, 1, 2), small],
            [Stream(single, i, 4) for i in range(3)],
        ):
            play(streams[0], range(30))  # which overwrites the history of its oldest steps
            play(play(streams[1], range(100, 120), "terminated"), range(200, 205))
            play(streams[2], range(300, 303))
        big.flush()
        small.flush()
        assert len(replay) == len(single)

        eligible = everything(sampler, single)
        shares = dict.fromkeys(newest(eligible).tolist(), 1.0)
        assert len(shares) < len(single)
        if kind is tj.CircularPrioritizedTraces:
            batch = replay.sample()
            replay.update_priorities(batch.key, newest(batch) % 7 + 1)
            single.update_priorities(eligible.key, newest(eligible) % 7 + 1)
            traces.beta = single.beta = 0.9
            shares = {state: (state % 7 + 1) ** 0.6 for state in shares}
        batch = replay.sample()
        assert_frequencies(newest(batch), shares)
        assert_frequencies(newest(batch)[:2000], shares)  # so the shards' samples are mixed
        assert_windows_match(batch, single, sampler)


def test_uneven_shards_give_the_sequences_frequencies_and_weights_of_one_buffer(ray, tmp_path):
    kind = tj.CircularPrioritizedTraces
    traces, single = kind(12, SCHEMA), kind(24, SCHEMA, num_envs=2)

    def sequences(ends):
        options = {"n": 3, "burn_in": 1, "stack": 2, "once": "state"}
        return tj.SequenceSampler(ends=ends, batch_size=5000, seed=0, **options)

    with ShardedReplay(
        traces, sequences("pad"), shards=2, directory=tmp_path, prefetch=0
    ) as replay:
        clients = replay.client(chunk=5), replay.client()
        for wrapped, short in (clients, (single.stream(0), single.stream(1))):
            play(play(wrapped, range(1, 20), "terminated"), range(50, 54))
            play(play(short, range(100, 103), "truncated"), range(200, 204))
        for client in clients:
            client.flush()
        key_of = dict(zip(single["reward"].tolist(), single["key"].tolist(), strict=True))
        key_of[0] = -1  # a reward names its step, and 0 is padding

        for ends in ("pad", "inside", "cross"):
            sampler = replay._sampler = sequences(ends)  # which saves starting other shards
            batch = replay.sample()
            theirs = np.vectorize(key_of.get)(batch.reward)
            pairs = set(zip(batch.step_key.flat, theirs.flat, strict=True))
            assert len(pairs) == len(np.unique(batch.step_key)) == len(np.unique(theirs))
            assert_same(batch.step_key == -1, ~batch.valid)
            assert_same(batch.step_key[:, 1], batch.key)

            priorities = np.where(batch.valid, batch.reward % 7 + 1, np.nan)
            replay.update_priorities(batch.step_key, priorities)
            single.update_priorities(theirs, priorities)
            batch, starts = replay.sample(), everything(sampler, single).reward[:, 1]
            assert_frequencies(batch.reward[:, 1], {x: (x % 7 + 1) ** 0.6 for x in starts.tolist()})
            expected = sampler.gather(single, np.vectorize(key_of.get)(batch.reward[:, 1]))
            assert list(batch) == list(expected)
            for name in expected.keys() - {"key", "step_key", "weight"}:
                assert_same(batch[name], expected[name], name)
            np.testing.assert_allclose(batch.weight, expected.weight, rtol=1e-6)


def test_priorities_cross_shards_and_steps_without_history_have_no_share(ray, tmp_path):
    traces = tj.CircularPrioritizedTraces(4, SCHEMA, alpha=1, beta=1, eps=0)
    sampler = tj.BatchSampler(batch_size=4000, stack=2, seed=0)
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path, prefetch=0) as replay:
        first, second = replay.client(), replay.client()
        with first:
            play(first, [0, 1, 2])
        batch = replay.sample()
        replay.update_priorities(batch.key, np.where(batch.reward == 0, 5, 2))
        assert len(replay) == 2
        with second:  # the largest priority so far is the other shard's, and then its own
            for state, priority in [(10, None), (11, -8), (12, None)]:
                second.push(state=state, reward=state, next_state=state + 1, priority=priority)
        assert_frequencies(replay.sample().reward, {0: 5, 1: 2, 10: 5, 11: 8, 12: 8})

        with second:
            for state, priority in enumerate([1, 1e30, 1, 2, 4], 13):
                second.push(state=state, reward=state, next_state=state + 1, priority=priority)
        batch = replay.sample()
        shares = {0: 5, 1: 2, 15: 1, 16: 2, 17: 4}
        assert_frequencies(batch.reward, shares)
        np.testing.assert_allclose(batch.weight, [1 / shares[r] for r in batch.reward.tolist()])

        with pytest.raises(tj.SchemaError, match="finite"):
            replay.update_priorities(batch.key[:2], [1, np.nan])
        with pytest.raises(tj.SchemaError, match="expected 2 priorities"):
            replay.update_priorities(batch.key[:2], [1])
        replay.update_priorities([10**9], [1])
        with pytest.raises(KeyError, match="never named a step"):
            replay.sample()
        assert_frequencies(replay.sample().reward, shares)


def test_every_step_of_two_actors_is_stored_once_and_in_order(ray, tmp_path):
    def act(into, seed):
        env = Record(gym.make("CartPole-v1"), into)
        env.reset(seed=seed)
        for t, action in enumerate(np.random.default_rng(seed).integers(2, size=500)):
            if t % 100 == 3:
                with pytest.raises(tj.SchemaError, match="'state' takes shape"):
                    into.push(state=[1], action=0, reward=0, next_state=[1])
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated or t % 37 == 0:
                env.reset()
        return into

    schema = {"state": tj.Trace(4), "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    sampler = tj.NStepBatchSampler(n=5, gamma=0.5, batch_size=8, names=["reward", "state"])
    traces = tj.CircularTraces(1000, schema)
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path, prefetch=3) as replay:
        task = ray.remote(lambda client, seed: act(client, seed).flush())
        ray.get([task.remote(replay.client(chunk=16), seed) for seed in range(2)])
        for seed, shard in enumerate(stored(replay, tmp_path)):
            single = act(tj.CircularTraces(1000, schema), seed)
            assert_same(everything(sampler, shard), everything(sampler, single))
            assert (len(shard), shard.cuts) == (500, 0)

        batches = [replay.sample() for _ in range(10)]
        assert len({tuple(batch.key) for batch in batches}) == 10
        assert all(list(batch) == list(sampler.sample(single)) for batch in batches)
        assert all(x.flags.writeable and x.flags.c_contiguous for x in batches[0].values())
        sampler.batch_size = 2
        assert [len(replay.sample().key) for _ in range(7)][-1] == 2

        with pytest.raises(ValueError, match=r"\[0, 0\] left"):
            replay.client()
        with pytest.raises(TypeError, match="Hand actors"):
            pickle.dumps(replay)
    with pytest.raises(RuntimeError, match="closed"):
        replay.sample()


def test_no_step_is_lost_without_a_flush(ray, tmp_path):
    def fill(client, first):
        for state in range(first, first + 3):
            client.push(state=state, reward=0, next_state=state + 1)

    class Actor:
        def play(self, client):
            self.client = client
            fill(client, 20)

    def wait_for(steps):
        deadline = time.monotonic() + 30
        while len(replay) < steps:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    traces, sampler = tj.CircularTraces(99, SCHEMA, num_envs=3), tj.BatchSampler(batch_size=1)
    with ShardedReplay(traces, sampler, shards=1, directory=tmp_path) as replay:
        fill(idle := replay.client(), 0)
        ray.get(ray.remote(fill).remote(replay.client(), 10))
        actor = ray.remote(Actor).remote()
        ray.get(actor.play.remote(replay.client()))
        del actor  # which ends it
        wait_for(9)
        replay.save()
        for thing in (replay, idle):
            with pytest.raises(AttributeError, match="belongs to CircularPrioritizedTraces"):
                thing.beta = 1
    states = tj.load(tmp_path / "shard-0.checkpoint")["state"]
    assert states.tolist() == [0, 1, 2, 10, 11, 12, 20, 21, 22]


def test_structures_and_every_spelling_are_stored_as_traces_would(ray, tmp_path):
    schema = {"state": {"a": (tj.Trace(2, "uint8"), tj.Trace()), "b": tj.Trace((), "float16")}}

    def state(t):
        return {"b": torch.full((2, 1), t / 3), "a": ([[t, t], [np.nan] * 2], np.ones(2) / 3)}

    traces, single = (tj.CircularTraces(9, schema, num_envs=2) for _ in range(2))
    sampler = tj.BatchSampler(batch_size=50, seed=0)
    with ShardedReplay(traces, sampler, shards=1, directory=tmp_path) as replay:
        with replay.client(2) as client:
            for into, t in itertools.product([client, single], range(3)):
                into.push(state=state(t), next_state=state(t + 1), where=[1, 0])
        batch = replay.sample()
    assert len(set(batch.key)) == 3
    assert_same(batch, sampler.gather(single, batch.key))


def test_each_frame_crosses_once_into_a_shard_that_compresses_and_holds_text(
    ray, tmp_path, monkeypatch
):
    monkeypatch.setattr("trajectories.integrations.ray.client._HOLD_SECONDS", 600)  # two chunks
    frames = np.zeros((60, 2, 100, 100), np.uint8)
    frames[:, :, 0] = np.random.default_rng(0).integers(256, size=(60, 2, 100))
    state = {"pixels": tj.Trace((100, 100), "uint8"), "task": tj.Trace((), "U8")}
    schema = {"state": state, "action": tj.Trace((), "int64")}
    traces, single = (
        tj.CircularTraces(200, schema, num_envs=2, shifted="action", compressed=compressed)
        for compressed in ([("state", "pixels")], ())
    )
    sampler = tj.MultiStepSampler(n=60, batch_size=4)
    with ShardedReplay(traces, sampler, shards=1, directory=tmp_path, prefetch=0) as replay:
        with replay.client(2, chunk=32) as client:
            client._write = wire = Weighed(client._write)
            for into, t in itertools.product([client, single], range(59)):
                into.push(
                    state={"pixels": frames[t], "task": [f"go {t}", "стой"]},
                    next_state={"pixels": frames[t + 1], "task": [f"go {t + 1}", "стой"]},
                    action=[t, -t],
                    next_action=[t + 1, -t - 1],
                    terminated=[t == 10, t == 31],
                    truncated=[t == 11, False],
                    where=[True, t not in (32, 33)],
                )
        batch = replay.sample()
        replay.save()
    assert_same(batch, sampler.gather(single, batch.key))
    shard = tj.load(tmp_path / "shard-0.checkpoint")
    assert_same(everything(sampler, shard), everything(sampler, single))
    assert (tmp_path / "shard-0.checkpoint").stat().st_size < frames.nbytes / 5
    # One more for each stream in each of two chunks, and for the gap that `where` leaves.
    # The small traces together weigh about one frame.
    assert 0 <= wire.nbytes // 10_000 - (len(single) + 2 * 2 + 1) <= 1


def test_other_stacks_than_an_actor_was_shown_are_refused(ray, tmp_path):
    schema = {"state": tj.Trace(4), "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    traces, sampler = tj.CircularTraces(99, schema), tj.BatchSampler(batch_size=1, stack=4)
    stacks = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4, padding_type="zero")
    with ShardedReplay(traces, sampler, shards=1, directory=tmp_path, prefetch=0) as replay:
        with replay.client() as client:
            env = Record(stacks, client, stacked=True)
            env.reset(seed=0)
            env.step(0)
        with pytest.raises(ValueError, match="Pass stack=4, padding='zero'"):
            replay.sample()


class Weighed:
    def __init__(self, method):
        self.method, self.nbytes = method, 0

    def remote(self, chunk):
        self.nbytes += len(pickle.dumps(chunk))
        return self.method.remote(chunk)


def kill(ray, replay, index):
    os.kill(
        ray.get(replay._shards[index].__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL
    )


def test_a_killed_shard_comes_back_from_its_checkpoint_while_the_others_serve(ray, tmp_path):
    traces = tj.CircularPrioritizedTraces(100, SCHEMA)
    sampler = tj.NStepBatchSampler(n=9, gamma=1, batch_size=500, seed=0)
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path, prefetch=0) as replay:
        doomed, other = replay.client(chunk=2), replay.client()
        play(other, range(100, 103)).flush()
        play(doomed, range(4)).flush()
        replay.save()
        play(doomed, [3, *range(20, 26), 3]).flush()
        old = replay.sample()
        replay.update_priorities(old.key.astype(np.int32), np.ones(500))  # these still fit

        kill(ray, replay, 0)
        play(doomed, range(3, 7))  # these take the positions of lost steps, and would follow on
        with warnings.catch_warnings(record=True, action="always", category=ShardWarning) as told:
            served, deadline = set(), time.monotonic() + 60
            while not replay.lost and time.monotonic() < deadline:
                served.add(frozenset(replay.sample().state.tolist()))
        assert {100, 101} in served
        messages = [str(w.message) for w in told if w.category is ShardWarning]
        assert len(messages) == 2
        assert "shard 0 is down" in messages[0]
        assert "7 steps were lost" in messages[1]

        doomed.flush()
        replay.update_priorities(old.key, np.where(old.state < 100, 1e9, 1))
        batch = replay.sample()
        assert_frequencies(batch.state, dict.fromkeys([*range(6), 100, 101], 1))
        assert set(batch.next_state[batch.state < 3]) == {3}
        assert set(batch.key[batch.state < 100]).isdisjoint(old.key)
        assert (len(replay), replay.lost) == (8, 7)
        for narrowed in (batch.key.astype(np.int32), torch.tensor(batch.key).int()):
            with pytest.raises(TypeError, match=r"narrowed to int32, as jax\.jit"):
                replay.update_priorities(narrowed, np.ones(500))

        # A chunk comes twice if its shard stored it and died before it could reply.
        sent, doomed._write = doomed._write, Twice(doomed._write)
        play(doomed, [6, 7]).flush()
        doomed._write = sent
        doomed.end_episode()
        play(doomed, [7, 8]).flush()
        shard = stored(replay, tmp_path)[0]
        assert everything(sampler, shard).next_state.tolist() == [3, 3, 3, 7, 7, 7, 7, 8]

    with pytest.raises(ray.exceptions.ActorDiedError, match="another replay than 1 shards"):
        ShardedReplay(traces, sampler, shards=1, directory=tmp_path)
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path) as resumed:
        assert len(resumed) == 10


def test_a_shard_that_cannot_restart_says_why_and_keeps_trying_and_no_rows_stay(ray, tmp_path):
    traces = tj.CircularTraces(100, SCHEMA, directory=tmp_path / "rows")
    sampler, checkpoint = tj.BatchSampler(batch_size=50), tmp_path / "shard-0.checkpoint"
    cause = r"shard 0 cannot restart, and keeps trying: CheckpointError: .* cut short"
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path, prefetch=0) as replay:
        doomed, other = replay.client(), replay.client()
        play(doomed, range(3), "truncated").flush()
        play(other, [100, 101]).flush()
        replay.save()
        whole = checkpoint.read_bytes()
        checkpoint.write_bytes(whole[:-1])
        kill(ray, replay, 0)

        with (
            warnings.catch_warnings(action="error", category=ShardWarning),
            pytest.raises(ShardWarning, match=cause),
        ):
            play(doomed, [10, 11]).flush()
        with pytest.warns(ShardWarning) as told:
            assert {replay.sample().state.min() for _ in range(3)} == {100}
        assert len(told) == 2
        assert re.match(cause, str(told[1].message))
        with pytest.raises(RuntimeError, match=f"not every shard was saved: {cause}"):
            replay.save()

        checkpoint.write_bytes(whole)
        with warnings.catch_warnings(action="ignore", category=ShardWarning):
            doomed.flush()
        with pytest.warns(ShardWarning, match="shard 0 died and is back.* 0 steps were lost"):
            assert stored(replay, tmp_path)[0]["state"].tolist() == [0, 1, 10]
    del traces, replay, told
    gc.collect()
    assert list((tmp_path / "rows").iterdir()) == []


def test_a_client_goes_on_once_the_cause_of_a_failed_write_is_mended(ray, tmp_path):
    traces, sampler = tj.CircularTraces(9, SCHEMA), tj.BatchSampler(batch_size=1)
    folder, away = tmp_path / "replay", tmp_path / "away"
    with ShardedReplay(traces, sampler, shards=1, directory=folder, prefetch=0) as replay:
        client = replay.client()
        folder.rename(away)
        with pytest.raises(FileNotFoundError, match="journal"):
            play(client, [0, 1, 2]).flush()
        away.rename(folder)
        play(client, [2, 3]).flush()
        replay.save()
    assert tj.load(folder / "shard-0.checkpoint")["state"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::trajectories.integrations.ray.ShardWarning")
def test_actors_push_on_through_a_kill_and_each_step_is_stored_once_or_counted_lost(ray, tmp_path):
    def act(client, state, stop):
        first = state
        with client:
            while not stop.exists():
                client.push(state=state, reward=0, next_state=state + 1)
                state += 1
                time.sleep(0.001)
        return state - first

    def sample_until(done):
        deadline = time.monotonic() + 60
        while not done():
            assert time.monotonic() < deadline
            with contextlib.suppress(tj.NotEnoughData):
                batch = replay.sample()
                assert (batch.next_state == batch.state + 1).all()
                seen.update((batch.state // 10**6).tolist())

    traces, sampler = tj.CircularTraces(10**6, SCHEMA), tj.BatchSampler(batch_size=64)
    stop, seen = tmp_path / "stop", set()
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path, prefetch=0) as replay:
        remote = ray.remote(num_cpus=0)(act).remote
        actors = [remote(replay.client(chunk=8), i * 10**6, stop) for i in range(2)]
        try:
            sample_until(lambda: seen == {0, 1})
            replay.save()
            saved = len(replay)
            sample_until(lambda: len(replay) > saved + 200)
            kill(ray, replay, 0)
            sample_until(lambda: replay.lost)
        finally:
            stop.touch()
        pushed = sum(ray.get(actors))
        states = np.concatenate([shard["state"] for shard in stored(replay, tmp_path)])
        assert len(set(states.tolist())) == len(states) == pushed - replay.lost


class Twice:
    def __init__(self, method):
        self.method = method

    def remote(self, chunk):
        self.method.remote(chunk)
        return self.method.remote(chunk)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"traces": tj.CircularTraces(9)}, "a capacity and a schema"),
        ({"traces": tj.CircularTraces(None, SCHEMA)}, "a capacity and a schema"),
        ({"sampler": tj.EpisodesSampler()}, "sampler must be"),
        ({"sampler": tj.BatchSampler(batch_size=1, names="typo")}, "no trace 'typo'"),
        ({"shards": 0}, "shards must be"),
        ({"prefetch": -1}, "prefetch must be"),
    ],
)
def test_a_bad_argument_is_explained(ray, tmp_path, change, message):
    arguments = {"traces": tj.CircularTraces(9, SCHEMA), "sampler": tj.BatchSampler(batch_size=1)}
    with pytest.raises((TypeError, ValueError), match=message):
        ShardedReplay(**arguments | {"shards": 1, "directory": tmp_path} | change)


def test_offsets_of_plain_jpeg_steps_are_those_of_one_buffer(ray, tmp_path):
    schema = {"state": {"t": tj.Trace((), "int64"), "eye": tj.Trace((8, 8), "uint8")}}
    options = {"transitions": False, "compressed": {("state", "eye"): tj.JPEG(50)}}
    traces, single = (tj.CircularPrioritizedTraces(20, schema, **options) for _ in range(2))
    offsets = {("state", "eye"): [-1, 0, 2]}
    sampler = tj.OffsetSampler(offsets=offsets, margin=(0, 1), batch_size=3000, seed=0)
    frames = np.random.default_rng(0).integers(0, 256, (9, 8, 8), np.uint8)
    with ShardedReplay(traces, sampler, shards=2, directory=tmp_path, prefetch=0) as replay:
        first, second = replay.client(chunk=2), replay.client()
        for client, times in (first, range(4)), (first, range(4, 7)), (second, range(7, 9)):
            for into in client, single:
                for t in times:
                    into.push(state={"t": t, "eye": frames[t]})
                into.end_episode()
            client.flush()
        batch = replay.sample()
        assert_frequencies(batch.state["t"], dict.fromkeys([0, 1, 2, 4, 5, 7], 1))
        expected = sampler.gather(single, single["key"][batch.state["t"]])
        assert_same(batch, dict(expected, key=batch.key))
        assert [x.compressed for x in stored(replay, tmp_path)] == [traces.compressed] * 2

        sampler.batch_size = 0
        assert_same(replay.sample(), sampler.sample(single))
        sampler.newest = 5
        with pytest.raises(ValueError, match="newest=5"):
            replay.sample()
    with pytest.raises(ValueError, match="newest=5"):
        ShardedReplay(traces, sampler, shards=2, directory=tmp_path)
