import ctypes
from types import SimpleNamespace

import cupy
import pytest
from msgspec.structs import replace

from tuner.cuda.driver import CapturedGraph, on_device
from tuner.cuda.launch import KEPT_MODULES, UNLOADED_TOGETHER, LoadedKernel, load_cubin, unload_modules
from tuner.program import NULL, WORKSPACE, Argument, KernelSequence, Launch
from tuner.providers.kernels import KernelSource, compile_kernel
from tuner.providers.platform import live_platform

COUNT = KernelSource(
    'extern "C" __global__ void count(int* total) { ++*total; }', "count", (1, 1, 1), (1, 1, 1)
)


@pytest.mark.gpu
def test_dropped_kernels_are_unloaded_and_a_held_one_is_not():
    kernel = compile_kernel(COUNT, live_platform(0).device.architecture)
    others = KEPT_MODULES + UNLOADED_TOGETHER
    with on_device(0):
        total, stream = cupy.zeros(1, "int32"), cupy.cuda.get_current_stream().ptr
        held = LoadedKernel(kernel, 1, 0)
        for size_bytes in range(1, others + 1):  # each size is a module of its own
            LoadedKernel(replace(kernel, shared_memory_bytes=size_bytes), 1, 0).launch(
                [total.data.ptr], 0, stream
            )
        assert unload_modules() >= UNLOADED_TOGETHER
        assert unload_modules() == 0
        held.launch([total.data.ptr], 0, stream)
        assert total.get()[0] == others + 1


SPLIT_SUM = """
extern "C" __global__ void split(const int* x, int* parts, const void* unused) {
    parts[threadIdx.x] = unused ? -1 : x[2 * threadIdx.x] + x[2 * threadIdx.x + 1];
}
extern "C" __global__ void reduce(const int* parts, int* total) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    *total = parts[0] + parts[1] + parts[2] + parts[3];
}
"""


def split_sum(architecture):
    split, reduce = (
        compile_kernel(KernelSource(SPLIT_SUM, name, (1, 1, 1), (threads, 1, 1), waits=waits), architecture)
        for name, threads, waits in (("split", 4, False), ("reduce", 1, True))
    )
    parts = Argument(WORKSPACE, 16)
    first = Launch(split, (Argument(0), parts, Argument(NULL)))
    return KernelSequence((first, Launch(reduce, (parts, Argument(1)))), 32)


def test_a_sequence_hands_the_driver_its_refs_workspace_and_nulls(machine, monkeypatch):
    from cuda.bindings import driver as bindings

    ok, seen, counts = bindings.CUresult.CUDA_SUCCESS, [], {b"split": 3, b"reduce": 2}

    def record(name, threads, stream, address, attributes):
        places = (ctypes.c_uint64 * counts[name]).from_address(address)
        values = [ctypes.c_uint64.from_address(place).value for place in places]
        seen.append((name, threads, int(stream), values, attributes))
        return (ok,)

    def plain(name, *given):
        return record(name, given[3], given[7], given[8], [])

    def extended(config, name, address, extra):
        attributes = [(int(a.id), a.value.programmaticStreamSerializationAllowed) for a in config.attrs]
        return record(name, config.blockDimX, config.hStream, address, attributes)

    monkeypatch.setattr(
        "tuner.cuda.launch._module", lambda code, name, *_: SimpleNamespace(function=name.encode())
    )
    monkeypatch.setattr(bindings, "cuLaunchKernel", plain)
    monkeypatch.setattr(bindings, "cuLaunchKernelEx", extended)
    monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: (ok, 12030))
    loaded = load_cubin(split_sum(90), 2, 0)
    loaded.launch([1000, 2000], 4096, 7)
    dependent = int(bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
    assert loaded.workspace_bytes == 32
    assert seen == [(b"split", 4, 7, [1000, 4112, 0], []), (b"reduce", 1, 7, [4112, 2000], [(dependent, 1)])]


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_a_sequence_sums_through_its_workspace(captured):
    with on_device(0), cupy.cuda.Stream(non_blocking=True) as stream:
        loaded = load_cubin(split_sum(live_platform(0).device.architecture), 2, 0)
        x, total, workspace = cupy.arange(8, dtype="int32"), cupy.zeros(1, "int32"), cupy.zeros(8, "int32")

        def launch():
            loaded.launch([x.data.ptr, total.data.ptr], workspace.data.ptr, stream.ptr)

        if captured:
            graph = CapturedGraph(stream.ptr, launch).instantiate(stream.ptr)
            graph.launch(stream.ptr)
        else:
            launch()
        assert (total.get().tolist(), workspace.get().tolist()) == ([28], [0, 0, 0, 0, 1, 5, 9, 13])
