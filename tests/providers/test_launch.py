import cupy
import pytest
from msgspec.structs import replace

from tuner.cuda.driver import on_device
from tuner.cuda.launch import KEPT_MODULES, UNLOADED_TOGETHER, LoadedKernel, unload_modules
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
