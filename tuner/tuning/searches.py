"""Tuning graphs and workloads: from the cache, a search on the GPU, or a recording."""

import os
from collections.abc import Iterable, Iterator
from math import inf
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tuner.cache import Entry, Key, open_cache
from tuner.cache.entry import UNTUNED
from tuner.cache.vetting import inaccuracy
from tuner.errors import InputError
from tuner.graphs.arguments import integer
from tuner.graphs.builder import Graph
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.space import KnobSpace
from tuner.measure.recording import Tape, read_recording
from tuner.result import TuneFailure, TuneResult, time_of
from tuner.search.baseline import first_that_verifies
from tuner.search.budget import Budget
from tuner.search.importing import import_optuna
from tuner.search.request import Request
from tuner.search.samplers import checked_sampler
from tuner.search.trial_log import TrialLog
from tuner.settings import Settings, resolve
from tuner.tuning import live, progress
from tuner.tuning.workloads import replay_all, replay_one, search_all

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler
else:
    BaseSampler = Any  # for whatever reads the annotations at run time, since optuna is slow to import

FilePath = str | os.PathLike[str]


def tune(
    graph: Graph,
    budget: float | None = None,
    *,
    trials: int | None = None,
    space: KnobSpace | None = None,
    config: EngineConfig | None = None,
    seed: int = 0,
    sampler: "BaseSampler | str | None" = None,
    name: str = "",
    store: bool | None = None,
    replay: FilePath | None = None,
    study_storage: str | None = None,
    device: int | None = None,
    cache: FilePath | None = None,
    max_workspace: int | str | None = None,
    max_shared_memory: int | str | None = None,
    deterministic: bool | None = None,
    allow_tf32: bool | None = None,
    cold_l2: bool | None = None,
    fast_accumulation: bool | None = None,
) -> TuneResult:
    """Search for the fastest way to compute `graph`, cached or not, and store the winner for `load`.

    Args:
        graph: What to compute.
        budget: Seconds. The default is `configure`'s, or no limit if `trials` is given.
        trials: The most candidates to run.
        space: Search only this restriction of `knob_space(graph)`, and no other formulation.
        config: Run only this config of the graph as given, and the baseline to compare it with.
        seed: Seeds the search's choices.
        sampler: An optuna sampler, or one of "tpe", "random", "gp" and "nsga2", to choose formulations,
            engines and knobs in place of the default one.
        name: What the cache and messages call the problem.
        store: Whether to write the winner to the cache. By default it is written, except that a winner
            from `space` or `config` does not replace a faster one.
        replay: Search this recording instead of a GPU. Nothing is stored.
        study_storage: A database URL, such as "sqlite:///studies.db". The study is kept there, and the
            search goes on from the trials that it already holds.
        device: The GPU's ordinal; by default the current one.
        cache, max_workspace, max_shared_memory, deterministic, allow_tf32, cold_l2, fast_accumulation:
            Override `configure`.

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
    if sampler is not None and config is not None:
        raise InputError("give sampler or config, not both: a config leaves nothing to choose")
    if store and replay is not None:
        raise InputError("a replayed winner cannot be stored, as it was not measured here; drop store=True")
    settings = resolve(
        cache=cache,
        budget=budget,
        max_workspace=max_workspace,
        max_shared_memory=max_shared_memory,
        deterministic=deterministic,
        allow_tf32=allow_tf32,
        cold_l2=cold_l2,
        fast_accumulation=fast_accumulation,
    )
    if budget is None and trials is not None:
        settings = replace(settings, budget_s=inf)
    request = _request(settings, trials, seed, sampler, study_storage, space=space, config=config)
    problem = graph.problem()
    item = Item(name or describe(problem), problem)
    if replay is not None:
        return replay_one(read_recording(replay), item, settings, request)
    folder = open_cache(settings)
    with progress.step(settings, item.name):
        result, entry = live.measure(live.ordinal_of(device), item, request, folder)
        progress.count(result)
    if store is None:
        # Noise only ever adds time, so a noisy rival that is faster is truly faster.
        rival = folder.get(entry.key) if space or config else None
        unfit = rival is None or inaccuracy(rival) or folder.is_unbuildable(entry.key)
        unlike = (
            rival and rival.winner.cold_weights != result.winner.cold_weights
        )  # their times do not compare
        store = bool(unfit or unlike or (rival and result.time_us <= time_of(rival.winner)))
    if store:
        live.store(folder, entry)
    return result


def tune_all(
    items: Iterable[Item],
    settings: Settings,
    *,
    trials: int | None = None,
    seed: int = 0,
    sampler: "BaseSampler | str | None" = None,
    force: bool = False,
    exhaustive: bool = False,
    record: FilePath | None = None,
    replay: FilePath | None = None,
    ordinal: int | None = None,
    study_storage: str | None = None,
) -> Iterator[TuneResult | TuneFailure]:
    """A result or a failure for each item. Each winner is stored, and `record` saved, before the next begins.

    The problems that are searched pool their time budgets, as `tuner.tuning.workloads` says; `trials`
    holds beside that. Cached problems are skipped, unless they are noisy, partial, cut short or did not
    build, or `force`, `exhaustive`, `record` or `study_storage` asks for their trials. Having no usable GPU
    is raised, not reported for each item.
    """
    if record is not None and replay is not None:
        raise InputError("a replay cannot be recorded; give record or replay, not both")
    if exhaustive and trials is not None:
        raise InputError("an exhaustive run has no budget; give exhaustive or trials, not both")
    if exhaustive and sampler is not None:
        raise InputError("an exhaustive run leaves nothing to choose; give exhaustive or sampler, not both")
    if record is not None and study_storage is not None:
        raise InputError(
            "a recording would lack a stored study's trials; give record or study_storage, not both"
        )
    request = _request(settings, trials, seed, sampler, study_storage, exhaustive=exhaustive)
    if replay is not None:
        return replay_all(read_recording(replay), list(items), settings, request)
    tape = None if record is None else Tape(record)
    afresh = bool(force or exhaustive or tape or request.storage)
    return search_all(
        list(items), settings, request, live.ordinal_of(ordinal), "all" if afresh else "flawed", tape
    )


def tune_problem(problem: AnyProblem, settings: Settings, ordinal: int, name: str = "") -> Entry:
    """Search for a problem that missed the cache at run time, and store the winner."""
    cache, key = open_cache(settings), Key(problem, live.platform_of(ordinal), settings.limits)
    with live.claimed(cache, key, settings, name):
        # Another thread or process may have tuned the same problem while this one waited for the lock.
        if cached := cache.get(key):
            return cached
        request = Request(settings.limits, Budget(settings.budget_s))
        result, entry = live.measure(ordinal, Item(name or describe(problem), problem), request, cache)
        live.store(cache, entry)
        progress.count(result)
    return entry


def heuristic_entry(problem: AnyProblem, settings: Settings, ordinal: int) -> Entry:
    """The heuristics' first candidate that verifies. It is not stored, and optuna is not imported."""
    checking = f"checking the heuristics' choice for {describe(problem)}"
    with progress.step(settings, checking), live.gpu_runner(ordinal) as runner:
        log = TrialLog(runner, problem, settings.limits)
        trial = replace(first_that_verifies(log), reason=f"{UNTUNED}: the heuristics' first that verifies")
        key, program = Key(problem, runner.platform, settings.limits), runner.program(trial.candidate)
        trials = tuple(log.trials.values())
        return Entry(key, describe(problem), 1, program, trial, trial, trials, log.elapsed_s)


def _request(
    settings: Settings, trials: int | None, seed: int, sampler: Any, storage_url: str | None, **rest: Any
) -> Request:
    budget = Budget(settings.budget_s, inf if trials is None else integer("trials", trials, least=1))
    seed, sampler, storage = integer("seed", seed, least=0), checked_sampler(sampler), None
    if storage_url is not None:
        import_optuna()
        from tuner.search.storage import StudyStorage

        storage = StudyStorage(storage_url)
    return Request(settings.limits, budget, seed, sampler=sampler, storage=storage, **rest)
