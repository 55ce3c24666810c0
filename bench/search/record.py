"""Record varied problems with their formulations, so that searches can be compared without a GPU.

    python -m bench.search.record LAYERS_FILE OUT.json.gz --seconds 290

No search's path is followed. Each stage's configs are swept with the other stages held at their best, and
the nearer an engine stands to the best time, the more of the time it gets.
"""

import argparse
import os
import threading
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, product, zip_longest
from math import inf, log2
from random import Random

from msgspec.structs import replace

from tuner.graphs.describe import describe
from tuner.graphs.problem import Problem
from tuner.graphs.readers import read_workloads
from tuner.graphs.stages import CudnnStage, Gather, stage_key
from tuner.graphs.workload import Defaults, Item
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.ladders import configs_of, core, is_amount, reduce, value_counts
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.recording import RecordedProblem, Recorder, Recording, check_writable, write_recording
from tuner.measure.runner import Runner
from tuner.memory_plan import memory_plan
from tuner.search.baseline import Baseline, listed_candidates
from tuner.search.trial_log import TrialLog

# Kinds that lists of today's layers lack: DeepBench's thin and plain layers, and matmuls.
EXTRAS = (
    "conv n=8 c=1 h=161 w=700 k=32 r=5 s=20 stride=2",
    "conv n=16 c=3 h=224 w=224 k=64 kernel=7 stride=2 pad=3 direction=wgrad",
    "conv n=16 c=128 h=28 w=28 k=128 kernel=3 pad=1",
    "conv n=8 c=256 h=14 w=14 k=256 kernel=3 pad=1 direction=wgrad",
    "conv n=8 c=3 h=108 w=108 k=64 kernel=3 stride=2 pad=1 direction=dgrad",
    "conv n=16 c=64 h=56 w=56 k=64 kernel=3 pad=1 direction=dgrad",
    "matmul m=64 n=2560 k=2560",
    "matmul m=1500 n=1001 k=1024",
)
LONGEST_FLOOR_US = 33.0  # so that trials are quick
MOST_KERNELS = 600  # screened for one engine
LONGEST_RISK_US = 300.0  # a slower problem is not given engines that can take a thousand times as long
PROBES = 4
POLL_S = 0.01
LAST_COMPILE_S = 0.8  # before the end, so that compiles do not run on into the next problem
WARM_UP_S = 4.0


def features(problem: Problem) -> list[Hashable]:
    if not problem.conv:
        return ["matmul", problem.op]
    channels, groups = min(problem.x.shape[1], problem.y.shape[1]), problem.conv.groups
    kinds = {
        "depthwise": groups == channels > 1,
        "grouped": groups > 1,
        "thin": channels <= 8,
        "pointwise": max(problem.w.shape[2:]) == 1,
        "plain": True,
    }
    kind = next(name for name, holds in kinds.items() if holds)
    strided, channels_last = max(problem.conv.stride) > 1, problem.layout[-1] == 1
    return [kind, problem.op, (kind, problem.op), problem.x.rank, ("s", strided), ("l", channels_last)]


def varied(items: Iterable[Item], count: int, device: Device, seed: int) -> list[Item]:
    """Each is the one whose features have been chosen least so far."""
    left = [item for item in items if floor_us(item.problem, device) <= LONGEST_FLOOR_US]
    Random(seed).shuffle(left)
    chosen: list[Item] = []
    used: Counter[Hashable] = Counter()
    while left and len(chosen) < count:
        chosen.append(min(left, key=lambda item: sum(used[each] for each in features(item.problem))))
        left.remove(chosen[-1])
        used.update(features(chosen[-1].problem))
    return chosen


@dataclass(eq=False)
class Line:
    """Configs for one stage. It is followed while its seconds, times a power of its lag, are the least."""

    formulation: str
    positions: list[int]
    configs: Iterator[EngineConfig]
    compiler: str | None
    engine: int | None  # None for a list
    weight: float
    power: int
    spent_s: float = 0.0
    in_flight: int = 0
    runs: int = 0


class Sweep:
    def __init__(self, log: TrialLog, seconds: float, seed: int) -> None:
        self.log, self.runner, self.rng = log, log.runner, Random(seed)
        self.end_s = log.elapsed_s + seconds
        self.wall_end_s = time.monotonic() + seconds  # the runner's clock stops while a worker restarts
        self.lines: list[Line] = []
        self.best: dict[str, tuple[float, Candidate]] = {}
        self.lag_us: dict[tuple[str, int, int], float] = {}  # of an engine's best, behind its stage's best
        self.fatal: set[int] = set()
        self.compiling: list[tuple[Candidate, Line | None, float]] = []
        self.openings: dict[str, Iterator[Candidate]] = {}

    @property
    def left_s(self) -> float:
        return min(self.end_s - self.log.elapsed_s, self.wall_end_s - time.monotonic())

    @property
    def best_us(self) -> float:
        return min((time_us for time_us, _ in self.best.values()), default=inf)

    def run(self) -> None:
        unopened, polled_s = list(self.log.formulations), -inf
        if first := Baseline(self.log).candidate():
            self.start(first, None)
        while self.left_s > 0:
            if self.log.elapsed_s > polled_s + POLL_S:
                self.collect()
                polled_s = self.log.elapsed_s
            if unopened and self.has_slot(None):
                name = unopened.pop(0)
                self.openings[name] = islice(listed_candidates(self.log, name, True), 24)
                self.open(name)
            elif line := self.next_line():
                self.follow(line)
            elif self.compiling:
                self.runner.ready([each[0] for each in self.compiling], 2 * POLL_S)
                polled_s = -inf
            else:
                break
        if timed := [trial.candidate for trial in self.log.timed()[:5]]:
            self.log.finals(timed, 0)

    def open(self, name: str) -> None:
        if name not in self.best and (first := next(filter(self.log.admit, self.openings[name]), None)):
            self.start(first, None)

    def has_slot(self, compiler: str | None) -> bool:
        """Compiles never queue, so that their recorded times are their own."""
        used = sum((line and line.compiler) == compiler for _, line, _ in self.compiling)
        slots = max(self.runner.compile_slots, 1)
        return used < slots and (compiler is None or len(self.compiling) < slots + 2)

    def next_line(self) -> Line | None:
        free = [each for each in ("cudnn", "ours") if self.left_s > LAST_COMPILE_S and self.has_slot(each)]
        best_us = self.best_us

        def claim(line: Line) -> tuple[bool, float]:
            time_us = self.best[line.formulation][0]
            if line.engine is not None and line.runs >= (PROBES if line.compiler else 2):
                time_us += self.lag_us.get((line.formulation, line.positions[0], line.engine), 3 * time_us)
            spent_s = line.spent_s + 0.5 * line.in_flight + (0.3 if line.compiler else 0.02)
            return not line.compiler, spent_s * line.weight * (time_us / best_us) ** line.power

        return min((each for each in self.lines if each.compiler in (None, *free)), key=claim, default=None)

    def follow(self, line: Line) -> None:
        start_s = self.log.elapsed_s
        for _ in range(16):
            if (config := next(line.configs, None)) is None:
                self.lines.remove(line)
                break
            candidate = self.changed(line, config)
            if (line.compiler == "ours" or config.engine not in self.fatal) and self.log.admit(candidate):
                self.start(candidate, line)
                break
        line.spent_s += self.log.elapsed_s - start_s

    def changed(self, line: Line, config: EngineConfig) -> Candidate:
        configs = self.best[line.formulation][1].configs
        chosen = (config if at in line.positions else held for at, held in enumerate(configs))
        return Candidate(line.formulation, tuple(chosen))

    def start(self, candidate: Candidate, line: Line | None) -> None:
        start_s = self.log.elapsed_s
        if self.runner.ready([candidate]):
            return self.time(candidate, line)
        self.compiling.append((candidate, line, start_s))
        if line:
            line.in_flight += 1

    def collect(self) -> None:
        ready = self.runner.ready([each[0] for each in self.compiling])
        done = [each for each in self.compiling if each[0] in ready]
        self.compiling = [each for each in self.compiling if each[0] not in ready]
        for candidate, line, start_s in done:
            if line:
                line.in_flight -= 1
                line.spent_s += self.log.elapsed_s - start_s
                candidate = self.changed(line, candidate.configs[line.positions[0]])
            if self.left_s > 0:
                self.time(candidate, line)

    def time(self, candidate: Candidate, line: Line | None) -> None:
        name = candidate.formulation
        before_us = self.best[name][0] if name in self.best else None
        trial = self.log.run(candidate, before_us or inf)
        if line:
            line.runs += 1
            if trial.outcome in (Outcome.CRASHED, Outcome.TIMED_OUT):
                self.fatal.add(candidate.configs[line.positions[0]].engine)
        if trial.outcome is not Outcome.TIMED or not trial.time_us:
            if not line and name in self.openings:
                self.open(name)
        elif before_us is None:
            self.best[name] = (trial.time_us, candidate)
            self.lag_us.update(((name, at, each.engine), 0.0) for at, each in enumerate(candidate.configs))
            self.lines += self.lines_of(name)
        elif line:
            stage, lag_us = (name, line.positions[0]), trial.time_us - before_us
            own = (*stage, candidate.configs[stage[1]].engine)
            self.lag_us[own] = min(self.lag_us.get(own, inf), lag_us)
            if lag_us < 0:
                self.best[name] = (trial.time_us, candidate)
                self.lag_us.update(
                    {key: lag - lag_us for key, lag in self.lag_us.items() if key[:2] == stage}
                )

    def lines_of(self, name: str) -> Iterator[Line]:
        formulation = self.log.formulations[name]
        once = memory_plan(self.log.problem, formulation).once
        equal: dict[Hashable, list[int]] = {}
        for position, stage in enumerate(formulation.stages):
            if not once[position]:
                equal.setdefault(stage_key(stage), []).append(position)
        for positions in equal.values():
            stage, space = formulation.stages[positions[0]], reduce(self.log.spaces(name)[positions[0]])
            denied, ours = self.log.denials(name)[positions[0]].engines, not isinstance(stage, CudnnStage)
            compiled = {engine.id for engine in space.engines if engine.runtime_compiled}
            if not ours:
                entries = [config for config in space.heuristics if config.engine not in compiled]
                yield Line(name, positions, iter(entries), None, None, 0.05, 2)
            for engine in (engine for engine in space.engines if engine.id not in denied):
                listed = [config for config in space.heuristics if config.engine == engine.id]
                if ours or engine.runtime_compiled:
                    rest = list(islice(configs_of(engine), 20_000))
                    self.rng.shuffle(rest)
                    rest.sort(key=partial(_changes_from, listed))
                    configs = chain(listed, rest)
                    weight, power = (4.0, 6) if isinstance(stage, Gather) else (0.5 if listed else 1.0, 3)
                    yield Line(
                        name, positions, configs, "ours" if ours else "cudnn", engine.id, weight, power
                    )
                else:
                    stub = Line(name, positions, iter(()), None, engine.id, 1.0, 7)
                    stub.configs = self.closed_set(stub, space, engine)
                    yield stub

    def closed_set(self, line: Line, space: KnobSpace, engine: Engine) -> Iterator[EngineConfig]:
        """The kernels that build, times ever more values of the knobs that divide the work."""
        listed = space.listed(engine.id)
        named = any(config.engine == engine.id for config in space.heuristics)
        if not named and self.best_us > LONGEST_RISK_US and "TENSOR_CORE" not in engine.numerical_notes:
            return
        yield from listed
        own, popular = value_counts(listed), value_counts(space.heuristics + space.fallbacks)
        amounts = {k.name: _coarse_to_fine(k, listed) for k in engine.knobs if is_amount(k.name)}
        taken = {name: values[:1] for name, values in amounts.items()}
        pinned = (replace(k, values=tuple(taken.get(k.name, k.values))) for k in engine.knobs)
        small = core(replace(space, engines=(replace(engine, knobs=tuple(pinned)),))).engines[0]
        every = list(configs_of(small))
        self.rng.shuffle(every)
        every.sort(key=lambda config: sum((pair not in own) + (pair not in popular) for pair in config.knobs))
        kernels = {_with(config, dict.fromkeys(amounts, 0)): None for config in listed}
        for config in every[:MOST_KERNELS]:
            if self.runner.screen(self.changed(line, config)) is None:
                kernels[_with(config, dict.fromkeys(amounts, 0))] = None
            yield config
        for turn in zip_longest(
            *([(name, value) for value in values[1:]] for name, values in amounts.items())
        ):
            for name, value in filter(None, turn):
                for chosen in product(*(taken | {name: [value]}).values()):
                    yield from (_with(kernel, dict(zip(taken, chosen, strict=True))) for kernel in kernels)
                taken[name].append(value)


def _changes_from(listed: Sequence[EngineConfig], config: EngineConfig) -> int:
    return min((len(set(config.knobs).difference(other.knobs)) for other in listed), default=0)


def _with(config: EngineConfig, knobs: dict[str, int]) -> EngineConfig:
    return EngineConfig.of(config.engine, dict(config.knobs) | knobs)


def _coarse_to_fine(knob: Knob, listed: Sequence[EngineConfig]) -> list[int]:
    """The heuristics' values, and then the nearest to them, powers of two counting as nearer."""
    known = [value for config in listed if (value := config.get(knob.name)) in knob.values]

    def distance(value: int) -> float:
        steps = min(abs(log2(max(value, 1) / max(other or 1, 1))) for other in known or [1])
        return steps / 2 if value.bit_count() == 1 else steps + 0.75

    return list(dict.fromkeys([*filter(None, known), *sorted(knob.values, key=distance)]))


def recorded(runner: Runner, item: Item, seconds: float, seed: int = 0) -> RecordedProblem | None:
    """Whatever was measured, even if the sweep failed."""
    recorder = Recorder(runner)
    try:
        Sweep(TrialLog(recorder, item.problem, Limits()), seconds, seed).run()
    except Exception:
        traceback.print_exc()
    runner.close()
    if not (whole := recorder.recorded(item, exhaustive=False)) or not whole.trials:
        return None
    # Nearly every rejection says only that there is no such kernel, which a replay assumes.
    kept = (trial for trial in whole.rejections if trial.outcome is not Outcome.UNSUPPORTED)
    return replace(whole, rejections=tuple(kept))


def record(runner: Runner, items: Sequence[Item], path: str, end_s: float, seed: int = 0) -> None:
    """The problems share the time until `end_s`, and the file is saved after each."""
    recorded(runner, read_workloads(EXTRAS[2:3], Defaults())[0], WARM_UP_S)  # starts the compilers
    problems: list[RecordedProblem] = []
    for number, item in enumerate(items):
        if (seconds := (end_s - time.monotonic()) / (len(items) - number) - 0.2) < 1:
            continue
        if each := recorded(runner, item, seconds, seed):
            problems.append(each)
            write_recording(path, Recording(runner.platform, tuple(problems), runner.compile_slots))
            outcomes = dict(Counter(trial.outcome.value for trial in each.trials))
            print(
                describe(item.problem),
                f"{seconds:.1f} s, {len(each.compiles)} compiles",
                outcomes,
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("layers")
    parser.add_argument("output")
    parser.add_argument("--seconds", type=float, default=290.0, help="for everything")
    parser.add_argument("--count", type=int, default=24, help="of the layers")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    check_writable(arguments.output)
    end_s = time.monotonic() + arguments.seconds
    watchdog = threading.Timer(arguments.seconds + 8, os._exit, (1,))  # the file is whole at every moment
    watchdog.daemon = True
    watchdog.start()

    from tuner.measure.gpu_runner import GpuRunner

    runner = GpuRunner(0)
    layers = read_workloads([arguments.layers], Defaults())
    items = varied(layers, arguments.count, runner.platform.device, arguments.seed)
    items += read_workloads(EXTRAS, Defaults())
    Random(arguments.seed).shuffle(items)  # a run that is cut short is still varied
    try:
        record(runner, items, arguments.output, end_s, arguments.seed)
    finally:
        runner.stop()


if __name__ == "__main__":
    main()
