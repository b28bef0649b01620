from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajectories as tj


def build(transform, traces=None, sampler=None):
    traces = tj.CircularTraces(8) if traces is None else traces
    return tj.Trajectory(traces, sampler or tj.BatchSampler(batch_size=4, seed=0), None, transform)


def lone(states, **more):
    """Unrelated steps, for extend."""
    states = np.asarray(states)
    return {"state": states, "next_state": states + 1, "truncated": [True] * len(states), **more}


@settings(max_examples=40)
@given(st.lists(st.tuples(st.none() | st.integers(0, 3), st.booleans()), min_size=1, max_size=6))
def test_statistics_are_those_of_the_selected_steps_as_stored(calls):
    rng, normalize, seen = np.random.default_rng(0), tj.Normalize(), []
    schema = {"state": tj.Trace(3, "float16")}
    trajectory = build(normalize, tj.CircularTraces(4, schema, num_envs=2))
    for times, masked in calls:
        lead = (2,) if times is None else (times, 2)
        state, where = rng.normal(5, 2, (*lead, 3)), rng.random(lead) < (0.5 if masked else 1)
        state[~where] = 1e30
        add = trajectory.push if times is None else trajectory.extend
        flags = np.ones(lead, bool)
        add(state=state, next_state=-state, truncated=flags, where=where if masked else None)
        seen += state[where].astype("float16").tolist()
    assert normalize.count.get("state", 0) == len(seen)
    if seen:
        np.testing.assert_allclose(normalize.mean["state"], np.mean(seen, 0))
        np.testing.assert_allclose(normalize.variance["state"], np.var(seen, 0))


@pytest.mark.parametrize("bad", [{"reward": [[1, 2]]}, {"reward": [1], "priority": [1]}, {}])
def test_a_refused_push_teaches_nothing(bad):
    normalize = tj.Normalize(["state", "reward"])
    trajectory = build(normalize)
    trajectory.extend(**lone([1.0, 3.0], reward=[0, 4]))
    with pytest.raises(tj.SchemaError):
        trajectory.extend(**lone([50.0], **bad))
    assert normalize.mean == {"state": 2, "reward": 2}


def test_a_function_that_works_in_place_changes_neither_the_push_nor_what_is_stored():
    def halve(batch):
        batch.state[...] /= 2
        return batch

    trajectory, state = build(tj.Compose(halve, normalize := tj.Normalize())), np.array([8.0])
    trajectory.push(state=state, next_state=state + 1)
    assert (state, trajectory.traces["state"], normalize.mean["state"]) == (8, 8, 4)


@pytest.mark.parametrize("mode", ["standard", "range"])
def test_single_steps_teach_what_they_would_together(mode):
    steps = np.array([[np.nan, 3, 5], [2, np.inf, 5], [7, 4, 5], [np.nan, 9, 5]])
    singly, together = tj.Normalize(mode=mode), tj.Normalize(mode=mode)
    together.update(steps)
    for step in steps:
        singly.update(step[None])
    np.testing.assert_allclose(singly(steps), together(steps))
    assert singly.variance["state"][2] == 0


def test_a_push_that_the_pipeline_refuses_is_not_stored():
    trajectory = build(tj.Normalize("rewards"))
    with pytest.raises(tj.SchemaError, match=r"no trace 'rewards'.*'reward'"):
        trajectory.extend(**lone([1.0], reward=[1]))
    assert (len(trajectory.traces), trajectory.controller.inserted) == (0, 0)


def test_it_sees_steps_as_earlier_stages_deliver_them_and_serves_stacked_ragged_batches():
    frames = np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8)
    transform = tj.Compose(tj.Crop(2, channels_last=True), tj.ToDevice("cpu"))
    sampler = tj.MultiStepSampler(n=3, batch_size=2, stack=2)
    trajectory = build(transform, sampler=sampler)
    transform.append(tj.Compose(tj.ScaleImage(to_channels_first=True), tj.Normalize()))
    trajectory.extend(state=frames[:-1], next_state=frames[1:])

    seen = frames[:, :2, :2].transpose(0, 3, 1, 2) / 255
    expected = (seen - seen[:-1].mean(0)) / seen[:-1].std(0)
    batch = transform(sampler.gather(trajectory.traces, sampler.eligible(trajectory.traces)))
    np.testing.assert_allclose(batch.state[6][0], expected[5:7], atol=1e-4)
    np.testing.assert_allclose(batch.next_state[6][0], expected[6:8], atol=1e-4)
    np.testing.assert_allclose(transform.observation(frames[3]), expected[3], atol=1e-4)


def test_learning_does_not_go_through_the_device():
    normalize = tj.Normalize()
    trajectory = build(tj.Compose(tj.ToDevice("meta"), normalize))
    trajectory.extend(**lone([1.0, 3.0]))
    assert normalize.mean == {"state": 2}
    assert trajectory.sample().state.is_meta


@pytest.mark.parametrize("then", ["sample", "push"])
def test_a_prefill_is_learnt_once(then):
    normalize, traces = tj.Normalize(), tj.CircularTraces(20)
    traces.extend(**lone([1.0, 2.0]))
    trajectory = build(normalize, traces)
    traces.extend(**lone([3.0]))
    if then == "sample":
        assert np.abs(trajectory.sample().state).max() == pytest.approx(1.5**0.5)
    trajectory.extend(**lone([6.0]))
    build(normalize, traces).sample()
    assert (normalize.count, normalize.mean) == ({"state": 4}, {"state": 3})


def test_a_frozen_one_learns_nothing_until_it_thaws():
    normalize = tj.Normalize(clip=3)
    trajectory = build(normalize)
    trajectory.extend(**lone([1.0, 3.0]))
    normalize.frozen = True
    trajectory.extend(**lone([100.0]))
    normalize.update(trajectory.traces)
    assert normalize.observation([1.0, 100.0]).tolist() == [-1, 3]
    normalize.frozen = False
    trajectory.extend(**lone([5.0]))
    assert normalize.mean == {"state": 3}


def test_nothing_blows_up_before_there_is_variance_or_after_a_nan():
    normalize = tj.Normalize()
    assert normalize.observation(7) == 7
    normalize.update(np.array([0.1, np.nan, 0.1, np.inf, 0.1]))
    normalize.update(np.array([1e300, -1e300]))
    assert normalize.count == {"state": 3}
    assert normalize.observation(np.float64(1.1)) == 1


def test_another_shape_is_refused_rather_than_broadcast():
    normalize = tj.Normalize()
    normalize.update(np.zeros((5, 3)))
    with pytest.raises(ValueError, match=r"shape \(3,\).*shape \(5, 1\)"):
        normalize(np.zeros((5, 1)))
    with pytest.raises(ValueError, match=r"shape \(3,\).*shape \(5, 4, 3\)"):
        normalize.update(np.zeros((5, 4, 3)))


def test_no_step_is_lost_among_threads():
    normalize = tj.Normalize()
    trajectories = [build(normalize), build(normalize)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: trajectories[i % 2].extend(**lone([float(i)])), range(400)))
    assert normalize.count == {"state": 400}
    assert normalize.variance["state"] == pytest.approx(np.var(range(400)))


def test_no_step_is_lost_that_comes_while_another_is_being_stored():
    def intrude(batch):
        if batch.state[0] == 1:
            other.extend(**lone([5.0]))  # as another thread might
        return batch

    other = build(normalize := tj.Normalize())
    build(tj.Compose(intrude, normalize)).extend(**lone([1.0]))
    assert (normalize.count, normalize.mean) == ({"state": 2}, {"state": 3})


def test_a_frozen_one_that_is_passed_to_load_gets_the_statistics_and_stays_frozen(tmp_path):
    trajectory, frozen = build(tj.Normalize()), tj.Normalize(frozen=True)
    trajectory.extend(**lone([1.0, 3.0]))
    trajectory.save(tmp_path / "replay")
    tj.load(tmp_path / "replay", transform=frozen).extend(**lone([50.0]))
    assert (frozen.frozen, frozen.mean) == (True, {"state": 2})


def test_one_that_has_learnt_nothing_refuses_batches_and_passes_observations():
    hidden = tj.Normalize()
    for transform in (lambda batch: hidden(batch), tj.Normalize(frozen=True)):
        trajectory = build(transform)
        trajectory.extend(**lone([1.0, 3.0]))
        with pytest.raises(ValueError, match="learnt nothing of trace 'state'"):
            list(trajectory)
    assert hidden.observation(7.0) == 7


def test_an_infinite_element_leaves_the_others_statistics_alone():
    normalize, inf = tj.Normalize(), np.inf
    build(normalize).extend(**lone([[1, inf, 2], [3, inf, -inf], [8, inf, 4]]))
    for each in (normalize, tj.Normalize()):
        each.load_state_dict(normalize.state_dict())
        each.update(np.array([[4.0, inf, 6]]))
    assert normalize.mean["state"].tolist() == [4, 0, 4]
    assert normalize.variance["state"].tolist() == pytest.approx([6.5, 0, 8 / 3])
    assert normalize.observation([4, inf, 4]).tolist() == [0, inf, 0]
    assert each.mean["state"].tolist() == [4, 0, 4.5]


@pytest.mark.parametrize("form", [np.asarray, tj.to_torch])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_large_integers_keep_their_differences(form, dtype):
    normalize, times = tj.Normalize(), np.arange(50, dtype=dtype)
    normalize.update(1_700_000_000 + times)
    result = tj.to_numpy(normalize(form(1_700_000_000 + times)))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, (times - times.mean()) / times.std(), rtol=1e-5)


def test_the_statistics_of_large_frames_are_saved(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 3, 720, 1280), dtype=np.uint8)
    trajectory = build(tj.Normalize(), tj.CircularTraces(3))
    trajectory.extend(state=frames[:-1], next_state=frames[1:])
    trajectory.save(tmp_path / "replay")
    loaded = tj.load(tmp_path / "replay").transform
    for name in ("mean", "variance"):
        assert np.array_equal(*(getattr(x, name)["state"] for x in (loaded, trajectory.transform)))


def test_a_refused_step_is_not_learnt_though_a_shared_controller_counts_another(monkeypatch):
    mine = build(tj.Normalize("state"), tj.CircularTraces(None, {"state": tj.Trace()}))
    other = tj.Trajectory(tj.CircularTraces(8), mine.sampler, mine.controller)

    def refuse(*arguments):
        other.push(state=0, next_state=1)  # as another thread might
        raise MemoryError

    monkeypatch.setattr("trajectories.traces.storage.layout.grown", refuse)
    with pytest.raises(MemoryError):
        mine.extend(**lone([5.0] * 9))
    mine.push(state=1.0, next_state=2.0)
    assert (len(mine.traces), mine.transform.count) == (1, {"state": 1})
