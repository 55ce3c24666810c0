"""Whole models through `torch.compile`: our backend against the fastest of Inductor's modes, in one process.

The rivals are reduce-overhead, the same with freezing, and max-autotune. We use freezing where they do.
Errors are relative distances from the same weights in float32, without TF32. A line of JSON is printed
and appended to the output for each side once it has compiled, and for each model once its sides have taken
turns. With `--jobs`, so many models compile side by side and take turns on the GPU, a whole search at a time.
They are timed once all have compiled.

    python -m bench.models.compiled --output compiled.jsonl
    python -m bench.models.compiled --model resnet50 convnext_tiny --no-cuda-graphs
    python -m bench.models.compiled --model vae_decoder --side max-autotune   # only fills Inductor's cache
"""

import argparse
import copy
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median, quantiles

import torch
from torch._inductor import config, list_mode_options

import tuner.torch
from bench.models.cases import CASES, build
from bench.models.exclusive import Exclusive
from bench.models.torch_models_parts import ROUNDS, attempt
from bench.models.torch_models_sides import kernels, layers, time_ms

# The backend, the mode, and whether it freezes. Ours come early, as a limit cuts off the last.
SIDES = {
    "reduce-overhead": ("inductor", "reduce-overhead", False),
    "tuned": ("cudnn_tuner", "reduce-overhead", False),
    "freezing": ("inductor", "reduce-overhead", True),
    "tuned-freezing": ("cudnn_tuner", "reduce-overhead", True),
    "max-autotune": ("inductor", "max-autotune", False),
}
SAMPLE_MS = 20


class Step:
    """One run of a model of its own, which gives the output and leaves any gradients in the model."""

    def __init__(self, model, x, case, **compile_arguments):
        self.model, self.x, self.case = copy.deepcopy(model), x, case
        self.call = torch.compile(self.model, **compile_arguments) if compile_arguments else self.model
        # At a rate of 0 every side keeps the same weights, and the update takes its usual time.
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0, momentum=0.9)

    def __call__(self):
        torch.compiler.cudagraph_mark_step_begin()
        if not self.case.trains:
            with torch.no_grad():
                return self.call(self.x)
        self.optimizer.zero_grad()
        with torch.autocast(self.x.device.type, self.case.dtype, self.case.dtype != torch.float32):
            y = self.call(self.x)
            loss = torch.nn.functional.cross_entropy(y, torch.zeros_like(y[:, 0], dtype=torch.long))
        loss.backward()
        self.optimizer.step()
        return y.detach()

    def results(self):
        found = {"output": self().to(torch.float32, copy=True)}
        if self.case.trains:
            found["gradient"] = torch.cat([each.grad.flatten() for each in self.model.parameters()])
        return found


def in_float32(model, x, case):
    step = Step(model, x.float() if x.is_floating_point() else x, case._replace(dtype=torch.float32))
    step.model.float()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return step.results()


def prepared(side, model, x, case, expected, options, gpu):
    backend, mode, freezes = SIDES[side]
    patches = list_mode_options(mode) | {"freezing": freezes, "triton.cudagraphs": options.cuda_graphs}
    began_s = time.perf_counter()
    with config.patch(freezing=freezes):  # Dynamo reads only the global setting
        with gpu.held():
            step = Step(model, x, case, backend=backend, options=patches, dynamic=False)
        with gpu.while_compiling(first_run_compiles=mode == "max-autotune"):
            step()
        first_call_s = time.perf_counter() - began_s
        with gpu.held():
            time_ms(step, 8)
            errors = {
                f"{name}_error": ((got - expected[name]).norm() / expected[name].norm()).item()
                for name, got in step.results().items()
            }
            found = {"first_call_s": first_call_s, "alone_ms": time_ms(step, 10), **errors}
    if backend == "cudnn_tuner":
        found |= {"graphs": list(map(str, tuner.torch.summary(step.model).graphs)), **layers(step.model)}
    return {"step": step, **found}


def compared(sides):
    """The sides take turns, so that drifting clocks favour none."""
    repeats = max(2, int(SAMPLE_MS / min(each["alone_ms"] for each in sides.values())))
    orders = (random.sample(list(sides), len(sides)) for _ in range(ROUNDS))
    rounds = [{side: time_ms(sides[side]["step"], repeats) for side in order} for order in orders]
    times_ms = {side: median(each[side] for each in rounds) for side in sides}
    ours, rival = (
        min((side for side in sides if SIDES[side][0] == backend), key=times_ms.get, default=None)
        for backend in ("cudnn_tuner", "inductor")
    )
    if not (ours and rival):
        return {"ms": times_ms}
    errors = {name: [sides[side][name] for side in (ours, rival)] for name in sides[ours] if "_error" in name}
    speedups = {
        "speedup": times_ms[rival] / times_ms[ours],
        "quartiles_of_speedups": quantiles(each[rival] / each[ours] for each in rounds),
    }
    return {"ms": times_ms, "ours": ours, "rival": rival, **speedups, **errors}


def write(options, **line):
    if options.output:
        with options.output.open("a") as file:
            print(json.dumps(line), file=file)
    print(json.dumps({key: line[key] for key in line if key not in ("layers", "kernels")}), flush=True)


def measure(name, options, lock, results):
    if options.budget:
        tuner.configure(budget=options.budget)
    if options.device.startswith("cuda"):
        from triton import knobs

        # Or Inductor's workers take another, and max-autotune compiles each candidate again, one at a time.
        os.environ.setdefault("TRITON_PTXAS_PATH", knobs.nvidia.ptxas.path)
    torch.backends.cudnn.benchmark = True
    case, sides, gpu = CASES[name], {}, Exclusive(lock)
    model, x = build(case, options.device, options.tiny)
    with gpu.held():
        expected = in_float32(model, x, case)
    for side in options.side:
        if case.trains and SIDES[side][2]:
            continue
        found = attempt(lambda side=side: prepared(side, model, x, case, expected, options, gpu))
        write(options, model=name, side=side, **{key: found[key] for key in found if key != "step"})
        if "step" in found:
            sides[side] = found
    if sides:
        missing = [
            side for side in options.side if side not in sides and not (case.trains and SIDES[side][2])
        ]
        gpu.wait_for_a_quiet_host()
        with gpu.held():
            result = compared(sides)
            if options.profile:  # last, as the profiler slows every later launch
                result["kernels"] = attempt(lambda: {side: kernels(sides[side]["step"]) for side in sides})
        write(options, model=name, failed_sides=missing, **result)
        results.put((result.get("speedup"), not missing))


def in_a_process(name, options, lock):
    """The model's speed-up, if any, and whether all its sides ran."""
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=measure, args=(name, options, lock, results := context.SimpleQueue()))
    process.start()
    process.join(options.limit)
    process.kill()
    return (None, False) if results.empty() else results.get()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--side", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--limit", type=float, help="seconds after which a model's process is ended")
    parser.add_argument(
        "--budget", type=float, help="seconds for each problem, in place of the default total"
    )
    parser.add_argument("--jobs", type=int, default=1, help="models that compile at a time")
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="add each side's longest kernels")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that the code runs")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    device = (
        torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else options.device
    )
    settings = {name: getattr(options, name) for name in ("side", "budget", "jobs", "cuda_graphs", "tiny")}
    write(options, device=device, torch=str(torch.__version__), **settings)
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as jobs:
        for first in range(0, len(options.model), options.jobs):
            names = options.model[first : first + options.jobs]
            outcomes += jobs.map(lambda name: in_a_process(name, options, Path(folder, "gpu.lock")), names)
    speedups = {name: speedup for name, (speedup, _) in zip(options.model, outcomes, strict=True) if speedup}
    failed = [name for name, (_, complete) in zip(options.model, outcomes, strict=True) if not complete]
    convolutional = [speedups[name] for name in speedups if CASES[name].convolutional]
    mean = geometric_mean(convolutional) if convolutional else None
    write(options, speedups=speedups, convolutional_geometric_mean=mean, unfinished=failed)
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
