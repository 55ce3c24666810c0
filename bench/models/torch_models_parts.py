"""The measurements of `bench.models.torch_models`: which sides each compares, and how they take turns."""

import random
import tempfile
import traceback
from functools import partial
from statistics import median, quantiles

from bench.models.torch_models_sides import Trainer, build, kernels, layers, time_ms, trainers

ROUNDS = 31  # many and short, as the host's speed drifts within seconds
STEPS = 3
SETTLING_STEPS = 512  # past the first replays, and the check that they keep serving
SETTLING_RUNS = 64  # past the first replays of a compiled model
FIRST_STEPS = 3


def compared(timers):
    """The sides take turns, so that drifting clocks favour neither."""
    orders = [random.sample(list(timers), len(timers)) for _ in range(ROUNDS)]
    rounds = [{side: timers[side]() for side in order} for order in orders]
    times = {f"{side}_ms": median(each[side] for each in rounds) for side in timers}
    quartiles = {
        side: quantiles(each["baseline"] / each[side] for each in rounds)
        for side in timers
        if side != "baseline"
    }
    return times | {"speedup": times["baseline_ms"] / times["tuned_ms"], "quartiles_of_speedups": quartiles}


def compiled_sides(options):
    sides = [options.side] if options.prepare and options.side else ["baseline", "tuned"]
    return {side: "cudnn_tuner" if side == "tuned" else "inductor" for side in sides}


def inference(name, options, mode="reduce-overhead"):
    import torch

    import tuner.torch

    tuner.configure(budget=options.budget)
    torch.compiler.reset()
    torch.backends.cudnn.benchmark = True
    model, x = (each.to(getattr(torch, options.dtype)) for each in build(name, options))
    model.eval()
    sides = {side: {"backend": backend, "mode": mode} for side, backend in compiled_sides(options).items()}
    if mode is None and "tuned" in sides:  # not last, as the summary is that of the last to compile
        forced = {"backend": "cudnn_tuner", "options": {"ignore_host_time": True}}
        sides = {"tuned_ignoring_host_time": forced, **sides}
    works, errors, runs = {}, {}, {}
    with torch.no_grad():
        for side, arguments in sides.items():
            works[side] = partial(torch.compile(model, **arguments), x)
            works[side]()
            if side == "tuned_ignoring_host_time":
                runs["runs_ignoring_host_time"] = layers(model)["runs"]
        if options.prepare:
            return {}
        expected = model(x).float()
        for side, work in works.items():
            time_ms(work, SETTLING_RUNS)
            errors[side] = ((work().float() - expected).norm() / expected.norm()).item()
        result = compared({side: lambda work=work: time_ms(work, 20) for side, work in works.items()})
        result |= {"error_against_eager": errors, **runs, **layers(model)}
        if options.profile:
            result["kernels"] = attempt(lambda: {side: kernels(work) for side, work in works.items()})
    return result


def training(name, options):
    if options.prepare:
        return prepare_training(name, options)
    rivals = ("tuned", "baseline")
    sides = (*rivals, "tuned_without_replays", "tuned_beside_a_thread", "baseline_again")
    with trainers(name, sides, options) as asks:
        ask = dict(zip(sides, asks, strict=True))
        timers = {side: partial(ask[side], "time_ms", STEPS) for side in sides}

        def with_graphs():
            for side in rivals:
                ask[side]("capture")
            return compared({side: timers[side] for side in rivals})

        result = {"first_step": {side: ask[side]("first_step") for side in sides}}
        for side in sides:
            ask[side]("time_ms", SETTLING_STEPS if side in ("tuned", "tuned_beside_a_thread") else STEPS)
        result |= {"eager": compared(timers), "cuda_graphs": attempt(with_graphs)}
        result |= attempt(lambda: ask["tuned"]("layers"))
        if options.profile:
            result["kernels"] = attempt(lambda: {side: ask[side]("kernels") for side in rivals})
    return result


def compiled_training(name, options):
    """Both backends leave PyTorch's search on, so they can share a process."""
    import torch

    import tuner

    tuner.configure(budget=options.budget)
    torch.compiler.reset()
    sides, result = {}, {"first_step": {}}
    for side, backend in compiled_sides(options).items():
        sides[side] = trainer = Trainer(name, "baseline", options)
        trainer.model = torch.compile(trainer.model, backend=backend, mode="reduce-overhead")
        result["first_step"][side] = trainer.first_step()
    if options.prepare:
        return {}
    for trainer in sides.values():
        trainer.time_ms(STEPS)
    timers = {side: partial(trainer.time_ms, 10) for side, trainer in sides.items()}
    return result | compared(timers) | sides["tuned"].layers()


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
    for _ in range(2):
        before = set(current().cache.rglob("*"))
        with trainers(name, sides * FIRST_STEPS, options) as asks:
            taken = [ask("first_step")["seconds"] for ask in asks]
        # A cache that gained a file was not warm, and the time includes tuning or comparing.
        if warm := set(current().cache.rglob("*")) == before:
            break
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
