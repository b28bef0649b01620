import numpy as np
import pytest
import torch

import trajectories as tj
from trajectories import Trace

from ..helpers import play


def test_the_first_push_fixes_the_schema():
    state = {"pixels": np.zeros((2, 3), "u1"), "pair": (1, [0.5, 1])}
    traces = tj.CircularTraces(4)
    traces.push(
        state=state,
        next_state=state,
        reward=np.int64([3]),
        terminated=0,
        flag=True,
        wide=np.float64(1),
        listed=[np.float64(1)],
        tensor=torch.zeros(1, dtype=torch.int16),
    )
    assert traces.schema == {
        "state": {"pixels": Trace((2, 3), "uint8"), "pair": (Trace((), "int64"), Trace(2))},
        "reward": Trace(),
        "flag": Trace((), bool),
        "wide": Trace((), "float64"),
        "listed": Trace(1, "float64"),
        "tensor": Trace(1, torch.int16),
    }
    assert traces["terminated"].dtype == bool
    assert tj.CircularTraces(4, traces.schema).schema == traces.schema


@pytest.mark.parametrize(
    "change",
    [
        {"next_state": [1, 2]},
        {"reward": [1, 2]},
        {"info": "text"},
        {"info": object()},
        {"info": {}},
        {"info": {1: 2}},
        {"info": []},
        {"info": 1j},
    ],
)
def test_a_refused_first_push_fixes_nothing(change):
    traces = tj.CircularTraces(4)
    with pytest.raises(tj.SchemaError, match=next(iter(change))):
        traces.push(**{"state": 0, "next_state": 1} | change)
    assert (traces.schema, traces.nbytes) == (None, 0)


@pytest.mark.parametrize(
    "name",
    [
        "key",
        "steps",
        "discount",
        "weight",
        "priority",
        "where",
        "keys",
        "values",
        "items",
        "get",
        "padded",
        "__class__",
    ],
)
def test_names_that_batches_or_push_use_are_refused(name):
    with pytest.raises(tj.SchemaError, match=name):
        tj.CircularTraces(4, {"state": Trace(), name: Trace()})
    with pytest.raises(tj.SchemaError, match=name):
        tj.CircularTraces(4).push(state=0, next_state=1, **{name: 1})


@pytest.mark.parametrize("name", ["self", "a/b", "a.b", "", "状態", "x'); import os #", "_lock"])
def test_any_other_text_is_a_name(name):
    trajectory = tj.Trajectory(tj.CircularTraces(4), tj.BatchSampler(batch_size=1))
    trajectory.push(state=0, next_state=1, **{name: 5})
    assert trajectory.sample()[name].tolist() == [5]


@pytest.mark.parametrize(
    ("schema", "shifted", "message"),
    [
        ({"action": Trace()}, (), "'state' is missing"),
        ({"state": Trace()}, "action", "'action' is missing"),
        ({"state": Trace()}, "terminated", "cannot be shifted"),
        ({"state": Trace(), "next_state": Trace(2)}, (), "'next_state' is always"),
        ({"state": Trace(), "terminated": Trace()}, (), "'terminated' is always"),
        ({"state": (4,)}, (), r"'state'\[0\] must be a Trace"),
        ([Trace()], (), "maps names"),
    ],
)
def test_a_bad_schema_is_refused(schema, shifted, message):
    with pytest.raises(tj.SchemaError, match=message):
        tj.CircularTraces(4, schema, shifted=shifted)


@pytest.mark.parametrize("dtype", [object, str, "complex64", "nonsense", None, "i4,i4"])
def test_a_trace_holds_only_real_numbers(dtype):
    with pytest.raises(tj.SchemaError, match="dtype"):
        Trace((), dtype)


@pytest.mark.parametrize("shape", [0, (-1,), (2.0,), "float32", None, (1,) * 25])
def test_a_shape_holds_positive_integers(shape):
    with pytest.raises(tj.SchemaError, match="shape"):
        Trace(shape)


def test_a_structure_that_holds_itself_is_refused():
    loop = {}
    loop["again"] = loop
    for add in (tj.CircularTraces(4).push, tj.CircularTraces(4).extend):
        with pytest.raises(tj.SchemaError, match="nested"):
            add(state=loop, next_state=loop)


@pytest.mark.parametrize("value", [0, -1, 1.5, 1e6, "3", True])
@pytest.mark.parametrize("name", ["capacity", "num_envs"])
def test_sizes_are_positive_integers(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be a positive integer"):
        tj.CircularTraces(**{"capacity": 4, name: value})


def test_a_buffer_that_cannot_fit_is_refused_with_both_sizes():
    frame = np.zeros((1000, 1000), "u1")
    sizes = r"needs 1,000,01\d,\d{3},\d{3},\d{3} bytes of memory, but [\d,]+ are available"
    with pytest.raises(MemoryError, match=sizes):
        tj.CircularTraces(10**9, {"state": Trace(frame.shape, "u1")})
    traces = tj.CircularTraces(10**9)
    with pytest.raises(MemoryError, match=sizes):
        traces.push(state=frame, next_state=frame)
    assert traces.schema is None


def test_each_state_is_stored_once():
    traces = tj.CircularTraces(1000, {"state": Trace(100), "reward": Trace()})
    assert 1000 * 406 < traces.nbytes <= 1001 * (406 + 16)


def test_repr_shows_the_fill_and_the_schema():
    assert repr(play(tj.CircularTraces(9), [1, 2, 3])) == (
        "CircularTraces(2 steps, capacity=9, "
        "schema={'state': Trace((), 'int64'), 'reward': Trace((), 'float32')})"
    )


def test_an_unknown_trace_lists_the_known_ones():
    with pytest.raises(KeyError, match=r"no trace 'obs'.*'state'"):
        play(tj.CircularTraces(9), [1, 2])["obs"]
