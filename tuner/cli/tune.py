"""`cudnn-tuner tune` and `cudnn-tuner demo`."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from functools import partial
from itertools import chain
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from msgspec.structs import replace

from tuner.cache import missed_items, open_cache, stale_items
from tuner.cli import options
from tuner.cli.gpu import require_gpu, usable_gpu
from tuner.cli.output import Status, format_time, note, say, say_json
from tuner.cli.progress import ProblemProgress
from tuner.cli.results import Results, results_json, say_results
from tuner.errors import InputError, TunerError, UnavailableError
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults, Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.measure.recording import SHIPPED_RECORDING, Recording, check_writable, read_recording
from tuner.report import check_report, write_report
from tuner.result import TuneFailure, TuneResult
from tuner.search.samplers import checked_sampler
from tuner.settings import Settings, resolve

if TYPE_CHECKING:
    from tuner.fleet.fleet import Fleet

_search_option = partial(typer.Option, rich_help_panel="Search")
_fleet_option = partial(typer.Option, rich_help_panel="Many GPUs")

_Jobs = dict[Limits, list[Item]]
_Outcomes = Iterator[tuple[Platform, TuneResult | TuneFailure]]

_DEMO_BUDGET_S = 1.0
_DEMO_LAYERS = {
    "ResNet-50 3x3": "conv n=32 c=128 h=28 w=28 k=128 r=3 s=3 pad=1",
    "ResNet-50 stem": "conv n=32 c=3 h=224 w=224 k=64 r=7 s=7 stride=2 pad=3",
    "ViT-B/16 patches": "conv n=32 c=3 h=224 w=224 k=768 r=16 s=16 stride=16",
    "BERT-base MLP": "matmul m=4096 n=3072 k=768",
}


def tune(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD", help=f"{options.WORKLOAD_HELP} Optional with --replay, --missed or --stale."
        ),
    ] = None,
    budget: Annotated[
        float | None, _search_option(metavar="SECONDS", help="Mean time for each problem. Else 2.")
    ] = None,
    total_budget: Annotated[
        float | None, _search_option(metavar="SECONDS", help="Time for all the problems together.")
    ] = None,
    trials: Annotated[
        int | None, _search_option(min=1, metavar="N", help="Trials for each problem, in place of a time.")
    ] = None,
    seed: Annotated[int, _search_option(min=0, max=2**32 - 1, metavar="N", help="Seeds the search.")] = 0,
    sampler: Annotated[
        str | None,
        _search_option(metavar="NAME", help="Let one of optuna's samplers choose: tpe, random, gp or nsga2."),
    ] = None,
    force: Annotated[bool, _search_option("--force", help="Tune cached problems again.")] = False,
    exhaustive: Annotated[
        bool, _search_option("--exhaustive", help="Run through the core of the space.")
    ] = False,
    record: Annotated[Path | None, _search_option(metavar="FILE", help="Save every trial.")] = None,
    replay: Annotated[
        Path | None, _search_option(metavar="FILE", help="Search a recording: no GPU, no cache.")
    ] = None,
    missed: Annotated[
        bool,
        _search_option(
            "--missed", help="Add those that ran untuned, did not build, are noisy or were cut short."
        ),
    ] = False,
    stale: Annotated[
        bool, _search_option("--stale", help="Add those cached only for other cards or libraries.")
    ] = False,
    study_storage: Annotated[
        str | None,
        _search_option(
            metavar="URL", help="Keep and continue the studies in a database, such as sqlite:///studies.db."
        ),
    ] = None,
    devices: Annotated[
        str | None, _fleet_option(metavar="all|0,2", help="Spread the problems over these GPUs.")
    ] = None,
    ray: Annotated[
        str | None, _fleet_option(metavar="ADDRESS", help="Spread them over a Ray cluster; local starts one.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report: .html, .csv or .json.")
    ] = None,
    limit_options: options.LimitOptions = options.LimitOptions(),
    workload_options: options.WorkloadOptions = options.WorkloadOptions(),
    cache: options.CacheFolder = None,
    shared_cache: options.SharedCache = False,
    json: options.Json = False,
) -> None:
    """Search for each problem's fastest candidate, and cache it. Cached problems are skipped."""
    settings = limit_options.settings(cache, budget, total_budget)
    settings = replace(
        settings,
        budget_s=settings.budget_s if trials is None else inf,
        shared_cache=shared_cache or settings.shared_cache,
    )
    if not (workloads or replay or missed or stale):
        raise InputError("tune needs a WORKLOAD, such as resnet50, or --replay FILE")
    if record and replay:
        raise InputError(
            "--record saves what a GPU measures, so it cannot go with --replay; give one of them"
        )
    if (missed or stale) and (record or replay):
        raise InputError("--missed and --stale cannot go with --record or --replay; name a WORKLOAD instead")
    if (budget is not None) + (trials is not None) + exhaustive > 1:
        raise InputError("--budget, --trials and --exhaustive each say when to stop; give one of them")
    if sampler is not None and exhaustive:
        raise InputError("--exhaustive leaves nothing for --sampler to choose; give one of them")
    if devices is not None and ray is not None:
        raise InputError("--devices and --ray each say which GPUs to use; give one of them")
    if ray == "":
        raise InputError("--ray needs an address, such as auto or HOST:6379, or local to start a cluster")
    many = devices is not None or ray is not None
    if many and (record or study_storage):
        raise InputError("--record and --study-storage work on one GPU; leave out --devices and --ray")
    if total_budget is not None and (trials is not None or exhaustive or record or many):
        raise InputError(
            "--total-budget shares out one GPU's time, so it cannot go with --trials, --exhaustive, "
            "--record, --devices or --ray; give --budget instead"
        )
    if record:
        check_writable(record)
    if report:
        check_report(report, inputs=[*(workloads or ()), *filter(None, (record, replay))])
    items = workload_options.read(workloads) if workloads else []
    recording = read_recording(replay) if replay else None
    if recording:
        items = items or recording.items
    search: dict[str, Any] = {
        "trials": trials,
        "seed": seed,
        "sampler": checked_sampler(sampler),
        "force": force,
        "exhaustive": exhaustive,
    }
    if not many:
        platform = recording.platform if recording else require_gpu()
        jobs = _jobs(items, settings, platform, missed, stale)
        outcomes = _here(
            jobs, settings, platform, replay, record=record, study_storage=study_storage, **search
        )
        _show(_gathered(outcomes, {platform: jobs}, bool(replay)), settings, json, report)
        return
    from tuner.fleet.spreading import spread

    # Ray prints its news, such as a worker's death, on standard output.
    with redirect_stdout(sys.stderr), closing(_fleet(devices, ray, recording)) as fleet:
        work = {platform: _jobs(items, settings, platform, missed, stale) for platform in fleet.slots}
        outcomes = spread(fleet, work, settings, replaying=bool(replay), **search)
        gathered = _gathered(outcomes, work, bool(replay))
    _show(gathered, settings, json, report, as_list=True)


def demo(json: options.Json = False) -> None:
    """Tune a few real layers on the GPU, or replay a recording where there is none."""
    # A cache of its own makes every demo a real search, and keeps its short budget out of the user's plans.
    with tempfile.TemporaryDirectory(prefix="cudnn-tuner-demo-") as folder:
        try:
            platform = usable_gpu()
        except UnavailableError as error:
            note(f"{error}\nReplaying a search that was recorded on a real GPU instead.")
            recording = read_recording(SHIPPED_RECORDING)
            settings = resolve(cache=folder)
            jobs = {settings.limits: recording.items}
            outcomes = _here(jobs, settings, recording.platform, SHIPPED_RECORDING)
            _show(_gathered(outcomes, {recording.platform: jobs}, replayed=True), settings, json)
            return
        items = [
            Item(name, read_workloads([text], Defaults())[0].problem) for name, text in _DEMO_LAYERS.items()
        ]
        settings = resolve(cache=folder, budget=_DEMO_BUDGET_S)
        jobs = {settings.limits: items}
        outcomes = _here(jobs, settings, platform, None)
        _show(_gathered(outcomes, {platform: jobs}, replayed=False), settings, json)
    note("Next: cudnn-tuner tune resnet50 --batch 32")


def _fleet(devices: str | None, ray: str | None, recording: Recording | None) -> "Fleet":
    from tuner.fleet.cluster import RayFleet
    from tuner.fleet.devices import LocalFleet, read_ordinals

    if ray:
        return RayFleet(ray, recording)
    return LocalFleet(read_ordinals(devices or "", recording is not None), recording)


def _jobs(items: list[Item], settings: Settings, platform: Platform, missed: bool, stale: bool) -> _Jobs:
    jobs = {settings.limits: list(items)} if items or not (missed or stale) else {}
    store, taken = open_cache(settings), {(item.problem, settings.limits) for item in items}
    # These keep the limits that they were met with, as the limits are part of the key.
    for item, limits in chain(
        missed_items(store, platform) if missed else (), stale_items(store, platform) if stale else ()
    ):
        if (item.problem, limits) not in taken:
            taken.add((item.problem, limits))
            jobs.setdefault(limits, []).append(item)
    return jobs


def _here(
    jobs: _Jobs, settings: Settings, platform: Platform, replay: Path | None, **search: Any
) -> _Outcomes:
    from tuner.tuning.searches import tune_all

    started_s, waiting = time.perf_counter(), sum(map(len, jobs.values()))
    for limits, alike in jobs.items():
        own = replace(settings, limits=limits)
        if settings.total_budget_s is not None and len(jobs) > 1:
            left_s = max(settings.total_budget_s - (time.perf_counter() - started_s), 0.0)
            own = replace(own, total_budget_s=left_s * len(alike) / waiting)
        waiting -= len(alike)
        for result in tune_all(alike, own, replay=replay, **search):
            yield platform, result


class _Gathered(NamedTuple):
    work: dict[Platform, _Jobs]
    by_platform: dict[Platform, list[TuneResult | TuneFailure]]
    replayed: bool
    elapsed_s: float
    stopped: BaseException | None


def _gathered(outcomes: _Outcomes, work: dict[Platform, _Jobs], replayed: bool) -> _Gathered:
    """Runs the searches, with their progress shown, until they end or are stopped."""
    items = [item for jobs in work.values() for item in chain(*jobs.values())]
    started_s = time.perf_counter()
    by_platform: dict[Platform, list[TuneResult | TuneFailure]] = {platform: [] for platform in work}
    stopped: BaseException | None = None
    try:
        with ProblemProgress("Replaying" if replayed else "Tuning", items) as progress:
            for platform, result in outcomes:
                by_platform[platform].append(result)
                item = Item(result.name, result.problem, result.count)
                where = f" on {platform.device.name}" if len(work) > 1 else ""
                if isinstance(result, TuneFailure):
                    progress.finished(item, f"failed{where}: {result.error}", failed=True)
                else:
                    progress.finished(
                        item, f"{format_time(result.time_us)}, {result.speedup:.2f}x, {result.source}{where}"
                    )
    except (KeyboardInterrupt, TunerError) as error:
        stopped = error
    return _Gathered(work, by_platform, replayed, time.perf_counter() - started_s, stopped)


def _show(
    gathered: _Gathered, settings: Settings, json: bool, report: Path | None = None, as_list: bool = False
) -> None:
    """Times add up only on one kind of GPU, so each kind has a table, or an object, of its own."""
    work, by_platform, replayed, elapsed_s, stopped = gathered
    asked = {platform: list(chain(*jobs.values())) for platform, jobs in work.items()}
    finished = list(chain(*by_platform.values()))
    if finished or not stopped:
        tables = []
        for platform, jobs in work.items():
            places = {item: place for place, item in enumerate(asked[platform])}
            rows = sorted(by_platform[platform], key=lambda r: places[Item(r.name, r.problem, r.count)])
            limits = next(iter(jobs)) if len(jobs) == 1 else settings.limits
            tables.append(Results(rows, len(asked[platform]), platform, limits, replayed, elapsed_s))
        try:
            if json:
                say_json(list(map(results_json, tables)) if as_list else results_json(tables[0]))
            else:
                for place, table in enumerate(tables):
                    if place:
                        say()
                    say_results(table)
        finally:  # the report does not depend on anyone reading standard output
            if report and finished:
                write_report(
                    chain(*(t.finished for t in tables)), report, None if replayed else open_cache(settings)
                )
                note(f"Wrote {report}")
    if isinstance(stopped, KeyboardInterrupt):
        kept = "" if replayed else " Finished problems are cached, and the next run skips them."
        note(f"Interrupted after {len(finished)} of {sum(map(len, asked.values()))}.{kept}")
        raise typer.Exit(Status.INTERRUPTED)
    if stopped:
        raise stopped
    if any(isinstance(result, TuneFailure) for result in finished):
        raise typer.Exit(Status.FAILED)
