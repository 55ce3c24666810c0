"""Our plans against knobs alone, the heuristic, PyTorch and the floor. docs/performance.md has the method.

python -m bench.layers.compare run WORKLOAD... --direction all --slice 1/3 --output part1.json
python -m bench.layers.compare merge part*.json --output all.json
"""

import argparse
import json
import sys
import time
from math import inf
from pathlib import Path
from typing import Any

import msgspec

from bench.layers import problems
from bench.layers.other_release import OtherRelease
from bench.layers.summary import HEADER, OURS, Row, line, plot, summary
from tuner.cache import Key
from tuner.cache.vetting import inaccuracy
from tuner.errors import InputError, TunerError
from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.settings import Settings, resolve


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    import torch

    from bench.layers.measure import Bench
    from tuner.providers.platform import live_platform

    deadline_s = time.perf_counter() + arguments.limit
    items = problems.chosen(arguments)
    settings = resolve(budget=arguments.budget, allow_tf32=arguments.allow_tf32)
    conditions = {
        "platform": live_platform(0),
        "pytorch": str(torch.__version__),
        "budget_s": settings.budget_s,
    }
    results = {"conditions": msgspec.to_builtins(conditions), "rows": []}
    bench = Bench(settings.limits.allow_tf32, arguments.max_autotune)
    other = arguments.against and OtherRelease(
        arguments.against, settings.budget_s, settings.limits.allow_tf32
    )
    print(HEADER)
    for number, (workload, item) in enumerate(items):
        if time.perf_counter() > deadline_s:
            print(f"The limit has passed, with {len(items) - number} of {len(items)} problems left.")
            break
        row, start_s = problems.row_of(workload, item), time.perf_counter()
        try:
            row |= _measured(bench, item, settings, other, arguments.only_tuned)
            row["wall_s"] = round(time.perf_counter() - start_s, 2)
        except (TunerError, torch.OutOfMemoryError) as error:
            row["failure"] = str(error)
        print(line(row), flush=True)
        results["rows"].append(row)
        _write(results, arguments.output)  # so that a run which is cut short keeps what it measured
    if other:
        other.close()
    return results


def _measured(
    bench: Any, item: Item, settings: Settings, other: OtherRelease | None, only_tuned: bool
) -> Row:
    from bench.layers.searching import tune_for_comparison
    from tuner.measure.gpu_runner import shared_runner

    result, programs = tune_for_comparison(item, settings)
    if only_tuned:
        programs = {"tuned": programs["tuned"]}
    if other:
        theirs = other.tune(Key(item.problem, result.platform, result.limits))
        programs["other_release"] = theirs.program
    # Slices may run side by side on one GPU: they take turns on it.
    with shared_runner(0) as runner, runner.turns.take():
        measured = bench.measure(item.problem, programs)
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


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    running, merging = commands.add_parser("run"), commands.add_parser("merge")
    problems.add_arguments(running)
    running.add_argument("--budget", type=float, metavar="SECONDS")
    running.add_argument("--against", type=Path, metavar="CHECKOUT", help="time its winners too")
    running.add_argument("--only-tuned", action="store_true", help="leave out knobs only and the heuristic")
    running.add_argument("--max-autotune", action="store_true", help="time torch.compile's best kernels too")
    running.add_argument("--limit", type=float, default=inf, metavar="SECONDS", help="then start no more")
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
    faults = (row[name]["fault"] for row in rows for name in OURS if name in row)
    return int(any("failure" in row for row in rows) or any(faults))


if __name__ == "__main__":
    sys.exit(main())
