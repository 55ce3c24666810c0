"""Times the first configs of chosen formulations beside PyTorch, with no search: for judging a kernel.

python -m bench.layers.sweep WORKLOAD... --formulations 'depthwise|cublaslt' --limit 90 --output sweep.json

Every compile is queued at the start, and each problem is timed once its own are done. A config's rank is
its place in its stage's heuristic list. The two best, and rank 0, also run on hard data and are timed afresh.
"""

import argparse
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from bench.layers import problems
from bench.layers.summary import Row
from tuner.errors import CudaError, TunerError
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Formulation, Stage, stage_key
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace, needs_compiling
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.compiling import Compiled, CompilePool
from tuner.measure.gpu_runner import GpuRunner
from tuner.program import Program
from tuner.providers.platform import live_platform
from tuner.providers.registry import Providers, offered
from tuner.result import time_of
from tuner.thread_pool import ThreadPool

_FIRST_CUTOFF = 4  # times PyTorch's time, until a config has one
_FATAL = (Outcome.CRASHED, Outcome.TIMED_OUT)
_MOST_FATAL = 2  # for a formulation in one direction, as each costs the seconds of a new worker
_COMPILES_S = 20.0  # the longest wait for those of one problem
_GRACE_S = 4.0  # past the limit, for the config that is running


class Ranked(NamedTuple):
    rank: int
    formulation: Formulation
    candidate: Candidate
    compiles: "tuple[Future[Compiled] | None, ...]"


class TimedPool(CompilePool):
    """Uses every core, and keeps the seconds of each compile.

    All compile in processes of low priority, so that none holds up the timing, or this process's GIL.
    """

    def __init__(self, platform: Platform) -> None:
        super().__init__(0, platform, 0)
        self.slots = len(os.sched_getaffinity(0))
        self.seconds: dict[tuple[Stage, EngineConfig], float] = {}

    def _compile(self, job: Any, worker: Any) -> Compiled:
        stage, config = job.stage, job.config
        with suppress(OSError):  # of this thread, whose process inherits it
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        worker.start()
        start_s = time.perf_counter()
        compiled = worker.call("compile", stage, config, returns=Compiled, timeout_s=2 * _COMPILES_S)
        self.seconds[stage_key(stage), config] = time.perf_counter() - start_s
        return compiled


class SweepRunner(GpuRunner):
    """Runs what was compiled ahead, where its parent would compile for one problem at a time."""

    ranked: dict[Candidate, Ranked]

    def space_on_device(self, stage: Stage) -> KnobSpace:
        return self._worker.call("space", stage, returns=KnobSpace, timeout_s=_COMPILES_S)

    def program(self, candidate: Candidate) -> Program:
        _, formulation, _, compiles = self.ranked[candidate]
        try:
            binaries = tuple(future and future.result(0) for future in compiles)
        except Exception as error:  # a fault of a generator is a finding too
            raise CudaError("compiling", repr(error)) from None
        if failure := next((each for each in binaries if isinstance(each, str)), None):
            raise CudaError("compiling", failure)
        return Program(formulation, candidate.configs, binaries)


def shortlist(
    formulations: Iterable[Formulation],
    first: int,
    space_of: Callable[[Stage], KnobSpace],
    platform: Platform,
    limits: Limits,
    pool: CompilePool,
) -> list[Ranked]:
    """Starts their compiles. The stages that compute go down their lists together, and copies stay put."""
    ranked = []
    for formulation in formulations:
        stages, lists = formulation.stages, []
        spaces = list(map(space_of, stages))
        for stage, space in zip(stages, spaces, strict=True):
            denials = Denials(stage, space, platform, limits)
            allowed = [config for config in space.heuristics if not denials.reason(config)]
            lists.append(allowed[: first if stage.problem else 1])
        for rank in range(max(map(len, lists)) if all(lists) else 0):
            configs = tuple(each[min(rank, len(each) - 1)] for each in lists)
            compiles = tuple(
                pool.submit(stage, config) if needs_compiling(stage, space, config) else None
                for stage, space, config in zip(stages, spaces, configs, strict=True)
            )
            ranked.append(Ranked(rank, formulation, Candidate(formulation.name, configs), compiles))
    return ranked


class Sweep:
    def __init__(self, runner: SweepRunner, pool: TimedPool, limits: Limits, deadline_s: float) -> None:
        self._runner, self._pool, self._limits, self._deadline_s = runner, pool, limits, deadline_s
        self._fatal: Counter[tuple[str, str]] = Counter()

    @property
    def left_s(self) -> float:
        return self._deadline_s - time.perf_counter()

    def configs(self, problem: Problem, ranked: list[Ranked], pytorch_us: float) -> list[Row]:
        runner, trials = self._runner, dict[Candidate, Trial]()
        runner.ranked = {each.candidate: each for each in ranked}
        runner.open(problem, self._limits)
        lost, best_us, compiled_by_s = set(), inf, time.perf_counter() + _COMPILES_S
        for _, formulation, candidate, compiles in ranked:
            if formulation.name in lost or self._fatal[formulation.name, problem.op] >= _MOST_FATAL:
                continue
            wait_s = max(0.0, min(self.left_s, compiled_by_s - time.perf_counter()))
            if wait(filter(None, compiles), wait_s).not_done or self.left_s <= 0:
                continue
            trial = trials[candidate] = runner.run(candidate, min(best_us, _FIRST_CUTOFF * pytorch_us))
            if trial.outcome in _FATAL:
                lost.add(formulation.name)
                self._fatal[formulation.name, problem.op] += 1
            elif trial.outcome is Outcome.TIMED:
                best_us = min(best_us, time_of(trial))
        timed = sorted((t for t in trials.values() if t.outcome is Outcome.TIMED), key=time_of)
        if timed and self.left_s > 0:
            winning = timed[0].candidate.formulation
            leader = next(each.candidate for each in ranked if each.formulation.name == winning)
            entrants = [t.candidate for n, t in enumerate(timed) if n < 2 or t.candidate == leader]
            trials |= {trial.candidate: trial for trial in runner.finals(entrants, 0)}
        runner.close()
        return [self._row(each, trials.get(each.candidate)) for each in ranked]

    def _row(self, ranked: Ranked, trial: Trial | None) -> Row:
        parts = list(zip(ranked.formulation.stages, ranked.candidate.configs, strict=True))
        row = {
            "formulation": ranked.formulation.name,
            "rank": ranked.rank,
            "config": " | ".join(str(config) for stage, config in parts if stage.problem),
            "compile_s": round(max(self._pool.seconds.get((stage_key(s), c), 0.0) for s, c in parts), 2),
            "outcome": str(trial.outcome) if trial else "not run",
        }
        if trial and trial.outcome is Outcome.TIMED:
            return row | {
                "time_us": round(time_of(trial), 2),
                "rough": trial.dropped,
                "final": trial.hard_checked,
            }
        return row | {"reason": trial.reason if trial else ""}


def best_of(row: Row) -> Row | None:
    """Of those that passed on hard data, if any did."""
    timed = (each for each in row.get("configs", ()) if "time_us" in each)
    return min(timed, key=lambda each: (not each["final"], each["time_us"]), default=None)


def line(row: Row) -> str:
    words = [f"{row['problem']:56}"]
    if "pytorch_us" in row:
        words.append(f"torch {row['pytorch_us']:.1f} floor {row['floor_us']:.1f}")
    configs = row.get("configs", [])
    if best := best_of(row):
        times_us = {(each["formulation"], each["rank"]): each.get("time_us") for each in configs}
        words += [
            f"best {best['time_us']:.1f}{'' if best['final'] else ' unchecked'}",
            f"{row['pytorch_us'] / best['time_us']:.2f}x {best['formulation']} #{best['rank']}",
            f"[{best['config'].removeprefix('engine ')}] #0 {times_us[best['formulation'], 0] or 'failed'}",
        ]
        slowest_first = sorted((c for c in configs if "time_us" in c), key=lambda c: -c["time_us"])
        others = {each["formulation"]: each["time_us"] for each in slowest_first}
        words += [
            f"({name} {time_us:.1f})" for name, time_us in others.items() if name != best["formulation"]
        ]
    if seconds := [each["compile_s"] for each in configs if each["compile_s"]]:
        words.append(f"compile {min(seconds):.1f}-{max(seconds):.1f}s")
    for outcome, count in Counter(each["outcome"] for each in configs if "time_us" not in each).items():
        first = next(each for each in configs if each["outcome"] == outcome)
        reason = " ".join(first["reason"].split())[:110]
        words.append(f"! {count} {outcome} ({first['formulation']} #{first['rank']} {reason})")
    if "failure" in row:
        words.append(f"! FAILED {row['failure'][:200]}")
    return " ".join(words)


def summary(rows: list[Row], total: int) -> str:
    pairs = [(row, best["time_us"]) for row in rows if (best := best_of(row))]
    bare = sum("configs" not in row and "failure" not in row for row in rows)
    text = f"{len(pairs)} of {total} problems timed ({bare} with no config, {total - len(rows)} not reached)"
    if not pairs:
        return text
    gain = geometric_mean(row["pytorch_us"] / time_us for row, time_us in pairs)
    above = geometric_mean(time_us / row["floor_us"] for row, time_us in pairs)
    return f"{text}: {gain:.3f}x pytorch, {above:.2f}x above the floor"


def run(arguments: argparse.Namespace, rows: list[Row], items: list[Any], deadline_s: float) -> None:
    # PyTorch first, so that its cuDNN is the one in use.
    from bench.layers.measure import Bench

    limits, platform = Limits(allow_tf32=arguments.allow_tf32), live_platform(0)
    providers, pool = Providers(platform), TimedPool(platform)
    runner = ThreadPool(1).submit(SweepRunner, 0)

    def space_of(stage: Stage) -> KnobSpace:
        return runner.result().space_on_device(stage) if stage.traits.needs_device else providers.space(stage)

    planned: list[tuple[Row, Problem, list[Ranked]]] = []
    for workload, item in items:
        row, ranked = problems.row_of(workload, item), []
        try:
            matching = (each for each in offered(item.problem) if arguments.formulations.search(each.name))
            ranked = shortlist(matching, arguments.first, space_of, platform, limits, pool)
        except Exception as error:
            row["failure"] = repr(error)
        planned.append((row, item.problem, ranked))
    bench, sweep = Bench(limits.allow_tf32), Sweep(runner.result(), pool, limits, deadline_s)
    for row, problem, ranked in planned:
        if sweep.left_s <= 0:
            return
        try:
            if ranked:
                row["floor_us"] = round(floor_us(problem, platform.device, limits.allow_tf32), 2)
                row["pytorch_us"] = pytorch_us = bench.pytorch_us(problem)
                row["configs"] = sweep.configs(problem, ranked, pytorch_us)
        except Exception as error:
            row["failure"] = repr(error)
        rows.append(row)
        if ranked or "failure" in row:
            print(line(row), flush=True)
        unfinished = arguments.output.with_suffix(".part")
        unfinished.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
        unfinished.replace(arguments.output)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    problems.add_arguments(parser)
    parser.add_argument(
        "--formulations", type=re.compile, required=True, metavar="REGEX", help="in their names"
    )
    parser.add_argument("--first", type=problems.count, default=8, metavar="N", help="configs of each")
    parser.add_argument("--limit", type=float, default=inf, metavar="SECONDS", help="for the whole run")
    parser.add_argument("--output", type=Path, required=True, help="the JSON, with every config")
    arguments, rows = parser.parse_args(), list[Row]()
    try:
        items = problems.chosen(arguments)
        arguments.output.write_text("[]\n")
    except (TunerError, OSError) as error:
        parser.error(str(error))

    def end() -> None:
        """At once, whatever still compiles or hangs. The other processes die with this one."""
        print(summary(rows, len(items)), flush=True)
        os._exit(0)

    if arguments.limit < inf:
        backstop = threading.Timer(arguments.limit + _GRACE_S, end)
        backstop.daemon = True
        backstop.start()
    try:
        run(arguments, rows, items, time.perf_counter() + arguments.limit)
    except TunerError as error:
        sys.exit(f"error: {error}")
    end()


if __name__ == "__main__":
    main()
