"""The measurements of `bench.models.torch_models`: which sides each compares, and how they take turns."""

import argparse
import json
import random
import tempfile
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median, quantiles

from bench.models.torch_models_sides import Trainer, trainers

ROUNDS = 31  # many and short, as the host's speed drifts within seconds
HOST_ROUNDS = 93  # for steps that wait for the host, whose times scatter by a tenth
STEPS = 3
SETTLING_STEPS = 512  # past the first replays, and the check that they keep serving
FIRST_STEPS = 3
DETAILS = ("layers", "kernels", "host_calls")  # which are stored and not printed


def write(options: argparse.Namespace, **line: object) -> None:
    if options.output:
        with options.output.open("a") as file:
            print(json.dumps(line), file=file)
    print(json.dumps({key: line[key] for key in line if key not in DETAILS}), flush=True)


def in_turns(
    timers: Mapping[str, Callable[[], float]], count: int = ROUNDS
) -> tuple[list[dict[str, float]], dict[str, float]]:
    """Each round's times, and each side's median. The sides take turns, so drifting clocks favour none."""
    orders = [random.sample(list(timers), len(timers)) for _ in range(count)]
    rounds = [{side: timers[side]() for side in order} for order in orders]
    return rounds, {side: median(each[side] for each in rounds) for side in timers}


def compared(timers, count=ROUNDS):
    rounds, medians_ms = in_turns(timers, count)
    times = {f"{side}_ms": each for side, each in medians_ms.items()}
    quartiles = {
        side: quantiles(each["baseline"] / each[side] for each in rounds)
        for side in timers
        if side != "baseline"
    }
    return times | {"speedup": times["baseline_ms"] / times["tuned_ms"], "quartiles_of_speedups": quartiles}


def training(name, options):
    if options.prepare:
        return prepare_training(name, options)
    rivals = ("tuned", "baseline")
    sides = (*rivals, "tuned_beside_a_thread", "tuned_beside_a_thread_with_replays", "baseline_again")
    with trainers(name, sides, options) as asks:
        ask = dict(zip(sides, asks, strict=True))
        timers = {side: partial(ask[side], "time_ms", STEPS) for side in sides}

        def with_graphs():
            for side in rivals:
                ask[side]("capture")
            return compared({side: timers[side] for side in rivals})

        result = {"first_step": {side: ask[side]("first_step") for side in sides}}
        for side in sides:
            ask[side](
                "time_ms", SETTLING_STEPS if side == "tuned" or side.endswith("with_replays") else STEPS
            )
        result |= {"eager": compared(timers, HOST_ROUNDS), "cuda_graphs": attempt(with_graphs)}
        result |= attempt(lambda: ask["tuned"]("layers"))
        result["runs_beside_a_thread"] = attempt(lambda: ask["tuned_beside_a_thread"]("layers")["runs"])
        if options.profile:
            result["kernels"] = attempt(lambda: {side: ask[side]("kernels") for side in rivals})
            result["host_calls"] = attempt(lambda: {side: ask[side]("host_calls") for side in sides[:3]})
    return result


def prepare_training(name, options):
    """Tune one shard of the step's problems. The first timed run compares them with PyTorch."""
    import tuner.torch
    from tuner.graphs.readers import read_workloads
    from tuner.graphs.workload import Defaults
    from tuner.result import TuneFailure
    from tuner.settings import resolve
    from tuner.tuning.searches import tune_all

    trainer = Trainer(name, "tuned", options)
    tuner.torch.optimize(trainer.model)
    with tempfile.TemporaryDirectory() as folder:
        with tuner.torch.record(f"{folder}/step.json"):
            trainer.step()
        items = read_workloads([f"{folder}/step.json"], Defaults())
    shard, shards = map(int, options.shard.split("/"))
    results = list(tune_all(items[shard - 1 :: shards], resolve(budget=options.budget)))
    return {"problems": len(results), "failed": [r.name for r in results if isinstance(r, TuneFailure)]}


def first_step(name, options):
    if options.prepare:
        return prepare_training(name, options)
    from tuner.settings import current

    sides = ["tuned", "baseline", "tuned_with_benchmark", "baseline_without_benchmark"]
    with trainers(name, ["tuned", *sides * FIRST_STEPS], options) as (fill_the_cache, *asks):
        fill_the_cache("first_step")
        before = set(current().cache.rglob("*"))
        taken = [ask("first_step")["seconds"] for ask in asks]
        # A cache that gained a file was not warm, and the time includes tuning or comparing.
        warm = set(current().cache.rglob("*")) == before
    samples = {side: taken[n :: len(sides)] for n, side in enumerate(sides)}
    seconds = {f"{side}_s": median(each) for side, each in samples.items()}
    speedup = seconds["baseline_s"] / seconds["tuned_s"]
    return seconds | {"speedup": speedup, "cache_was_warm": warm, "samples_s": samples}


def attempt(work):
    try:
        return work()
    except Exception as error:
        traceback.print_exc(limit=-12)
        return {"error": f"{type(error).__name__}: {error}"[:1000]}
