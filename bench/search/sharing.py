"""Compare a pooled total budget with equal shares, on models drawn from the recorded layers. Needs no GPU.

    python -m bench.search.sharing [--models 6] [--per-problem 0.25 0.5 1] [--output FILE.json]

All times are replayed. A model is a random half of the layers, each with a random count.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean

from msgspec.structs import replace

from bench.search.composed import Composed, ComposedRunner
from bench.search.quality import LAYERS
from tuner.graphs.workload import Item
from tuner.measure.recording import Recording, read_recording
from tuner.search.budget import Budget
from tuner.search.request import Request, run_search
from tuner.settings import resolve
from tuner.tuning.workloads import in_order, pool_for

COUNTS = (1, 1, 1, 2, 3, 4, 6, 12)
METHODS = ("first choice", "equal shares", "equal shares of what is left", "pooled")


def tuned(
    recording: Recording, layers: list[Composed], seed: int, per_problem_s: float, method: str
) -> tuple[float, float]:
    """The model's time over the best that the recording offers, and the seconds spent over the total."""
    random = Random(seed)
    drawn = random.sample(layers, len(layers) // 2)
    model = {replace(each.recorded.item, count=random.choice(COUNTS)): each for each in drawn}
    runner, total_s = ComposedRunner(recording, drawn), per_problem_s * len(model)
    items: list[Item] = list(model)
    settings = resolve(total_budget=total_s)
    pool, time_us = pool_for(items, settings, recording.platform, runner.now_s), 0.0
    for done, item in enumerate(in_order(items, pool, settings) if method == "pooled" else items):
        seconds = {"first choice": 0.0, "equal shares": per_problem_s}.get(
            method, (total_s - runner.now_s()) / (len(items) - done)
        )
        allot_s = partial(pool.allot_s, item) if method == "pooled" else None
        request = Request(model[item].recorded.limits, Budget(max(seconds, 1e-3)), seed, allot_s=allot_s)
        result = run_search(runner, item, request, "replayed")
        pool.settle(item, result.elapsed_s)
        time_us += item.count * result.time_us
    return time_us / sum(i.count * each.optimum_us for i, each in model.items()), runner.now_s() / total_s


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--models", type=int, default=6)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--per-problem", type=float, nargs="+", default=[0.25, 0.5, 1.0], metavar="SECONDS")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    recording = read_recording(LAYERS)
    layers = list(map(Composed, recording.problems))
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.models)
    results: dict[str, object] = {"source": "replayed", "seeds": list(seeds), "problems": len(layers) // 2}
    for per_problem_s in arguments.per_problem:
        for method in METHODS:
            ratios, spent = zip(
                *(tuned(recording, layers, s, per_problem_s, method) for s in seeds), strict=True
            )
            results[name := f"{per_problem_s} s a problem, {method}"] = {
                "percent_above_best": round(100 * (geometric_mean(ratios) - 1), 1),
                "mean_share_of_total_spent": round(fmean(spent), 2),
                "most_share_of_total_spent": round(max(spent), 2),
            }
            print(f"REPLAYED {name}: {results[name]}", flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
