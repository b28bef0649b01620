"""Another thread rebinds what a push is reading. `make races` runs a million pushes of each."""

import contextlib
import os
import sys
import threading

import numpy as np
import pytest
import torch

import trajectories as tj

PUSHES = int(os.environ.get("RACE_PUSHES", "3000"))
PIXELS, ALLOCATED = 256, 33_000  # the second is enough for malloc to unmap, if told to


@contextlib.contextmanager
def camera(pixels):
    """A dict whose image is replaced all the time. Freed ones are reused for zeros."""
    latest, running, interval = {"image": np.ones(pixels, "f4")}, [True], sys.getswitchinterval()

    def frame(value):
        view = np.empty(max(pixels, ALLOCATED), "f4")[:pixels]
        view[:] = value
        return view

    def film():
        while running:
            latest["image"] = frame(1)
            frame(0)

    thread = threading.Thread(target=film)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield latest
    finally:
        running.clear()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("pixels", "pushes"), [(PIXELS, PUSHES), (1 << 20, 30 + PUSHES // 1000)])
def test_a_push_stores_no_freed_memory(pixels, pushes):
    """A tensor's methods let go of the GIL, and so does a large write."""
    traces, action = tj.CircularTraces(1), torch.zeros(2)
    sampler = tj.BatchSampler(batch_size=1, names=["state", "next_state"])
    with camera(pixels) as latest:
        for _ in range(pushes):
            traces.push(state=latest, next_state=latest, action=action)
            step = sampler.sample(traces)
            assert step.state["image"].min() == step.next_state["image"].min() == 1


def test_normalize_learns_from_no_freed_memory():
    normalize = tj.Normalize()
    trajectory = tj.Trajectory(tj.CircularTraces(1), tj.BatchSampler(batch_size=1), None, normalize)
    with camera(16 * PIXELS) as latest:
        for _ in range(PUSHES):
            trajectory.push(state=latest, next_state=latest)
    assert normalize.count == {("state", "image"): PUSHES}
    assert (normalize.mean["state", "image"] == 1).all()


def test_normalize_learns_no_freed_memory_whenever_the_other_thread_runs():
    def rebind(frame, event, argument):  # at each moment when Python might switch threads
        latest["image"] = np.ones(64)
        litter.append(np.full(64, -1.0))

    normalize, latest, litter = tj.Normalize(), {"image": np.ones(64)}, []
    trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1), None, normalize)
    for profile in (None, None, rebind, rebind):
        sys.setprofile(profile)
        try:
            trajectory.push(state=latest, next_state=latest)
        finally:
            sys.setprofile(None)
    assert (normalize.mean["state", "image"] == 1).all()


def test_a_push_holds_what_it_found_until_it_is_stored_and_no_longer():
    class Rebinding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            latest["image"] = np.ones(64)
            litter.append(np.full(64, -1.0))  # in the memory of the image, if that was freed
            return function(*args, **kwargs or {})

    traces, latest, litter, action = tj.CircularTraces(9), {"image": np.ones(64)}, [], torch.ones(2)
    for _ in range(5):
        with Rebinding():
            traces.push(state=latest, action=action, next_state={"image": np.ones(64)})
    assert (traces["state"]["image"] == 1).all()
    assert traces.cuts == 0

    before = sys.getrefcount(latest["image"])
    traces.push(state=latest, action=action, next_state=latest)
    with pytest.raises(tj.SchemaError):
        traces.push(state=latest, action=action, next_state={"picture": 0})
    after = sys.getrefcount(latest["image"])
    assert after == before
