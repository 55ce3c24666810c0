"""Where a total's visits take place: on a GPU, or in a recording."""

import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from tuner.cache import Cache, Entry, Key
from tuner.cache.vetting import CUT_SHORT
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.knob_spaces.trials import Candidate
from tuner.measure.replay import ReplayRunner
from tuner.result import TuneResult
from tuner.search.request import Request, run_search
from tuner.settings import Settings
from tuner.text import label
from tuner.tuning import ahead, live, progress
from tuner.tuning.hints import hints_for

_WAIT_S = 0.03


class LiveSite:
    """Winners stay out of the cache until they are final, so that ranks which share it run the same plans."""

    def __init__(self, ordinal: int, cache: Cache, settings: Settings, clock: Callable[[], float]) -> None:
        self._ordinal, self._cache, self._settings, self._ahead = ordinal, cache, settings, ahead.of(ordinal)
        self._entries: dict[AnyProblem, Entry] = {}
        self._results: dict[AnyProblem, TuneResult] = {}
        self.now_s, self.next_compile_us = clock, self._ahead.next_compile_us

    def search(self, item: Item, request: Request) -> TuneResult:
        key = Key(item.problem, live.platform_of(self._ordinal), request.limits)
        earlier = self._results.get(item.problem)
        with progress.step(self._settings, "improving " * bool(earlier) + label(item.name, item.problem)):
            hints = hints_for(self._cache, key, self._entries.values())
            request = replace(request, hints=hints, spaces=self._ahead.spaces(item.problem))
            result, program = live.search_on(self._ordinal, item, request, None)
            self._entries[item.problem], self._results[item.problem] = live.entry_of(result, program), result
            progress.tally(result, earlier)
        return result

    def store(self, final: TuneResult, earlier_s: float) -> None:
        entry = self._entries[final.problem]
        winner = replace(entry.winner, reason=final.winner.reason, noisy=final.noisy)
        with progress.step(self._settings):
            live.store(self._cache, replace(entry, winner=winner, elapsed_s=earlier_s + final.elapsed_s))
            del self._entries[final.problem]
            progress.count(final, self._results.pop(final.problem))
        live.warn_of_flaws(final)

    def store_the_rest(self) -> None:
        """After an error, so that no winner is lost."""
        while self._entries:
            _, entry = self._entries.popitem()
            live.store(
                self._cache,
                replace(entry, winner=replace(entry.winner, reason=entry.winner.reason or CUT_SHORT)),
            )

    def drop(self, *problems: AnyProblem) -> None:
        from tuner.measure.gpu_runner import drop_compiles  # a replay does without the GPU's libraries

        self._ahead.drop(problems)
        drop_compiles(self._ordinal, problems)

    def prepared_for(self, item: Item) -> Mapping[Candidate, float] | None:
        return self._ahead.prepared_for(item.problem)

    def weigh(self, item: Item, stake_us: float) -> None:
        self._ahead.weigh(item.problem, stake_us)

    def wait(self) -> bool:
        if is_working := self._ahead.is_working():
            with progress.step(self._settings, "compiling"):
                time.sleep(_WAIT_S)
        return is_working


class RecordedSite:
    """Nothing is compiled ahead."""

    def __init__(self, runner: ReplayRunner) -> None:
        self._runner, self.now_s = runner, runner.now_s

    def search(self, item: Item, request: Request) -> TuneResult:
        return run_search(self._runner, item, request, "replayed")

    def prepared_for(self, item: Item) -> Mapping[Candidate, float]:
        return {}

    def weigh(self, item: Item, stake_us: float) -> None:
        pass

    def next_compile_us(self) -> float:
        return 0.0

    def wait(self) -> bool:
        return False
