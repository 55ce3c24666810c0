"""A layer's small steps as kernels of ours, which can share a replay with the plans around them."""

import hashlib
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files

from tuner import settings
from tuner.cache import Cache, open_cache
from tuner.cache.files import publish
from tuner.cache.store import COMPARISONS
from tuner.cuda.launch import LoadedKernel
from tuner.graphs.formulations.sketch import ceil_div
from tuner.knob_spaces.platform import Platform
from tuner.program import CompiledKernel
from tuner.providers.platform import live_platform

MOST_ARRAYS = 3
THREADS = 256
_PER_BLOCK = 8 * THREADS
_DIGEST_BYTES = 32


class _Chore:
    """Launches as an Executable does. `numbers` are the kernel's arguments after its `pointers`."""

    workspace_bytes = 0

    def __init__(self, name: str, blocks: int, pointers: int, numbers: Sequence[int], ordinal: int) -> None:
        kernel = CompiledKernel(_cubin(ordinal), name, (blocks, 1, 1), (THREADS, 1, 1))
        self._kernel, self._numbers = LoadedKernel(kernel, pointers + len(numbers), ordinal), numbers
        self._lock = threading.Lock()

    def launch(self, pointers: Sequence[int], workspace: int, constants: int, stream: int) -> None:
        with self._lock:
            self._kernel.launch([*pointers, *self._numbers], 0, stream)


class Conversion(_Chore):
    """Autocast's. Its pointers are each array's source and then its target."""

    def __init__(self, source: str, target: str, counts: Sequence[int], ordinal: int) -> None:
        unused = MOST_ARRAYS - len(counts)
        numbers = [*[0] * (2 * unused), *counts, *[0] * unused]
        super().__init__(f"{source}_to_{target}", blocks(counts), 2 * len(counts), numbers, ordinal)


class Averaging(_Chore):
    """A batch norm's. Its pointers are a batch's mean and variance, their running averages, and the count."""

    def __init__(self, channels: int, share: float, ordinal: int) -> None:
        numbers = [channels, *struct.unpack("I", struct.pack("f", share))]
        super().__init__("advance_averages", ceil_div(channels, THREADS), 5, numbers, ordinal)


def blocks(counts: Sequence[int]) -> int:
    return sum(ceil_div(count, _PER_BLOCK) for count in counts)


def source_code() -> str:
    # Importing the package of kernels would cost a warm start more than reading its files does.
    folder = files("tuner.providers") / "kernels"
    return "\n".join(
        (folder / name).read_text(encoding="utf-8") for name in ("common.cuh", "convert.cu", "averages.cu")
    )


@cache
def _cubin(ordinal: int) -> bytes:
    return stored_cubin(open_cache(settings.current()), live_platform(ordinal))


def stored_cubin(store: Cache, platform: Platform) -> bytes:
    """Compiled once for a cache. The file holds the code's SHA-256 and then the code."""
    source, architecture = source_code(), platform.device.architecture
    version = hashlib.sha256(f"{platform.libraries}{source}".encode()).hexdigest()[:16]
    name = f"{COMPARISONS}/convert-sm{architecture}-{version}.cubin"
    for layer in store.layers:
        with suppress(OSError):
            data = (layer / name).read_bytes()
            if hashlib.sha256(data[_DIGEST_BYTES:]).digest() == data[:_DIGEST_BYTES]:
                return data[_DIGEST_BYTES:]
    from tuner.providers.kernels import compile_cubin

    code = compile_cubin(source, architecture)
    with suppress(OSError):  # the next process compiles it again
        publish(store.folder / name, hashlib.sha256(code).digest() + code, store.shared)
    return code
