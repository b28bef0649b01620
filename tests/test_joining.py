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
