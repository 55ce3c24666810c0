"""What is known of one formulation: its best candidate, and how each stage's configs compare."""

from collections.abc import Hashable
from functools import cached_property
from math import inf

from msgspec.structs import replace

from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.ladders import reduce, value_counts
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.memory_plan import memory_plan
from tuner.result import time_of
from tuner.search.experience import kind_of
from tuner.search.ledger import Ledger
from tuner.search.moves import projected


class StageStandings:
    """One stage, with any equal stages of its formulation: they always share a config."""

    def __init__(self, stage: Stage, whole: KnobSpace, denials: Denials, within: KnobSpace | None) -> None:
        self.stage = stage
        self.key = stage_key(stage)
        self.kind = kind_of(stage)
        self.positions: list[int] = []
        self.once = True  # it only repacks constants, outside the timed region
        self.popularity = value_counts(whole.heuristics + whole.fallbacks)
        self.heuristics, self.fallbacks = whole.heuristics, whole.fallbacks
        if within:
            whole = replace(whole, engines=within.engines)
            self.heuristics, self.fallbacks = (_inside(within, c) for c in (self.heuristics, self.fallbacks))
        self._space, self._denied = whole, denials.engines
        self._compiled = {engine.id for engine in whole.engines if engine.runtime_compiled}
        self.drawn: set[EngineConfig] = set()
        self.fatal_engines: set[int] = set()
        # Stages add up, so each config has a cost that does not depend on the other stages' configs.
        self._costs_us: dict[EngineConfig, float] = {}
        self._ranked: dict[int, list[EngineConfig]] = {}

    @cached_property
    def engines(self) -> dict[int, Engine]:
        return {e.id: e for e in reduce(self._space).engines if e.id not in self._denied}

    @property
    def timed_engines(self) -> list[int]:
        return list(self._ranked)

    def compiles(self, engine: int) -> bool:
        return not self.kind or engine in self._compiled

    def ranked(self, engine: int) -> list[EngineConfig]:
        """An engine's timed configs, fastest first."""
        return self._ranked.get(engine, [])

    def behind_us(self, config: EngineConfig, leader: EngineConfig) -> float:
        return self._costs_us[config] - self._costs_us[leader]

    def note(self, config: EngineConfig, leader: EngineConfig, behind_us: float) -> None:
        self._costs_us[config] = self._costs_us[leader] + behind_us
        ranked = self._ranked.setdefault(config.engine, [])
        if config not in ranked:
            ranked.append(config)
        ranked.sort(key=self._costs_us.__getitem__)

    def restart(self, leader: EngineConfig) -> None:
        self._costs_us = {leader: 0.0}
        self._ranked = {leader.engine: [leader]}


class Standings:
    """`within` restricts a formulation of one stage."""

    def __init__(self, ledger: Ledger, name: str, floor_us: float, within: KnobSpace | None = None) -> None:
        self.name = name
        self.floor_us = floor_us
        self.leader: Candidate | None = None
        self.time_us = inf
        groups: dict[Hashable, StageStandings] = {}
        stages = ledger.formulations[name].stages
        once = memory_plan(ledger.problem, ledger.formulations[name]).once
        for position, parts in enumerate(zip(stages, ledger.spaces(name), ledger.denials(name), strict=True)):
            if (key := stage_key(parts[0])) not in groups:
                groups[key] = StageStandings(*parts, within)
            groups[key].positions.append(position)
            groups[key].once &= once[position]
        self.stages = list(groups.values())
        self.length = len(stages)

    def leading(self, stage: StageStandings) -> EngineConfig:
        assert self.leader
        return self.leader.configs[stage.positions[0]]

    def candidate(self, stage: StageStandings, config: EngineConfig) -> Candidate:
        """The leader with one stage changed. Only a formulation of one stage needs no leader."""
        configs = list(self.leader.configs if self.leader else [config] * self.length)
        for position in stage.positions:
            configs[position] = config
        return Candidate(self.name, tuple(configs))

    def time_with(self, stage: StageStandings, config: EngineConfig) -> float:
        """The microseconds that the leader would take with a config that has been timed."""
        return self.time_us + stage.behind_us(config, self.leading(stage))

    def observe(self, trial: Trial) -> None:
        configs = {stage: trial.candidate.configs[stage.positions[0]] for stage in self.stages}
        changed = [s for s in self.stages if not self.leader or configs[s] != self.leading(s)]
        if trial.outcome in (Outcome.CRASHED, Outcome.TIMED_OUT) and len(changed) == 1:
            changed[0].fatal_engines.add(configs[changed[0]].engine)
        if trial.outcome is not Outcome.TIMED:
            return
        time_us = time_of(trial)
        for stage, config in configs.items():
            stage.drawn.add(config)
        if self.leader and len(changed) == 1:
            changed[0].note(configs[changed[0]], self.leading(changed[0]), time_us - self.time_us)
        elif time_us < self.time_us:
            for stage in changed:
                stage.restart(configs[stage])
        if time_us < self.time_us:
            self.leader, self.time_us = trial.candidate, time_us


def _inside(space: KnobSpace, configs: tuple[EngineConfig, ...]) -> tuple[EngineConfig, ...]:
    engines = {engine.id: engine for engine in space.engines}
    return tuple(dict.fromkeys(projected(engines[c.engine], c) for c in configs if c.engine in engines))
