"""Running the verification code on a GPU or, with the same kernels built for the CPU, without one."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests import emulator
from tuner.graphs import dtypes
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import packed
from tuner.measure import launch
from tuner.providers.kernels.compiler import read_code

ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)

_KERNELS = (
    *("fill_random", "fill_integers", "hash_words", "measure", "compare"),
    *("contract", "contract_thin", "apply_step", "norm_pass"),
)

# The kernels loop over their work, so a few blocks do, and each is slow to emulate.
_MOST_BLOCKS = 3

_LAUNCHER = """
template <class Job> int start(void (*kernel)(Job), unsigned blocks, unsigned threads, Job* job, int size) {
    static void (*chosen)(Job);
    static Job* argument;
    if (size != sizeof(Job)) return 1;
    chosen = kernel, argument = job, emulator::kernel = [] { chosen(*argument); };
    gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) emulator::run_block(threads);
    return 0;
}
template <class Job> Job* job_of(void (*)(Job));
#define EXPORT(name) extern "C" int start_##name(int blocks, int threads, void* job, int size) { \\
    return start(name, blocks, threads, (decltype(job_of(name)))job, size); }
"""


@pytest.fixture(params=["emulated", ON_GPU])
def device(request, monkeypatch):
    if request.param == "gpu":
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            yield
        return
    if not shutil.which("g++"):
        pytest.skip("the kernel emulator needs g++")
    runtime = SimpleNamespace(
        memsetAsync=lambda pointer, value, size, stream: ctypes.memset(pointer, value, size),
        memcpyAsync=lambda target, source, size, kind, stream: ctypes.memmove(target, source, size),
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        getDevice=lambda: 0,
    )
    stream = SimpleNamespace(ptr=0, synchronize=lambda: None)
    cuda = SimpleNamespace(runtime=runtime, alloc=_host_memory, get_current_stream=lambda: stream)
    # Hypothesis looks into every module, and CuPy's lazy ones would then import from the stand-in.
    for name in [name for name in sys.modules if name.startswith("cupyx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(launch, "_kernel", _host_kernel)
    yield


def _host_memory(size_bytes):
    memory = np.full(size_bytes + 256, 0x5A, np.uint8)
    return SimpleNamespace(memory=memory, ptr=-(-memory.ctypes.data // 256) * 256)


def _host_kernel(ordinal, name):
    def start(grid, block, arguments):
        (job,), (blocks,), (threads,) = arguments, grid, block
        assert job.size == 1 and blocks >= 1
        function, address = getattr(_host_library(), f"start_{name}"), ctypes.c_void_p(job.ctypes.data)
        failed = function(min(blocks, _MOST_BLOCKS), threads, address, job.nbytes)
        assert not failed, f"{name} does not take {job.nbytes} bytes"

    return start


@cache
def _host_library():
    """Built once and loaded into this process, as the kernels' structs hold pointers."""
    code = "#define copysign __builtin_copysign\n" + read_code(*launch.SOURCES) + _LAUNCHER
    code += "".join(f"EXPORT({name})\n" for name in _KERNELS)
    header = Path(emulator.__file__).with_suffix(".h")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-include", header, "-o", library]
        subprocess.run(["g++", *flags, "-x", "c++", "-"], input=code, text=True, check=True)
        return ctypes.CDLL(str(library))


def read_bytes(pointer, size_bytes):
    return launch.download(pointer, size_bytes, np.uint8)


def write_bytes(pointer, raw):
    import cupy

    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream()
    runtime.memcpyAsync(pointer, raw.ctypes.data, raw.nbytes, runtime.memcpyHostToDevice, stream.ptr)
    stream.synchronize()


def _view(raw, tensor):
    strides = [stride * tensor.item_bytes for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtypes.numpy_dtype(tensor.dtype), raw, strides=strides)


def read(pointer, tensor, part=...):
    """A tensor's elements, as float64."""
    with np.errstate(invalid="ignore"):
        return _view(read_bytes(pointer, tensor.span_bytes), tensor)[part].astype(np.float64)


def write(pointer, tensor, values):
    """Set a tensor's elements, leaving its gaps as they are."""
    raw = read_bytes(pointer, tensor.span_bytes)
    _view(raw, tensor)[...] = rounded(values, tensor.dtype)
    write_bytes(pointer, raw)


def rounded(values, dtype):
    return dtypes.rounded(values, dtype).astype(np.float64)


def matmul(m, n, k, dtype="float16", epilogue=(), out_dtype=None):
    a, b, out = packed((m, k), dtype), packed((k, n), dtype), packed((m, n), out_dtype or dtype)
    return Problem("matmul", a, b, out, epilogue=epilogue)


def convolution(op, x_shape, w_shape, conv, dtype, order=None):
    x, w, y = (
        packed(shape, dtype, order) for shape in (x_shape, w_shape, conv.output_shape(x_shape, w_shape))
    )
    return Problem(op, *{"conv_fprop": (x, w, y), "conv_dgrad": (y, w, x), "conv_wgrad": (x, y, w)}[op], conv)
