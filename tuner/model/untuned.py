"""The work of a model that needs no tuning: our kernels, and attention. A saved model has their code."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping

import msgspec

from tuner.cuda.launch import load_cubin
from tuner.errors import CudaError, OutOfMemoryError
from tuner.graphs.model.schedule import Schedule
from tuner.graphs.model.work import Attention, Fused, Kernel
from tuner.graphs.pooling import MaxPooling
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device
from tuner.model.file import SavedModel
from tuner.program import Binary, Cubin, SerializedPlan
from tuner.providers.cudnn.attention import AttentionPlanner
from tuner.providers.cudnn.handles import Handle
from tuner.providers.protocol import LoadedStage
from tuner.thread_pool import ThreadPool

Fuses = Callable[[Attention], bool]


class UntunedExecutable:
    """Launched as an Executable is."""

    constant_bytes = 0

    def __init__(self, loaded: LoadedStage) -> None:
        self._loaded, self._lock = loaded, threading.Lock()
        self.workspace_bytes = loaded.workspace_bytes

    def launch(
        self, pointers: list[int], workspace: int, constants: int, stream: int, handle: Handle
    ) -> None:
        with self._lock:
            self._loaded.launch(pointers, workspace, stream, handle)


class Untuned:
    """`binaries` has the code of each work by its digest, and `unfused` the attentions that cuDNN refused."""

    def __init__(
        self, planner: AttentionPlanner, limits: Limits, saved: SavedModel | None = None, trust: bool = True
    ) -> None:
        self._planner, self._device = planner, planner.platform.device
        self.binaries: dict[str, Binary] = {}
        self.unfused: dict[str, str] = {}
        self._offered: Mapping[str, Binary] = {}
        limit_bytes = limits.max_shared_memory_bytes
        # cuDNN's engine takes nearly all of the shared memory, and cannot be told to take less.
        self._is_limited = limit_bytes is not None and limit_bytes < self._device.shared_memory_bytes
        if saved and saved.platform == planner.platform:
            self.unfused, self._offered = dict(saved.unfused), saved.kernels if trust else {}
        elif saved and trust and saved.platform.device.architecture == self._device.architecture:
            self._offered = {name: code for name, code in saved.kernels.items() if isinstance(code, Cubin)}

    @property
    def notes(self) -> list[str]:
        """Why this device fuses no attention that the scheduler would."""
        limited = ["Attention is not fused under a max_shared_memory limit."] * self._is_limited
        return [*limited, *(f"cuDNN declined the {sizes}: {why}" for sizes, why in self.unfused.items())]

    def scheduled(self, scheduler: Callable[[Fuses], dict[int, Schedule]]) -> dict[int, Schedule]:
        """Schedules whose attentions all have plans. Only building one shows whether cuDNN takes it."""
        while True:
            schedules = scheduler(self._fuses)
            works = dict.fromkeys(task.work for each in schedules.values() for task in each.tasks)
            attentions = [work for work in works if isinstance(work, Attention)]
            self.binaries = {digest(work): code for work in attentions if (code := self._attention(work))}
            if len(self.binaries) == len(attentions):
                return schedules
            self._offered = {**self._offered, **self.binaries}

    def compile(self, works: Iterable[Kernel]) -> None:
        """Those that the saved model lacks are compiled side by side."""
        named = {digest(work): work for work in works}
        missing = [name for name in named if name not in self._offered]
        with ThreadPool() as pool:
            codes = pool.map(lambda name: compile_work(named[name], self._device), missing)
            every = {**self._offered, **dict(zip(missing, codes, strict=True))}
        self.binaries |= {name: every[name] for name in named}
        self._offered = {}

    def load(self, work: Kernel | Attention, pointer_count: int, ordinal: int) -> UntunedExecutable:
        binary = self.binaries[digest(work)]
        if isinstance(work, Attention):
            return UntunedExecutable(self._planner.restore(None, binary.code))
        return UntunedExecutable(load_cubin(binary, pointer_count, ordinal))

    def _fuses(self, work: Attention) -> bool:
        return not (self._is_limited or work.objection() or _sizes(work) in self.unfused)

    def _attention(self, work: Attention) -> Binary | None:
        try:
            return self._offered.get(digest(work)) or SerializedPlan(self._planner.compile_attention(work))
        except OutOfMemoryError:
            raise
        except CudaError as error:
            self.unfused[_sizes(work)] = error.status
            return None


def digest(work: Kernel | Attention) -> str:
    return hashlib.sha256(msgspec.json.encode(work)).hexdigest()[:32]


def _sizes(work: Attention) -> str:
    """What stays the same while the scheduler chooses layouts."""
    shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in work.tensors[:-1])
    return f"{'causal ' * work.causal}{work.q.dtype} attention of {shapes}"


def compile_work(work: Kernel, device: Device) -> Cubin:
    # A saved model does without these imports.
    from tuner.providers.kernels import compile_kernel, kernel_source, kernel_space
    from tuner.providers.kernels.fused import compile_fused
    from tuner.providers.kernels.pool import max_pool_source

    if isinstance(work, Fused):
        return compile_fused(work, device)
    if isinstance(work, MaxPooling):
        return compile_kernel(max_pool_source(work), device.architecture)
    sources = (kernel_source(work, config) for config in kernel_space(work).heuristics)
    return compile_kernel(next(filter(None, sources)), device.architecture)
