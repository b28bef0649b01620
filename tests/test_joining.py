import numpy as np
import pytest

import trajectories as tj

from .helpers import assert_same, everything, play


@pytest.mark.parametrize("form", [lambda x: x, tj.to_torch])
@pytest.mark.parametrize(
    "sampler",
    [
        tj.BatchSampler(batch_size=1),
        tj.MultiStepSampler(n=2, batch_size=1, stack=2),
        tj.SequenceSampler(n=2, batch_size=1, ends="pad"),
    ],
)
def test_two_buffers_batches_join_into_that_of_one_buffer_with_both(sampler, form):
    online = tj.CircularPrioritizedTraces(9, alpha=1, beta=1, eps=0)
    play(online, [7, 8, 9]).update_priorities(online["key"], [1, 4])
    offline, both = (play(tj.CircularTraces(9), [1, 2, 3, 4], "truncated") for _ in range(2))
    joined = tj.concatenate(form(everything(sampler, x)) for x in (offline, online))
    expected = dict(
        everything(sampler, play(both, [7, 8, 9])), weight=np.float32([1, 1, 1, 1, 0.25])
    )
    assert_same(joined, form({k: x for k, x in expected.items() if not k.endswith("key")}))
    assert type(joined.weight) is type(form(np.ones(1)))
    assert getattr(joined.state, "offsets", None) is getattr(joined.reward, "offsets", None)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"x": np.zeros((1, 3))},
            r"'state'\['x'\] is float64 .*\(2,\) in batch 0.*\(3,\) in batch 1",
        ),
        ({"x": np.zeros((1, 2), "f4")}, "float32"),
        ({"x": tj.to_torch(np.zeros((1, 2)))}, "torch.float64"),
        ({"x": tj.Ragged(np.zeros((1, 2)), [0, 1])}, "ragged"),
        ({"x": np.zeros((1, 2)), "y": np.zeros(1)}, r"batch 1 has trace 'state'\['y'\]"),
        ({"x": 3}, "no axis"),
    ],
)
def test_a_difference_names_the_trace(other, message):
    with pytest.raises(tj.SchemaError, match=message):
        tj.concatenate([tj.Batch(state={"x": np.zeros((4, 2))}), tj.Batch(state=other)])


@pytest.mark.parametrize("wrong", [[], tj.Batch(state=np.zeros(1)), [np.zeros(1)]])
def test_anything_but_a_list_of_batches_is_refused(wrong):
    with pytest.raises(TypeError, match="list of batches"):
        tj.concatenate(wrong)


def test_a_meta_samplers_batches_are_joined_name_by_name_without_keys():
    sampler = tj.MetaSampler(actor=tj.BatchSampler(batch_size=2, names="state"))
    batches = [sampler.sample(play(tj.CircularTraces(9), [x, 0])) for x in (1, 2)]
    assert_same(tj.concatenate(batches), {"actor": {"state": np.array([1, 1, 2, 2])}})


@pytest.mark.parametrize("names", [("a", "b"), ("key", "weight")])
def test_samplers_in_any_order_and_nesting_lose_their_keys_and_get_their_weights(names):
    def meta(order):
        one = tj.BatchSampler(batch_size=1, names="state")
        inner = tj.MetaSampler(one=one, many=tj.MultiBatchSampler(one, 2))
        return tj.MetaSampler(**dict([*zip(names, (one, inner), strict=True)][::order]))

    offline, online = play(tj.CircularTraces(9), [1, 0]), tj.CircularPrioritizedTraces(9)
    joined = tj.concatenate([meta(1).sample(offline), meta(-1).sample(play(online, [2, 0]))])
    one = {"state": np.array([1, 2]), "weight": np.float32([1, 1])}
    assert_same(joined, {names[0]: one, names[1]: {"one": one, "many": [one, one]}})


def test_nested_traces_are_joined_whole_whatever_their_names():
    def batch(x):
        x = np.array([x])
        valid = tj.Batch(action=x > 1, state={"wrist": x > 0})
        return tj.Batch(state={"key": x, "pair": (x, -x)}, valid=valid, key=x)

    both = np.array([1, 2])
    valid = {"action": both > 1, "state": {"wrist": both > 0}}
    expected = {"state": {"key": both, "pair": (both, -both)}, "valid": valid}
    assert_same(tj.concatenate([batch(1), batch(2)]), expected)
    with pytest.raises(tj.SchemaError, match=r"'state' is nested in batch 0, but int64"):
        tj.concatenate([batch(1), tj.Batch(batch(2), state=both)])


@pytest.mark.parametrize("form", [lambda x: x, lambda x: tj.Ragged(x, [0, 1])])
def test_text_gets_the_widest_dtype(form):
    tasks = np.array(["push"], "U14"), np.array(["stack the red cube on it"], "U64")
    joined = tj.concatenate(tj.Batch(task=form(task)) for task in tasks).task
    assert_same(getattr(joined, "values", joined), np.array([tasks[0][0], tasks[1][0]], "U64"))


@pytest.mark.parametrize("form", [lambda x: x, tj.to_torch])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", [tj.MultiStepSampler, tj.SequenceSampler])
def test_an_empty_batch_adds_nothing_but_its_weight(kind, order, form):
    sampler = kind(n=2, batch_size=1)
    empty = sampler.gather(play(tj.CircularPrioritizedTraces(9), [7, 8, 9]), [])
    full = everything(sampler, play(tj.CircularTraces(9), [1, 2, 3, 4]))
    expected = {k: x for k, x in full.items() if not k.endswith("key")}
    expected["weight"] = np.ones(len(full.key), "f4")
    assert_same(tj.concatenate([form(empty), form(full)][::order]), form(expected))
    assert len(tj.concatenate([form(empty)] * 2).state) == 0
