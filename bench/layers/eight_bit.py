"""INT8 3x3 layers against our own float16 plans, and FP8 matmuls against `torch._scaled_mm`.

python -m bench.layers.eight_bit int8 --output int8.json
python -m bench.layers.eight_bit fp8 --scale row+channel --accumulation precise,fast --output fp8.json
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import product
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import msgspec

from bench.layers import problems
from bench.layers.summary import Row
from tuner.errors import TunerError
from tuner.graphs.networks import network_items
from tuner.graphs.precisions import retyped, scale_kinds
from tuner.graphs.problem import Problem
from tuner.graphs.workload import Defaults, Item, merged
from tuner.settings import resolve

# The geometric mean and the least speed-up that are aimed at.
TARGETS = {"int8": (1.7, 0.0), "fp8": (1.08, 0.98)}


class Case(NamedTuple):
    group: str  # its rows are summed up together
    item: Item
    rival: Item | None = None  # a problem of ours, or else PyTorch is the rival
    fast_accumulation: bool = False


def int8_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    """The int8 layer also scales each channel and requantises. The float16 one has no epilogue."""
    narrow, wide = (
        network_items("resnet50", Defaults(each, batch=arguments.batch)) for each in ("i8", "f16")
    )
    for item, rival in zip(narrow, wide, strict=True):
        if isinstance(layer := item.problem, Problem) and layer.w.shape[2:] == (3, 3):
            yield Case("int8", item, rival)


def fp8_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    linear = network_items("llama3-8b", Defaults())
    layers = merged(each for item in linear for each in problems.at_tokens(item, arguments.tokens))
    for scale, accumulation, item in product(arguments.scale, arguments.accumulation, layers):
        assert isinstance(item.problem, Problem)
        problem = retyped(item.problem, ["float8_e4m3fn"], "bfloat16", scale_kinds("--scale", scale))
        yield Case(f"fp8 {scale} {accumulation}", Item(item.name, problem), None, accumulation == "fast")


def measured(bench: Any, case: Case, budget_s: float | None) -> Row:
    """Both sides are checked, and timed as a search times: with cold weights where a model has them so."""
    from bench.layers.searching import tune_for_comparison
    from tuner.measure.gpu_runner import shared_runner

    settings = resolve(budget=budget_s, fast_accumulation=case.fast_accumulation)
    tuned = [(item, *tune_for_comparison(item, settings)) for item in filter(None, (case.item, case.rival))]
    with shared_runner(0) as runner, runner.turns.take():
        times = [
            bench.measure(item.problem, {"tuned": programs["tuned"]}, not case.rival, case.fast_accumulation)
            for item, _, programs in tuned
        ]
    ours, rival = times[0]["tuned"], times[-1]["tuned" if case.rival else "pytorch"]
    field = "cold_weights_us" if "cold_weights_us" in ours.keys() & rival.keys() else "time_us"
    winners = [str(result.winner.candidate) for _, result, _ in tuned]
    return {"ours": ours, "rival": rival, "speedup": rival[field] / ours[field], "winners": winners}


def line(row: Row) -> str:
    if "failure" in row:
        return f"{row['problem']}: FAILED: {row['failure']}"
    faults = "".join(f" {side} WRONG: {fault}" for side in ("ours", "rival") if (fault := row[side]["fault"]))
    times = f"{row['ours']['time_us']:9.1f} against {row['rival']['time_us']:9.1f} us warm"
    return f"{row['speedup']:5.2f}x {times}  {row['problem']}  {row['winners'][0]}{faults}"


def summary(rows: Sequence[Row]) -> str:
    lines = []
    for group in dict.fromkeys(row["workload"] for row in rows):
        own = [row for row in rows if row["workload"] == group]
        speedups = [row["speedup"] for row in own if "failure" not in row and not row["ours"]["fault"]]
        text = f"{group}: {len(speedups)} of {len(own)} right"
        if speedups:
            mean, (wanted, least) = geometric_mean(speedups), TARGETS[group.split()[0]]
            met = mean >= wanted and min(speedups) >= least and len(speedups) == len(own)
            text += f", {mean:.3f}x (worst {min(speedups):.3f}x); "
            text += f"target {wanted}x {'met' if met else 'missed'}"
        lines.append(text)
    return "\n".join(lines)


def parsed(words: Sequence[str] | None = None) -> argparse.Namespace:
    def some_of(*known: str) -> Any:
        def chosen(text: str) -> list[str]:
            if not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"{text!r} is not one or more of {','.join(known)}")
            return text.split(",")

        return chosen

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    int8, fp8 = commands.add_parser("int8"), commands.add_parser("fp8")
    int8.add_argument("--batch", type=problems.count, default=128)
    fp8.add_argument("--tokens", type=problems.counts, default="16,128,1024,4096", metavar="N,N")
    fp8.add_argument("--scale", type=some_of("tensor+tensor", "row+channel"), default="tensor+tensor")
    fp8.add_argument("--accumulation", type=some_of("precise", "fast"), default="precise")
    for command, cases in ((int8, int8_cases), (fp8, fp8_cases)):
        command.add_argument("--budget", type=float, metavar="SECONDS")
        command.add_argument("--limit", type=float, default=inf, metavar="SECONDS", help="then start no more")
        command.add_argument("--output", type=Path, required=True)
        command.set_defaults(cases=cases)
    return parser.parse_args(words)


def main() -> int:
    arguments, rows = parsed(), list[Row]()
    import torch

    from bench.layers.measure import Bench
    from tuner.providers.platform import live_platform

    cases, deadline_s = list(arguments.cases(arguments)), time.perf_counter() + arguments.limit
    bench, budget_s = Bench(allow_tf32=False), resolve(budget=arguments.budget).budget_s
    conditions = {"platform": live_platform(0), "pytorch": str(torch.__version__), "budget_s": budget_s}
    for case in cases:
        if time.perf_counter() > deadline_s:
            print(f"The limit has passed, with {len(cases) - len(rows)} of {len(cases)} problems left.")
            break
        row = problems.row_of(case.group, case.item)
        try:
            row |= measured(bench, case, budget_s)
        except (TunerError, RuntimeError) as error:
            row["failure"] = str(error)
        print(line(row), flush=True)
        rows.append(row)
        arguments.output.write_text(json.dumps(msgspec.to_builtins({"conditions": conditions, "rows": rows})))
    print(summary(rows))
    return int(any("failure" in row or row["ours"]["fault"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
