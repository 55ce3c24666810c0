"""Whole models through `torch.compile`: our backend against the fastest of Inductor's modes, in one process.

The rivals are reduce-overhead, the same with freezing, and max-autotune. We use freezing where they do.
Errors are relative distances from the same weights in float32, without TF32. A line of JSON is printed
and appended to the output for each side once it has compiled, and for each model once its sides have taken
turns.

With `--jobs`, all the models stay on the GPU. So many compile at once and take turns there, a whole search at
a time, and none is timed while another compiles. max-autotune, which can take ten minutes, comes last and is
no job: its workers get the cores that are left. Name the models that compile the longest first.

    python -m bench.models.compiled --output compiled.jsonl
    python -m bench.models.compiled --model resnet50 convnext_tiny --no-cuda-graphs
    python -m bench.models.compiled --model vae_decoder --side max-autotune   # only fills Inductor's cache
"""

import argparse
import copy
import os
import tempfile
import threading
import time
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, quantiles
from typing import Any

import torch
from torch._inductor import config, list_mode_options

import tuner.torch
from bench.models.cases import CASES, build
from bench.models.exclusive import Exclusive
from bench.models.processes import Remote, ask_all, for_all, groups, remotes
from bench.models.torch_models_parts import attempt, in_turns, write
from bench.models.torch_models_sides import host_calls, kernels, layers, time_ms

# The backend, the mode, and whether it freezes.
SIDES = {
    "reduce-overhead": ("inductor", "reduce-overhead", False),
    "tuned": ("cudnn_tuner", "reduce-overhead", False),
    "freezing": ("inductor", "reduce-overhead", True),
    "tuned-freezing": ("cudnn_tuner", "reduce-overhead", True),
    "max-autotune": ("inductor", "max-autotune", False),
}
SLOW_SIDE = "max-autotune"
SAMPLE_MS = 20
LEAST_STEPS = 8  # in a sample, whose first step overlaps with no other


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
        with gpu.while_compiling(first_run_compiles=side == SLOW_SIDE):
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
    repeats = max(LEAST_STEPS, int(SAMPLE_MS / min(each["alone_ms"] for each in sides.values())))
    rounds, times_ms = in_turns({side: partial(time_ms, sides[side]["step"], repeats) for side in sides})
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


class Contest:
    """One model's sides, in a process of their own."""

    def __init__(self, name: str, options: argparse.Namespace, lock: Path) -> None:
        if options.budget:
            tuner.configure(budget=options.budget)
        if options.device.startswith("cuda"):
            from triton import knobs

            # Or Inductor's workers take another, and max-autotune compiles each candidate again, one by one.
            os.environ.setdefault("TRITON_PTXAS_PATH", knobs.nvidia.ptxas.path)
        torch.backends.cudnn.benchmark = True
        self._name, self._options, self._case, self._gpu = name, options, CASES[name], Exclusive(lock)
        self._wanted = [side for side in options.side if not (self._case.trains and SIDES[side][2])]
        self._sides: dict[str, dict[str, Any]] = {}
        self._model, self._x = build(self._case, options.device, options.tiny)
        self._expected = in_float32(self._model, self._x, self._case)

    def compile(self, sides: Sequence[str]) -> None:
        given = (self._model, self._x, self._case, self._expected, self._options, self._gpu)
        for side in filter(self._wanted.__contains__, sides):
            found = attempt(partial(prepared, side, *given))
            line = {key: found[key] for key in found if key != "step"}
            write(self._options, model=self._name, side=side, **line)
            if "step" in found:
                self._sides[side] = found

    def time(self) -> tuple[float | None, bool]:
        """The speed-up, if any, and whether all the sides ran."""
        missing = [side for side in self._wanted if side not in self._sides]
        result = compared(self._sides) if self._sides else {}
        write(self._options, model=self._name, missing_sides=missing, **result)
        return result.get("speedup"), not missing

    def profile(self) -> None:
        found = {
            look.__name__: {side: look(each["step"]) for side, each in self._sides.items()}
            for look in (kernels, host_calls)
        }
        write(self._options, model=self._name, **found)


def measure(names: Sequence[str], options: argparse.Namespace, lock: Path) -> dict[Hashable, Any]:
    """For each model that was timed, what its timing gave."""
    jobs = threading.Semaphore(options.jobs)

    def compile_sides(remote: Remote) -> None:
        with jobs:
            remote.ask("compile", [side for side in options.side if side != SLOW_SIDE], limit_s=options.limit)
        remote.idle_its_children()
        remote.ask("compile", [SLOW_SIDE], limit_s=options.limit)

    with remotes([partial(Contest, name, options, lock) for name in names]) as started:
        team: dict[Hashable, Remote] = dict(zip(names, started, strict=True))
        team = {name: team[name] for name in for_all(team, compile_sides, "compile", jobs=len(team))}
        outcomes = ask_all(team, "time", limit_s=options.limit)
        if options.profile:  # last, as the profiler slows every later launch
            ask_all(team, "profile", limit_s=options.limit)
    return outcomes


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--side", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--limit", type=float, help="seconds after which a compile ends its model's process")
    parser.add_argument(
        "--budget", type=float, help="seconds for each problem, in place of the default total"
    )
    parser.add_argument("--jobs", type=int, default=1, help="models that compile at a time")
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--profile", action="store_true", help="add each side's longest kernels and host calls"
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that the code runs")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    device = (
        torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else options.device
    )
    settings = {name: getattr(options, name) for name in ("side", "budget", "jobs", "cuda_graphs", "tiny")}
    write(options, device=device, torch=str(torch.__version__), **settings)
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        for names in groups(options.model, options.jobs):
            outcomes |= measure(names, options, Path(folder, "gpu.lock"))
    speedups = {name: speedup for name, (speedup, _) in outcomes.items() if speedup}
    failed = [name for name in options.model if name not in outcomes or not outcomes[name][1]]
    convolutional = [speedups[name] for name in speedups if CASES[name].convolutional]
    mean = geometric_mean(convolutional) if convolutional else None
    write(options, speedups=speedups, convolutional_geometric_mean=mean, unfinished=failed)
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
