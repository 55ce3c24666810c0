"""Compare the search with random search and with the heuristic list alone, on a recording. Needs no GPU.

    python bench/search_quality.py [--recording FILE] [--seeds 20] [--output FILE.json]

Every time is replayed, not measured here. A plot is written beside the JSON.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from math import ceil, inf
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean, median
from typing import Any, NamedTuple

from tuner.graphs.describe import describe
from tuner.knob_spaces.ladders import configs_of
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.measure.recording import SHIPPED_RECORDING, RecordedProblem, Recording, read_recording
from tuner.measure.replay import ReplayRunner
from tuner.search.budget import Budget
from tuner.search.ledger import Ledger
from tuner.search.search import search

TOLERANCE = 1.01
TRIAL_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2)
SECONDS = (0.25, 0.5, 1.0, 2.0)
TARGET_SHARE = 0.1

Method = Callable[[Ledger, Budget, int], None]


class Run(NamedTuple):
    ratio: float  # the best time found, over the recorded optimum
    trials: int
    cpu_s: float


def ours(ledger: Ledger, budget: Budget, seed: int) -> None:
    search(ledger, budget, seed)


def heuristic_list(ledger: Ledger, budget: Budget, seed: int) -> None:
    space = ledger.spaces(ledger.as_given)[0]
    _walk(ledger, budget, (Candidate(ledger.as_given, (c,)) for c in space.heuristics + space.fallbacks))


def random_search(ledger: Ledger, budget: Budget, seed: int) -> None:
    """The heuristics' first choice, then the recorded space in a uniformly random order."""
    space = ledger.spaces(ledger.as_given)[0]
    configs = list(dict.fromkeys(chain(space.heuristics, *map(configs_of, space.engines))))
    order = chain(space.heuristics[:1], Random(seed).sample(configs, len(configs)))
    _walk(ledger, budget, (Candidate(ledger.as_given, (config,)) for config in order))


METHODS: dict[str, Method] = {"search": ours, "random": random_search, "heuristic list": heuristic_list}


def _walk(ledger: Ledger, budget: Budget, candidates: Iterable[Candidate]) -> None:
    """Run them in order, compiling in the background on as many slots as the search has."""
    runner, admitted = ledger.runner, filter(ledger.admit, candidates)
    compiling: list[Candidate] = []
    while not ledger.runs or (ledger.runs < budget.trials and ledger.elapsed_s < budget.seconds):
        if ready := runner.ready(compiling):
            compiling.remove(ready[0])
            ledger.run(ready[0])
        elif len(compiling) < runner.compile_slots and (candidate := next(admitted, None)):
            compiling.append(candidate)
        elif compiling:
            runner.ready(compiling, 0.01)
        else:
            return


def _best_us(trials: Iterable[Trial]) -> float:
    return min((trial.time_us for trial in trials if trial.time_us), default=inf)


def run(recording: Recording, recorded: RecordedProblem, method: Method, budget: Budget, seed: int) -> Run:
    ledger = Ledger(ReplayRunner(recording), recorded.item.problem, recorded.limits)
    start_s = time.process_time()
    method(ledger, budget, seed)
    cpu_s = time.process_time() - start_s
    return Run(_best_us(ledger.trials.values()) / _best_us(recorded.trials), ledger.runs, cpu_s)


def summary(runs: Sequence[Run]) -> dict[str, float]:
    ratios = [each.ratio for each in runs]
    figures = {
        "within_1_percent": fmean(ratio <= TOLERANCE for ratio in ratios),
        "geometric_mean": geometric_mean(ratios),
        "median": median(ratios),
        "worst": max(ratios),
        "trials": fmean(each.trials for each in runs),
        "cpu_ms_per_trial": 1e3 * sum(each.cpu_s for each in runs) / sum(each.trials for each in runs),
    }
    return {name: round(value, 4) for name, value in figures.items()}


def noise(recorded: RecordedProblem) -> float:
    """The median relative change of the finalists' times between the search and the final rounds."""
    first_us = {trial.candidate: trial.time_us for trial in recorded.trials}
    pairs = ((final.time_us, first_us[final.candidate]) for final in recorded.finals)
    return round(median(abs(again / first - 1) for again, first in pairs if again and first), 4)


def compare(recording: Recording, seeds: Sequence[int]) -> dict[str, Any]:
    problems = [recorded for recorded in recording.problems if recorded.exhaustive]
    if not problems:
        raise SystemExit("the recording holds no optimum; make one with tune --exhaustive --record FILE")

    def point(budgets: Sequence[Budget]) -> dict[str, Any]:
        figures = {}
        for name, method in METHODS.items():
            pairs = zip(problems, budgets, strict=True)
            runs = [[run(recording, each, method, budget, seed) for seed in seeds] for each, budget in pairs]
            figures[name] = {"all": summary(list(chain(*runs))), "problems": [summary(each) for each in runs]}
        return figures

    return {
        "source": "replayed",
        "recorded_on": f"{recording.platform.device.name}, cuDNN {recording.platform.libraries.cudnn}",
        "seeds": list(seeds),
        "problems": [
            {
                "problem": describe(each.item.problem),
                "trials": len(each.trials),
                "optimum_us": (optimum_us := _best_us(each.trials)),
                "within_1_percent": sum((t.time_us or inf) <= optimum_us * TOLERANCE for t in each.trials),
                "noise": noise(each),
            }
            for each in problems
        ],
        "by_share_of_trials": {
            str(share): point([Budget(trials=ceil(len(each.trials) * share)) for each in problems])
            for share in TRIAL_SHARES
        },
        "by_seconds": {str(seconds): point([Budget(seconds)] * len(problems)) for seconds in SECONDS},
    }


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    figure.suptitle(
        f"REPLAYED from a recording on {results['recorded_on']}: "
        f"{len(results['problems'])} problems, {len(results['seeds'])} seeds"
    )
    axes = figure.subplots(2, 2, sharex="col", sharey="row")
    costs = (
        ("by_share_of_trials", 100, "trials, % of those recorded"),
        ("by_seconds", 1, "recorded seconds"),
    )
    for (above, share), (key, scale, label) in zip(axes.T, costs, strict=True):
        xs = [float(cost) * scale for cost in results[key]]
        for name, marker in zip(METHODS, "os^", strict=True):
            points = [point[name]["all"] for point in results[key].values()]
            above.plot(xs, [100 * (p["geometric_mean"] - 1) for p in points], marker=marker, label=name)
            share.plot(xs, [100 * p["within_1_percent"] for p in points], marker=marker)
        above.axhline(100 * (TOLERANCE - 1), color="grey", linestyle=":", label="1% above the optimum")
        share.set_xscale("log")
        share.set_xticks(xs, [f"{x:g}" for x in xs])
        share.minorticks_off()
        share.set(xlabel=label, ylim=(-3, 103))
        for each in (above, share):
            each.grid(alpha=0.3)
    axes[0, 0].set(ylabel="% above the optimum (geometric mean)", ylim=(0, None))
    axes[1, 0].set(ylabel="% of runs within 1% of the optimum")
    axes[0, 0].legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--recording", type=Path, default=SHIPPED_RECORDING)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent / "results" / "search_quality.json"
    )
    arguments = parser.parse_args()
    results = compare(read_recording(arguments.recording), range(arguments.seeds))
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    plot(results, arguments.output.with_suffix(".png"))
    print(f"REPLAYED from a recording on {results['recorded_on']}, with a tenth of its trials:")
    for name, figures in results["by_share_of_trials"][str(TARGET_SHARE)].items():
        above, within = figures["all"]["geometric_mean"] - 1, figures["all"]["within_1_percent"]
        print(f"  {name:15} {above:6.1%} above the optimum; {within:4.0%} of runs within 1%")


if __name__ == "__main__":
    main()
