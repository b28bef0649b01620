"""Text passes through whatever changes numbers."""

import numpy as np
import pytest
import torch

import trajectories as tj

TASKS = np.array(["open the door", "", "go left"], "U64")
PIXELS = np.arange(3 * 36, dtype=np.uint8).reshape(3, 6, 6)


def normalize():
    transform = tj.Normalize()
    transform.update({"state": {"task": TASKS, "pixels": PIXELS}})
    assert list(transform.count) == [("state", "pixels")]
    return transform


TRANSFORMS = [
    lambda: tj.Crop(2),
    lambda: tj.RandomCrop(2),
    lambda: tj.RandomShift(1),
    tj.ScaleImage,
    lambda: tj.Cast("float32"),
    lambda: tj.Cast("int16", names="state"),
    normalize,
    lambda: tj.ToDevice("cpu"),
    lambda: tj.ToDevice("meta", "float16"),
]


@pytest.mark.parametrize("make", [*TRANSFORMS, lambda: tj.to_torch, lambda: tj.to_numpy])
@pytest.mark.parametrize("form", [np.asarray, lambda values: tj.Ragged(values, [0, 1, 3])])
def test_text_in_a_batch_stays_as_it_is(make, form):
    tasks = form(TASKS)
    assert make()(tj.Batch(state={"task": tasks, "pixels": form(PIXELS)})).state["task"] is tasks
    assert make()(tj.Batch(state=tasks)).state is tasks
    assert make()(tasks) is tasks


@pytest.mark.parametrize("make", TRANSFORMS)
@pytest.mark.parametrize("task", ["go left", TASKS[2], ("go", "left"), ["go", "left"]])
def test_so_does_text_in_an_observation(make, task):
    assert list(make().observation({"task": task, "pixels": PIXELS[0]})["task"]) == list(task)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_stored_text_reaches_the_learner_as_numpy(device):
    traces = tj.CircularTraces(9, {"state": tj.Trace(), "task": tj.Trace((), "U64")})
    transform = tj.Compose(tj.ToDevice(device), tj.Normalize(["state", "task"]))
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=2), None, transform)
    trajectory.extend(state=[0, 1], next_state=[1, 2], task=["go left"] * 2)
    for batch in list(trajectory):
        assert (batch.task.tolist(), batch.state.device.type) == (["go left"] * 2, device)


@pytest.mark.parametrize("fill", [0, -1])
def test_text_is_padded_with_empty_strings_beside_tensors(fill):
    tasks = tj.Ragged(TASKS, [0, 1, 3])
    batch = tj.ToDevice("cpu")(tj.Batch(reward=tasks.with_values(np.ones(3)), task=tasks))
    padded, mask = batch.padded(fill=fill)
    for text in (padded.task, tasks.padded(fill=fill)[0]):
        assert (text.dtype, text.tolist()) == ("U64", [["open the door", ""], ["", "go left"]])
    assert torch.equal(padded.reward == 1, mask)


def test_a_text_dtype_casts_text_and_cuts_none_short():
    cast = tj.Transform.from_config(tj.Cast("U13", names="state").get_config())
    state = cast(tj.Batch(state={"task": TASKS, "pixels": PIXELS})).state
    assert (state["task"].dtype, state["task"].tolist()) == ("U13", TASKS.tolist())
    assert state["pixels"] is PIXELS
    assert cast(tj.Ragged(TASKS.astype("S"), [0, 3])).values.dtype == "U13"
    with pytest.raises(ValueError, match="turn open the door in trace 'task' into open"):
        tj.Cast("U4", names="task")(TASKS)
    with pytest.raises(TypeError, match="takes text, but trace 'state' is uint8"):
        cast(PIXELS)
