"""Compare the samplers on the held-out half of the recorded layers. Needs no GPU.

    python -m bench.search.quality [--seeds 5] [--output FILE.json] [METHOD ...]

The GPU's times are replayed. The host's time is real, and counts against the budget.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean
from typing import NamedTuple
from unittest.mock import patch

import optuna

from bench.search.composed import Composed, ComposedRunner
from bench.search.modelled import modelled_knobs
from bench.search.priors import left_out
from tuner.graphs.workload import Item
from tuner.knob_spaces.trials import Candidate
from tuner.measure.recording import Recording, read_recording
from tuner.search import policy
from tuner.search.budget import Budget
from tuner.search.likely import forecast
from tuner.search.priors import Priors
from tuner.search.samplers import NAMES, sampler_for
from tuner.search.search import search
from tuner.search.trial_log import TrialLog

LAYERS = Path(__file__).parent / "layers.json.gz"
METHODS = (
    "default, with priors",
    "default",
    "default, knobs by tpe",
    "default, knobs by gp",
    *NAMES,
    "enqueued only",
)
BUDGETS = {"0.5 s": Budget(0.5), "2 s": Budget(2.0), "10 s": Budget(10.0), "100 trials": Budget(trials=100)}


class Run(NamedTuple):
    ratio: float  # the winner's time over the best that the recording offers
    trials: int
    elapsed_s: float
    host_s: float


def half(recording: Recording, held_out: bool) -> list[Composed]:
    """Like problems go to different halves, by a rule that does not look at their times."""
    ordered = sorted(
        recording.problems, key=lambda p: (p.item.problem.op, len(p.formulations), p.item.problem.key)
    )
    return [Composed(each) for each in ordered[held_out::2]]


def compile_ahead(
    runner: ComposedRunner, recording: Recording, layer: Composed, priors: Priors | None
) -> tuple[Candidate, ...]:
    """The runner's next search finds its likely compiles done. Gives the candidates that it begins with."""
    log = TrialLog(ComposedRunner(recording, [layer]), layer.recorded.item.problem, layer.recorded.limits)
    found = forecast(log, (), priors)
    runner.prepared = [(part.stage, part.config) for part in found.compiles]
    return found.prepared(lambda *_: True)


def runs(
    recording: Recording,
    problems: Sequence[Composed],
    budget: Budget,
    seed: int,
    sampler: str | None = None,
    host_time: bool = False,
    priors: Callable[[Item], Priors | None] = lambda item: None,
    ahead: bool = False,
) -> Iterator[Run]:
    """As one process would tune them, so a search inherits the compiles that the last left running.

    With `ahead`, each finds its likely compiles done, as it does when the compilers have had a head start.
    """
    runner = ComposedRunner(recording, problems, host_time)
    for each in Random(seed).sample(problems, len(problems)):
        problem, limits, known = each.recorded.item.problem, each.recorded.limits, priors(each.recorded.item)
        prepared = compile_ahead(runner, recording, each, known) if ahead else ()
        start_s = time.process_time()
        log = TrialLog(runner, problem, limits)
        drawing = sampler_for(sampler, seed)
        winner = search(log, budget, seed, sampler=drawing, priors=known, prepared=prepared).winner
        yield Run(winner.time_us / each.optimum_us, log.runs, log.elapsed_s, time.process_time() - start_s)


def summary(done: Sequence[Run]) -> dict[str, float]:
    figures = {
        "percent_above_best": 100 * (geometric_mean(each.ratio for each in done) - 1),
        "percent_of_runs_within_3_percent": 100 * fmean(each.ratio <= 1.03 for each in done),
        "trials": fmean(each.trials for each in done),
        "seconds": fmean(each.elapsed_s for each in done),
        "host_ms_per_trial": 1e3 * sum(each.host_s for each in done) / sum(each.trials for each in done),
    }
    return {name: round(value, 2) for name, value in figures.items()}


def measured(
    recording: Recording, problems: Sequence[Composed], method: str, budget: Budget, seeds: int
) -> dict[str, float]:
    sampler, changed = method if method in NAMES else None, nullcontext()
    if method == "enqueued only":
        sampler, changed = "random", patch.object(policy, "FRUITLESS_DRAWS", 0)
    elif "knobs by" in method:
        changed = modelled_knobs(method.split()[-1])
    layers = [*map(Composed, recording.problems)] if method == "default, with priors" else None
    priors = left_out(recording.platform, layers) if layers else lambda item: None
    with changed:
        return summary(
            [
                run
                for seed in range(seeds)
                for run in runs(recording, problems, budget, seed, sampler, host_time=True, priors=priors)
            ]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("methods", nargs="*", metavar="METHOD", help="; ".join(METHODS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--budgets", nargs="+", choices=BUDGETS, default=["0.5 s", "2 s"])
    parser.add_argument("--development", action="store_true", help="use the other half")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - set(METHODS):
        parser.error(f"no method {min(unknown)!r}; choose from {METHODS}")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    recording = read_recording(LAYERS)
    problems = half(recording, held_out=not arguments.development)
    results = {
        "source": "replayed",
        "recorded_on": f"{recording.platform.device.name}, cuDNN {recording.platform.libraries.cudnn}",
        "half": "development" if arguments.development else "held out",
        "problems": [each.recorded.item.name for each in problems],
        "seeds": arguments.seeds,
    }
    for method in arguments.methods or METHODS:
        results[method] = {
            name: measured(recording, problems, method, BUDGETS[name], arguments.seeds)
            for name in arguments.budgets
        }
        print(f"REPLAYED {method}: {results[method]}", flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
