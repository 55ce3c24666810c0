"""Host time of a call against eager PyTorch, and the time to load a cached plan.

    python -m bench.runtime.call_cost --output bench/results/call_cost.json

A figure is the median, over interleaved rounds, of the time that the host takes to queue a short run of
calls. The GPU is idle when each run starts, and the run is too short to fill its queue.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tuner

ROUNDS, CALLS = 9, 100
WARM_UP_CALLS = 40
LOADED_BATCHES = (4, 8)  # the first load of each kind also pays for cuDNN opening its engine libraries


class Case(NamedTuple):
    x: tuple[int, ...]
    w: tuple[int, ...]
    stride: int = 1
    padding: int = 0

    def graph(self) -> tuner.Graph:
        g, layout = tuner.Graph(), "nhwc" if len(self.x) == 4 else None
        x, w = g.input("x", self.x, "float16", layout), g.input("w", self.w, "float16", layout)
        g.output("y", g.conv(x, w, stride=self.stride, padding=self.padding) if layout else g.matmul(x, w))
        return g


CASES = {
    "conv": Case((8, 64, 28, 28), (64, 64, 3, 3), padding=1),
    "matmul": Case((256, 256), (256, 256)),
    "patches": Case((8, 3, 224, 224), (768, 3, 16, 16), stride=16),
}


def contenders(case: Case, plan: tuner.Plan) -> dict[str, Callable[[], Any]]:
    import cupy
    import torch

    x, w = (torch.randn(shape, device="cuda").half() for shape in (case.x, case.w))
    if x.ndim == 4:
        x, w = (each.contiguous(memory_format=torch.channels_last) for each in (x, w))
        geometry: dict[str, Any] = {"stride": case.stride, "padding": case.padding}
        theirs: Any = partial(torch.nn.functional.conv2d, **geometry)
        ours: Any = partial(tuner.conv, **geometry)
    else:
        theirs, ours = torch.matmul, tuner.matmul
    cupy_x, cupy_w = cupy.from_dlpack(x), cupy.from_dlpack(w)

    # Addresses that never come again: overlapping views of one buffer.
    count = ROUNDS * CALLS + WARM_UP_CALLS + 1
    ones = torch.ones(x.numel() + 128 * count, device="cuda", dtype=x.dtype)
    views = [ones.as_strided(x.shape, x.stride(), 128 * n) for n in range(count)]
    our_views, their_views = iter(views), iter(views)
    return {
        "torch": lambda: theirs(x, w),
        "one_shot": lambda: ours(x, w),
        "one_shot_cupy": lambda: ours(cupy_x, cupy_w),
        "plan": lambda: plan(x, w),
        "bound": plan.bind(x, w),
        "torch_new_pointers": lambda: theirs(next(their_views), w),
        "one_shot_new_pointers": lambda: ours(next(our_views), w),
    }


def call_costs(case: Case, budget_s: float) -> dict[str, Any]:
    import torch

    torch.backends.cudnn.benchmark = True
    tuner.tune(case.graph(), budget_s)
    plan = tuner.load(case.graph())
    calls = contenders(case, plan)
    expected: dict[bool, Any] = {}
    for name, call in calls.items():
        for _ in range(WARM_UP_CALLS):
            call()
        result = torch.from_dlpack(call()).float()  # by now a replay, where the pointers repeat
        reference = expected.setdefault(name.endswith("new_pointers"), result)
        if not (result - reference).norm() <= 5e-3 * reference.norm():
            raise RuntimeError(f"{name} does not give PyTorch's result")
    host: dict[str, list[float]] = {name: [] for name in calls}
    finished: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            host[name].append(time.perf_counter() - start)
            torch.cuda.synchronize()
            finished[name].append(time.perf_counter() - start)

    def medians(samples: dict[str, list[float]]) -> dict[str, float]:
        return {name: round(statistics.median(each) / CALLS * 1e6, 1) for name, each in samples.items()}

    winner = plan.winner.candidate
    return {
        "formulation": winner.formulation,
        "stages": len(winner.configs),
        "host_us": medians(host),
        "until_finished_us": medians(finished),
    }


def loaded_graph(batch: int) -> tuner.Graph:
    return Case((batch, 128, 28, 28), (128, 128, 3, 3), padding=1).graph()


def some_configs(space: tuner.KnobSpace, runtime_compiled: bool) -> list[tuner.EngineConfig]:
    """The heuristics may list no runtime-compiled engine, so those are tried with their first kernels."""
    if not runtime_compiled:
        return [each for each in space.heuristics if not space.engine(each.engine).runtime_compiled][:3]
    engines = [e for e in space.engines if e.runtime_compiled and e.has_knob("KERNEL_CFG")]
    return [space.config(e.id, KERNEL_CFG=n) for e in engines for n in e.knob("KERNEL_CFG").choices[:2]]


def load_costs(folder: Path) -> dict[str, Any]:
    """Store a winner of each kind, then load them in a new process."""
    winners = {}
    for kind in ("precompiled", "runtime_compiled"):
        for graph in map(loaded_graph, LOADED_BATCHES):
            for config in some_configs(tuner.knob_space(graph), kind == "runtime_compiled"):
                try:
                    winner = tuner.tune(graph, config=config, store=True, cache=folder / kind).winner
                except tuner.NoCandidateError:
                    continue
                if winner.candidate.configs == (config,):
                    winners[kind] = str(winner.candidate)
                    break
            else:
                raise RuntimeError(f"no {kind} config could be stored as the winner")
    command = [sys.executable, "-m", "bench.runtime.call_cost", "--load-from", str(folder)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=120)
    return json.loads(output) | {"winners": winners}


def time_loads(folder: Path) -> dict[str, float]:
    def timed_ms(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return round((time.perf_counter() - start) * 1e3, 2)

    def start_up() -> None:
        import tuner.runtime.plan  # noqa: F401
        from tuner.providers.cudnn.planner import Planner

        Planner.for_device(0)

    times = {"start_up_ms": timed_ms(start_up)}
    for kind in ("precompiled", "runtime_compiled"):
        for name, batch in zip((f"first_{kind}_ms", f"{kind}_ms"), LOADED_BATCHES, strict=True):
            times[name] = timed_ms(partial(tuner.load, loaded_graph(batch), cache=folder / kind))
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds of search for each problem")
    parser.add_argument("--load-from", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load_from:
        print(json.dumps(time_loads(options.load_from)))
        return 0

    import torch

    results: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    with tempfile.TemporaryDirectory() as folder:
        tuner.configure(cache=Path(folder, "calls"))
        parts = {name: partial(call_costs, case, options.budget) for name, case in CASES.items()}
        for name, part in (parts | {"load": partial(load_costs, Path(folder))}).items():
            try:
                results[name] = part()
            except (tuner.TunerError, RuntimeError, subprocess.SubprocessError) as error:
                results[name] = {"error": f"{type(error).__name__}: {error}"}
            print(name, json.dumps(results[name]), flush=True)
    if options.output:
        options.output.write_text(json.dumps(results, indent=1) + "\n")
    return int(any("error" in results[name] for name in (*CASES, "load")))


if __name__ == "__main__":
    sys.exit(main())
