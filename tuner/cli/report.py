"""`cudnn-tuner report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tuner.cache import open_cache
from tuner.cli import options
from tuner.cli.output import Status, note, say
from tuner.errors import CacheMissError
from tuner.graphs.workload import Item
from tuner.measure.recording import read_recording
from tuner.report import check_report
from tuner.report.files import write_sections
from tuner.report.sections import Section, sections_of_cache, sections_of_results
from tuner.settings import Settings, resolve
from tuner.text import counted, label, limits_text, platform_text

_MISSING_NAMED = 10


def report(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(metavar="WORKLOAD", help=f"{options.WORKLOAD_HELP} Else every cached problem."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Ends in .html, .csv or .json.")
    ] = Path("report.html"),
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Search a recording, in place of reading the cache.")
    ] = None,
    workload_options: options.WorkloadOptions = options.WorkloadOptions(),
    cache: options.CacheFolder = None,
) -> None:
    """Write the cached results as an HTML page, a CSV table or JSON. Needs no GPU."""
    check_report(output, inputs=[*(workloads or ()), *([replay] if replay else ())])
    settings = resolve(cache=cache)
    items = workload_options.read(workloads) if workloads else None
    sections = _replayed(replay, items, settings) if replay else _cached(items, settings)
    write_sections(sections, output)
    for section in sections:
        _say_section(section)
    say(f"Wrote {output}")
    held = {each.result.problem for section in sections for each in section.tuned}
    if missing := [item for section in sections[:1] for item in section.missing if item.problem not in held]:
        note(f"error: {settings.cache} lacks {counted(len(missing), 'problem')}: {_listed(missing)}")
    if missing or any(section.failed for section in sections):
        raise typer.Exit(Status.FAILED)


def _cached(items: Sequence[Item] | None, settings: Settings) -> list[Section]:
    if sections := sections_of_cache(open_cache(settings), items):
        return sections
    if items is None:
        raise CacheMissError(
            f"{settings.cache} has no entries; run `cudnn-tuner tune` first, or give --cache"
        )
    raise CacheMissError(
        f"{settings.cache} has no entry for {_listed(items)}; tune the workload first, or give the "
        "--batch, --dtype, --layout and --direction that it was tuned with"
    )


def _replayed(replay: Path, items: Sequence[Item] | None, settings: Settings) -> list[Section]:
    from tuner.tuning.searches import tune_all

    results = tune_all(read_recording(replay).items if items is None else items, settings, replay=replay)
    return sections_of_results(results, None)


def _say_section(section: Section) -> None:
    if conditions := section.conditions:
        source = "REPLAYED from a recording on " * conditions.replayed + platform_text(conditions.platform)
        problems = counted(len(section.tuned), "problem")
        missing = f" ({len(section.missing):,} missing)" if section.missing else ""
        say(f"{source}; limits: {limits_text(conditions.limits)}; {problems}{missing}: {section.totals}")
    for failure in section.failed:
        note(f"error: {label(failure.name, failure.problem)}: {failure.error}")


def _listed(items: Sequence[Item]) -> str:
    names = ", ".join(label(item.name, item.problem) for item in items[:_MISSING_NAMED])
    return names + (f" and {len(items) - _MISSING_NAMED:,} more" if len(items) > _MISSING_NAMED else "")
