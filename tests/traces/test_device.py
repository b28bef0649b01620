"""Traces on a device give what host traces do: on the CPU, a simulated CUDA and a real one."""

import contextlib
import copy
import pickle
import threading
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trajectories as tj
from trajectories._util.trees import leaves, map_leaves
from trajectories.kernels.tables import DTYPES

from ..helpers import assert_same
from ..transforms.test_accelerators import simulated, waits_are_errors  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::trajectories.BoundaryWarning")

SAMPLERS = {
    "steps": lambda: tj.BatchSampler(batch_size=9, stack=3, padding="zero", seed=0),
    "n-step": lambda: tj.NStepBatchSampler(n=3, gamma=0.5, batch_size=9, newest=12, seed=0),
    "ragged": lambda: tj.MultiStepSampler(n=3, batch_size=9, seed=0),
    "episodes": lambda: tj.EpisodesSampler(batch_size=2, partial=True, seed=0),
    "sequences": lambda: tj.SequenceSampler(n=3, burn_in=2, batch_size=4, seed=0),
    "offsets": lambda: tj.OffsetSampler(
        offsets={"state": [-1, 2], "action": 1}, padding="zero", batch_size=4, seed=0
    ),
    "none": lambda: tj.MultiStepSampler(n=3, batch_size=0, seed=0),
}
SCHEMA = {
    "state": {"x": tj.Trace(3), "id": tj.Trace((), "uint16")},
    "action": tj.Trace(2, "int64"),
    "reward": tj.Trace(),
}


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    return torch.device("cpu" if request.param == "cpu" else "cuda:0")


@pytest.fixture
def no_waits(request, device):
    if "simulated" in request.fixturenames:
        return request.getfixturevalue("simulated").no_waits
    return contextlib.nullcontext if device.type == "cpu" else waits_are_errors


def steps(times=30, envs=3, seed=0):
    """They have flags of both kinds, cuts, NaNs, zeros of either sign, and a `where`."""
    random, shape = np.random.default_rng(seed), (times, envs)
    x = random.choice(np.float32([np.nan, 0, 1, 2, 3]), (times + 1, envs, 3))
    ids = random.integers(2**16, size=(times + 1, envs), dtype=np.uint16)
    return {
        "state": {"x": np.where(x[:-1] == 0, -x[:-1], x[:-1]), "id": ids[:-1]},
        "next_state": {"x": x[1:], "id": ids[1:]},
        "action": random.integers(99, size=(*shape, 2)),
        "reward": random.random(shape, np.float32),
        "terminated": random.random(shape) < 0.1,
        "truncated": random.random(shape) < 0.1,
        "where": random.random(shape) < 0.9,
        "priority": random.random(shape),
    }


def at(tree, index):
    return map_leaves(lambda x: x[index], tree)


def tensors(tree, device):
    return map_leaves(lambda x: torch.tensor(x, device=device), tree)


def pair(device, capacity=45, times=30):
    """Traces on the host and on the device that have had the same steps."""
    host = tj.CircularPrioritizedTraces(capacity, num_envs=3)
    ours = tj.CircularPrioritizedTraces(capacity, num_envs=3, device=device)
    host.extend(**steps(times))
    ours.extend(**tensors(steps(times), device))
    return host, ours


def assert_there(actual, expected, device):
    for path, leaf in leaves(actual):
        assert (leaf.values if isinstance(leaf, tj.Ragged) else leaf).device == device, path
    assert_same(tj.to_numpy(actual), expected)


def assert_alike(ours, host):
    assert_same(tj.to_numpy(ours[:]), tj.to_numpy(host[:]))
    assert_same(ours.episodes(), host.episodes())
    assert ours.cuts == host.cuts


@pytest.mark.parametrize("capacity", [2, 45, None])
@pytest.mark.parametrize("spell", [tensors, lambda tree, device: tree], ids=["tensors", "arrays"])
def test_pushes_and_extends_store_and_warn_as_on_the_host(device, capacity, spell):
    given, results = steps(), []
    for where, spelled in (None, given), (device, spell(given, device)):
        traces = tj.CircularPrioritizedTraces(capacity, num_envs=3, device=where)
        with warnings.catch_warnings(record=True, action="always") as caught:
            traces.extend(**at(spelled, slice(8)))
            for time in range(8, 20):
                traces.push(**at(spelled, time))
            traces.extend(**at(spelled, slice(20, 20)))
            traces.extend(**at(spelled, slice(20, 25)))
            traces.extend(**at(spelled, slice(25, 30)) | {"where": np.ones((5, 3), bool)})
        results.append((traces, [str(x.message) for x in caught]))
    (host, expected), (ours, messages) = results
    assert_alike(ours, host)
    assert messages == expected != []
    assert 0 < host.cuts < 12
    for name in ("state", "reward", "key", "priority"):
        assert_there(ours[name], host[name], device)


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_gives_the_hosts_batches_and_never_waits(device, no_waits, name):
    (host, ours), one, other = pair(device), SAMPLERS[name](), SAMPLERS[name]()
    with no_waits():
        batches = [one.sample(ours) for _ in range(3)]
        padded = batches[0].padded() if name in ("ragged", "episodes") else None
    expected = [other.sample(host) for _ in range(3)]
    assert_there(tuple(batches), expected, device)
    if padded:
        assert_there(padded, expected[0].padded(), device)
    assert_there(one.gather(ours, batches[0].key), other.gather(host, expected[0].key), device)
    if name != "none":
        assert_there(tuple(one.epoch(ours)), list(other.epoch(host)), device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_stored_exactly(device, dtype):
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo("u1" if dtype.kind == "b" else dtype)
    values = np.array([[info.min, 1], [info.max, 0], [1, info.max]], dtype)
    traces = tj.CircularTraces(9, device=device)
    traces.add_episode(state=list(torch.tensor(values, device=device)), terminated=True)
    traces.add_episode(state=torch.tensor(values, device=device), terminated=True)
    assert_there(traces["next_state"], values[[1, 2, 2] * 2], device)


def test_text_stays_on_the_host_and_does_not_go_up(simulated):  # noqa: F811
    schema = {"task": tj.Trace((), "U4000"), "state": tj.Trace(2)}
    traces = tj.CircularTraces(9, schema, transitions=False, device="cuda")
    traces.add_episode(task="lift", state=torch.ones((3, 2), device="cuda"))
    simulated.sent.clear()
    batch = tj.MultiStepSampler(n=2, batch_size=4, seed=0).sample(traces)
    assert batch.task[0][0] == "lift"
    assert batch.state.values.is_cuda
    assert sum(simulated.sent) < 4000


def test_keys_may_come_back_as_tensors(device):
    both = host, ours = pair(device)
    keys = np.array([[-1, host["key"][3]], [host["key"][-1], host["key"][3]]])
    for traces, spell in zip(both, (np.asarray, lambda x: tensors(x, device)), strict=True):
        traces.update_priorities(spell(keys), spell(np.float32([[1, 2], [3, 4]])))
        new = {"action": np.arange(8).reshape(2, 2, 2), "reward": np.float32([[5, 6], [7, 8]])}
        traces.update(spell(keys), **map_leaves(spell, new))
    assert ours.at(keys[1, 1]).action.tolist() == [6, 7]
    assert_there(ours.at(tensors(keys, device)), host.at(keys), device)
    assert ours.drop(tensors(keys[0], device)) == host.drop(keys[0]) > 0
    assert_alike(ours, host)
    assert_there(ours["priority"], host["priority"], device)


@pytest.mark.parametrize("capacity", [45, 300, None])
def test_a_checkpoint_is_the_same_file_and_loads_anywhere(device, capacity, tmp_path):
    host, ours = pair(device, capacity, times=9)
    for name, traces in ("host", host), ("ours", ours):
        traces.drop(traces["key"][4])
        traces.save(tmp_path / name)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "host").read_bytes()
    assert tj.load(tmp_path / "ours").device is None
    copies = [tj.load(tmp_path / "host", device=device), pickle.loads(pickle.dumps(ours))]
    later = at(steps(9), slice(8, 9)) | {"state": at(steps(9)["next_state"], slice(8, 9))}
    host.extend(**later)
    for traces in (*copies, copy.deepcopy(ours)):
        assert traces.device == device
        traces.extend(**tensors(later, device))
        assert_alike(traces, host)


@pytest.mark.parametrize("action", ["int64", "uint8"])
def test_extend_from_goes_both_ways(device, action):
    host, ours = pair(device)
    schema = SCHEMA | {"action": tj.Trace(2, action)}
    (expected := tj.CircularTraces(99, schema)).extend_from(host)
    for source, where in (host, device), (ours, None), (ours, device):
        (target := tj.CircularTraces(99, schema, device=where)).extend_from(source)
        assert_alike(target, expected)


def test_a_push_waits_once_and_no_observation_comes_back(simulated):  # noqa: F811
    traces = tj.CircularPrioritizedTraces(999, num_envs=50, device="cuda")
    trajectory = tj.Trajectory(traces, SAMPLERS["n-step"](), transform=tj.Normalize("state"))
    given = tensors(steps(4, 50), "cuda")
    for time in range(4):
        simulated.waits.clear()
        simulated.fetched.clear()
        (trajectory if time % 2 == 0 else traces).push(**at(given, time))
        assert simulated.waits == ["a copy to the host"]
        # The reward, the priority, both flags, where, and which of two arrays follow on.
        assert simulated.fetched == [50 * (4 + 8 + 2 + 1 + 2)]


def test_a_batch_goes_up_in_one_copy_of_under_64_bytes_a_sample(simulated):  # noqa: F811
    _, traces = pair("cuda")
    sampler = tj.NStepBatchSampler(n=3, gamma=0.5, batch_size=1024, seed=0)
    simulated.sent.clear()
    tj.Trajectory(traces, sampler, transform=tj.ToDevice("cuda")).sample()
    assert len(simulated.sent) == 1
    assert simulated.sent[0] < 64 * 1024


class Calls(TorchDispatchMode):
    """Counts torch's own calls, and with `failing` runs out of memory in the one of that number."""

    def __init__(self, failing=None):
        super().__init__()
        self.names, self.failing, self.allocations = Counter(), failing, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names[function.overloadpacket.__name__] += 1
        if any(result.alias_info is None for result in function._schema.returns):
            self.allocations += 1
            if self.allocations == self.failing:
                raise torch.OutOfMemoryError("out of memory")
        return function(*args, **(kwargs or {}))


def test_the_calls_depend_on_neither_num_envs_nor_batch_size_and_none_hides_a_wait():
    counts = []
    for envs in (20, 3000):
        traces = tj.CircularPrioritizedTraces(9 * envs, num_envs=envs, device="cpu")
        sampler = tj.NStepBatchSampler(n=3, gamma=0.5, batch_size=8 * envs)
        trajectory = tj.Trajectory(traces, sampler, transform=tj.Normalize("state"))
        first, second = (at(tensors(steps(2, envs), "cpu"), time) for time in range(2))
        trajectory.push(**first)
        with Calls() as calls:
            trajectory.push(**second)
            trajectory.sample()
        counts.append(calls.names)
    assert counts[0] == counts[1]
    assert counts[0]["index_copy_"] == 5
    waiting = {"_local_scalar_dense", "nonzero", "masked_select", "index", "index_put_", "equal"}
    assert not waiting & counts[0].keys()


@pytest.mark.parametrize(("capacity", "before"), [(45, 0), (45, 9), (None, 2)])
def test_a_write_that_runs_out_of_memory_changes_nothing(capacity, before):
    traces = tj.CircularPrioritizedTraces(capacity, num_envs=3, device="cpu")
    normalize, given = tj.Normalize("action"), tensors(steps(90), "cpu")
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), transform=normalize)
    trajectory.extend(**at(given, slice(before)))
    saved, rest = pickle.dumps(trajectory), at(given, slice(before, None))
    for failing in range(1, 999):
        with contextlib.suppress(MemoryError, torch.OutOfMemoryError), Calls(failing):
            trajectory.extend(**rest)
            break
        assert pickle.dumps(trajectory) == saved
    assert failing > 20
    assert_alike(traces, pair("cpu", capacity, 90)[0])


def test_traces_that_cannot_fit_say_their_size():
    with pytest.raises(MemoryError, match="needs 400,001,200,000,000 bytes on cpu"):
        tj.CircularTraces(10**6, {"state": tj.Trace(10**8)}, device="cpu")


@pytest.mark.parametrize(
    "change",
    [
        {"action": np.zeros((3, 5), np.int64)},
        {"action": np.zeros((3, 2), np.complex64)},
        {"reward": np.zeros((3, 2))},
        {"terminated": np.full(3, 0.5)},
        {"priority": np.full(3, np.nan)},
        {"state": {"x": np.zeros((3, 3), np.float32)}},
        {"actoin": np.zeros(3)},
    ],
    ids=str,
)
def test_bad_steps_are_refused_as_on_the_host(device, change):
    (host, ours), step, messages = pair(device), at(steps(), 0) | change, []
    for traces in (host, ours):
        with pytest.raises(tj.SchemaError) as caught:
            traces.push(**tensors(step, device))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert_alike(ours, host)


@pytest.mark.parametrize(
    ("holds", "taken", "refused"),
    [
        ("int32", ["bool", "uint8", "int16"], ["float32", "int64", "uint32"]),
        ("uint8", ["bool"], ["int8", "float16"]),
        ("float32", ["int64", "float16", "bfloat16"], ["float64"]),
        ("float16", ["uint8", "int16"], ["int32", "bfloat16", "float32"]),
    ],
)
def test_a_tensor_whose_values_may_not_fit_is_refused_by_its_dtype(holds, taken, refused):
    traces = tj.CircularTraces(9, {"x": tj.Trace(2, holds)}, transitions=False, device="cpu")
    for name in refused:
        with pytest.raises(
            tj.SchemaError, match=rf"'x' holds {holds}.*{name}.*\.to\(torch.{holds}"
        ):
            traces.push(x=torch.ones(2, dtype=getattr(torch, name)))
    for name in taken:
        traces.push(x=torch.ones(2, dtype=getattr(torch, name)))
    traces.push(x=[1.0, 1.0])  # the host can look at these
    assert_same(traces["x"], np.ones((len(taken) + 1, 2), holds))


def test_tensors_are_copied_from_anywhere_with_no_graph_in_any_mode(device):
    traces = tj.CircularTraces(None, device=device)
    x = torch.arange(6.0, requires_grad=True)
    with torch.inference_mode():
        inferred = torch.ones(3, device=device)
        for _ in range(70):  # it grows
            traces.push(state=inferred, next_state=inferred, reward=inferred[0])
    traces.push(state=inferred, next_state=(2 * x)[::2], reward=x[1], terminated=x[1] > 0)
    with torch.no_grad():
        traces.push(state=x[:3], next_state=None, reward=0, terminated=True)
        x.zero_()
    assert traces[-2:].next_state.tolist() == [[0, 4, 8], [0, 1, 2]]
    assert not any(leaf.requires_grad for _, leaf in leaves(traces[:]))


def test_what_a_device_excludes_is_refused(tmp_path):
    for other in ({"compressed": "state"}, {"directory": tmp_path}):
        with pytest.raises(ValueError, match="neither compressed= nor directory="):
            tj.CircularTraces(9, device="cpu", **other)
    tj.CircularTraces(9, compressed="state").save(path := tmp_path / "saved")
    with pytest.raises(TypeError, match=r"compressed.*without device="):
        tj.load(path, device="cpu")
    with pytest.raises(ValueError, match="no mmap"):
        tj.load(path, device="cpu", mmap=True)
    with pytest.raises(ValueError, match="'cuda:99' is not available"):
        tj.load(path, device="cuda:99")


def test_a_subclass_may_have_a_device_of_its_own():
    class Own(tj.CircularTraces):
        def __init__(self):
            self.device = "mine"
            super().__init__(9)

    (traces := Own()).push(state=1, next_state=2)
    assert type(traces["state"]) is np.ndarray


@pytest.mark.parametrize("mode", ["standard", "range"])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_normalize_learns_and_applies_there_what_it_would_on_the_host(
    device, no_waits, mode, prefetch
):
    results, threads = [], set()
    for where, traces in zip((None, device), pair(device), strict=True):
        normalize = tj.Normalize(["state", "reward"], mode=mode)
        stages = tj.Compose(tj.ToDevice(device), normalize)
        sampler, given = SAMPLERS["n-step"](), steps(9, seed=1)
        given["state"]["x"][..., 0] = np.inf
        with tj.Trajectory(traces, sampler, None, stages, prefetch=prefetch) as trajectory:
            for time in range(9):  # the first catches up with what is stored
                step = at(given, time)
                trajectory.push(**tensors(step, where) if where else step)
                if time == 4:
                    normalize.load_state_dict(normalize.state_dict())
            with no_waits():
                batch = next(iter(trajectory))
            threads = {x.name for x in threading.enumerate()}
        acted = normalize({name: at(given[name], 0) for name in ("next_state", "reward")})
        results.append(tj.to_numpy((batch, acted, normalize.mean, normalize.variance)))
        results[-1] += (normalize.count,)
    for (path, actual), (_, expected) in zip(*map(leaves, results), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=str(path))
    assert ("trajectories-prefetch" in threads) == (prefetch > 0 and device.type == "cpu")


def test_normalize_only_centres_what_has_not_varied():
    traces, normalize = tj.CircularTraces(99, device="cpu"), tj.Normalize("state")
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=2), transform=normalize)
    same = torch.full((7, 2), 0.1, dtype=torch.float64)
    for _ in range(3):
        trajectory.extend(state=same, next_state=same + 1, terminated=[True] * 7)
    assert trajectory.sample().next_state.tolist() == [[1.1 - 0.1] * 2] * 2


@pytest.mark.parametrize("stack", [None, 3])
def test_hindsight_relabels_there(device, no_waits, stack):
    def reward(achieved, desired, steps):
        return -abs(achieved - desired).sum(-1) + steps.reward

    given, batches = steps(), []
    for name in ("state", "next_state"):
        goal = given[name].pop("x")
        given[name] |= {"achieved_goal": np.nan_to_num(goal), "desired_goal": np.ones_like(goal)}
    for where in (None, device):
        (traces := tj.CircularPrioritizedTraces(99, num_envs=3, device=where)).extend(**given)
        options = {
            "stack": stack,
            "padding": "zero",
            "terminated": lambda a, d, _: (a == d).all(-1),
        }
        sampler = tj.HindsightSampler(batch_size=40, reward=reward, seed=0, **options)
        with no_waits():
            batches.append(sampler.sample(traces))
    assert_there(batches[1], batches[0], device)


def test_a_plot_shows_what_is_there(device):
    from matplotlib.figure import Figure

    traces = tj.CircularTraces(9, device=device)
    traces.add_episode(state=np.float32([0.5, 1, 2]), image=np.ones((2, 32, 32), np.uint8))
    rows, frames = Figure().subplots(2)
    tj.plot(traces, tj.BatchSampler(batch_size=2).sample(traces), labels=True, ax=rows)
    tj.plot(traces, episode=int(traces["key"][0]), ax=frames)
    assert ([text.get_text() for text in rows.texts], len(frames.images)) == (["0.5", "1", "2"], 2)


def test_what_needs_arrays_on_the_host_refuses_a_device(tmp_path):
    from gymnasium.spaces import Box

    from trajectories.integrations.ray import ShardedReplay
    from trajectories.integrations.sb3 import ReplayBuffer

    traces = tj.CircularTraces(9, SCHEMA, device="cpu")
    with pytest.raises(ValueError, match="Leave device= out"):
        ShardedReplay(traces, tj.BatchSampler(batch_size=1), shards=1, directory=tmp_path)
    with pytest.raises(ValueError, match="take no device="):
        ReplayBuffer(9, Box(0, 1), Box(0, 1)).traces = traces


def test_mps_takes_float64_as_float32_and_needs_no_index_copy(simulated, tmp_path):  # noqa: F811
    traces, states = tj.CircularPrioritizedTraces(9, device="mps"), np.arange(10).reshape(5, 2) / 3
    with Calls() as calls:
        traces.push(state=states[0], next_state=states[1], hint=np.float64(0.1), priority=2)
        traces.extend(state=states[1:4], next_state=states[2:], hint=np.ones(3), priority=[3, 4, 5])
        traces.update([3], hint=np.float64([0.7]))
    assert calls.names["index_put_"] > calls.names["index_copy_"] == 0
    assert traces.cuts == 0
    expected = np.float32(states[1:]), np.float32([0.1, 1, 1, 0.7]), np.float32([2, 3, 4, 5])
    traces.save(tmp_path / "replay")
    for each in (traces, tj.load(tmp_path / "replay", device="mps")):
        found = each["next_state"], each["hint"], each["priority"]
        assert_there(found, expected, torch.device("mps:0"))
        assert tj.BatchSampler(batch_size=2).sample(each).weight.is_mps


def test_float64_goes_to_mps_by_a_copy_and_not_by_a_load(simulated, tmp_path):  # noqa: F811
    host, ours = tj.CircularTraces(9), tj.CircularTraces(9, device="mps")
    host.push(state=np.float64([0.1, 2]), next_state=np.float64([3, 4]))
    host.save(tmp_path / "replay")
    with pytest.raises(TypeError, match=r"no float64\. Load it without device="):
        tj.load(tmp_path / "replay", device="mps")
    ours.extend_from(host)
    assert_there(ours["state"], np.float32([[0.1, 2]]), torch.device("mps:0"))


def test_float16_traces_work_under_autocast():
    states = torch.arange(12, dtype=torch.float16).reshape(6, 2) / 3
    traces, sampler = tj.CircularTraces(None, device="cpu"), tj.BatchSampler(batch_size=1, stack=2)
    with torch.autocast("cpu"):
        traces.push(state=states[0], next_state=states[1], hint=states[0])
        traces.extend(state=[*states[1:3]], next_state=[*states[2:4]], hint=states[1:3])
        traces.add_episode(state=states[4:], hint=states[4:], terminated=True)
        traces.update([1], hint=states[5:])
        batch = sampler.gather(traces, traces["key"])
    assert_same(batch.next_state, states[torch.tensor([[0, 1], [1, 2], [2, 3], [4, 5], [5, 5]])])
    assert_same(batch.hint, states[[0, 5, 2, 4, 5]])
    assert traces.cuts == 0
