"""Compiling kernels with NVRTC. It needs no GPU, and lets other threads run meanwhile."""

from functools import cache, lru_cache
from importlib.resources import files

from msgspec import Struct

from tuner.errors import CudaError, UnavailableError
from tuner.program import DEPENDENT_LAUNCH_SINCE, CompiledKernel


class KernelSource(Struct, frozen=True):
    """A kernel's whole code, with its launch. Its arguments are the pointers of its stage's refs."""

    code: str
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory_bytes: int = 0  # dynamic
    waits: bool = False  # every thread calls `wait_for_previous_kernel` first


@cache
def read_code(*names: str) -> str:
    """The text of files in this package, such as `common.cuh`, one after the other."""
    return "\n".join(
        files("tuner.providers.kernels").joinpath(name).read_text(encoding="utf-8") for name in names
    )


@lru_cache(maxsize=512)
def compile_cubin(code: str, architecture: int) -> bytes:
    """Compile for an architecture such as 90."""
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(f"CuPy's NVRTC did not load ({error}); run `cudnn-tuner doctor`") from error

    program = nvrtc.createProgram(code, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"--gpu-architecture=sm_{architecture}", "--std=c++17"])
        # CuPy drops the last byte, a zero, as if the cubin were a C string.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError as error:
        raise CudaError("nvrtcCompileProgram", f"{error}\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def compile_kernel(source: KernelSource, architecture: int) -> CompiledKernel:
    cubin = compile_cubin(source.code, architecture)
    dependent = source.waits and architecture >= DEPENDENT_LAUNCH_SINCE
    return CompiledKernel(
        cubin, source.name, source.grid, source.block, source.shared_memory_bytes, dependent
    )
