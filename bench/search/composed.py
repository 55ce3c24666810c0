"""A runner that answers for any combination of the configs that `record.py` swept.

Stages run one after another, so a candidate's time is composed from each stage's measured differences. A
config that was not swept counts as one that does not build.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from tuner.graphs.problem import Problem
from tuner.graphs.stages import Formulation, Stage, stage_key
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.ladders import is_amount
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace, needs_compiling
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.recording import RecordedFormulation, RecordedProblem, Recording

HOST_S = 0.001  # charged for each trial where the host's real time is not, so that a run repeats exactly


class Swept(NamedTuple):
    trial: Trial
    added_us: float  # to the formulation's first time


class Table:
    """One formulation. Each trial after its first changed one stage of the best before it."""

    def __init__(self, recorded: RecordedFormulation, trials: Sequence[Trial], numbers: dict[Hashable, int]):
        self.spaces_s, stages = recorded.spaces_s, recorded.formulation.stages
        self.keys = [numbers.setdefault(stage_key(stage), len(numbers)) for stage in stages]
        self.stages = stages
        self.providers = [stage.traits.provider for stage in stages]
        self.compiled = [
            {engine.id for engine in space.engines if needs_compiling(stage, space, EngineConfig(engine.id))}
            for stage, space in zip(stages, recorded.spaces, strict=True)
        ]
        self.whole = {trial.candidate: trial for trial in trials}
        self.swept: dict[tuple[int, EngineConfig], Swept] = {}
        self.first_us, best = 0.0, None
        for trial in trials:
            parts = self.parts(trial.candidate)
            if best is None and trial.time_us:
                self.first_us, best = trial.time_us, trial
                self.swept.update(dict.fromkeys(parts, Swept(trial, 0.0)))
            elif best and best.time_us:
                changed = {
                    pair for pair in zip(self.parts(best.candidate), parts, strict=True) if len({*pair}) > 1
                }
                if len(changed) == 1:
                    ((old, new),) = changed
                    lag_us = (trial.time_us or best.time_us) - best.time_us
                    self.swept.setdefault(new, Swept(trial, self.swept[old].added_us + lag_us))
                    best = trial if lag_us < 0 else best
        self.least_s = min((trial.cost_s for trial in trials if trial.time_us), default=0.0)
        pairs = zip(self.keys, recorded.spaces, strict=True)
        self.spaces = tuple(self._closed(key, space) for key, space in pairs)

    def parts(self, candidate: Candidate) -> list[tuple[int, EngineConfig]]:
        return list(zip(self.keys, candidate.configs, strict=True))

    @property
    def optimum_us(self) -> float:
        least_us = (min(s.added_us for (k, _), s in self.swept.items() if k == key) for key in set(self.keys))
        return self.first_us + sum(least_us)

    def _closed(self, key: int, space: KnobSpace) -> KnobSpace:
        """Knobs that name a kernel keep their ranges, so that as few draws build as on a GPU."""

        def closed(engine: Engine) -> Engine:
            pairs = {pair for k, c in self.swept if (k, c.engine) == (key, engine.id) for pair in c.knobs}
            values = {k: tuple(sorted(v for name, v in pairs if name == k.name)) for k in engine.knobs}
            knobs = (replace(k, values=values[k]) if is_amount(k.name) and values[k] else k for k in values)
            return replace(engine, knobs=tuple(knobs))

        return replace(space, engines=tuple(map(closed, space.engines)))


class Composed:
    """One problem's tables."""

    def __init__(self, recorded: RecordedProblem) -> None:
        self.recorded = recorded
        self.numbers: dict[Hashable, int] = {}
        self.tables = {
            (name := each.formulation.name): Table(
                each, [t for t in recorded.trials if t.candidate.formulation == name], self.numbers
            )
            for each in recorded.formulations
        }
        self.compile_s: dict[tuple[int, EngineConfig], float] = {}
        for each in recorded.compiles:
            for part in self.tables[each.candidate.formulation].parts(each.candidate):
                self.compile_s.setdefault(part, each.cost_s)
        self.final_s = fmean([trial.cost_s for trial in recorded.finals] or [0.0])
        self.optimum_us = min(table.optimum_us for table in self.tables.values() if table.swept)


class ComposedRunner:
    """With `host_time`, the processor time of whatever searches is added to the recorded costs."""

    def __init__(self, recording: Recording, problems: Sequence[Composed], host_time: bool = False) -> None:
        self.platform, self.compile_slots = recording.platform, recording.compile_slots
        self._problems = {each.recorded.item.problem: each for each in problems}
        self._host_time = host_time
        self._clock_s = 0.0
        self._free_s = defaultdict[str, list[float]](lambda: [0.0] * self.compile_slots)
        self.prepared: list[tuple[Stage, EngineConfig]] = []  # compiled before the next search begins

    def now_s(self) -> float:
        return self._clock_s + self._host_time * time.process_time()

    def open(self, problem: Problem, limits: Limits) -> tuple[Formulation, ...]:
        """Compiles that the last search left running keep their slots until they end."""
        self._problem = self._problems[problem]
        self._due_s = {(self._problem.numbers[stage], config): 0.0 for stage, config in self.prepared}
        self._built: set[tuple[int, EngineConfig]] = set()
        self._clock_s += self._problem.recorded.open_s
        return tuple(each.formulation for each in self._problem.recorded.formulations)

    def spaces(self, formulation: str) -> tuple[KnobSpace, ...]:
        table = self._problem.tables[formulation]
        self._clock_s += table.spaces_s
        return table.spaces

    def screen(self, candidate: Candidate) -> Trial | None:
        self._clock_s += self._problem.recorded.screen_s
        table = self._problem.tables[candidate.formulation]
        known = candidate in table.whole or all(part in table.swept for part in table.parts(candidate))
        return None if known else Trial(candidate, Outcome.UNSUPPORTED, "not swept")

    def ready(self, candidates: Sequence[Candidate], wait_s: float = 0.0) -> list[Candidate]:
        now_s = self.now_s()
        due_s = [self._compiled_at_s(candidate, now_s) for candidate in candidates]
        until_s = max(now_s, min(*due_s, now_s + wait_s)) if due_s else now_s
        self._clock_s += until_s - now_s + 1e-6
        return [candidate for candidate, at_s in zip(candidates, due_s, strict=True) if at_s <= until_s]

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        self.ready([candidate], float("inf"))
        table = self._problem.tables[candidate.formulation]
        new = [
            table.swept[part]
            for part in table.parts(candidate)
            if part in table.swept and part not in self._built
        ]
        self._built.update(table.parts(candidate))
        cost_s = max((each.trial.cost_s for each in new), default=table.least_s)
        self._clock_s += cost_s + HOST_S * (not self._host_time)
        trial = self._trial(candidate)
        return replace(trial, cost_s=cost_s, dropped=(trial.time_us or 0) > 1.5 * (cutoff_us or 1e99) + 25)

    def finals(self, candidates: Sequence[Candidate], seed: int) -> list[Trial]:
        self._clock_s += self._problem.final_s * len(candidates)
        return [replace(self._trial(candidate), cost_s=self._problem.final_s) for candidate in candidates]

    def close(self) -> None:
        pass

    def _trial(self, candidate: Candidate) -> Trial:
        table = self._problem.tables[candidate.formulation]
        parts = [table.swept.get(part) for part in dict.fromkeys(table.parts(candidate))]
        if not all(parts):
            return table.whole[candidate]
        if failed := next((each.trial for each in parts if each and not each.trial.time_us), None):
            return replace(failed, candidate=candidate)
        return Trial(
            candidate, Outcome.TIMED, time_us=table.first_us + sum(each.added_us for each in parts if each)
        )

    def _compiled_at_s(self, candidate: Candidate, now_s: float) -> float:
        table, at_s = self._problem.tables[candidate.formulation], float("-inf")
        for part, compiled, provider in zip(
            table.parts(candidate), table.compiled, table.providers, strict=True
        ):
            if part[1].engine in compiled:
                if part not in self._due_s:
                    slots = self._free_s[provider]
                    self._due_s[part] = max(slots[0], now_s) + self._problem.compile_s.get(part, 0.0)
                    heapq.heapreplace(slots, self._due_s[part])
                at_s = max(at_s, self._due_s[part])
        return at_s
