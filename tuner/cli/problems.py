"""`cudnn-tuner problems`."""

from graphs.describe import describe
from tuner.cli import options
from tuner.cli.output import counted, say, say_json, say_table
from tuner.cli.views import label, problem_json
from tuner.cli.workloads import Dim, Format, read_items


def problems(
    workloads: options.Workloads,
    dtype: options.Dtype = "float16",
    layout: options.Layout = "nhwc",
    batch: options.Batch = None,
    direction: options.Direction = "fprop",
    format: Format = None,
    dim: Dim = None,
    json: options.Json = False,
) -> None:
    """List the distinct problems in workloads. Needs no GPU."""
    items = read_items(workloads, dtype, layout, batch, direction, format, dim)
    if json:
        say_json([problem_json(item.name, item.problem, item.count) for item in items])
        return
    rows = [
        (label(item.name, item.problem), str(item.count), _gflop(item.problem.flops), describe(item.problem))
        for item in items
    ]
    say_table(("name", "count", "GFLOP", "problem"), rows, figures=range(1, 3))
    repeats = sum(item.count for item in items)
    flops = sum(item.count * item.problem.flops for item in items)
    say(
        f"\n{counted(len(items), 'distinct problem')}, {repeats:,} with repeats, {_gflop(flops)} GFLOP in all"
    )


def _gflop(flops: int) -> str:
    return f"{flops / 1e9:,.2f}" if flops >= 10**7 else f"{flops / 1e9:.2g}"
