"""Searches that meet a fault, a time-out, little memory or a busy neighbour."""

import subprocess
import sys
import warnings
from collections import Counter
from statistics import median
from typing import Any

import cupy
import torch

import tuner
from bench.drills.cases import TOLERANCES, Case, relative_error
from tuner.cache import open_cache
from tuner.graphs.workload import Item
from tuner.measure.gpu_runner import shared_runner
from tuner.measure.neighbours import Watch
from tuner.settings import current
from tuner.tuning.searches import tune_all

_LEFT_BYTES = 3 << 30
_PROBES = 30

# Idle, with a context, until it reads a line. Then busy until its input closes, or for 25 s at most.
_NEIGHBOUR = """
import select, sys, time, cupy
work = cupy.RawKernel('extern "C" __global__ void work() '
                      '{ for (long long start = clock64(); clock64() - start < 400000;) {} }', "work")
def burst():
    for _ in range(20):
        work((64,), (128,), ())
    cupy.cuda.Device().synchronize()
burst()
print("idle", flush=True)
if sys.stdin.readline():
    print("busy", flush=True)
    until_s = time.monotonic() + 25
    while time.monotonic() < until_s and not select.select([sys.stdin], [], [], 0)[0]:
        burst()
"""


def start_neighbour() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-c", _NEIGHBOUR], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


class _Layer:
    """A convolution whose arrays live in the caller's context from before the search until after it."""

    def __init__(self, batch: int, channels: int) -> None:
        arrays = {"x": ((batch, channels, 14, 14), 1), "w": ((channels, channels, 3, 3), 1)}
        self._case = Case("conv", "float16", arrays, {"padding": 1})
        self._host = self._case.make_arrays(0)
        self._arrays = {name: array.cuda() for name, array in self._host.items()}
        self.problem = self._case.problem(self._host)

    def tune(self, budget_s: float, trials: int | None = None) -> tuner.TuneResult:
        return tuner.tune(tuner.Graph.from_problem(self.problem), budget_s, trials=trials)

    def verdict(self, result: tuner.TuneResult, *conditions: bool) -> dict[str, Any]:
        """Run the stored winner in the caller's context."""
        tuner.configure(on_miss="error")
        error = relative_error(self._case.call(self._arrays).cpu(), self._case.expected(self._host))
        return {
            "passed": error <= TOLERANCES["float16"] and all(conditions),
            "error": error,
            "winner": str(result.winner.candidate),
            "outcomes": dict(Counter(trial.outcome.value for trial in result.trials)),
        }


def faults() -> dict[str, Any]:
    layer = _Layer(8, 64)
    with shared_runner(0) as runner:
        runner.sabotage(fault_at=2, late_at=4)
    result = layer.tune(20, trials=12)
    outcomes = [trial.outcome.value for trial in result.trials]
    struck = outcomes.count("crashed") == outcomes.count("timed_out") == 1
    went_on = struck and "timed" in outcomes[outcomes.index("timed_out") :]
    return layer.verdict(result, struck, went_on)


def memory() -> dict[str, Any]:
    layer = _Layer(32, 128)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    taken = torch.empty(max(free_bytes - _LEFT_BYTES, 0), dtype=torch.uint8, device="cuda")
    try:
        left_bytes = torch.cuda.mem_get_info()[0]
        verdict = layer.verdict(layer.tune(0.4), left_bytes < total_bytes / 2)
        return verdict | {"free_bytes": left_bytes, "total_bytes": total_bytes}
    finally:
        del taken
        torch.cuda.empty_cache()


def neighbour(process: "subprocess.Popen[str]") -> dict[str, Any]:
    assert process.stdin and process.stdout
    layer = _Layer(4, 32)
    cupy.cuda.Device(0).use()
    watch = Watch()

    def lost_shares() -> dict[str, float]:
        shares = [round(watch.lost_share(), 4) for _ in range(_PROBES)]
        return {"least": min(shares), "median": median(shares), "most": max(shares)}

    process.stdout.readline()
    beside_idle = layer.tune(0.05)
    shares = {"idle": lost_shares()}
    print(file=process.stdin, flush=True)
    try:
        if process.stdout.readline() != "busy\n":
            raise RuntimeError("the neighbour did not start")
        shares["busy"] = lost_shares()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            beside_busy = layer.tune(0.05)
    finally:
        process.stdin.close()
        process.wait(30)
    (stored,) = open_cache(current()).summaries(layer.problem)
    (again,) = tune_all([Item("layer", layer.problem)], current())
    (last,) = tune_all([Item("layer", layer.problem)], current())
    checks = {
        "idle_neighbour_is_no_noise": not beside_idle.noisy,
        "busy_neighbour_is_noticed": beside_busy.noisy,
        "warned": any("other work" in str(warning.message) for warning in caught),
        "stored_as_noisy": stored.winner.noisy,
        "measured_again": (again.source, again.noisy, last.source) == ("searched", False, "cached"),
    }
    return layer.verdict(again, *checks.values()) | checks | {"lost_share": shares}
