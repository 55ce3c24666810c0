"""The plans and kernels that a model's tasks run: from a saved model, the cache, or as `on_miss` says."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import msgspec
from msgspec.structs import replace

from tuner.cache import Entry, Key, open_cache
from tuner.cache.entry import outdated
from tuner.cache.format import encode
from tuner.errors import CacheMissError, CacheWarning, CudaError, NoCandidateError
from tuner.execution.executable import Executable
from tuner.execution.stand_ins import why_withheld
from tuner.graphs.builder import Graph
from tuner.graphs.describe import describe
from tuner.graphs.model.schedule import Schedule, schedule
from tuner.graphs.model.work import Kernel, Work
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.limits import Limits
from tuner.model.file import VERSION, SavedModel
from tuner.model.untuned import Fuses, Untuned, UntunedExecutable
from tuner.providers.cudnn.attention import AttentionPlanner
from tuner.providers.platform import live_platform
from tuner.providers.registry import Providers
from tuner.settings import Settings
from tuner.tuning.lookup import find, load_entry
from tuner.tuning.models import tune_missing


class Parts:
    """`executables` has one for each distinct work in the `schedules`, which are by bucket."""

    def __init__(
        self,
        scheduler: Callable[[Fuses], dict[int, Schedule]],
        settings: Settings,
        ordinal: int,
        saved: SavedModel | None = None,
        trust: bool = True,
    ) -> None:
        self.platform, self.limits = live_platform(ordinal), settings.limits
        self.entries: dict[AnyProblem, Entry] = {}
        self.executables: dict[Work, Executable | UntunedExecutable] = {}
        self.untuned = Untuned(AttentionPlanner.for_device(ordinal), self.limits, saved, trust)
        self.schedules = self.untuned.scheduled(scheduler)
        tasks = [task for schedule in self.schedules.values() for task in schedule.tasks]
        works = Counter(task.work for task in tasks)
        offered = {entry.key.problem: entry for entry in saved.decoded_entries()} if saved else {}
        served = {problem for problem, entry in offered.items() if not self._mismatch(entry)}
        needed = {work: n for work, n in works.items() if isinstance(work, AnyProblem) and work not in served}
        for failure in tune_missing(needed, settings, ordinal):
            raise failure.error
        for problem in (work for work in works if isinstance(work, AnyProblem)):
            found = self._plan(problem, offered.get(problem), trust, settings, ordinal)
            self.entries[problem], self.executables[problem] = found

        self.untuned.compile(work for work in works if isinstance(work, Kernel))
        for task in tasks:
            if not isinstance(task.work, AnyProblem) and task.work not in self.executables:
                self.executables[task.work] = self.untuned.load(task.work, len(task.locations), ordinal)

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
            or limits.fast_accumulation < key.limits.fast_accumulation
        ):
            return f"does not meet {limits}"
        return None


def is_tuned_as_released(graphs: Collection[Graph], settings: Settings, ordinal: int) -> bool:
    """Whether the cache has every plan that the first release needed for these graphs, and not today's."""
    if any(graph._document().version > 1 for graph in graphs):
        return False
    cache, platform = open_cache(settings), live_platform(ordinal)

    def is_cached(version: int) -> bool:
        works = (task.work for graph in graphs for task in schedule(graph, version=version).tasks)
        return all(cache.get(Key(w, platform, settings.limits)) for w in works if isinstance(w, AnyProblem))

    return is_cached(1) and not is_cached(VERSION)


def is_scheduled_as_released(graph: Graph, schedules: Mapping[int, Schedule]) -> bool:
    """Whether the first release can load the model, as its scheduler needs no other plans or kernels."""
    if graph._document().version > 1:
        return False
    for size, own in schedules.items():
        first = schedule(graph.with_batch(size) if graph.batch_sizes else graph, version=1)
        if [task.work for task in first.tasks] != [task.work for task in own.tasks]:
            return False
    return True


def inherited_limits(saved: Limits, configured: Limits, given: Mapping[str, object]) -> Limits:
    """A saved model's limits, with those that this process has set in their place."""
    chosen = msgspec.to_builtins(configured)  # leaves out the defaults
    chosen |= {name: value for name, value in given.items() if value is False and hasattr(saved, name)}
    return replace(saved, **chosen)


def _rebuilt(entry: Entry, ordinal: int) -> Entry:
    """The entry with code that is made here, from its engines and knobs."""
    from tuner.cache.vetting import objection, without_code
    from tuner.execution.rebuilding import rebuilt

    if reason := objection(entry, trusted=False):
        raise NoCandidateError(reason)
    return rebuilt(without_code(entry), Providers.for_device(ordinal))
