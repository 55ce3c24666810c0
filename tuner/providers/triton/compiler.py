"""Compiling generated source with Triton. It needs no GPU, and leaves nothing on disk."""

import linecache
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from tuner.errors import CudaError, UnsupportedError
from tuner.graphs.formulations.sketch import ceil_div
from tuner.knob_spaces.platform import Device
from tuner.program import CompiledKernel
from tuner.providers.triton.arrangement import WARP
from tuner.providers.triton.source import Source
from tuner.providers.triton.tiling import REGISTERS, programs_in_shared

_CALL = "compiling a Triton kernel"
_TENSOR_MEMORY_COLUMNS = 512
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}  # masked addresses may wrap round
_REGISTER_COUNT, _FRAME_BYTES = 0x2F, 0x11  # a cubin's EIATTR_REGCOUNT and EIATTR_FRAME_SIZE
_REGISTER_UNIT = 8  # a thread is given a multiple of this
_MOST_SQUEEZE = 1.15
_ENOUGH_RESIDENT = 4

_compiling = threading.Lock()  # Triton's settings belong to the process


def compile_kernel(source: Source, device: Device) -> CompiledKernel:
    try:
        compiled = triton_compile(source, device.architecture)
        if source.may_be_squeezed:
            compiled = _squeezed(source, compiled, device)
    except Exception as error:  # its passes, its assembler and a broken installation each raise their own
        last_line = str(error).strip().rpartition("\n")[2]
        raise CudaError(_CALL, f"Triton raised {type(error).__name__}: {last_line}") from error
    made = compiled.metadata
    if made.shared > device.shared_memory_bytes:
        reason = (
            f"it needs {made.shared} bytes of shared memory, and a block has {device.shared_memory_bytes}"
        )
        raise UnsupportedError(_CALL, reason)
    if (made.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise UnsupportedError(_CALL, "its tile does not fit in tensor memory")
    # A launch with the wrong arguments would read past their end, so another Triton is held to this one's.
    arguments = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param")
    if made.global_scratch_size or made.profile_scratch_size or arguments != len(source.dtypes) + 2:
        raise UnsupportedError(_CALL, "this version of Triton passes arguments that we do not supply")
    grid, block = (source.programs, 1, 1), (made.num_warps * WARP, 1, 1)
    return CompiledKernel(compiled.asm["cubin"], made.name, grid, block, made.shared, source.waits)


def _squeezed(source: Source, compiled: Any, device: Device) -> Any:
    """Compiled again, if a few registers fewer make room for another program and nothing spills.

    The assembler may take 132 where 128 would let one program load while a second one stores.
    """
    threads, registers = source.warps * WARP, _attribute(compiled, _REGISTER_COUNT)
    if not registers:
        return compiled
    units = REGISTERS // threads // _REGISTER_UNIT
    programs = units // ceil_div(registers, _REGISTER_UNIT) + 1
    most = units // programs * _REGISTER_UNIT
    fits = programs <= programs_in_shared(compiled.metadata.shared, device)
    if not fits or programs > _ENOUGH_RESIDENT or registers > most * _MOST_SQUEEZE:
        return compiled
    smaller = triton_compile(source, device.architecture, most)
    return smaller if _attribute(smaller, _FRAME_BYTES) == 0 else compiled


def _attribute(compiled: Any, number: int) -> int | None:
    """From the cubin's record of a format, this number, a length, the kernel's symbol and the value."""
    head = re.escape(bytes([4, number, 8, 0]))
    record = re.search(head + rb".\0\0\0(..)\0\0", compiled.asm["cubin"], re.DOTALL)
    return int.from_bytes(record[1], "little") if record else None


@contextmanager
def python_function(name: str, code: str) -> Iterator[Callable[..., None]]:
    """The function that `code` defines. Triton reads its source through `inspect`, which works meanwhile."""
    import triton.language as tl

    filename = f"<{name}>"
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(code, filename, "exec"), scope)
    try:
        yield scope[name]
    finally:
        linecache.cache.pop(filename, None)


def triton_compile(source: Source, architecture: int, most_registers: int | None = None) -> Any:
    """Triton's `CompiledKernel`."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kinds = {name: getattr(triton.language, dtype).name for name, dtype in source.dtypes.items()}
    signature = {name: "*" + kind.replace("int", "i") for name, kind in kinds.items()}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(signature))}
    options = {"num_warps": source.warps, "num_stages": source.stages, "maxnreg": most_registers}
    with _compiling, python_function(source.name, source.code) as function, _throwaway_cache():
        return triton.compile(
            ASTSource(triton.JITFunction(function), signature, attrs=aligned),
            target=GPUTarget("cuda", architecture, WARP),
            options=_OPTIONS | options,
        )


@contextmanager
def _throwaway_cache() -> Iterator[None]:
    """The user's own cache may be read-only, and nothing would ever look there for these kernels."""
    from triton import knobs
    from triton.runtime import cache

    with TemporaryDirectory(prefix="cudnn-tuner-") as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.cache.manager_class = folder, None
        knobs.compilation.disable_line_info = True
        # For its cache keys Triton would hash its own library, which takes as long as a compile.
        own_key, cache.triton_key = cache.triton_key, str
        try:
            yield
        finally:
            cache.triton_key = own_key
