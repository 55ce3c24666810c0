"""The fault drills that need a GPU: `python -m bench.drills.gpu`. See docs/fleet.md."""

import argparse
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from math import inf
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec

import tuner
from bench.drills.gpu_budget import budget
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.measure import gpu_runner
from tuner.providers.platform import live_platform

DRILLS = ("faults", "memory", "neighbour", "large", "budget", "random", "quantised")

_FAULT, _LATE = -1, -2  # the cutoffs that make the sabotaged measurer misbehave


class _Saboteur(gpu_runner.GpuRunner):
    """The real runner, until it is told which of its next runs are to go wrong."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal, "tests.measure.services:Sabotaged")
        self._runs, self._mischief = 0, {}

    def sabotage(self, fault_at: int, late_at: int) -> None:
        self._runs, self._mischief = 0, {fault_at: _FAULT, late_at: _LATE}

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        self._runs += 1
        return super().run(candidate, self._mischief.pop(self._runs, cutoff_us))


def _start_worker() -> None:
    with gpu_runner.shared_runner(0):
        pass


def _slice(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return index, count


def _drills(options: argparse.Namespace, exits: ExitStack) -> dict[str, Callable[[], dict[str, Any]]]:
    names = options.names or DRILLS
    index, count = options.slice
    numbers = options.only or range(index - 1, options.count, count)
    if options.dry_run:
        from bench.drills.gpu_random import dry_run

        return {"dry_run": lambda: dry_run(numbers, options.seed)}
    if "faults" in names:
        exits.enter_context(patch.object(gpu_runner, "GpuRunner", _Saboteur))
    architecture = live_platform(0).device.architecture
    with ThreadPoolExecutor() as threads:  # the worker starts while PyTorch is imported
        starting = threads.submit(_start_worker)
        from bench.drills import gpu_faults as faults
        from bench.drills.gpu_quantised import quantised_problems
        from bench.drills.gpu_random import large, random_problems

        if "neighbour" in names:
            process = exits.enter_context(faults.start_neighbour())
        starting.result()
    drills = {
        "faults": faults.faults,
        "memory": faults.memory,
        "neighbour": lambda: faults.neighbour(process),
        "large": large,
        "budget": budget,
        "random": lambda: random_problems(numbers, options.seed, options.limit),
        # Nearly each of these waits for a compiler, so there are a tenth as many.
        "quantised": lambda: quantised_problems(
            options.only or numbers[::10], options.seed, options.limit, architecture
        ),
    }
    return {name: drills[name] for name in names}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DRILL", help=f"Of {', '.join(DRILLS)}. Else all.")
    parser.add_argument("--output", type=Path, help="Write the results here too, as JSON.")
    parser.add_argument("--count", type=int, default=300, help="How many random problems there are.")
    parser.add_argument("--slice", type=_slice, default=(1, 1), metavar="I/N", help="Such as 1/4 to 4/4.")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="Just these random problems.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=inf, metavar="SECONDS", help="For each random drill.")
    parser.add_argument("--dry-run", action="store_true", help="Check the random problems without a GPU.")
    options = parser.parse_args()
    if unknown := set(options.names) - set(DRILLS):
        parser.error(f"there is no drill {min(unknown)!r}; use one of {', '.join(DRILLS)}")
    results: dict[str, Any] = {} if options.dry_run else {"platform": msgspec.to_builtins(live_platform(0))}
    failed = False
    with ExitStack() as exits:
        for name, drill in _drills(options, exits).items():
            start_s = time.perf_counter()
            with tempfile.TemporaryDirectory(prefix="cudnn-tuner-drill-") as folder:
                tuner.configure(cache=folder, budget=0.05, read_only_caches=[], reset=True)
                try:
                    result = drill()
                except Exception:
                    result = {"passed": False, "fault": traceback.format_exc(limit=-3)}
            results[name] = result | {"elapsed_s": round(time.perf_counter() - start_s, 1)}
            failed |= not result["passed"]
            print(name, json.dumps(results[name]), flush=True)
            if options.output:
                options.output.parent.mkdir(parents=True, exist_ok=True)
                options.output.write_text(json.dumps(results, indent=2) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
