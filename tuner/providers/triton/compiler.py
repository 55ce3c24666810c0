"""Compiling generated source with Triton. It needs no GPU, and leaves nothing on disk."""

import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from tuner.providers.triton.source import Source

_POINTER_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32"}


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


def triton_compile(source: Source, architecture: int) -> Any:
    """Triton's `CompiledKernel`. One thread calls this at a time."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {name: _POINTER_TYPES[dtype] for name, dtype in source.dtypes.items()}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(signature))}
    with python_function(source.name, source.code) as function, _throwaway_cache():
        return triton.compile(
            ASTSource(triton.JITFunction(function), signature, attrs=aligned),
            target=GPUTarget("cuda", architecture, 32),
            options={"num_warps": source.warps, "num_stages": source.stages},
        )


@contextmanager
def _throwaway_cache() -> Iterator[None]:
    from triton import knobs
    from triton.runtime import cache

    with TemporaryDirectory(prefix="cudnn-tuner-") as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir = folder
        knobs.compilation.disable_line_info = True
        # For its cache keys Triton would hash its own library, which takes as long as a compile.
        own_key, cache.triton_key = getattr(cache, "triton_key", None), str
        try:
            yield
        finally:
            cache.triton_key = own_key
