"""Data as people hold it gives what its clean form gives."""

import collections
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import trajectories as tj
from trajectories import Trace

from ..helpers import assert_same
from ..model import stacked
from .test_push import DTYPES

SPELLINGS = {
    "array": lambda x: x,
    "scalar": lambda x: x[()],
    "list": lambda x: x.tolist(),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "fortran": lambda x: x.T.copy().T,
    "every other": lambda x: np.stack([x, x], -1)[..., 0],
    "part of rows": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]] if x.ndim else x,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "tensor": torch.tensor,
    "offset tensor": lambda x: torch.tensor(np.stack([x, x], -1))[..., 1],
    "negated tensor": lambda x: torch._neg_view(torch.tensor(-x)) if x.dtype == "f4" else x,
}


@settings(max_examples=600)
@given(
    st.data(),
    st.sampled_from(DTYPES),
    st.sampled_from([*DTYPES, "f4", "f4"]),
    st.sampled_from([(), (3,), (2, 1, 3)]),
    st.sampled_from([(), (2,)]),
    st.sampled_from([(), (1,), (3,)]),
    st.sampled_from(list(SPELLINGS)),
)
def test_a_later_push_converts_and_refuses_just_as_the_first_does(
    data, source, target, shape, streams, time, spelling
):
    """The first push is parsed in Python, and later ones by a kernel."""
    tame = data.draw(st.sampled_from([None, st.sampled_from([0, 1]), st.sampled_from([1, 0, 1])]))
    value = SPELLINGS[spelling](
        data.draw(hnp.arrays(source, time + streams + shape, elements=tame))
    )
    step = dict.fromkeys(["state", "next_state"], np.zeros(time + streams, "f4"))
    schema, outcomes = {"state": Trace(), "x": Trace(shape, target)}, []
    for earlier in (0, 2):
        traces = tj.CircularTraces(99, schema, num_envs=(*streams, None)[0])
        add = traces.extend if time else traces.push
        for _ in range(earlier):
            add(**step, x=np.zeros(time + streams + shape, ">i4"))
        traces.clear()
        try:
            add(**step, x=value)
            outcomes.append(traces["x"].astype(object).tolist())
        except tj.SchemaError as error:
            outcomes.append((str(error), len(traces)))
    assert repr(outcomes[0]) == repr(outcomes[1])


@pytest.mark.parametrize(
    "wrong",
    [
        np.full(4, 1e39),
        np.zeros(5),
        np.zeros((1, 4)),
        torch.zeros(3),
        torch.zeros(4, device="meta"),
        torch.zeros(4, dtype=torch.complex64),
        torch.zeros(4).to_sparse(),
        [0, 0, 0, "0"],
        [0, 0, 0],
        None,
    ],
    ids=range(10),
)
def test_bad_values_are_refused_also_after_many_good_ones(wrong):
    traces = tj.CircularTraces(9, {"state": Trace(4)})
    for _ in range(3):
        traces.push(state=np.zeros(4), next_state=torch.zeros(4))
    with pytest.raises(tj.SchemaError, match="'state'"):
        traces.push(state=wrong, next_state=np.ones(4))
    assert (len(traces), traces["next_state"].max()) == (3, 0)


def rows(observe, count=4):
    return [(observe(t), t, t / 2, observe(t + 1)) for t in range(count)]


NAMES = "state", "action", "reward", "next_state"
OBSERVATIONS = [
    lambda t: t,
    lambda t: np.float32([t, -t]),
    lambda t: torch.tensor([t, -t]),
    lambda t: {"x": np.float32([t, -t]), "y": (t, {"z": t})},
    lambda t: (np.float32([t, -t]), t),
]


def pushed(steps, schema=None):
    traces = tj.CircularTraces(9, schema)
    for row in steps:
        traces.push(**dict(zip(NAMES, row, strict=True)))
    return traces


@pytest.mark.parametrize("observe", OBSERVATIONS)
@pytest.mark.parametrize("column", [tuple, list])
@pytest.mark.parametrize("declared", [False, True])
def test_transposed_rows_give_what_pushing_them_gives(observe, column, declared):
    expected = pushed(rows(observe))
    traces = tj.CircularTraces(9, expected.schema if declared else None)
    with warnings.catch_warnings(action="error"):
        traces.extend(
            **dict(zip(NAMES, map(column, zip(*rows(observe), strict=True)), strict=True))
        )
    assert_same(traces[:], expected[:])


def test_a_tuple_that_could_be_time_or_structure_is_refused_without_a_schema():
    pair = np.int64([1, 2]), np.int64([3, 4])
    steps = {"state": pair, "next_state": tuple(x + 1 for x in pair), "reward": (5, 6)}
    with pytest.raises(tj.SchemaError, match="'state' is a tuple of 2 that could run over time"):
        tj.CircularTraces(9).extend(**steps)
    traces = tj.CircularTraces(9, {"state": (Trace(), Trace()), "reward": Trace()})
    traces.extend(**steps)
    assert traces[0].state == (1, 3)


def test_a_dataframes_columns_of_vectors_and_of_text():
    pd = pytest.importorskip("pandas")
    steps = rows(OBSERVATIONS[1])
    frame = pd.DataFrame(steps, columns=NAMES, index=[9, 8, 7, 6]).astype({"action": "Int64"})
    traces = tj.CircularTraces(9)
    traces.extend(**frame)
    assert_same(traces[:], pushed(steps)[:])
    traces = tj.CircularTraces(9, traces.schema | {"task": Trace((), "U4")})
    traces.extend(**frame.assign(task=["a", "b", "c", "lift"]))
    assert traces["task"].tolist() == ["a", "b", "c", "lift"]


@pytest.mark.parametrize("many", [False, True])
def test_any_mapping_is_a_dict(many):
    TensorDict = pytest.importorskip("tensordict").TensorDict
    lead = [2] if many else []
    for kind in (lambda x: TensorDict(x, lead), collections.ChainMap):
        state = {"x": torch.ones(*lead, 3), "arm": {"y": torch.zeros(lead)}}
        expected, traces = tj.CircularTraces(9), tj.CircularTraces(9)
        for into, value in [(expected, state), (traces, kind(state))] * 3:
            (into.extend if many else into.push)(state=value, next_state=value)
        assert_same(traces[:], expected[:])


@pytest.mark.parametrize("observe", OBSERVATIONS)
@pytest.mark.parametrize("way", ["push", "extend", "streams"])
def test_a_terminated_step_may_have_none_for_its_next_state(observe, way):
    def store(last, flag="terminated"):
        steps = [
            {"state": observe(0), "next_state": observe(1), flag: False},
            {"state": observe(1), "next_state": last, flag: True},
        ]
        traces = tj.CircularTraces(9, num_envs=2 if way == "streams" else None)
        columns = {name: [step[name] for step in steps] for name in steps[0]}
        if way == "push":
            for step in steps:
                traces.push(**step)
        else:
            (traces.extend if way == "extend" else traces.push)(**columns)
        return traces

    if way != "streams" or observe in OBSERVATIONS[:3]:
        assert_same(store(None)[:], store(observe(1))[:])
        with pytest.raises(tj.SchemaError, match=r"'next_state'.* is None.*terminated=True"):
            store(None, "truncated")


@pytest.mark.parametrize(
    ("state", "next_state", "dtype"),
    [
        ([0, 0], [0.5, 0], "float32"),
        (0, 1.0, "float32"),
        (np.int64([0, 0]), np.float64([0.5, 0]), "float64"),
        (np.uint8([0, 0]), np.float64([1, 0]), "uint8"),
        (False, 2, "int64"),
    ],
)
def test_a_first_state_of_integers_takes_the_dtype_of_its_next_state(state, next_state, dtype):
    traces = tj.CircularTraces(9)
    traces.push(state={"x": state}, next_state={"x": next_state})
    assert_same(traces["next_state"]["x"], np.array([next_state], dtype))


def test_the_narrow_floats_of_jax_and_torch_are_taken():
    jnp = pytest.importorskip("jax.numpy")
    traces = tj.CircularTraces(9)
    traces.push(
        state=jnp.full(2, 0.5, jnp.bfloat16), next_state=torch.ones(2).to(torch.float8_e5m2)
    )
    assert_same(
        (traces["state"], traces["next_state"]), (np.full((1, 2), 0.5, "f4"), np.ones((1, 2), "f4"))
    )


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_vector_reward_is_told_to_declare_itself(num_envs):
    zero = np.zeros([num_envs] if num_envs else [])
    with pytest.raises(
        tj.SchemaError, match=r"must be declared in a schema, as Trace\(\(3,\)"
    ) as caught:
        tj.CircularTraces(9, num_envs=num_envs).push(
            state=zero, next_state=zero, reward=np.zeros((*zero.shape, 3))
        )
    assert "extend" not in str(caught.value)


@pytest.mark.parametrize(
    "name",
    ["terminals", "Done", "is_terminal", "terminations", "not_done", "timeouts", "truncations"],
)
def test_any_usual_name_of_an_end_flag_is_refused_unless_declared(name):
    steps = {"state": [0], "next_state": [1], name: [True]}
    with pytest.raises(tj.SchemaError, match=f"'{name}' would be an ordinary trace.*schema"):
        (traces := tj.CircularTraces(9)).extend(**steps)
    assert traces.schema is None
    (traces := tj.CircularTraces(9, {"state": Trace(), name: Trace((), "?")})).extend(**steps)
    assert traces[name].tolist() == [True]


def test_a_truncated_step_that_ends_on_a_reset_observation_is_noticed_at_the_next():
    traces = tj.CircularTraces(9, num_envs=1)
    traces.push(state=[1], reward=[1], next_state=[50], truncated=[True])
    with pytest.raises(tj.SchemaError, match=r"same-step.*final_obs"):
        traces.push(state=[50], reward=[1], next_state=[51])


def test_a_vector_environment_of_one_needs_num_envs_or_a_schema():
    step = {"state": np.zeros((1, 4)), "reward": np.ones(1), "next_state": np.ones((1, 4))}
    with pytest.raises(tj.SchemaError, match=r"num_envs=1.*schema"):
        tj.CircularTraces(9).push(**step)
    (traces := tj.CircularTraces(9, {"state": Trace((1, 4)), "reward": Trace()})).push(**step)
    assert traces["state"].shape == (1, 1, 4)


TEXT = {"state": {"x": Trace(), "task": Trace((), "U6")}, "said": Trace(2, "U3")}


def spoken(task, said=("a", "")):
    state = {"x": 0.0, "task": task}
    return {"state": state, "next_state": state, "said": said, "truncated": True}


def test_text_is_stored_sampled_and_saved_whole(tmp_path):
    traces = tj.CircularTraces(9, TEXT)
    for task in ("lift", np.str_("wähle🙂"), b"push", np.array("", ">U9")):
        traces.push(**spoken(task))
    traces.extend(**stacked([spoken("go", ["abc", "d"])]))
    traces.update(traces["key"][:1], said=[["x", "y"]])
    traces.save(tmp_path / "replay")
    for each in (
        traces,
        tj.load(tmp_path / "replay", mmap=True),
        pickle.loads(pickle.dumps(traces)),
    ):
        assert each.schema == TEXT
        assert each["state"]["task"].tolist() == ["lift", "wähle🙂", "push", "", "go"]
        assert each["said"][[0, 1, -1]].tolist() == [["x", "y"], ["a", ""], ["abc", "d"]]
    sampler = tj.SequenceSampler(n=2, ends="pad", batch_size=1)
    assert sampler.gather(traces, [0]).next_state["task"].tolist() == [["lift", ""]]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("seventh", "up to 6 characters, but got 7"),
        (np.array("seventh"), "got 7"),
        (3, "takes text"),
        ("a\0", "NUL"),
        (b"\xff", "takes text"),
    ],
)
def test_text_is_refused_rather_than_cut(task, message):
    traces = tj.CircularTraces(9, TEXT)
    traces.push(**spoken("lift"))
    with pytest.raises(tj.SchemaError, match=rf"'state'\['task'\].*{message}"):
        traces.push(**spoken(task))
    with pytest.raises(tj.SchemaError, match=r"'task'.*declare its width.*'U64'"):
        tj.CircularTraces(9).push(**spoken("lift"))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "part", [lambda x: (x, -x), lambda x: [x, -x], lambda x: np.array([x, -x])]
)
def test_a_list_of_tuples_that_is_regular_is_an_array(part):
    grids = [(part(t), part(t + 10)) for t in range(4)]
    traces = tj.CircularTraces(9)
    traces.extend(state=grids[:-1], next_state=grids[1:])
    dtype = getattr(part(0), "dtype", np.int64)  # Python's integers have 64 bits, on Windows too
    assert_same(traces["next_state"], np.array(grids[1:], dtype))


def test_text_may_come_in_a_subclass_of_array():
    traces = tj.CircularTraces(9, {"state": Trace(), "task": Trace((), "U8")})
    traces.extend(state=[0, 1], next_state=[1, 2], task=np.char.array(["up", "down"]))
    assert traces["task"].tolist() == ["up", "down"]
