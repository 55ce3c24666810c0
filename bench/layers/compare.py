"""Our plans against knobs alone, the heuristic, PyTorch and the floor. docs/performance.md has the method.

python -m bench.layers.compare run WORKLOAD... --direction all --slice 1/3 --output part1.json
python -m bench.layers.compare merge part*.json --output all.json
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from bench.layers.other_release import OtherRelease
from bench.layers.summary import HEADER, RIVALS, Row, line, plot, summary
from tuner.cache import Key
from tuner.cache.vetting import inaccuracy
from tuner.errors import InputError, TunerError
from tuner.graphs.describe import describe
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults, Item
from tuner.knob_spaces.floor import floor_us
from tuner.settings import Settings, resolve


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    import torch

    from bench.layers.measure import Bench
    from tuner.providers.platform import live_platform

    defaults = Defaults(arguments.dtype, arguments.layout, arguments.batch, arguments.direction)
    items = [
        (Path(source).stem if "=" not in source else "others", item)
        for source in arguments.workloads
        for item in read_workloads([source], defaults)
    ]
    settings = resolve(budget=arguments.budget, allow_tf32=arguments.allow_tf32)
    conditions = {
        "platform": live_platform(0),
        "pytorch": str(torch.__version__),
        "budget_s": settings.budget_s,
    }
    results = {"conditions": msgspec.to_builtins(conditions), "rows": []}
    bench = Bench(settings.limits.allow_tf32)
    other = arguments.against and OtherRelease(
        arguments.against, settings.budget_s, settings.limits.allow_tf32
    )
    print(HEADER)
    for workload, item in items[arguments.slice]:
        row = {
            "workload": workload,
            "name": item.name,
            "problem": describe(item.problem),
            "key": item.problem.key[:16],
        }
        try:
            row |= _measured(bench, item, settings, other)
        except TunerError as error:
            row["failure"] = str(error)
        print(line(row), flush=True)
        results["rows"].append(row)
        _write(results, arguments.output)  # so that a run which is cut short keeps what it measured
    if other:
        other.close()
    return results


def _measured(bench: Any, item: Item, settings: Settings, other: OtherRelease | None) -> Row:
    from bench.layers.searching import tune_for_comparison
    from tuner.measure.gpu_runner import shared_runner

    result, programs = tune_for_comparison(item, settings)
    if other:
        theirs = other.tune(Key(item.problem, result.platform, result.limits))
        programs["other_release"] = theirs.program
    # Slices may run side by side on one GPU: they take turns on it.
    with shared_runner(0) as runner, runner.turns.take():
        measured = bench.measure(item.problem, programs, result.baseline.time_us)
    if other:
        measured["other_release"] |= {
            "formulation": theirs.winner.candidate.formulation,
            "search_s": round(theirs.elapsed_s, 2),
            "inaccuracy": inaccuracy(theirs) or "",
        }
    return measured | {
        "floor_us": round(floor_us(item.problem, result.platform.device, settings.limits.allow_tf32), 3),
        "formulation": result.winner.candidate.formulation,
        "engines": [config.engine for config in result.winner.candidate.configs],
        "search_s": round(result.elapsed_s, 2),
    }


def merge(arguments: argparse.Namespace) -> dict[str, Any]:
    parts = [json.loads(path.read_text()) for path in arguments.parts]
    for path, part in zip(arguments.parts, parts, strict=True):
        if part["conditions"] != parts[0]["conditions"]:
            raise InputError(f"{path} is from another card, library or budget than {arguments.parts[0]}")
    rows = {(row["workload"], row["key"]): row for part in parts for row in part["rows"]}
    return {"conditions": parts[0]["conditions"], "rows": list(rows.values())}


def _write(results: dict[str, Any], path: Path) -> None:
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in results["rows"])
    path.write_text(f'{{"conditions": {json.dumps(results["conditions"])},\n"rows": [\n{rows}\n]}}\n')


def _slice(text: str) -> slice:
    number, _, count = text.partition("/")
    if not (number.isdigit() and count.isdigit() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N")
    return slice(int(number) - 1, None, int(count))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    running, merging = commands.add_parser("run"), commands.add_parser("merge")
    running.add_argument("workloads", nargs="+", metavar="WORKLOAD")
    running.add_argument("--dtype", default="float16")
    running.add_argument("--layout", default="nhwc")
    running.add_argument("--batch", type=int)
    running.add_argument("--direction", default="fprop")
    running.add_argument("--budget", type=float, metavar="SECONDS")
    running.add_argument("--allow-tf32", action="store_true")
    running.add_argument("--against", type=Path, metavar="CHECKOUT", help="time its winners too")
    running.add_argument(
        "--slice", type=_slice, default="1/1", metavar="I/N", help="every Nth problem, from the Ith"
    )
    merging.add_argument(
        "parts", nargs="+", type=Path, metavar="JSON", help="a later row replaces an earlier one"
    )
    for command, action in ((running, run), (merging, merge)):
        command.add_argument("--output", type=Path, required=True, help="the JSON; the plot goes beside it")
        command.set_defaults(action=action)
    arguments = parser.parse_args()
    try:
        results = arguments.action(arguments)
    except (TunerError, OSError) as error:
        parser.error(str(error))
    rows = results["rows"]
    _write(results, arguments.output)
    print(summary(rows))
    if any("failure" not in row for row in rows):
        plot(rows, results["conditions"]["platform"]["device"]["name"], arguments.output.with_suffix(".png"))
    ours = [name for name in ("tuned", *RIVALS) if name != "pytorch"]
    return int(any("failure" in row or any(row[name]["fault"] for name in ours) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
