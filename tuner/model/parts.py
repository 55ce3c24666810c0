"""The plans and kernels that a model's tasks run: from a saved model, the cache, or as `on_miss` says."""

import hashlib
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from tuner.cache import Entry, open_cache
from tuner.cache.entry import outdated
from tuner.cache.format import encode
from tuner.cuda.launch import load_kernel
from tuner.errors import CacheMissError, CacheWarning, CudaError, NoCandidateError
from tuner.execution.executable import Executable
from tuner.execution.stand_ins import why_withheld
from tuner.graphs.describe import describe
from tuner.graphs.model.schedule import Kernel, Schedule
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.limits import Limits
from tuner.model.file import SavedModel
from tuner.program import CompiledKernel
from tuner.providers.cudnn.handles import Handle
from tuner.providers.platform import live_platform
from tuner.providers.registry import Providers
from tuner.settings import Settings
from tuner.thread_pool import ThreadPool
from tuner.tuning.lookup import find, load_entry
from tuner.tuning.models import tune_missing


class KernelExecutable:
    """One of our kernels, launched as an Executable is."""

    workspace_bytes = constant_bytes = 0

    def __init__(self, work: Kernel, code: CompiledKernel, ordinal: int) -> None:
        self._kernel = load_kernel(code, 2 if isinstance(work, MaxPooling) else len(work.refs), ordinal)
        self._lock = threading.Lock()

    def launch(
        self, pointers: list[int], workspace: int, constants: int, stream: int, handle: Handle
    ) -> None:
        with self._lock:
            self._kernel.launch(pointers, 0, stream)


class Parts:
    """`executables` has one for each distinct work in the schedules."""

    def __init__(
        self,
        schedules: Iterable[Schedule],
        settings: Settings,
        ordinal: int,
        saved: SavedModel | None = None,
        trust: bool = True,
    ) -> None:
        self.platform, self.limits = live_platform(ordinal), settings.limits
        self.entries: dict[AnyProblem, Entry] = {}
        self.executables: dict[AnyProblem | Kernel, Executable | KernelExecutable] = {}
        works = Counter(task.work for schedule in schedules for task in schedule.tasks)
        offered = {entry.key.problem: entry for entry in saved.decoded_entries()} if saved else {}
        served = {problem for problem, entry in offered.items() if not self._mismatch(entry)}
        needed = {work: n for work, n in works.items() if isinstance(work, AnyProblem) and work not in served}
        for failure in tune_missing(needed, settings, ordinal):
            raise failure.error
        for problem in (work for work in works if isinstance(work, AnyProblem)):
            found = self._plan(problem, offered.get(problem), trust, settings, ordinal)
            self.entries[problem], self.executables[problem] = found

        architecture = self.platform.device.architecture
        fits = saved and trust and saved.platform.device.architecture == architecture
        kernels = [work for work in works if not isinstance(work, AnyProblem)]
        self.kernels = compiled(kernels, architecture, saved.kernels if saved and fits else {})
        for work in kernels:
            self.executables[work] = KernelExecutable(work, self.kernels[digest(work)], ordinal)

    def encoded_entries(self) -> tuple[bytes, ...]:
        return tuple(encode(replace(entry, trials=())) for entry in self.entries.values())

    def _plan(
        self, problem: AnyProblem, saved: Entry | None, trust: bool, settings: Settings, ordinal: int
    ) -> tuple[Entry, Executable]:
        reason = saved and self._mismatch(saved)
        if saved and not reason:
            if why_withheld(saved, Providers.for_device(ordinal)):
                return load_entry(open_cache(settings).get(saved.key) or saved, settings, ordinal)
            try:
                entry = saved if trust else _rebuilt(saved, ordinal)
                return entry, Executable(problem, entry.program, ordinal)
            except MemoryError:
                raise
            except (CudaError, NoCandidateError) as error:
                reason = f"cannot be built: {error}"
                warnings.warn(f"the saved plan for {describe(problem)} {reason}", CacheWarning, stacklevel=2)
        try:
            return find(problem, settings, ordinal)
        except CacheMissError as error:
            if reason:
                raise CacheMissError(f"the saved model's plan {reason}; and {error}") from None
            raise

    def _mismatch(self, entry: Entry) -> str | None:
        """Why a saved plan does not serve here, if it does not."""
        key, limits = entry.key, self.limits
        if key.platform != self.platform:
            return f"is for {key.platform.device.name} with {key.platform.libraries}"
        if changes := outdated(entry.winner):
            return f"is for {'; '.join(changes)}"
        sizes = (
            (limits.max_workspace_bytes, key.limits.max_workspace_bytes, entry.winner.workspace_bytes),
            (
                limits.max_shared_memory_bytes,
                key.limits.max_shared_memory_bytes,
                entry.winner.shared_memory_bytes,
            ),
        )
        too_large = any(now not in (None, then) and (used is None or used > now) for now, then, used in sizes)
        if (
            too_large
            or limits.deterministic > key.limits.deterministic
            or limits.allow_tf32 < key.limits.allow_tf32
        ):
            return f"does not meet {limits}"
        return None


def inherited_limits(saved: Limits, configured: Limits, given: Mapping[str, object]) -> Limits:
    """A saved model's limits, with those that this process has set in their place."""
    chosen = msgspec.to_builtins(configured)  # leaves out the defaults
    chosen |= {name: value for name, value in given.items() if value is False and hasattr(saved, name)}
    return replace(saved, **chosen)


def digest(work: Kernel) -> str:
    return hashlib.sha256(msgspec.json.encode(work)).hexdigest()[:32]


def compiled(
    works: Sequence[Kernel], architecture: int, known: Mapping[str, CompiledKernel]
) -> dict[str, CompiledKernel]:
    """Each kernel by its digest. Those that are not `known` are compiled side by side."""
    missing = [work for work in works if digest(work) not in known]
    with ThreadPool() as pool:
        codes = pool.map(lambda work: _compile(work, architecture), missing)
        every = {**known, **dict(zip(map(digest, missing), codes, strict=True))}
    return {name: every[name] for name in map(digest, works)}


def _compile(work: Kernel, architecture: int) -> CompiledKernel:
    # A saved model does without these imports.
    from tuner.providers.kernels import compile_kernel, kernel_source, kernel_space
    from tuner.providers.kernels.pool import max_pool_source

    if isinstance(work, MaxPooling):
        return compile_kernel(max_pool_source(work), architecture)
    sources = (kernel_source(work, config) for config in kernel_space(work).heuristics)
    return compile_kernel(next(filter(None, sources)), architecture)


def _rebuilt(entry: Entry, ordinal: int) -> Entry:
    """The entry with code that is made here, from its engines and knobs."""
    from tuner.cache.vetting import objection, without_code
    from tuner.execution.rebuilding import rebuilt

    if reason := objection(entry, trusted=False):
        raise NoCandidateError(reason)
    return rebuilt(without_code(entry), Providers.for_device(ordinal))
