"""Each text is kept once, and the rows have its number."""

import pickle

import numpy as np
import pytest

import trajectories as tj
from trajectories.traces.backstage import store_of

LONG = "put the red cube into the bowl, " * 6


def test_a_text_that_repeats_costs_a_few_bytes_a_step_in_memory_and_in_a_file(tmp_path):
    def sizes(**text):
        traces = tj.CircularTraces(5000)
        for _ in range(10):
            traces.add_episode(state=np.arange(500), **text)
        traces.save(tmp_path / "replay")
        return np.array([traces.nbytes, (tmp_path / "replay").stat().st_size])

    assert (sizes(task=LONG) - sizes() <= 8 * 5000 + 2 * len(LONG)).all()


@pytest.mark.parametrize("method", ["extend", "update"])
def test_ever_new_texts_take_no_more_room_as_time_goes_on(method):
    traces, sizes = tj.CircularTraces(20, {"task": tj.Trace((), "U100")}, transitions=False), []
    traces.extend(task=[f"{0:0100}"] * 20)
    for time in range(200):
        texts = [f"{10 * time + i:0100}" for i in range(10)]
        if method == "extend":
            traces.extend(task=texts)
        else:
            traces.update(traces["key"][-10:], task=texts)
        assert traces["task"][-10:].tolist() == texts
        sizes.append(traces.nbytes)
    assert max(sizes[100:]) <= 1.1 * max(sizes[:50]) < 20_000
    assert pickle.loads(pickle.dumps(traces))["task"].tolist() == traces["task"].tolist()


def test_shifted_text_follows_or_cuts_as_numbers_do():
    traces = tj.CircularTraces(9, {"state": tj.Trace((), "U5")})
    traces.extend(state=["hall", "", "roof"], next_state=["", "roof", "ключ"])
    traces = pickle.loads(pickle.dumps(traces))
    traces.push(state="ключ", next_state="hall")
    with pytest.warns(tj.BoundaryWarning):
        traces.push(state="roof", next_state="yard")
    sampler = tj.BatchSampler(batch_size=1, stack=2, padding="zero")
    batch = sampler.gather(traces, traces["key"][[0, 3, 4]])
    assert batch.state.tolist() == [["", "hall"], ["roof", "ключ"], ["", "roof"]]
    assert batch.next_state.tolist() == [["hall", ""], ["ключ", "hall"], ["roof", "yard"]]
    assert traces.cuts == 1


def test_an_update_changes_only_its_steps_and_no_file_has_what_it_replaced():
    traces = tj.CircularTraces(9, {"task": tj.Trace((), "U9")}, transitions=False)
    traces.extend(task=["shared", "shared", "secret"])
    traces.update([1, 2, -1], task=["one", "two", "junk"])
    assert traces["task"].tolist() == ["shared", "one", "two"]
    with pytest.raises(tj.SchemaError, match="task"):
        traces.update([0, 1], task=["fits", LONG])
    data = pickle.dumps(traces)
    assert [text in data for text in (b"shared", b"secret", b"junk")] == [True, False, False]
    assert pickle.loads(data)["task"].tolist() == ["shared", "one", "two"]


def test_text_that_a_dataset_widens_keeps_its_steps_samplers_and_streams():
    traces = tj.CircularTraces(9, {"state": tj.Trace((), "U2"), "task": tj.Trace((), "U2")})
    sampler, stream = tj.BatchSampler(batch_size=9, seed=0), traces.stream(0)
    stream.push(state="a", next_state="b", task="go")
    assert set(sampler.sample(traces).task) == {"go"}
    store_of(traces).widen_text({("state",): tj.Trace((), "U9"), ("task",): tj.Trace((), "U200")})
    stream.push(state="b", next_state="far away", task=LONG)
    for each in (traces, pickle.loads(pickle.dumps(traces))):
        batch = sampler.sample(each)
        assert {*zip(batch.next_state, batch.task, strict=True)} == {
            ("b", "go"),
            ("far away", LONG),
        }
        assert each.cuts == 0
