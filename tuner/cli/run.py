"""`cudnn-tuner run`. Nothing here may import the search."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import Struct
from msgspec.structs import asdict

from tuner.cache import Cache, Key, explain_miss, open_cache
from tuner.cli import options
from tuner.cli.gpu import require_gpu
from tuner.cli.models import run_model
from tuner.cli.output import Status, note, say, say_json, say_table
from tuner.cli.progress import ProblemProgress
from tuner.errors import CudaError, InputError, NoCandidateError, TunerError, UnavailableError
from tuner.graphs.workload import Item
from tuner.knob_spaces.trials import Trial
from tuner.model.file import is_saved_model
from tuner.providers.platform import current_ordinal
from tuner.report.records import problem_json, trial_json
from tuner.settings import Settings
from tuner.text import candidate_text, format_time, label, noisy_mark, platform_text

_STATUSES = ("ran", "missing", "failed", "skipped")
_NOT_FOR_TUNE = ("workloads", "json", "require_cached")


class _Run(Struct, frozen=True):
    item: Item
    status: str  # one of _STATUSES
    winner: Trial | None = None
    time_us: float | None = None
    error: str | None = None
    changed: tuple[str, ...] = ()  # the parts of a missing key that differ from a cached one

    @property
    def tflops(self) -> float | None:
        return self.item.problem.flops / self.time_us / 1e6 if self.time_us else None


def run(
    context: typer.Context,
    workloads: options.Workloads,
    require_cached: Annotated[
        bool, typer.Option("--require-cached", help="Run nothing unless every problem is in the cache.")
    ] = False,
    limit_options: options.LimitOptions = options.LimitOptions(),
    workload_options: options.WorkloadOptions = options.WorkloadOptions(),
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Run and time cached plans on random data. Never searches. Give the limits that tune was given.

    A model that `build` wrote is run as a whole.
    """
    if any(map(is_saved_model, workloads)):
        if len(workloads) > 1:
            raise InputError("a saved model is run alone; give one at a time")
        return run_model(
            Path(workloads[0]), workload_options.batch, limit_options.given() | {"cache": cache}, json
        )
    settings = limit_options.settings(cache)
    items = workload_options.read(workloads)
    platform, store = require_gpu(), open_cache(settings)
    keys = [Key(item.problem, platform, settings.limits) for item in items]
    runs = _runs(items, keys, settings, require_cached)
    total_us = sum(each.item.count * each.time_us for each in runs if each.time_us)
    counts = {status: sum(each.status == status for each in runs) for status in _STATUSES}
    if json:
        results = [_run_json(each) for each in runs]
        summary = {"counts": counts, "trials": 0, "total_us": total_us}
        say_json({"platform": platform, "limits": asdict(settings.limits), "results": results, **summary})
    else:
        say_table(("problem", "now", "when tuned", "TFLOP/s", "winner"), [_row(r) for r in runs], range(1, 4))
        say()
        if counts["ran"]:
            say(f"Total, weighted by counts: {format_time(total_us)}")
        say(f"Problems: {', '.join(f'{n} {status}' for status, n in counts.items() if n)}; 0 trials")
        say(f"Card: {platform_text(platform)}")
    if counts["missing"]:
        reasons = Counter(each.error for each in runs if each.status == "missing")
        note(f"error: {store} has no plan for {counts['missing']} of {len(runs)} problems:")
        note("\n".join(f"  {count} x {reason}" for reason, count in reasons.most_common()))
        note(f"To tune them:\n  {_tune_command(context)}")
    if counts["ran"] < len(runs):
        raise typer.Exit(Status.FAILED)


def _runs(items: list[Item], keys: list[Key], settings: Settings, require_cached: bool) -> list[_Run]:
    pairs, store = list(zip(items, keys, strict=True)), open_cache(settings)
    if require_cached and not all(cached := [store.get(key) is not None for key in keys]):
        return [
            _Run(item, "skipped") if found else _missing(item, key, store)
            for (item, key), found in zip(pairs, cached, strict=True)
        ]
    runs = []
    with ProblemProgress("Running", items) as progress:
        for item, key in pairs:
            runs.append(each := _run(item, key, settings))
            progress.finished(item, each.error or format_time(each.time_us), failed=each.status == "failed")
    return runs


def _missing(item: Item, key: Key, store: Cache) -> _Run:
    miss = explain_miss(store, key)
    return _Run(item, "missing", error=miss.reason, changed=miss.changed)


def _run(item: Item, key: Key, settings: Settings) -> _Run:
    store = open_cache(settings)
    entry = store.get(key)
    if entry is None:
        return _missing(item, key, store)
    from tuner.runtime.timing import time_entry
    from tuner.tuning.lookup import load_entry

    try:
        try:
            entry, _ = load_entry(entry, settings, current_ordinal())
        except (CudaError, NoCandidateError) as error:
            if isinstance(error, MemoryError):
                raise
            store.note_unbuildable(entry)
            reason = f"its plan cannot be built: {error}; `cudnn-tuner tune --missed` replaces it"
            return _Run(item, "failed", entry.winner, error=reason)
        return _Run(item, "ran", entry.winner, time_entry(entry, current_ordinal()))
    except UnavailableError:
        raise
    except (TunerError, MemoryError) as error:
        return _Run(item, "failed", entry.winner, error=str(error) or "out of memory")


def _row(each: _Run) -> tuple[str, ...]:
    name = label(each.item.name, each.item.problem, each.item.count)
    if each.winner is None or each.tflops is None:
        return (name, *"---", each.status)
    times = format_time(each.time_us), format_time(each.winner.time_us)
    name += noisy_mark(each.winner)
    return (name, *times, f"{each.tflops:.1f}", candidate_text(each.winner.candidate, knobs=False))


def _run_json(each: _Run) -> dict[str, Any]:
    fields = problem_json(each.item.name, each.item.problem, each.item.count) | {"status": each.status}
    if each.winner is None or each.error:
        return (
            fields | {"error": each.error} | ({"changed": each.changed} if each.status == "missing" else {})
        )
    times = {"time_us": each.time_us, "tuned_us": each.winner.time_us, "tflops": each.tflops}
    return fields | times | {"winner": trial_json(each.winner)}


def _tune_command(context: typer.Context) -> str:
    """`tune` takes every other option that `run` does."""
    words = ["cudnn-tuner", "tune", *context.params["workloads"]]
    for option in context.command.params:
        value = context.params.get(option.name or "")
        unsaid = None if option.name == "dtype" else option.default  # see WorkloadOptions
        if option.name not in _NOT_FOR_TUNE and value not in (None, unsaid):
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [option.opts[0]] if each is True else [option.opts[0], str(each)]
    return shlex.join(words)
