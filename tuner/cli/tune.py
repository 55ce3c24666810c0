"""`cudnn-tuner tune` and `cudnn-tuner demo`."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from graphs.readers import read_workloads
from graphs.workload import Defaults, Item
from knob_spaces.platform import Platform
from tuner.cli import options
from tuner.cli.gpu import require_gpu, usable_gpu
from tuner.cli.output import Status, format_time, note, say_json
from tuner.cli.progress import ProblemProgress
from tuner.cli.results import Results, results_json, say_results
from tuner.errors import InputError, TunerError, UnavailableError
from tuner.measure.recording import SHIPPED_RECORDING, check_writable, read_recording
from tuner.result import TuneFailure, TuneResult
from tuner.settings import Settings, resolve

_SEARCH = "Search"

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
        typer.Argument(metavar="WORKLOAD", help=f"{options.WORKLOAD_HELP} Optional with --replay."),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Time for each problem. Else 2.", rich_help_panel=_SEARCH),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Trials for each problem, in place of a time.", rich_help_panel=_SEARCH
        ),
    ] = None,
    seed: Annotated[
        int,
        typer.Option(min=0, max=2**32 - 1, metavar="N", help="Seeds the search.", rich_help_panel=_SEARCH),
    ] = 0,
    force: Annotated[
        bool, typer.Option("--force", help="Tune cached problems again.", rich_help_panel=_SEARCH)
    ] = False,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Run through the core of the space.", rich_help_panel=_SEARCH)
    ] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save every trial.", rich_help_panel=_SEARCH)
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Search a recording: no GPU, no cache.", rich_help_panel=_SEARCH),
    ] = None,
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
    """Search for each problem's fastest candidate, and cache it. Cached problems are skipped."""
    settings = options.read_settings(
        cache, max_workspace, max_shared_memory, deterministic, allow_tf32, budget
    )
    defaults = Defaults(dtype, layout, batch, direction)
    if not workloads and not replay:
        raise InputError("tune needs a WORKLOAD, such as resnet50, or --replay FILE")
    if record and replay:
        raise InputError(
            "--record saves what a GPU measures, so it cannot go with --replay; give one of them"
        )
    if (budget is not None) + (trials is not None) + exhaustive > 1:
        raise InputError("--budget, --trials and --exhaustive each say when to stop; give one of them")
    if record:
        check_writable(record)
    items = read_workloads(workloads, defaults) if workloads else []
    if replay:
        recording = read_recording(replay)
        items, platform = items or list(recording.items), recording.platform
    else:
        platform = require_gpu()
    search = {"trials": trials, "seed": seed, "force": force, "exhaustive": exhaustive, "record": record}
    _tune_and_show(items, settings, platform, json, replay, **search)


def demo(json: options.Json = False) -> None:
    """Tune a few real layers on the GPU, or replay a recording where there is none."""
    # A cache of its own makes every demo a real search, and keeps its short budget out of the user's plans.
    with tempfile.TemporaryDirectory(prefix="cudnn-tuner-demo-") as folder:
        try:
            platform = usable_gpu()
        except UnavailableError as error:
            note(f"{error}\nReplaying a search that was recorded on a real GPU instead.")
            recording = read_recording(SHIPPED_RECORDING)
            _tune_and_show(
                recording.items, resolve(cache=folder), recording.platform, json, SHIPPED_RECORDING
            )
            return
        items = [
            Item(name, read_workloads([text], Defaults())[0].problem) for name, text in _DEMO_LAYERS.items()
        ]
        _tune_and_show(items, resolve(cache=folder, budget=_DEMO_BUDGET_S), platform, json, None)
    note("Next: cudnn-tuner tune resnet50 --batch 32")


def _tune_and_show(
    items: Sequence[Item],
    settings: Settings,
    platform: Platform,
    json: bool,
    replay: Path | None,
    **search: Any,
) -> None:
    from tuner.tuning import tune_all

    started_s = time.perf_counter()
    finished: list[TuneResult | TuneFailure] = []
    stopped: BaseException | None = None
    try:
        with ProblemProgress("Replaying" if replay else "Tuning", items) as progress:
            for result in tune_all(items, settings, replay=replay, **search):
                finished.append(result)
                item = Item(result.name, result.problem, result.count)
                if isinstance(result, TuneFailure):
                    progress.finished(item, f"failed: {result.error}", failed=True)
                else:
                    progress.finished(
                        item, f"{format_time(result.time_us)}, {result.speedup:.2f}x, {result.source}"
                    )
    except (KeyboardInterrupt, TunerError) as error:
        stopped = error
    if finished or not stopped:
        elapsed_s = time.perf_counter() - started_s
        results = Results(finished, len(items), platform, settings.limits, replay is not None, elapsed_s)
        if json:
            say_json(results_json(results))
        else:
            say_results(results)
    if isinstance(stopped, KeyboardInterrupt):
        kept = "" if replay else " Finished problems are cached, and the next run skips them."
        note(f"Interrupted after {len(finished)} of {len(items)}.{kept}")
        raise typer.Exit(Status.INTERRUPTED)
    if stopped:
        raise stopped
    if any(isinstance(result, TuneFailure) for result in finished):
        raise typer.Exit(Status.FAILED)
