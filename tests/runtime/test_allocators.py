"""Allocators, pinned and managed arrays, and running out of memory."""

import ctypes

import cupy
import cupyx
import numpy as np
import pytest

import tuner
from tests.runtime import staged
from tests.runtime.reference import assert_matches, conv, randn, torch
from tuner.cuda.driver import driver
from tuner.cuda.failures import translating
from tuner.runtime import launcher
from tuner.runtime.allocators import Block, TrackingAllocator, collect, note_copy, resolve_allocator
from tuner.runtime.oneshot import set_allocator


class HostAllocator:
    def __init__(self):
        self.buffers = {}

    def allocate(self, size_bytes, device, stream):
        buffer = ctypes.create_string_buffer(size_bytes)
        self.buffers[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def free(self, pointer, device):
        del self.buffers[pointer]


def test_tracking_counts_and_logs():
    lines, inner = [], HostAllocator()
    tracker = TrackingAllocator(inner, log=lines.append)
    first, second = tracker.allocate(100, 0, 0), tracker.allocate(30, 0, 0)
    tracker.free(first, 0)
    third = tracker.allocate(5, 0, 0)
    note_copy(tracker, "x to the device", 8)
    assert (tracker.current_bytes, tracker.peak_bytes, tracker.total_bytes) == (35, 130, 135)
    assert set(inner.buffers) == {second, third}
    assert [line.split(" bytes")[0] for line in lines] == [
        "allocate 100", "allocate 30", "free 100", "allocate 5", "copy 8",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "bad", ["pool", 3, object(), HostAllocator], ids=["name", "number", "object", "class"]
)
def test_what_is_not_an_allocator_is_refused(bad):
    for choose in (resolve_allocator, set_allocator, TrackingAllocator):
        with pytest.raises(tuner.InputError, match="allocator must be 'cupy', 'async', 'torch'"):
            choose(bad)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), tuner.OutOfMemoryError),
        (cupy.cuda.memory.OutOfMemoryError(2, 1, 0), tuner.OutOfMemoryError),
        (RuntimeError("CUDA error: an illegal memory access\nadvice"), tuner.CudaError),
    ],
    ids=["torch", "cupy", "other"],
)
def test_other_libraries_failures_become_ours(theirs, ours):
    with pytest.raises(ours) as caught, translating("copying"):
        raise theirs
    assert type(caught.value) is ours
    assert (caught.value.call, caught.value.status) == ("copying", str(theirs).splitlines()[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy", "async", "torch"])
def test_a_plan_allocates_once_and_frees_when_the_gpu_is_done(xw, name):
    x, w = xw
    tracker, out = TrackingAllocator(name), randn(*staged.Y, channels_last=True)
    with pytest.raises(tuner.OutOfMemoryError):
        Block(tracker, 1 << 42, 0)
    plan = staged.plan(tracker)
    for _ in range(10):
        plan(x, w, y=out)
    assert tracker.allocations == 2  # the workspace and the constants
    torch.cuda._sleep(200_000_000)
    plan(x, w, y=out)
    del plan
    assert tracker.current_bytes == tracker.peak_bytes > 0
    assert_matches(out, conv(x, w))
    collect()
    assert tracker.current_bytes == 0


@pytest.mark.gpu
def test_a_plan_works_after_running_out_of_memory(xw):
    x, w = xw

    class Rationed(TrackingAllocator):
        allowed = 0

        def allocate(self, size_bytes, device, stream):
            if self.allocations >= self.allowed:
                raise MemoryError("no more")
            return super().allocate(size_bytes, device, stream)

    allocator = Rationed()
    plan = staged.plan(allocator)
    for _ in ("workspace", "constants"):
        with pytest.raises(tuner.OutOfMemoryError, match="no more"):
            plan(x, w)
        allocator.allowed += 1
    assert_matches(plan(x, w), conv(x, w))

    arrays, pool = [cupy.from_dlpack(each) for each in xw], cupy.cuda.MemoryPool()
    pool.set_limit(size=1)
    plan = staged.plan()
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(tuner.OutOfMemoryError, match="the output"):
        plan(*arrays)
    assert_matches(torch.from_dlpack(plan(*arrays)), conv(x, w))


@pytest.mark.gpu
def test_pinned_arrays_are_used_in_place_and_pageable_ones_copied(xw):
    x, w = xw
    tuner.configure(on_miss="heuristic")
    expected, lines = conv(x, w), []

    def pinned_torch(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=True).copy_(
            tensor
        )

    def pinned_numpy(tensor):
        array = cupyx.empty_pinned(tuple(tensor.movedim(1, -1).shape), np.float16).transpose(0, 3, 1, 2)
        array[...] = tensor.cpu().numpy()
        return array

    set_allocator(TrackingAllocator(log=lines.append))
    try:
        for pin in (pinned_torch, pinned_numpy):
            host_x, out = pin(x), pin(randn(*staged.Y, channels_last=True))
            tuner.conv(host_x, w, out=out)
            out[...] = 0
            torch.cuda._sleep(50_000_000)  # the result must be there on return all the same
            assert tuner.conv(host_x, w, out=out) is out
            assert_matches(torch.as_tensor(out).clone(), expected.cpu())
        assert not [line for line in lines if line.startswith("copy")]
        tuner.conv(x, w.cpu().numpy())
        assert f"copy {w.nbytes} bytes: w to the device" in lines
    finally:
        set_allocator(None)


@pytest.mark.gpu
def test_managed_arrays_are_prefetched_on_every_call(xw, direct_launches, monkeypatch):
    x, w = xw
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        managed = cupy.asarray(x.movedim(1, -1).cpu().numpy()).transpose(0, 3, 1, 2)
    moved, prefetch = [], launcher.prefetch
    monkeypatch.setattr(launcher, "prefetch", lambda *given: (moved.extend(given[0]), prefetch(*given)))
    plan, cupy_w = staged.plan(), cupy.from_dlpack(w)
    bound = plan.bind(managed, cupy_w)
    for result in (plan(managed, w), bound(), bound()):
        assert_matches(torch.from_dlpack(result), conv(x, w))
    assert moved == [(managed.data.ptr, managed.nbytes)] * 3
    last = driver().CUmem_range_attribute.CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION
    if cupy.cuda.Device().attributes["ConcurrentManagedAccess"]:
        assert driver().cuMemRangeGetAttribute(4, last, managed.data.ptr, managed.nbytes)[1] == 0
