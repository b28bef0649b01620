"""What numpy would change without a word is stored exactly, or refused."""

import collections
import enum

import numpy as np
import pytest
import torch

import trajectories as tj
from trajectories import Trace

from ..helpers import assert_same

BIG = 2**53 + 1  # the first integer that float64 lacks
HIDDEN = np.ma.masked_equal([1, -9999], -9999)


def stored(value, trace=None):
    """Thrice, since a first push, a second and later ones may each go their own way."""
    traces = tj.CircularTraces(9, schema=trace and {"state": Trace(), "action": trace})
    for t in range(3):
        traces.push(state=t, action=value, next_state=t + 1)
    return traces["action"]


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([0xFFFF00000000FFFF, 0xFFFF], "uint64", [0xFFFF00000000FFFF, 0xFFFF]),
        ([2**64 - 1, 1], "uint64", [2**64 - 1, 1]),
        ((2**64 - 1, 1), "uint64", [2**64 - 1, 1]),
        ([BIG, 1.0], "int64", [BIG, 1]),
        (collections.deque([BIG, 1.0]), "int64", [BIG, 1]),
        (np.array([BIG, 1.0], object), "int64", [BIG, 1]),
        ([np.uint64(BIG), np.int64(-1)], "int64", [BIG, -1]),
        ([np.array([BIG], "i8"), np.array([2**63 + 1], "u8")], "uint64", [[BIG], [2**63 + 1]]),
        ([torch.tensor(BIG), torch.tensor(1.0)], "int64", [BIG, 1]),
        (np.ma.array([1, 2], mask=False), "int8", [1, 2]),
    ],
)
def test_integers_are_stored_exactly_whatever_stands_beside_them(value, dtype, expected):
    assert stored(value, Trace(np.shape(expected), dtype)).tolist() == [expected] * 3


def test_a_dataframes_integers_are_not_rounded_by_its_floats():
    frame = pytest.importorskip("pandas").DataFrame({"id": [BIG], "count": [1.0]})
    assert stored(frame, Trace((1, 2), "int64")).tolist() == [[[BIG, 1]]] * 3


@pytest.mark.parametrize("value", [[BIG, 0.5], [2**63, 1], [BIG, np.nan], np.array([2.0**63, 0])])
def test_what_an_integer_trace_cannot_hold_is_refused(value):
    with pytest.raises(tj.SchemaError, match="'action' holds int64, but got"):
        stored(value, Trace(2, "int64"))


def test_pythons_integers_imply_integers_of_64_bits():
    assert_same(stored([2**64 - 1, 1])[0], np.array([2**64 - 1, 1], np.uint64))
    assert_same(stored([2, 1])[0], np.array([2, 1], np.int64))
    with pytest.raises(tj.SchemaError, match=f"but got {2**63}"):
        stored([2**63, -1])
    assert stored([2**63, -1], Trace(2, "float64"))[0].tolist() == [2**63, -1]


def test_junk_outside_where_does_not_round_what_is_inside():
    traces = tj.CircularTraces(9, num_envs=2, schema={"state": Trace((), "int64")})
    traces.push(state=[BIG, np.nan], next_state=[BIG + 2, 0.5], where=[True, False])
    assert (traces["state"].tolist(), traces["next_state"].tolist()) == ([BIG], [BIG + 2])


@pytest.mark.parametrize(
    ("value", "trace"),
    [
        (HIDDEN, None),
        (HIDDEN, Trace(2, "int64")),
        (list(HIDDEN), Trace(2)),
        ([[HIDDEN], [np.zeros(2)]], Trace((2, 1, 2))),
        (np.ma.masked, Trace()),
        (np.ma.array(["a", "b"], mask=[0, 1]), Trace(2, "U4")),
    ],
)
def test_masked_entries_are_refused(value, trace):
    with pytest.raises(tj.SchemaError, match=r"'action'.*masked entries"):
        stored(value, trace)


def test_masked_keys_priorities_and_windows_are_refused():
    traces = tj.CircularPrioritizedTraces(9)
    traces.extend(state=[0, 1], next_state=[1, 2])
    for call in (
        lambda: traces.update_priorities([0, 1], abs(HIDDEN)),
        lambda: traces.update_priorities(np.ma.array([0, 1], mask=[0, 1]), [1, 1]),
        lambda: tj.Ragged(HIDDEN, [0, 2]),
    ):
        with pytest.raises(ValueError, match="masked entries"):
            call()


def test_an_enum_of_text_is_stored_as_its_value():
    task = enum.Enum("Task", {"LIFT": "lift the cup"}, type=str).LIFT
    assert stored(task, Trace((), "U16")).tolist() == ["lift the cup"] * 3
    assert stored([task, "x"], Trace(2, "U16"))[0].tolist() == ["lift the cup", "x"]


@pytest.mark.parametrize(("value", "trace"), [([1, 2, 3], Trace(2)), ([[1], [1, 2]], None)])
def test_a_shape_that_varies_leads_to_the_padding_recipe(value, trace):
    with pytest.raises(tj.SchemaError, match="Tokens and entity lists"):
        stored(value, trace)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x, x]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint16])
def test_a_pushed_tensor_can_still_be_resized(dtype, wrap):
    tensor = torch.tensor([1, 0], dtype=dtype)
    assert stored(wrap(tensor)).reshape(-1, 2)[-1].tolist() == [1, 0]
    assert tensor.resize_(1000).shape == (1000,)


@pytest.mark.parametrize("library", [np, torch])
def test_a_fill_that_would_overflow_a_float_is_no_fill(library):
    ragged = tj.Ragged(library.ones(3, dtype=library.float16), [0, 2, 3])
    with pytest.raises(ValueError, match="float16 cannot hold"):
        ragged.padded(fill=-1e9)
    assert tj.Batch({"x": ragged}).padded(fill=-1e9)[0].x[1].tolist() == [1, 0]
    for fill in -65504, -np.inf:
        assert ragged.padded(fill=fill)[0][1].tolist() == [1, fill]


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_a_setting_may_be_an_array_with_no_axes(wrap):
    sampler = tj.NStepBatchSampler(n=wrap(2), gamma=wrap(0.5), batch_size=1)
    assert repr((sampler.n, sampler.gamma)) == "(2, 0.5)"
    sampler.n, sampler.gamma = wrap(3), wrap(0.25)
    assert repr((sampler.n, sampler.gamma)) == "(3, 0.25)"
    for wrong in 2.5, True, [2]:
        with pytest.raises(TypeError, match="n must be"):
            sampler.n = wrap(wrong)
