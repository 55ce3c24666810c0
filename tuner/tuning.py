"""Tuning graphs and workloads: from the cache, a search on the GPU, or a recording."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from graphs.arguments import integer
from graphs.builder import Graph
from graphs.describe import describe
from graphs.problem import Problem
from graphs.workload import Item
from knob_spaces.engines import EngineConfig
from knob_spaces.platform import Platform
from knob_spaces.space import KnobSpace
from tuner.cache import Cache, Entry, Key
from tuner.errors import InputError, TunerError, UnavailableError
from tuner.measure.recording import (
    RecordedProblem,
    Recorder,
    Recording,
    check_writable,
    read_recording,
    write_recording,
)
from tuner.measure.replay import ReplayRunner
from tuner.measure.runner import Runner
from tuner.program import Program
from tuner.result import Source, TuneFailure, TuneResult, time_of
from tuner.runtime import dispatch
from tuner.search.baseline import first_that_verifies
from tuner.search.budget import Budget
from tuner.search.ledger import Ledger
from tuner.settings import Settings, resolve

if TYPE_CHECKING:
    from tuner.measure.gpu_runner import GpuRunner

FilePath = str | os.PathLike[str]


class _Request(Struct, frozen=True):
    settings: Settings
    budget: Budget
    seed: int = 0
    exhaustive: bool = False
    space: KnobSpace | None = None
    config: EngineConfig | None = None


def tune(
    graph: Graph,
    budget: float | None = None,
    *,
    trials: int | None = None,
    space: KnobSpace | None = None,
    config: EngineConfig | None = None,
    seed: int = 0,
    name: str = "",
    store: bool | None = None,
    replay: FilePath | None = None,
    device: int | None = None,
    cache: FilePath | None = None,
    max_workspace: int | str | None = None,
    max_shared_memory: int | str | None = None,
    deterministic: bool | None = None,
    allow_tf32: bool | None = None,
) -> TuneResult:
    """Search for the fastest way to compute `graph`, cached or not, and store the winner for `load`.

    Args:
        graph: What to compute.
        budget: Seconds. The default is `configure`'s, or no limit if `trials` is given.
        trials: The most candidates to run.
        space: Search only this restriction of `knob_space(graph)`, and no other formulation.
        config: Run only this config of the graph as given, and the baseline to compare it with.
        seed: Seeds the search's choices.
        name: What the cache and messages call the problem.
        store: Whether to write the winner to the cache. By default it is written, except that a winner
            from `space` or `config` does not replace a faster one.
        replay: Search this recording instead of a GPU. Nothing is stored.
        device: The GPU's ordinal; by default the current one.
        cache, max_workspace, max_shared_memory, deterministic, allow_tf32: Override `configure`.

    Raises:
        NoCandidateError: Nothing builds, fits the limits and gives the right result.
    """
    for argument, value, kind, source in (
        ("space", space, KnobSpace, "tuner.knob_space(graph)"),
        ("config", config, EngineConfig, "tuner.knob_space(graph).config(...)"),
    ):
        if value is not None and not isinstance(value, kind):
            raise InputError(f"{argument} must come from {source}, not be a {type(value).__name__}")
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a tuner.Graph, not a {type(graph).__name__}")
    if space is not None and config is not None:
        raise InputError("give space or config, not both: a config is already one point of a space")
    if store and replay is not None:
        raise InputError("a replayed winner cannot be stored, as it was not measured here; drop store=True")
    settings = resolve(
        cache=cache,
        budget=budget,
        max_workspace=max_workspace,
        max_shared_memory=max_shared_memory,
        deterministic=deterministic,
        allow_tf32=allow_tf32,
    )
    spend = _budget(settings, trials)
    if budget is None and trials is not None:
        spend = replace(spend, seconds=inf)
    request = _Request(settings, spend, integer("seed", seed, least=0), space=space, config=config)
    problem = graph.problem()
    item = Item(name or describe(problem), problem)
    if replay is not None:
        return _replay(read_recording(replay), item, request)
    result, entry = _measure(_ordinal(device), item, request)
    folder = Cache(settings.cache)
    if store is None:
        rival = folder.get(entry.key) if space or config else None
        store = rival is None or result.time_us <= time_of(rival.winner)
    if store:
        folder.put(entry)
        dispatch.forget()
    return result


def tune_all(
    items: Iterable[Item],
    settings: Settings,
    *,
    trials: int | None = None,
    seed: int = 0,
    force: bool = False,
    exhaustive: bool = False,
    record: FilePath | None = None,
    replay: FilePath | None = None,
    ordinal: int | None = None,
) -> Iterator[TuneResult | TuneFailure]:
    """A result or a failure for each item. Each winner is stored, and `record` saved, before the next begins.

    `trials` holds beside the time budget. Cached problems are skipped, unless `force`, `exhaustive`
    or `record` asks for their trials. Having no usable GPU is raised, not reported for each item.
    """
    if record is not None and replay is not None:
        raise InputError("a replay cannot be recorded; give record or replay, not both")
    if exhaustive and trials is not None:
        raise InputError("an exhaustive run has no budget; give exhaustive or trials, not both")
    request = _Request(settings, _budget(settings, trials), integer("seed", seed, least=0), exhaustive)
    if replay is not None:
        recording = read_recording(replay)
        return _each(items, lambda item: _replay(recording, item, request))
    tape = None if record is None else _Tape(record)
    device = _ordinal(ordinal)
    platform, cache = _platform(device), Cache(settings.cache)

    def tune_item(item: Item) -> TuneResult:
        skip_cached = not (force or exhaustive or tape)
        if skip_cached and (cached := cache.get(Key(item.problem, platform, settings.limits))):
            return _cached(item, cached)
        result, entry = _measure(device, item, request, tape)
        cache.put(entry)
        return result

    return _each(items, tune_item)


def tune_problem(problem: Problem, settings: Settings, ordinal: int, name: str = "") -> Entry:
    """Search for a problem that missed the cache at run time, and store the winner."""
    cache = Cache(settings.cache)
    with _gpu_runner(ordinal) as runner:
        # Another thread may have tuned the same problem while this one waited for the runner.
        if cached := cache.get(Key(problem, runner.platform, settings.limits)):
            return cached
        item = Item(name or describe(problem), problem)
        _, entry = _measure(ordinal, item, _Request(settings, _budget(settings, None)))
        cache.put(entry)
    return entry


def heuristic_entry(problem: Problem, settings: Settings, ordinal: int) -> Entry:
    """The heuristics' first candidate that verifies. It is not stored, and optuna is not imported."""
    with _gpu_runner(ordinal) as runner, closing(runner):
        ledger = Ledger(runner, problem, settings.limits)
        trial = first_that_verifies(ledger)
        key, program = Key(problem, runner.platform, settings.limits), runner.program(trial.candidate)
        trials = tuple(ledger.trials.values())
        return Entry(key, describe(problem), 1, program, trial, trial, trials, ledger.elapsed_s)


class _Tape:
    """A recording in the making."""

    def __init__(self, path: FilePath) -> None:
        check_writable(path)
        self._path = path
        self._problems: list[RecordedProblem] = []

    def add(self, recorder: Recorder, item: Item, exhaustive: bool) -> None:
        if recorded := recorder.recorded(item, exhaustive):
            self._problems.append(recorded)
            write_recording(
                self._path, Recording(recorder.platform, tuple(self._problems), recorder.compile_slots)
            )


def _each(
    items: Iterable[Item], tune_item: Callable[[Item], TuneResult]
) -> Iterator[TuneResult | TuneFailure]:
    for item in items:
        try:
            yield tune_item(item)
        except UnavailableError:
            raise
        except TunerError as error:
            yield TuneFailure(item.name, item.problem, item.count, error)


def _measure(
    ordinal: int, item: Item, request: _Request, tape: _Tape | None = None
) -> tuple[TuneResult, Entry]:
    with _gpu_runner(ordinal) as runner, closing(runner):
        if tape is None:
            result = _search(runner, item, request, "searched")
        else:
            recorder, complete = Recorder(runner), False
            try:
                result, complete = _search(recorder, item, request, "searched"), True
            finally:
                tape.add(recorder, item, request.exhaustive and complete)
        return result, _entry(result, runner.program(result.winner.candidate))


def _replay(recording: Recording, item: Item, request: _Request) -> TuneResult:
    with closing(ReplayRunner(recording)) as runner:
        return _search(runner, item, request, "replayed")


def _search(runner: Runner, item: Item, request: _Request, source: Source) -> TuneResult:
    from tuner.search.search import run_config, run_through, search  # optuna is slow to import

    ledger = Ledger(runner, item.problem, request.settings.limits)
    if request.config:
        verdict = run_config(ledger, request.config, request.seed)
    elif request.exhaustive:
        verdict = run_through(ledger, request.seed)
    else:
        verdict = search(ledger, request.budget, request.seed, request.space)
    return TuneResult(
        name=item.name,
        problem=item.problem,
        count=item.count,
        platform=runner.platform,
        limits=ledger.limits,
        winner=verdict.winner,
        baseline=verdict.baseline,
        trials=tuple(ledger.trials.values()),
        study=verdict.study,
        elapsed_s=ledger.elapsed_s,
        source=source,
    )


def _budget(settings: Settings, trials: int | None) -> Budget:
    return Budget(settings.budget_s, inf if trials is None else integer("trials", trials, least=1))


def _entry(result: TuneResult, program: Program) -> Entry:
    key = Key(result.problem, result.platform, result.limits)
    return Entry(
        key,
        result.name,
        result.count,
        program,
        result.winner,
        result.baseline,
        result.trials,
        result.elapsed_s,
    )


def _cached(item: Item, entry: Entry) -> TuneResult:
    return TuneResult(
        name=item.name,
        problem=item.problem,
        count=item.count,
        platform=entry.key.platform,
        limits=entry.key.limits,
        winner=entry.winner,
        baseline=entry.baseline,
        source="cached",
    )


# A replay must work where no GPU library is installed, so these import theirs only when called.


def _ordinal(device: int | None) -> int:
    from tuner.backend.platform import current_ordinal

    return current_ordinal() if device is None else integer("device", device, least=0)


def _platform(ordinal: int) -> Platform:
    from tuner.backend.platform import live_platform

    return live_platform(ordinal)


def _gpu_runner(ordinal: int) -> "AbstractContextManager[GpuRunner]":
    _platform(ordinal)  # names what is missing, where an import would only fail
    from tuner.measure.gpu_runner import shared_runner

    return shared_runner(ordinal)
