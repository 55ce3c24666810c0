"""Kernels that may start before the one ahead of them has ended."""

import ctypes
import re
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from tests.providers.kernels import gathers
from tests.providers.kernels.depthwises import CASES, convolution, planes, stage_of
from tuner.cuda.driver import CapturedGraph, on_device
from tuner.cuda.launch import load_cubin
from tuner.execution.executable import Executable
from tuner.graphs.formulations.depthwise import depthwise
from tuner.graphs.pooling import MaxPooling, window_for
from tuner.graphs.tensor import packed
from tuner.knob_spaces.engines import EngineConfig
from tuner.program import Binary, CompiledKernel, Program
from tuner.providers.kernels import compile_kernel, kernel_source, kernel_space
from tuner.providers.kernels.gather import DIRECT, TILED
from tuner.providers.kernels.pool import max_pool_source
from tuner.providers.platform import live_platform


def pool_source():
    image = packed((2, 16, 8, 8), "float16")
    return max_pool_source(MaxPooling(image, image, window_for(image.shape, 3, 1, 1, 1, False)))


def test_every_plan_kernel_waits_before_anything_else():
    stages = [(stage_of(problem), 0) for problem in CASES.values()]
    stages += [(gathers.CASES["crop_255"], DIRECT), (gathers.CASES["to_odd_nchw"], TILED)]
    sources = [pool_source(), *(kernel_source(stage, EngineConfig(engine)) for stage, engine in stages)]
    assert len({source.name for source in sources}) == 7
    for source in sources:
        head = re.search(rf"__global__ [^{{]* {source.name}\(([^{{]*)\) {{\s*(\w+)", source.code)
        assert source.waits and head[2] == "wait_for_previous_kernel" and "restrict" not in head[1]


def test_only_code_that_holds_the_wait_is_dependent():
    source = pool_source()
    assert [compile_kernel(source, architecture).dependent for architecture in (89, 90)] == [False, True]
    assert not compile_kernel(msgspec.structs.replace(source, waits=False), 90).dependent
    stored = {"type": "kernel", "code": b"", "name": "gather_direct", "grid": [1] * 3, "block": [1] * 3}
    assert not msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=Binary).dependent


@pytest.mark.parametrize(
    ("dependent", "version", "early"), [(True, 12030, True), (True, 12020, False), (False, 13000, False)]
)
def test_the_launch_follows_the_cubin_and_the_driver(machine, monkeypatch, dependent, version, early):
    from cuda.bindings import driver as bindings

    ok, seen = bindings.CUresult.CUDA_SUCCESS, []
    monkeypatch.setattr("tuner.cuda.launch._module", lambda *_: SimpleNamespace(function=None))
    monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: (ok, version))
    monkeypatch.setattr(bindings, "cuLaunchKernel", lambda *given: seen.append((False, given[8])) or (ok,))
    monkeypatch.setattr(
        bindings, "cuLaunchKernelEx", lambda config, *_: seen.append((True, int(config.hStream))) or (ok,)
    )
    loaded = load_cubin(CompiledKernel(b"", "name", (1, 1, 1), (1, 1, 1), 0, dependent), 1, 0)
    streams = [0, 7, 7, 0, 9]
    for stream in streams:
        loaded.launch([16], 0, stream)
    assert seen == [(early, stream) for stream in streams]


def executable_of(problem):
    (formulation,) = depthwise(problem)
    configs = tuple(kernel_space(stage).heuristics[0] for stage in formulation.stages)
    return Executable(problem, Program(formulation, configs, (None,) * len(configs)), 0)


def programmatic_edges(graph):
    """For each edge, whether it is one. The bindings' versions differ in this call, so it goes round them."""
    edges = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2
    starts, ends, data = (ctypes.c_void_p * 64)(), (ctypes.c_void_p * 64)(), (ctypes.c_uint8 * 8 * 64)()
    count = ctypes.c_size_t(64)
    assert edges(ctypes.c_void_p(int(graph.handle)), starts, ends, data, ctypes.byref(count)) == 0
    return [each[2] == 1 for each in data[: count.value]]


@pytest.mark.gpu
def test_a_captured_plan_has_programmatic_edges():
    import cupy

    problem = CASES["3d_wgrad"]
    with on_device(0), cupy.cuda.Stream(non_blocking=True) as stream:
        executable = executable_of(problem)
        sizes = (*(tensor.span_bytes for tensor in problem.tensors), executable.workspace_bytes)
        buffers = [cupy.zeros(size, np.uint8) for size in sizes]
        *pointers, workspace = (buffer.data.ptr for buffer in buffers)
        graph = CapturedGraph(
            stream.ptr, lambda: [executable.launch(pointers, workspace, 0, stream.ptr) for _ in range(2)]
        )
        assert programmatic_edges(graph) == [live_platform(0).device.architecture >= 90] * 3
        assert graph.shared_memory_bytes() > 0
        stream.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("build", [planes, convolution])
def test_a_chain_of_dependent_launches_sees_each_result(build):
    """Each launch moves the image a row up, and overwrites what the one before it read."""
    import cupy

    steps, size = 20, 96
    problem = build("fprop", (2, 8, size, size), 3, dtype="float32")
    image, taps = (
        np.random.default_rng(0).standard_normal(problem.x.shape, np.float32),
        np.zeros((8, 1, 3, 3)),
    )
    taps[:, :, 2, 1] = 1
    expected = np.zeros_like(image)
    expected[:, :, :-steps] = image[:, :, steps:]
    start, taps, expected = (
        np.ascontiguousarray(each.transpose(problem.layout), np.float32) for each in (image, taps, expected)
    )
    with on_device(0), cupy.cuda.Stream(non_blocking=True) as stream:
        executable, w = executable_of(problem), cupy.asarray(taps)
        x, y = cupy.empty(start.shape, np.float32), cupy.empty(start.shape, np.float32)

        def chain():
            for source, target in [(x, y), (y, x)] * (steps // 2):
                executable.launch([source.data.ptr, w.data.ptr, target.data.ptr], 0, 0, stream.ptr)

        graph = CapturedGraph(stream.ptr, chain).instantiate(stream.ptr)
        for run in (chain, *[lambda: graph.launch(stream.ptr)] * 5):
            x.set(start)
            y.fill(np.nan)
            run()
            np.testing.assert_array_equal(x.get(), expected)
