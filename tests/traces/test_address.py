import numpy as np
import pytest
import torch

import trajectories as tj

from ..helpers import assert_same, everything, play


def latents(**options):
    traces, states = tj.CircularPrioritizedTraces(4, **options), np.arange(4)
    memory = {"h": np.zeros((4, 2), "f4"), "count": np.zeros(4, "u1")}
    traces.extend(state=states, next_state=states + 1, reward=states, memory=memory)
    return traces


def test_an_update_for_a_step_that_was_overwritten_leaves_the_new_step_alone():
    traces = play(tj.CircularTraces(3), [0, 1, 2, 3])
    keys = traces["key"]
    play(traces, [3, 4, 5, 6][:3])
    traces.update(keys, reward=[-1, -2, -3])
    assert traces["reward"].tolist() == [-3, 3, 4]


@pytest.mark.parametrize("directory", [False, True])
def test_an_update_takes_tensors_of_any_shape_and_the_last_of_duplicates_wins(directory, tmp_path):
    traces = latents(directory=tmp_path if directory else None)
    keys = torch.tensor([[0, 2], [-1, 0]])
    h = torch.arange(8.0, requires_grad=True).reshape(2, 2, 2).double()
    traces.update(keys, memory={"h": h, "count": [[1, 2], [np.nan, 4]]})
    traces.update_priorities(keys, [[[5], [6]], [[np.nan], [7]]])
    assert traces["memory"]["h"].tolist() == [[6, 7], [0, 0], [2, 3], [0, 0]]
    assert traces["memory"]["count"].tolist() == [4, 0, 2, 0]
    assert traces["priority"].tolist() == pytest.approx([7, 1, 6, 1])


@pytest.mark.parametrize(
    ("keys", "values", "message"),
    [
        ([0, 1], {"state": [1, 2]}, "'state' cannot be updated: it is shifted"),
        ([0, 1], {"next_state": [1, 2]}, "'next_state' cannot be updated"),
        ([0, 1], {"terminated": [1, 1]}, "'terminated' cannot be updated"),
        ([0, 1], {"priority": [1, 1]}, "update_priorities"),
        (
            [0, 1],
            {"memory": {"h": np.ones(2), "count": [1, 1]}},
            r"'memory'\['h'\] takes shape \(2, 2\)",
        ),
        ([0, 1], {"memory": {"h": np.ones((2, 2)), "count": [1, 300]}}, "holds uint8, but got 300"),
        ([0, 4], {}, "key 4 never named a step"),
        ([0, 99], {}, "key 99 never named a step"),
        ([0, -2], {}, "key -2 never named a step"),
        (np.array([0, 2**64 - 1], "u8"), {}, "never named a step"),
        ([0.0, 1.0], {}, "keys must be integers"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(keys, values, message):
    traces = latents()
    with pytest.raises((tj.SchemaError, KeyError, TypeError), match=message):
        traces.update(keys, reward=[9, 9], **values)
    assert_same(traces[:], latents()[:])


def test_a_mapped_checkpoint_can_be_addressed_but_not_updated(tmp_path):
    latents().save(tmp_path / "replay")
    traces = tj.load(tmp_path / "replay", mmap=True)
    assert traces.locate(1) == (True, 0, 1, 2)
    with pytest.raises(RuntimeError, match="read-only"):
        traces.update([0], reward=[1])


def test_steps_broadcast_and_stop_at_the_episodes_ends():
    traces = play(play(tj.CircularTraces(9), [0, 1, 2, 3], "terminated"), [7, 8])
    keys = torch.tensor([[1], [-1], [4]])
    assert traces.advance(keys, [-(2**63), 0, 1, 2**63 - 1]).tolist() == [
        [0, 1, 2, 2],
        [-1] * 4,
        [4] * 4,
    ]
    assert traces.locate(keys).after.tolist() == [[1], [-1], [0]]
    with pytest.raises(ValueError, match=r"broadcast with keys of shape \(3, 1\)"):
        traces.advance(keys, [[1], [2]])
    with pytest.raises(TypeError, match="steps must be integers"):
        traces.advance(keys, 0.5)
    for empty in (False, True):
        with pytest.raises(KeyError, match="key 3 never"):
            (tj.CircularTraces(9) if empty else traces).locate([-1, 3])


def test_indices_and_slices_follow_the_order_of_a_trace():
    traces = tj.CircularTraces(9, num_envs=2)
    traces.extend(state={"x": [[1, 11], [2, 12]]}, next_state={"x": [[2, 12], [3, 13]]})
    assert (traces[1].state, traces[np.int64(-1)].next_state) == ({"x": 2}, {"x": 13})
    assert traces[::-2].state["x"].tolist() == [12, 2]
    assert_same(traces[:], everything(tj.BatchSampler(batch_size=1), traces))
    assert len(traces[9:].key) == len(tj.CircularTraces(9)[:].key) == 0
    with pytest.raises(IndexError, match="4 is out of range for 4 steps"):
        traces[4]
    with pytest.raises(KeyError, match="'priority'"):
        traces["priority"]


def test_names_take_nested_paths():
    traces, state = tj.CircularTraces(9), {"pixels": 1, "arm": (2, 3)}
    traces.push(state=state, next_state=state, reward=4)
    names = [("state", "arm", 1), "reward", ("next_state", "pixels"), ["next_state"]]
    batch = tj.NStepBatchSampler(n=2, gamma=1, batch_size=1, names=names).sample(traces)
    assert (batch.state, batch.next_state) == ({"arm": {1: 3}}, state)
    with pytest.raises(tj.SchemaError, match=r"'state'\['leg'\].*\['pixels', 'arm'\]"):
        tj.BatchSampler(batch_size=1, names=[("state", "leg")]).sample(traces)


def test_with_alpha_and_eps_zero_a_step_of_priority_zero_is_never_drawn():
    traces = tj.CircularPrioritizedTraces(9, alpha=0, eps=0)
    traces.extend(state=[1, 2, 3], next_state=[2, 3, 4], priority=[0, 5, 5])
    traces.update_priorities(traces["key"][2:], [0])
    assert set(tj.BatchSampler(batch_size=200).sample(traces).state) == {2}


@pytest.mark.parametrize("index", [2, -1, 0.5])
def test_a_stream_that_does_not_exist_is_named(index):
    traces = tj.CircularTraces(9, num_envs=2)
    for owner in (traces, tj.Trajectory(traces, tj.BatchSampler(batch_size=1))):
        with pytest.raises((IndexError, TypeError), match=f"stream.*{index}"):
            owner.stream(index)


def test_a_trajectorys_streams_are_counted_and_learnt_from():
    sampler, normalize = tj.BatchSampler(batch_size=1), tj.Normalize()
    trajectory = tj.Trajectory(tj.CircularTraces(None, num_envs=3), sampler, None, normalize)
    play(trajectory.stream(2), range(100))
    trajectory.stream(0).extend(state=[-5], reward=[0], next_state=[-4])
    assert trajectory.traces.locate(trajectory.traces["key"]).stream.tolist() == [0] + [2] * 99
    assert trajectory.controller.inserted == normalize.count["state"] == 100
