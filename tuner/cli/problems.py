"""`cudnn-tuner problems`."""

from typing import Annotated

import typer

from tuner.cli import options
from tuner.cli.output import note, say, say_json, say_table
from tuner.graphs.describe import describe
from tuner.graphs.errors import InputError
from tuner.graphs.readers import workload_text, write_workload
from tuner.graphs.readers.writing import format_for
from tuner.graphs.workload import Item
from tuner.report.records import problem_json
from tuner.text import counted, label


def problems(
    workloads: options.Workloads,
    workload_options: options.WorkloadOptions = options.WorkloadOptions(),
    json: options.Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print the workload as a CSV table.")] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write the workload: as CSV to a .csv, else as JSON."
        ),
    ] = None,
) -> None:
    """List the distinct problems in workloads. Needs no GPU."""
    if json and csv:
        raise InputError("give --json or --csv, not both")
    format = "csv" if csv else "json" if json else output and format_for(output)
    items = workload_options.read(workloads, by_layer=format == "csv")
    if output is not None:
        write_workload(items, output, format)
        note(f"wrote {counted(len(items), 'distinct problem')} to {output}")
    elif csv:
        say(workload_text(items, "csv").removesuffix("\n"))
    elif json:
        # With the whole problem beside its summary, this list is a workload too.
        say_json([problem_json(i.name, i.problem, i.count) | {"problem": i.problem} for i in items])
    else:
        _say_items(items)


def _say_items(items: list[Item]) -> None:
    rows = [
        (label(item.name, item.problem), str(item.count), _gflop(item.problem.flops), describe(item.problem))
        for item in items
    ]
    say_table(("name", "count", "GFLOP", "problem"), rows, figures=range(1, 3))
    repeats = sum(item.count for item in items)
    flops = sum(item.count * item.problem.flops for item in items)
    say(
        f"\n{counted(len(items), 'distinct problem')}, {repeats:,} counting repeats, "
        f"{_gflop(flops)} GFLOP in all"
    )


def _gflop(flops: int) -> str:
    return f"{flops / 1e9:,.2f}" if flops >= 10**7 else f"{flops / 1e9:.2g}"
