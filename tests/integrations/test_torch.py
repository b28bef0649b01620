import itertools

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

import trajectories as tj
from trajectories.integrations.torch import TrajectoryDataset

from ..helpers import assert_same, play, python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")  # on few cores


def windows(transform=None):
    traces = tj.CircularTraces(100)
    for first in range(0, 50, 5):
        play(traces, np.arange(first, first + 5.0), "terminated")
    sampler = tj.MultiStepSampler(n=3, batch_size=8, seed=0)
    return tj.Trajectory(traces, sampler, transform=transform)


def test_a_batch_flattens_to_its_arrays_and_back():
    batch = tj.Batch(state={"a": torch.ones(2)}, reward=tj.Ragged(torch.arange(3.0), [0, 1, 3]))
    paths, spec = pytree.tree_flatten_with_path(batch)
    names = [pytree.keystr(path) for path, _ in paths]
    assert names == ["['state']['a']", "['reward'].values", "['reward'].offsets"]
    spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    rebuilt = pytree.tree_unflatten(pytree.tree_leaves(batch), spec)
    assert type(rebuilt) is tj.Batch
    assert_same(rebuilt, batch)


@pytest.mark.parametrize(
    "program",
    [
        "import torch, trajectories as tj",
        "import trajectories as tj; assert 'torch' not in sys.modules",
    ],
)
def test_the_pytrees_register_themselves(program):
    check = "from torch.utils._pytree import tree_leaves; print(tree_leaves(tj.Batch(a=1, b=2)))"
    assert python("-c", f"import sys; {program}; {check}").stdout.strip() == "[1, 2]"


@pytest.mark.skipif(torch.__version__ < "2.12", reason="needs torch 2.12")
def test_batches_and_gradients_pass_through_one_compiled_graph():
    def step(batch, scale):
        scaled = batch.reward.with_values(batch["state"].values * scale)
        padded, mask = tj.Batch(batch, scaled=scaled).padded(3)
        total = (padded.scaled * mask).sum(1) / scaled.lengths * batch.get("weight", 1)
        return tj.Batch(total=total, scaled=scaled)

    trajectory = windows(tj.ToDevice("cpu"))
    compiled = torch.compile(step, backend="eager", fullgraph=True, dynamic=True)
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    for _ in range(12):  # more than torch would compile, if each size needed a graph
        batch = trajectory.sample()
        results = compiled(batch, scale), step(batch, scale)
        assert type(results[0]) is tj.Batch
        torch.testing.assert_close(*map(pytree.tree_leaves, results))
        torch.testing.assert_close(*(torch.autograd.grad(x.total.sum(), scale) for x in results))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="needs torch 2.12")
def test_compiled_padding_still_refuses_too_short_a_length():
    pad = torch.compile(lambda ragged: ragged.padded(2), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="<= 2"):
        pad(tj.Ragged(torch.arange(4.0), [0, 1, 4]))


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_list_of_windows_makes_a_ragged(array):
    ragged = tj.Ragged([array([1, 2]), array([3])])
    assert_same(ragged, tj.Ragged(array([1, 2, 3]), [0, 2, 3]))
    ragged.offsets[1] = 1
    assert tj.Ragged([array([1, 2]), array([3])]).tolist() == [[1, 2], [3]]
    with pytest.raises(TypeError, match="offsets or a list of windows"):
        tj.Ragged(array([[1, 2], [3, 4]]))


def test_without_workers_the_loader_gives_the_trajectorys_samples_without_end():
    trajectory, twin = windows(), windows()
    loader = DataLoader(TrajectoryDataset(trajectory), batch_size=None)
    assert_same(list(itertools.islice(loader, 5)), [twin.sample() for _ in range(5)])
    assert trajectory.controller.sampled == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_ragged_traces_leave_the_loader_as_tensors_that_share_their_offsets(workers):
    (batch,) = DataLoader(TrajectoryDataset(windows(), 1), batch_size=None, num_workers=workers)
    assert type(batch) is tj.Batch
    assert (batch.next_state.nested() - batch.state.nested()).values().unique().tolist() == [1]
    assert torch.equal(batch.reward.lengths, batch.steps)


def two_epochs(seed=0, sampler_seed=0, mapped=None, **options):
    """The keys and the shifts of each batch. All frames are equal, so shifts tell draws apart."""
    frames = np.broadcast_to(np.arange(81, dtype=np.uint8).reshape(9, 9), (99, 9, 9))
    traces = tj.CircularTraces(99)
    traces.extend(state=frames, next_state=frames)
    if mapped:
        traces.save(mapped)
        traces = tj.load(mapped, mmap=True)
    sampler = tj.MetaSampler(only=tj.BatchSampler(batch_size=16, seed=sampler_seed))
    transform = tj.Compose(tj.RandomShift(2, seed=0), tj.ToDevice("cpu"))
    dataset = TrajectoryDataset(tj.Trajectory(traces, sampler, transform=transform), batches=3)
    generator = torch.Generator().manual_seed(seed)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, generator=generator, **options)
    assert len(loader) == 3
    batches = [each["only"] for each in [*loader, *loader]]
    keys = [tuple(batch.key.tolist()) for batch in batches]
    return keys, [tuple(batch.state[:, 4, 4].tolist()) for batch in batches]


@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_and_epoch_draws_its_own_batches_and_shifts_repeatably(persistent):
    options = {"multiprocessing_context": "fork", "persistent_workers": persistent}
    keys, shifts = two_epochs(**options)
    assert len(keys) == len(set(keys)) == len(set(shifts)) == 6
    assert two_epochs(**options) == (keys, shifts)
    assert not set(keys) & set(two_epochs(seed=1, **options)[0])
    assert not set(keys) & set(two_epochs(sampler_seed=1, **options)[0])


@pytest.mark.parametrize(
    "make", [lambda: tj.RandomShift(-1), lambda: tj.BatchSampler(batch_size=-1)]
)
def test_workers_ignore_a_part_whose_arguments_were_refused(make):
    """A notebook keeps its last traceback, and with it the object that was being made."""
    expected = two_epochs(multiprocessing_context="fork")
    with pytest.raises(ValueError, match="must be") as kept:
        make()
    assert two_epochs(multiprocessing_context="fork") == expected
    del kept


def test_spawned_workers_draw_from_a_mapped_checkpoint_what_forked_ones_do(tmp_path):
    spawned, forked = (
        two_epochs(mapped=mapped, multiprocessing_context=context, persistent_workers=True)
        for context, mapped in [("spawn", tmp_path / "replay"), ("fork", None)]
    )
    assert spawned == forked


def test_a_sampler_inside_the_users_own_gives_each_worker_other_batches():
    class Wrapper:
        def sample(self, traces, inner=tj.BatchSampler(batch_size=16, seed=0)):  # noqa: B008
            return inner.sample(traces)

    traces = tj.CircularTraces(99)
    traces.extend(state=np.arange(99), next_state=np.arange(1, 100))
    dataset = TrajectoryDataset(tj.Trajectory(traces, Wrapper()), batches=4)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert len({tuple(batch.key.tolist()) for batch in [*loader, *loader]}) == 8


def test_a_worker_samples_offsets_of_plain_steps():
    traces = tj.CircularTraces(9, transitions=False)
    traces.add_episode(action=[1, 2])
    sampler = tj.OffsetSampler(offsets={"action": range(3)}, margin=(0, 1), batch_size=1)
    dataset = TrajectoryDataset(tj.Trajectory(traces, sampler), batches=1)
    [batch] = DataLoader(dataset, batch_size=None, num_workers=1)
    assert batch["action"].tolist() == [[1, 2, 2]]
    assert batch["valid"]["action"].tolist() == [[True, True, False]]


def test_an_unknown_attribute_of_the_dataset_is_refused():
    dataset = TrajectoryDataset(tj.Trajectory(tj.CircularTraces(4), tj.BatchSampler(batch_size=1)))
    with pytest.raises(AttributeError, match="belongs to the samplers"):
        dataset.batch_size = 8
