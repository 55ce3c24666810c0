"""`cudnn-tuner run`. Nothing here may import the search."""

import shlex
from typing import Any

import typer
from msgspec import Struct
from msgspec.structs import asdict

from graphs.workload import Item
from knob_spaces.platform import Platform
from knob_spaces.trials import Trial
from tuner.backend.platform import current_ordinal
from tuner.cache import Cache, Key
from tuner.cli import options
from tuner.cli.gpu import require_gpu
from tuner.cli.output import Status, format_time, note, say, say_json, say_table
from tuner.cli.progress import ProblemProgress
from tuner.cli.views import candidate_text, label, platform_text, problem_json, trial_json
from tuner.errors import TunerError, UnavailableError
from tuner.settings import Settings


class _Run(Struct, frozen=True):
    item: Item
    status: str  # "ran", "missing" or "failed"
    winner: Trial | None = None
    time_us: float | None = None
    error: str | None = None

    @property
    def tflops(self) -> float | None:
        return self.item.problem.flops / self.time_us / 1e6 if self.time_us else None


def run(
    context: typer.Context,
    workloads: options.Workloads,
    max_workspace: options.MaxWorkspace = None,
    max_shared_memory: options.MaxSharedMemory = None,
    deterministic: options.Deterministic = False,
    allow_tf32: options.AllowTf32 = False,
    dtype: options.Dtype = "float16",
    layout: options.Layout = "nhwc",
    batch: options.Batch = None,
    direction: options.Direction = "fprop",
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Run and time cached plans on random data. Never searches. Give the limits that tune was given."""
    settings = options.read_settings(cache, max_workspace, max_shared_memory, deterministic, allow_tf32)
    items = options.read_items(workloads, dtype, layout, batch, direction)
    platform = require_gpu()
    runs = []
    with ProblemProgress("Running", items) as progress:
        for item in items:
            runs.append(each := _run(item, platform, settings))
            progress.finished(item, each.error or format_time(each.time_us), failed=each.status == "failed")
    total_us = sum(each.item.count * each.time_us for each in runs if each.time_us)
    counts = {status: sum(each.status == status for each in runs) for status in ("ran", "missing", "failed")}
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
        note(
            f"error: {settings.cache} has no plan for {counts['missing']} of {len(runs)} problems on this "
            f"card with these libraries and limits. To tune them:\n  {_tune_command(context)}"
        )
    if counts["ran"] < len(runs):
        raise typer.Exit(Status.FAILED)


def _run(item: Item, platform: Platform, settings: Settings) -> _Run:
    entry = Cache(settings.cache).get(Key(item.problem, platform, settings.limits))
    if entry is None:
        return _Run(item, "missing", error="not in the cache")
    from tuner.runtime.timing import time_entry

    try:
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
    return (name, *times, f"{each.tflops:.1f}", candidate_text(each.winner.candidate, knobs=False))


def _run_json(each: _Run) -> dict[str, Any]:
    fields = problem_json(each.item.name, each.item.problem, each.item.count) | {"status": each.status}
    if each.winner is None or each.error:
        return fields | {"error": each.error}
    return fields | {"time_us": each.time_us, "tflops": each.tflops, "winner": trial_json(each.winner)}


def _tune_command(context: typer.Context) -> str:
    """`tune` takes every option that `run` does."""
    words = ["cudnn-tuner", "tune", *context.params["workloads"]]
    for option in context.command.params:
        value = context.params.get(option.name or "")
        if option.name not in ("workloads", "json") and value not in (None, option.default):
            words += [option.opts[0]] if value is True else [option.opts[0], str(value)]
    return shlex.join(words)
