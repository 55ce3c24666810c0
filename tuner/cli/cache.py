"""The `cudnn-tuner cache` commands, of which `list` and `show` are here."""

import os
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from tuner.cache import Cache, Entry, Summary, open_cache
from tuner.cache.store import problem_folders
from tuner.cli import options
from tuner.cli.cache_bundles import export_entries, import_entries
from tuner.cli.cache_upkeep import prune_entries, verify_entries
from tuner.cli.output import say, say_json, say_table
from tuner.errors import InputError
from tuner.graphs.describe import describe
from tuner.knob_spaces.platform import Libraries
from tuner.knob_spaces.trials import Trial
from tuner.report.records import problem_json, trial_json
from tuner.report.stages import stage_texts
from tuner.result import time_of
from tuner.settings import resolve
from tuner.text import candidate_text, counted, format_bytes, format_time, label, limits_text, noisy_mark

_ID_DIGITS = 12
_FASTEST_SHOWN = 10
_MOST_ROWS = 1000


def list_entries(
    match: Annotated[
        str, typer.Option(metavar="TEXT", help="Only entries whose name, problem or card holds this.")
    ] = "",
    limit: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help=f"Stop after N; 0 is all. Else {_MOST_ROWS}, or all with --json."
        ),
    ] = None,
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """List the cached winners. Needs no GPU."""
    store = open_cache(resolve(cache=cache))
    matching = (each for each in store.listing() if not match or _matches(each[1], match.lower()))
    listed = list(islice(matching, (_MOST_ROWS if limit is None and not json else limit) or None))
    if json:
        say_json([_summary_json(summary, path) for path, summary in listed])
        return
    groups: dict[tuple[Any, ...], list[Summary]] = {}
    for _, summary in listed:
        groups.setdefault((summary.key.platform, summary.key.limits), []).append(summary)
    for (platform, limits), summaries in groups.items():
        say(f"{platform.device.name}, {_libraries_text(platform.libraries)}; limits: {limits_text(limits)}\n")
        say_table(("problem", "id", "tuned", "speed-up", "winner"), [_row(s) for s in summaries], range(2, 4))
        say()
    if next(matching, None):
        # Problems are counted from a few folders' listings, where entries would need one for each problem.
        problems = {os.path.basename(path) for layer in store.layers for path in problem_folders(layer)}
        say(
            f"Stopped after {counted(len(listed), 'entry', 'entries')}; {store} holds "
            f"{counted(len(problems), 'problem')}. --limit 0 lists all, and --match chooses."
        )
    else:
        say(f"{counted(len(listed), 'entry', 'entries')} in {store}")


def show_entry(
    id: Annotated[str, typer.Argument(metavar="ID", help="An id from `cache list`, its start, or a name.")],
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Show one entry: its key, its winner and its search. Needs no GPU."""
    path, entry = _find(open_cache(resolve(cache=cache)), id)
    if json:
        history = [trial_json(trial) for trial in entry.trials]
        say_json(_summary_json(entry.summary, path) | {"problem": entry.key.problem, "history": history})
        return
    key = entry.key
    outcomes = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in entry.outcomes.items())
    code_bytes = sum(len(binary.code) for binary in entry.program.binaries if binary)
    for name, text in {
        "id": key.digest,
        "name": label(entry.name, key.problem, entry.count),
        "problem": describe(key.problem),
        "card": key.platform.device.name,
        "libraries": _libraries_text(key.platform.libraries),
        "limits": limits_text(key.limits),
        "alignment": format_bytes(key.alignment_bytes),
        "winner": candidate_text(entry.winner.candidate),
        "tuned": f"{format_time(entry.winner.time_us)}, {_speedup(entry.summary):.2f}x the baseline",
        "baseline": f"{format_time(entry.baseline.time_us)}, {candidate_text(entry.baseline.candidate)}",
        "workspace": format_bytes(entry.winner.workspace_bytes),
        "shared memory": format_bytes(entry.winner.shared_memory_bytes),
        "native code": "to be rebuilt at the first load" if entry.needs_rebuild else format_bytes(code_bytes),
        "trials": f"{sum(entry.outcomes.values())} in {entry.elapsed_s:.1f} s: {outcomes}",
        "created": _created(entry.summary),
        "file": path,
    }.items():
        say(f"{name:<15}{text}")
    for number, text in enumerate(stage_texts(entry.program.formulation.stages, key.problem), 1):
        say(f"{f'stage {number}':<15}{text}")
    if entry.winner.noisy:
        say(
            f"{'noisy':<15}other work was using the GPU as it was timed; `cudnn-tuner tune` measures it again"
        )
    if fastest := sorted((t for t in entry.trials if t.time_us is not None), key=time_of)[:_FASTEST_SHOWN]:
        say()
        header = ("fastest candidates of the search", "time", "workspace", "shared memory")
        say_table(header, [_trial_row(trial) for trial in fastest], range(1, 4))


def _find(store: Cache, wanted: str) -> tuple[str, Entry]:
    listed = list(store.listing(wanted.lower())) if wanted else []
    listed = listed or [(path, summary) for path, summary in store.listing() if summary.name == wanted]
    found = [(path, entry) for path, summary in listed if (entry := store.get(summary.key))]
    if not found:
        raise InputError(f"{store} has no readable entry {wanted!r}; `cudnn-tuner cache list` gives the ids")
    if len(found) > 1:
        ids = ", ".join(entry.key.digest[:_ID_DIGITS] for _, entry in found[:5]) + (
            ", ..." * (len(found) > 5)
        )
        raise InputError(f"{wanted!r} matches {len(found)} entries; give one id: {ids}")
    return found[0]


def _matches(summary: Summary, text: str) -> bool:
    key = summary.key
    return text in f"{summary.name}\n{describe(key.problem)}\n{key.platform.device.name}".lower()


def _libraries_text(libraries: Libraries) -> str:
    return f"cuDNN {libraries.cudnn}, cuBLASLt {libraries.cublaslt}, frontend {libraries.frontend}"


def _speedup(summary: Summary) -> float:
    return time_of(summary.baseline) / time_of(summary.winner)


def _created(summary: Summary) -> str:
    return datetime.fromtimestamp(summary.created_s, UTC).isoformat(timespec="seconds")


def _row(summary: Summary) -> tuple[str, ...]:
    return (
        label(summary.name, summary.key.problem) + noisy_mark(summary.winner),
        summary.key.digest[:_ID_DIGITS],
        format_time(summary.winner.time_us),
        f"{_speedup(summary):.2f}x",
        candidate_text(summary.winner.candidate, knobs=False),
    )


def _trial_row(trial: Trial) -> tuple[str, ...]:
    sizes = format_bytes(trial.workspace_bytes), format_bytes(trial.shared_memory_bytes)
    return (candidate_text(trial.candidate), format_time(trial.time_us), *sizes)


def _summary_json(summary: Summary, path: str) -> dict[str, Any]:
    key = summary.key
    return {
        "id": key.digest,
        **problem_json(summary.name, key.problem, summary.count),
        "platform": key.platform,
        "limits": asdict(key.limits),
        "alignment_bytes": key.alignment_bytes,
        "baseline_us": summary.baseline.time_us,
        "tuned_us": summary.winner.time_us,
        "speedup": _speedup(summary),
        "winner": trial_json(summary.winner),
        "baseline": trial_json(summary.baseline),
        "trials": sum(summary.outcomes.values()),
        "outcomes": summary.outcomes,
        "elapsed_s": summary.elapsed_s,
        "created": _created(summary),
        "needs_rebuild": summary.needs_rebuild,
        "path": path,
    }


commands = typer.Typer(no_args_is_help=True, help="Look at, ship and look after the cached winners.")
commands.command("list")(list_entries)
commands.command("show")(show_entry)
commands.command("export")(options.flattened(export_entries))
commands.command("import")(import_entries)
commands.command("verify")(verify_entries)
commands.command("prune")(prune_entries)
