import collections
import contextlib
import copy
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import trajectories as tj
from trajectories import Trace

from ..helpers import assert_same, everything, play
from ..model import stacked

SCHEMA = {
    "state": Trace(4),
    "action": Trace((), "int64"),
    "reward": Trace(),
    "byte": Trace((), "u1"),
}
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def step(t=0, **changes):
    state = np.arange(4, dtype=np.float32) + t
    return {
        "state": state,
        "action": t,
        "reward": 1.0,
        "byte": 1,
        "next_state": state + 1,
    } | changes


def contents(traces):
    return dict(everything(tj.BatchSampler(batch_size=1), traces))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": 7}, r"'state' takes shape \(4,\), but got shape \(\)"),
        ({"next_state": np.zeros((1, 4), "f4")}, r"'next_state' takes shape \(4,\).*\(1, 4\)"),
        ({"next_state": np.zeros(1, "f4")}, r"'next_state' takes shape \(4,\).*\(1,\)"),
        ({"next_state": [1, [2, 3], 4, 5]}, "'next_state' takes bools, integers or floats"),
        ({"next_state": np.full(4, 1e300)}, r"'next_state' holds float32, but got 1e\+300"),
        ({"next_state": np.zeros(4, "c8")}, "complex64"),
        ({"next_state": np.zeros(4, "M8[s]")}, "datetime64"),
        ({"action": 0.5}, "'action' holds int64, but got 0.5.*float32"),
        ({"action": float("nan")}, "'action' holds int64, but got nan"),
        ({"action": 2.0**63}, "'action' holds int64"),
        ({"action": 2**63}, "'action' holds int64"),
        ({"action": 10**30}, "'action'"),
        ({"action": "1"}, "'action' takes bools, integers or floats.*'1'"),
        ({"action": None}, "'action'.*None"),
        ({"action": [1, 2]}, r"'action' takes shape \(\)"),
        ({"byte": 300}, "'byte' holds uint8, but got 300"),
        ({"byte": np.int8(-1)}, "'byte' holds uint8, but got -1"),
        ({"reward": 1e39}, "'reward' holds float32"),
        ({"reward": {"a": 1}}, "'reward'"),
        ({"terminated": 2}, "'terminated' holds bool, but got 2"),
        ({"truncated": "False"}, "'truncated'"),
        ({"done": True}, "no trace 'done'.*'terminated'"),
        ({"terminated": False, "done": True}, "no trace 'done'"),
        ({"where": True}, "no num_envs"),
        ({"priority": 1.0}, "CircularPrioritizedTraces"),
    ],
)
def test_a_bad_step_is_refused_by_name_and_changes_nothing(change, message):
    traces = tj.CircularTraces(2, SCHEMA)
    for t in range(3):
        traces.push(**step(t))
    before = contents(traces)
    with pytest.raises(tj.SchemaError, match=message):
        traces.push(**step(3, **change))
    assert_same(contents(traces), before)
    traces.push(**step(3))
    assert (traces["action"].tolist(), traces.cuts) == ([2, 3], 0)


@pytest.mark.parametrize("name", ["state", "next_state", "action"])
@pytest.mark.parametrize("flags", [{}, {"terminated": False, "truncated": False}])
def test_a_missing_trace_is_refused(name, flags):
    arguments = step(**flags)
    del arguments[name]
    with pytest.raises(tj.SchemaError, match=f"'{name}' is missing"):
        tj.CircularTraces(2, SCHEMA).push(**arguments)


def test_an_extend_that_fails_on_its_last_value_changes_nothing():
    traces = tj.CircularTraces(2, SCHEMA)
    traces.push(**step())
    with pytest.raises(tj.SchemaError, match="300"):
        traces.extend(**stacked([step(1), step(2), step(3, byte=300)]))
    assert traces["action"].tolist() == [0]


def test_extend_needs_one_time_axis_for_all_traces():
    traces = tj.CircularTraces(9)
    with pytest.raises(tj.SchemaError, match="time on axis 0"):
        traces.extend(state=1, next_state=2)
    with pytest.raises(tj.SchemaError, match="'next_state'"):
        traces.extend(state=[1, 2], next_state=[2, 3, 4])
    with pytest.raises(tj.SchemaError, match="'next_state'"):
        traces.extend(state=[], next_state=[2])
    traces.extend(state=[], next_state=[])
    assert (len(traces), traces.schema) == (0, None)


@pytest.mark.parametrize(
    "change",
    [
        {"state": [0, 1, 2, 3]},
        {"state": (0.0, 1.0, 2.0, 3.0)},
        {"state": np.arange(4.0)},
        {"state": np.arange(4, dtype=">f4")},
        {"state": np.repeat(np.arange(4, dtype="f4"), 2)[::2]},
        {"state": np.float32([3, 2, 1, 0])[::-1]},
        {"state": pickle.loads(pickle.dumps(np.arange(4, dtype="f4")))},
        {"state": np.arange(4, dtype="i4")},
        {"state": read_only(np.arange(4, dtype="f4"))},
        {"state": torch.arange(4.0, requires_grad=True)},
        {"state": torch.arange(4, dtype=torch.bfloat16)},
        {"state": list(torch.arange(4.0, requires_grad=True))},
        {"action": np.int8(0), "byte": np.uint64(1), "reward": np.float16(1)},
        {"action": 0.0, "byte": True, "reward": 1},
        {"action": torch.tensor([0]), "reward": np.ones(1), "byte": np.array(1)},
        {"terminated": 0, "truncated": np.float32(0)},
    ],
)
def test_ordinary_spellings_store_the_same_step(change):
    plain, spelled = tj.CircularTraces(2, SCHEMA), tj.CircularTraces(2, SCHEMA)
    plain.push(**step())
    spelled.push(**step(**change))
    assert_same(contents(spelled), contents(plain))


@pytest.mark.cuda
def test_cuda_tensors_can_be_pushed():
    traces = tj.CircularTraces(2, SCHEMA)
    traces.push(**step(state=torch.arange(4.0, device="cuda", requires_grad=True)))
    assert traces["state"].tolist() == [[0, 1, 2, 3]]


@given(
    st.data(), st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.sampled_from([(), (2,), (1, 2)])
)
def test_a_value_is_stored_faithfully_or_refused(data, source, target, shape):
    value = data.draw(hnp.arrays(source, shape))
    spelled = data.draw(st.sampled_from([value, value[()], value.tolist()]))
    with np.errstate(all="ignore"):
        cast = value.astype(target)
    if cast.dtype.kind == "f":
        faithful = (np.isinf(cast) == np.isinf(value)).all()
    else:
        faithful = cast.tolist() == value.tolist()  # Python compares ints and floats exactly
    traces = tj.CircularTraces(1, {"state": Trace(), "x": Trace(shape, target)})
    if faithful:
        traces.push(state=0, next_state=0, x=spelled)
        np.testing.assert_allclose(traces["x"][0], cast, rtol=2e-7 if target == "f4" else 0)
    else:
        with pytest.raises(tj.SchemaError, match="'x' holds"):
            traces.push(state=0, next_state=0, x=spelled)


@pytest.mark.parametrize("num_envs", [None, 2, 300])
def test_traces_of_every_width_keep_every_byte(num_envs):
    widths = [*range(1, 140), 1023, 1024, 1025]
    lead = (3,) if num_envs is None else (3, num_envs)
    rng = np.random.default_rng(0)
    values = {f"x{width}": rng.integers(256, size=(*lead, width), dtype="u1") for width in widths}
    traces = tj.CircularTraces(9000, num_envs=num_envs)
    for t in range(3):
        state = np.full(lead[1:], t)
        traces.push(state=state, next_state=state + 1, **{k: v[t] for k, v in values.items()})
    for name, value in values.items():
        assert_same(traces[name], np.moveaxis(value, 0, -2).reshape(-1, value.shape[-1]))


def test_what_is_stored_is_what_the_array_held_at_the_time():
    traces, observation = tj.CircularTraces(4), np.zeros(2)
    for _ in range(3):
        traces.push(state=observation, next_state=observation + 1)
        observation += 1
    traces["state"][:] = -1
    assert traces["state"][:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "wrong",
    [
        {"a": 1},
        {"a": 1, "b": (2, 3), "c": 4},
        {"a": 1, "c": (2, 3)},
        {"a": 1, "b": [2, 3]},
        {"a": 1, "b": (2,)},
        collections.defaultdict(int, b=(2, 3), c=1),
        5,
    ],
)
def test_a_structure_must_match_the_schema(wrong):
    traces, right = tj.CircularTraces(4), {"a": 1, "b": (2, 3)}
    traces.push(state=right, next_state=collections.OrderedDict(b=(2, 3), a=1))
    with pytest.raises(tj.SchemaError, match=r"'next_state'.* takes"):
        traces.push(state=right, next_state=wrong)
    assert len(traces) == 1


def test_streams_that_where_leaves_out_may_hold_junk():
    traces = tj.CircularTraces(4, {"state": Trace((), "int8")}, num_envs=2)
    traces.push(state=[np.nan, 1], next_state=[300, 2], where=[False, True])
    assert traces["next_state"].tolist() == [2]
    with pytest.raises(tj.SchemaError, match=r"where= takes a bool .* shape \(2,\)"):
        traces.push(state=[0, 2], next_state=[1, 3], where=[True])


def test_one_long_episode_holds_exactly_the_capacity():
    traces = play(tj.CircularTraces(4), range(5))
    assert (len(traces), traces.full) == (4, False)
    play(traces, [4, 5])
    assert (traces["state"].tolist(), traces.full) == ([1, 2, 3, 4], True)


def test_a_reset_without_a_flag_cuts_the_episode_and_warns_once():
    traces = play(tj.CircularTraces(20), [1, 2, 3])
    with pytest.warns(tj.BoundaryWarning, match="'state' is not the 'next_state'") as caught:
        play(traces, [10, 11])
    assert caught[0].filename.endswith("helpers.py")
    play(traces, [20, 21])
    batch = everything(tj.NStepBatchSampler(n=9, gamma=0.5, batch_size=1), traces)
    assert batch.next_state.tolist() == [3, 3, 11, 21]
    assert batch.discount.tolist() == [0.25, 0.5, 0.5, 0.5]
    assert (traces.cuts, batch.truncated.any()) == (2, False)


def test_a_cut_names_the_shifted_trace_that_broke():
    traces = tj.CircularTraces(9, shifted="action")
    traces.push(state=0, action=0, next_state=1, next_action=1)
    with pytest.warns(tj.BoundaryWarning, match="'action' is not the 'next_action'"):
        traces.push(state=1, action=2, next_state=2, next_action=0)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_states_are_compared_as_stored_numbers(dtype):
    traces = tj.CircularTraces(9, {"state": Trace(3, dtype)})
    traces.push(state=[1, 1, 1], next_state=[0.0, np.nan, 0.1])
    traces.push(state=np.array([-0.0, -np.nan, 0.1], dtype), next_state=[0.0, np.nan, np.inf])
    assert traces.cuts == 0
    with pytest.warns(tj.BoundaryWarning):
        traces.push(state=[0.0, np.nan, np.nan], next_state=[1, 1, 1])


@pytest.mark.parametrize("width", [1, 7, 8, 9, 17, 31, 32, 33, 67, 1100])
def test_a_difference_in_any_one_byte_cuts(width):
    traces, zeros = tj.CircularTraces(9), np.zeros(width, "u1")
    with warnings.catch_warnings(action="ignore"):
        for state in (zeros, *np.eye(width, dtype="u1")):
            traces.push(state=state, next_state=zeros)
    assert traces.cuts == width


def ended(**options):
    traces = tj.CircularTraces(99, num_envs=2, **options)
    traces.push(state=[1, 1], reward=[1, 1], next_state=[2, 2], terminated=[True, False])
    return traces


RESET = {"state": [2, 2], "reward": [0, 1], "next_state": [5, 3]}


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_autoreset_step_is_refused_and_changes_nothing(device):
    traces = ended(device=device)
    before = pickle.dumps(traces)
    with pytest.raises(tj.SchemaError, match=r"next-step.*where=.*same-step.*final_obs.*Record"):
        traces.push(**RESET)
    assert pickle.dumps(traces) == before
    traces.push(**RESET, where=[False, True])
    assert traces["state"].tolist() == [1, 1, 2]


def test_an_autoreset_step_inside_an_extend_is_refused_and_fixes_no_schema():
    traces = tj.CircularTraces(9, num_envs=1)
    with pytest.raises(tj.SchemaError, match="autoreset"):
        traces.extend(state=[[1], [2]], next_state=[[2], [3]], truncated=[[True], [False]])
    assert (traces.schema, len(traces)) == (None, 0)


@pytest.mark.parametrize("change", [{"reward": [1, 1]}, {"state": [7, 2]}, {"where": [True] * 2}])
def test_a_step_that_cannot_be_an_autoreset_or_is_vouched_for_is_stored(change):
    (traces := ended()).push(**RESET | change)
    assert len(traces) == 4


def refusals_of(writes):
    """The autoreset rule in plain lists: whether each write is refused."""
    ends, refusals = {}, []
    for times, has_where in writes:
        after, is_reset = copy.copy(ends), False
        for stream, step in (pair for time in times for pair in enumerate(time)):
            if after is not None and (step["where"] or not has_where):
                if (last := after.pop(stream, None)) and last["next_state"] != step["state"]:
                    after, is_reset = None, False
                    continue
                is_reset |= bool(last) and not (last["terminated"] and step["reward"])
                if step["terminated"] or step["truncated"]:
                    after[stream] = step
        refusals.append(is_reset and not has_where)
        ends = ends if refusals[-1] else after
    return refusals


MOSTLY_ZERO = st.sampled_from([0, 0, 0, 0, 0, 1])
VECTOR_STEP = st.fixed_dictionaries(
    dict.fromkeys(["where", "terminated", "truncated", "reward"], st.booleans())
    | dict.fromkeys(["state", "next_state"], MOSTLY_ZERO)
)
TIMES = st.lists(st.tuples(VECTOR_STEP, VECTOR_STEP), min_size=1, max_size=3)
CLIENT = pytest.param("client", marks=pytest.mark.skipif(os.name == "nt", reason="it has none"))


@pytest.mark.filterwarnings("ignore::trajectories.BoundaryWarning")
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"compressed": "state"}, CLIENT])
@given(writes=st.lists(st.tuples(TIMES, st.booleans()), max_size=5))
def test_autoreset_steps_are_refused_however_the_steps_are_split_into_writes(options, writes):
    schema = {"state": {"same": Trace(8), "own": Trace(8)}, "reward": Trace()}
    traces = tj.CircularTraces(99, schema, num_envs=2, **{} if options == "client" else options)
    into, refusals = traces.client(range(2)) if options == "client" else traces, []
    for times, has_where in writes:
        steps = {x: np.array([[step[x] for step in time] for time in times]) for x in times[0][0]}
        for name in "state", "next_state":
            own = steps[name][..., None] + np.zeros(8)
            steps[name] = {"same": np.zeros_like(own), "own": own}
        try:
            into.extend(**steps if has_where else steps | {"where": None})
            refusals.append(False)
        except tj.SchemaError as error:
            refusals.append("autoreset" in str(error) or error)
    assert refusals == refusals_of(writes)


@pytest.mark.parametrize("last", [0, 1])
def test_every_end_of_a_large_extend_counts_for_the_autoreset_rule(last):
    state, traces = np.zeros((8, 2, 1 << 20), np.uint8), tj.CircularTraces(99, num_envs=2)
    next_state, state[-1, 1, -1] = state.copy(), last
    with contextlib.nullcontext() if last else pytest.raises(tj.SchemaError, match="autoreset"):
        traces.extend(state=state, next_state=next_state, truncated=np.ones((8, 2), bool))
    assert len(traces) == 16 * last


def test_a_grid_world_may_begin_where_it_ended_once_it_has_begun_elsewhere():
    (traces := ended()).push(**RESET | {"state": [7, 2]}, terminated=[True, False])
    traces.clear()
    traces = pickle.loads(pickle.dumps(traces))
    for _ in range(3):
        traces.push(state=[5, 3], reward=[0, 0], next_state=[5, 3], truncated=[True, True])
    assert len(traces) == 6


def test_unbounded_traces_keep_everything_however_unevenly_they_grow():
    traces = tj.CircularPrioritizedTraces(None, num_envs=2, alpha=1, beta=1, eps=0)
    for t in range(1, 2001):
        where = [True, t <= 100]
        traces.push(state=[t, -t], next_state=[t + 1, -t - 1], where=where, priority=[t, t])
    batch = everything(tj.BatchSampler(batch_size=1), traces)
    assert batch.state.tolist() == [*range(1, 2001), *range(-1, -101, -1)]
    np.testing.assert_allclose(batch.weight, 1 / abs(batch.state), rtol=1e-6)
    assert not traces.full


def test_with_a_schema_extend_takes_transposed_transitions():
    traces = tj.CircularTraces(9, SCHEMA)
    columns = zip(*(step(t).values() for t in range(3)), strict=True)
    traces.extend(**dict(zip(step(), columns, strict=True)))
    traces.extend(**dict.fromkeys(step(), []))  # noqa: RUF024
    with pytest.raises(tj.SchemaError, match="no trace 'bogus'"):
        traces.extend(state=[], bogus=[])
    assert traces["action"].tolist() == [0, 1, 2]


def test_a_done_flag_is_an_ordinary_trace_only_beside_terminated():
    (traces := tj.CircularTraces(9)).push(state=0, next_state=1, done=True, terminated=False)
    assert traces["done"].tolist() == [True]


@pytest.mark.parametrize(
    ("first", "dtype"),
    [(1.7e9 + 0.25, "f8"), ([0.5, -(2.0**24)], "f8"), (2.0**24 - 1, "f4"), (float("inf"), "f4")],
)
def test_a_first_python_float_too_large_for_float32_makes_a_float64_trace(first, dtype):
    (traces := tj.CircularTraces(9)).push(state=0, next_state=1, time=first)
    assert_same(traces["time"], np.array([first], dtype))


def test_values_of_every_width_are_stored_and_read():
    """Kernels are compiled apart for some widths, and a compiler has lost the copies of one."""
    widths = [*range(1, 70), 127, 128, 129, 1023, 1024]
    steps = {f"x{n}": np.random.default_rng(n).integers(1, 256, (9, n), np.uint8) for n in widths}
    traces = tj.CircularTraces(9, transitions=False)
    traces.extend(**steps)
    assert_same({name: traces[name] for name in steps}, steps)


@pytest.mark.parametrize("kind", [tj.CircularTraces, tj.CircularPrioritizedTraces])
def test_an_unknown_attribute_of_traces_or_a_stream_is_refused_with_its_owner(kind):
    traces = kind(9, num_envs=2)
    for thing in (traces, traces.stream(0), traces.stream(range(2))):
        with pytest.raises(AttributeError, match=r"'batch_size'.*belongs to the samplers"):
            thing.batch_size = 32
        with pytest.raises(AttributeError, match="'betta'"):
            thing.betta = 1
        assert not hasattr(thing, "betta")
    with pytest.raises(AttributeError, match="belongs to CircularPrioritizedTraces"):
        traces.stream(0).beta = 1

    class Mine(kind):
        pass

    (mine := Mine(9)).note = "mine"
    assert mine.note == "mine"
