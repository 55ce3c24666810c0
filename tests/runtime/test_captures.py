"""Plans inside a user's own CUDA graph."""

import ctypes
import gc
import time

import cupy
import pytest

import tuner
from tests.runtime import staged
from tests.runtime.reference import assert_matches, conv, randn, torch
from tuner.runtime.allocators import TrackingAllocator
from tuner.runtime.captures import Signal, release_memory


def test_a_signal_is_raised_from_c_and_taken_once():
    signal = Signal()
    assert not signal.take()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(signal.function)(signal.argument)
    assert [signal.take(), signal.take()] == [True, False]


def in_torch(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph.replay, result


def in_cupy(work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            result = work()
        finally:
            graph = stream.end_capture()
    return graph.launch, result


LIBRARIES = pytest.mark.parametrize(
    ("capture", "kind"), [(in_torch, lambda array: array), (in_cupy, cupy.from_dlpack)], ids=["torch", "cupy"]
)


@pytest.mark.gpu
@LIBRARIES
@pytest.mark.parametrize("allocator", ["cupy", "async", "torch"])
def test_a_graph_keeps_its_memory_until_it_is_destroyed(xw, capture, kind, allocator):
    x, w = xw
    tracker, other_w, other_x = TrackingAllocator(allocator), torch.randn_like(w), x.contiguous()
    plans = [staged.plan(tracker)]
    arrays = [kind(each) for each in (x, w, other_w, other_x)]
    plans[0](arrays[3], arrays[1])
    plans.append(plans[0].bind(arrays[0], arrays[2]))
    plans[1]()
    torch.cuda.synchronize()

    def work():
        # Constants repacked before, a copied input with constants never seen, and a bound plan.
        results = plans[0](*arrays[:2]), plans[0](arrays[3], arrays[2]), plans[1]()
        plans.clear()  # their graphs and memory are dropped in the middle of the capture
        return results

    replay, results = capture(work)
    other_x.copy_(x.normal_())
    replay()
    torch.cuda.synchronize()
    for result, weights in zip(results, (w, other_w, other_w), strict=True):
        assert_matches(torch.from_dlpack(result), conv(x, weights))
    release_memory()
    assert tracker.current_bytes >= staged.built()[1].workspace_bytes

    del replay
    gc.collect()
    deadline = time.monotonic() + 3
    while tracker.current_bytes and time.monotonic() < deadline:  # CUDA signals from a thread of its own
        torch.cuda.synchronize()
        release_memory()
    assert tracker.current_bytes == 0


@pytest.mark.gpu
@LIBRARIES
def test_refusals_leave_the_capture_whole_and_a_cached_plan_loads_in_it(capture, kind):
    a, b = randn(24, 32), randn(32, 40)
    left, right, host, uncached = kind(a), kind(b), b.cpu().numpy(), kind(a[:8])
    tuner.matmul(left, right)
    tuner.configure(budget=0.05)  # new settings, so the plan is read from the disk again
    torch.cuda.synchronize()

    def work():
        with pytest.raises(tuner.CacheMissError, match="before the capture"):
            tuner.matmul(uncached, right)
        with pytest.raises(tuner.InputError, match="b is in pageable host memory"):
            tuner.matmul(left, host)
        return tuner.matmul(left, right)

    replay, result = capture(work)
    a.normal_()
    replay()
    torch.cuda.synchronize()
    assert_matches(torch.from_dlpack(result), a.double() @ b.double())


@pytest.mark.gpu
def test_work_that_would_miss_the_other_librarys_capture_is_refused(xw):
    x, w = xw
    plan, cupy_x = staged.plan(), cupy.from_dlpack(x)

    def work():
        with pytest.raises(tuner.InputError, match="w's library is capturing"):
            plan(cupy_x, w)
        return plan(x, w)

    replay, result = in_torch(work)
    replay()
    assert_matches(result, conv(x, w))
