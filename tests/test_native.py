"""The fence around the code that knows layouts and private names."""

import importlib
import sys
import threading

import numba
import numpy as np
import pytest
import torch

import trajectories as tj
from trajectories._util import padding
from trajectories._util.imports import when_imported
from trajectories.kernels import native, threads
from trajectories.kernels.native import internals, layouts, locks, references, tensors
from trajectories.kernels.native.intake import tensors_are_readable
from trajectories.kernels.native.jit import entry
from trajectories.kernels.native.probes import PROBES
from trajectories.kernels.native.structs import Struct
from trajectories.kernels.padding import longest
from trajectories.kernels.tables import Ints
from trajectories.traces.reading import outputs
from trajectories.transforms import pytrees

from .helpers import play


class Counts(Struct):
    counts: Ints
    total: int


@pytest.mark.parametrize(
    "wrong",
    [
        np.zeros(4, np.int32),
        np.zeros(4, np.dtype(np.int64).newbyteorder()),
        np.zeros(4, np.int64)[::2],
        np.zeros((2, 2), np.int64),
        [0, 0],
        0,
    ],
)
def test_a_struct_refuses_an_array_that_its_kernels_would_misread(wrong):
    sound = Counts(counts=np.zeros(4, np.int64), total=0)
    with pytest.raises(
        TypeError, match="'counts' of Counts must be a contiguous 1-d array of int64"
    ):
        sound.but(counts=wrong)
    with pytest.raises(TypeError, match="'total' of Counts must be a number"):
        sound.but(total=sound.counts)


@pytest.fixture
def afresh(monkeypatch):
    """Every probe is tried again, now and after the test."""
    for probe in PROBES:
        monkeypatch.setattr(probe, "outcome", None)
    return monkeypatch


def test_every_assumption_holds_here(afresh):
    lacking = [] if hasattr(torch.Tensor, "__dlpack_c_exchange_api__") else [tensors_are_readable]
    assert [x.assumption for x in PROBES if not x()] == [x.assumption for x in lacking]


@pytest.mark.parametrize(
    "field", ["BODY", "DATA", "NDIM", "DTYPE", "FLAGS", "SCALAR_TYPE", "BYTE_ORDER", "SHAPE"]
)
def test_no_kernel_runs_if_a_field_has_moved(field, afresh):
    afresh.setattr(layouts, field, getattr(layouts, field) + 8)
    with pytest.raises(RuntimeError, match=f"fields.*numpy {np.__version__}.*CPython 3"):
        entry.__wrapped__(longest)


def test_no_kernel_runs_with_the_high_byte_first(afresh):
    afresh.setattr(sys, "byteorder", "big")
    with pytest.raises(RuntimeError, match="low byte first"):
        entry.__wrapped__(longest)


def test_an_unfamiliar_numba_is_named_on_import(afresh):
    afresh.delattr(numba.core.cgutils, "raw_memcpy")
    with pytest.raises(RuntimeError, match=f"inner names.*numba {numba.__version__}"):
        importlib.reload(native)
    assert not internals.numba_is_familiar()


def test_no_memory_is_reused_if_references_are_not_counted(afresh):
    traces = play(tj.CircularTraces(99), range(50))
    afresh.setattr(references.Watched, "users", lambda self: 0)
    sampler = tj.BatchSampler(batch_size=8, seed=0)
    first = sampler.sample(traces)
    assert not np.shares_memory(first.state, sampler.sample(traces).state)


def test_of_two_threads_that_take_one_block_only_one_gets_it(monkeypatch):
    def take(pool, real=outputs.OutputPool.take):
        block = real(pool)
        monkeypatch.undo()
        theirs.append(outputs.empty(*form))  # as another thread might, just now
        return block

    theirs, form = [], ((1 << 18,), np.dtype(np.uint8))
    monkeypatch.setattr(outputs.OutputPool, "take", take)
    assert not np.shares_memory(outputs.empty(*form), theirs[0])


@pytest.mark.parametrize("outcome", [True, False])
def test_a_lock_is_held_only_by_the_thread_that_took_it(outcome, monkeypatch):
    monkeypatch.setattr(locks.locks_know_their_owner, "outcome", outcome)
    with (lock := threading.RLock()):
        assert locks.is_held(lock)
        assert not threads.aside(lambda: locks.is_held(lock))
    assert not locks.is_held(lock)
    assert not locks.is_held(locks.Refusal("no"))


@pytest.mark.parametrize(("outcome", "noted"), [(True, 5), (False, None)])
def test_a_longest_window_is_trusted_only_if_changes_would_show(outcome, noted, monkeypatch):
    monkeypatch.setattr(tensors.tensors_count_changes, "outcome", outcome)
    moved = padding.keep_longest(np.array([0, 5, 7]), torch.empty(3, device="meta"))
    assert padding._noted(moved) == noted


def test_a_torch_without_pytrees_is_logged_with_its_version(afresh, caplog):
    afresh.delattr(tensors.pytree(), "MappingKey")
    when_imported("torch", pytrees._register_with_torch)
    assert f"torch {torch.__version__}" in caplog.text


@pytest.mark.filterwarnings("error")
def test_a_fault_in_the_import_hook_does_not_fail_the_import(tmp_path, monkeypatch, caplog):
    (tmp_path / "their_library.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    when_imported("their_library", lambda: 1 / 0)
    assert importlib.import_module("their_library").answer == 42
    del sys.modules["their_library"]
    assert "their_library: ZeroDivisionError" in caplog.text


def test_shared_work_is_done_exactly_once():
    """With the GIL any way to hand out pieces passes, so this also runs on free-threaded Python."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    for _ in range(20 if has_gil else 2000):
        done = []
        threads.share(lambda low, high: done.append(low), 999, 999 * threads.WORTHWHILE)  # noqa: B023
        assert sorted(done) == list(range(999))


def test_compiling_does_not_wait_for_a_thread_that_a_debugger_has_suspended():
    def suspend(*event):
        if paused.is_set() and not resumed.wait(5):
            waited.append(resumed.set())

    paused, resumed, waited = threading.Event(), threading.Event(), []
    threads.aside(lambda: sys.setprofile(suspend))
    paused.set()
    threads.aside(int)
    resumed.set()
    assert not waited
