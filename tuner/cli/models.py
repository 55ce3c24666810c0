"""`cudnn-tuner build`, and `run` of what it wrote."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from math import inf, isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from tuner.cli import options
from tuner.cli.gpu import require_gpu
from tuner.cli.output import Status, note, say, say_json, say_table
from tuner.errors import InputError, UnavailableError
from tuner.graphs.batches import bucket_sizes
from tuner.graphs.builder import Graph
from tuner.graphs.dtypes import FLOAT_DTYPES, dtype_choices
from tuner.graphs.importer import import_file
from tuner.graphs.model.schedule import schedule
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Defaults
from tuner.text import counted, format_time

if TYPE_CHECKING:
    from tuner.model.model import Model

_TIMED_RUNS = 50


def build(
    file: Annotated[Path, typer.Argument(help="An ONNX model.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Else the same name with .model.")
    ] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="N|LEAST:MOST", help="The batch size, or a range.")
    ] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option("--dim", metavar="NAME=VALUE", help="A symbolic size. May be repeated."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help=f"Compute in {dtype_choices(FLOAT_DTYPES)}. Else as the file does.")
    ] = None,
    bucket: Annotated[
        list[int] | None, typer.Option(metavar="N", help="A batch size to tune. Else the powers of two.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only say whether it is supported. Needs no GPU.")
    ] = False,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative difference from onnxruntime that is allowed.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Mean time for each problem.")
    ] = None,
    total_budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Time for all the problems together.")
    ] = None,
    limit_options: options.LimitOptions = options.LimitOptions(),
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Tune an ONNX model, check it against onnxruntime, and save it for `run` and Model.load."""
    from tuner.model.model import Model
    from tuner.model.onnx_check import tolerance as default_tolerance
    from tuner.model.samples import sample_inputs

    settings = limit_options.settings(cache, budget, total_budget)
    target = output or file.parent / f"{file.stem}.model"
    if not check:
        _check_writable(target, file)
    imported = import_file(file, Defaults(dims=tuple(dim or ())).dim_sizes, _batch(batch), dtype)
    graph = imported.graph
    buckets = bucket_sizes(graph.batch_sizes, bucket)
    if check:
        schedules = [schedule(graph.with_batch(size)) for size in buckets] or [schedule(graph)]
        problems = Counter(t.work for each in schedules for t in each.tasks if isinstance(t.work, AnyProblem))
        result = _ports(graph) | {"problems": len(problems), "notes": [*imported.notes, *schedules[-1].notes]}
        verdict = f"{file} is supported, and has {counted(len(problems), 'problem')} to tune"
        return _report(result, json, verdict)
    require_gpu()
    given = limit_options.given() | {"cache": cache, "budget": budget, "total_budget": total_budget}
    with Model._from_imported(imported, buckets=bucket, **given) as model:
        inputs = sample_inputs(graph)
        limit = default_tolerance(graph, settings.limits.allow_tf32) if tolerance is None else tolerance
        differences = _differences(model, file, inputs)
        wrong = [name for name, each in differences.items() if each.relative > limit]
        if not wrong:
            model.save(target)
        result = _ports(graph) | {"notes": model.summary().notes, "latencies": _latencies(model, inputs)}
    rows = {
        name: {k: v if isfinite(v) else None for k, v in d._asdict().items()}
        for name, d in differences.items()
    }
    result |= {
        "differences": rows,
        "tolerance": limit if limit < inf else None,
        "saved": None if wrong else str(target),
    }
    _report(result, json, "" if wrong else f"Saved {target}")
    if wrong:
        worst = max(differences[name].relative for name in wrong)
        note(
            f"error: THE RESULT IS WRONG, and {target} was not written: {', '.join(wrong)} differs from "
            f"onnxruntime's by {worst:.2g}, and {limit:.2g} is allowed. If the model needs more bits, try "
            "another --dtype; to save it anyway, give --tolerance inf"
        )
        raise typer.Exit(Status.FAILED)


def run_model(path: Path, batch: int | None, settings: dict[str, Any], json: bool) -> None:
    from tuner.model.file import read_model
    from tuner.model.model import Model
    from tuner.model.samples import sample_inputs

    graph = Graph.from_json(read_model(path).graph)
    sizes = graph.batch_sizes
    if batch is not None and batch not in (sizes or ()):
        way_out = (
            f"give one from {sizes[0]} to {sizes[-1]}" if sizes else "its shapes are fixed, so leave it out"
        )
        raise InputError(f"{path} does not take --batch {batch}; {way_out}")
    require_gpu()
    with Model.load(path, on_miss="error", **settings) as model:
        latencies = _latencies(model, sample_inputs(graph), batch)
        _report(_ports(graph) | {"notes": model.summary().notes, "latencies": latencies}, json)


def _batch(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r" *([0-9]{1,9}) *(?:[:-] *([0-9]{1,9}) *)?", text)):
        raise InputError(f"--batch {text!r} must be a size or a range, as in --batch 8 or --batch 1:32")
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


def _check_writable(target: Path, source: Path) -> None:
    """Before any time is spent on a model that could not be kept."""
    if target.is_dir() or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"{target} cannot be written; give -o a file in a folder that is writable")
    if target.exists() and source.exists() and target.samefile(source):
        raise InputError(f"{target} is the ONNX file itself; give -o another name")


def _first(model: "Model", inputs: Mapping[str, np.ndarray], batch: int | None) -> dict[str, np.ndarray]:
    return {name: x[:batch] if name in model._ports.batched else x for name, x in inputs.items()}


def _differences(model: "Model", file: Path, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Each output's worst over the buckets, as each of those has plans of its own."""
    from tuner.model.onnx_check import difference, reference_outputs

    runs = [dict(model.run(_first(model, inputs, batch))) for batch in model.buckets or [None]]
    try:
        expected = dict(zip(model.output_names, reference_outputs(file, inputs), strict=True))
    except UnavailableError as error:
        note(f"warning: THE RESULT WAS NOT CHECKED, as {error}")
        for name in (name for name, y in runs[-1].items() if not np.isfinite(y.astype(np.float32)).all()):
            note(f"warning: {name} has NaNs or infinities for a sample input")
        return {}
    return {
        name: max(
            difference(run[name], y if run is runs[-1] or not y.ndim else y[: len(run[name])]) for run in runs
        )
        for name, y in expected.items()
    }


def _latencies(
    model: "Model", inputs: Mapping[str, np.ndarray], batch: int | None = None
) -> list[dict[str, Any]]:
    """From a call to its outputs, with the arrays on the GPU and the model replayed as a CUDA graph."""
    found = []
    for size in [batch] if batch else model.buckets or [None]:
        arrays = {name: _on_gpu(x) for name, x in _first(model, inputs, size).items()}
        timing = model.benchmark(arrays, _TIMED_RUNS, graph_mode=True)
        found.append({"batch": size, "median_us": timing.median_us, "p99_us": timing.p99_us})
    return found


def _on_gpu(array: np.ndarray) -> Any:
    from tuner.cuda.streams import import_cupy

    return import_cupy().asarray(array)


def _ports(graph: Graph) -> dict[str, Any]:
    sizes, batched = graph.batch_sizes, graph._batched_names()
    inputs = graph._run_inputs()
    return {"batch": sizes and [sizes[0], sizes[-1]]} | {
        side: {
            name: {"shape": t.shape, "dtype": t.dtype, "batched": name in batched}
            for name, t in tensors.items()
        }
        for side, tensors in (("inputs", inputs), ("outputs", graph.output_tensors))
    }


def _report(result: dict[str, Any], json: bool, last_line: str = "") -> None:
    if json:
        return say_json(result)
    for side in ("input", "output"):
        for name, port in result[f"{side}s"].items():
            sizes = list(map(str, port["shape"]))
            if port["batched"]:
                least, largest = result["batch"]
                sizes[0] = f"{port['shape'][0] // largest * least}:{sizes[0]}"
            say(f"{side.capitalize()} {name}: {port['dtype']} [{', '.join(sizes)}]")
    for text in result["notes"]:
        say(f"Note: {text}")
    for name, each in result.get("differences", {}).items():
        relative, largest = (inf if each[key] is None else each[key] for key in ("relative", "largest"))
        say(f"Difference from onnxruntime in {name}: {relative:.2g} relative, and at most {largest:.2g}")
    if "latencies" in result:
        rows = [
            (str(row["batch"] or "fixed"), format_time(row["median_us"]), format_time(row["p99_us"]))
            for row in result["latencies"]
        ]
        say()
        say_table(("batch", "median latency", "99th percentile"), rows, range(1, 3))
    if last_line:
        say(last_line)
