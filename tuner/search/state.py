"""What is known so far: of a stage, of a formulation, and of the whole search."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from math import inf
from random import Random

from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.ladders import reduce, value_counts
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate
from tuner.memory_plan import memory_plan
from tuner.search import policy
from tuner.search.budget import Budget
from tuner.search.moves import nearest, projected
from tuner.search.priors import Priors
from tuner.search.trial_log import TrialLog, family_of


class StageState:
    """One stage, with any equal stages of its formulation: they always share a config."""

    def __init__(self, stage: Stage, whole: KnobSpace, denials: Denials, within: KnobSpace | None) -> None:
        self.stage, self.family, self.traits = stage, family_of(stage), stage.traits
        self.problem = stage.problem  # None if it only copies
        self.positions: list[int] = []
        self.once = True  # it only repacks constants, outside the timed region
        self.popularity = value_counts(whole.heuristics + whole.fallbacks)
        self.space = projected(whole, within) if within else whole
        self._denied = denials.engines
        self._compiled = {engine.id for engine in whole.engines if engine.runtime_compiled}
        self._choices: dict[int, dict[str, list[int | None]]] = {}
        self.drawn: set[EngineConfig] = set()
        # Stages add up, so each config has a cost that does not depend on the other stages' configs.
        self.costs_us: dict[EngineConfig, float] = {}
        self.ranked: dict[int, list[EngineConfig]] = {}  # each engine's timed configs, fastest first

    @cached_property
    def engines(self) -> dict[int, Engine]:
        return {engine.id: engine for engine in reduce(self.space).engines if engine.id not in self._denied}

    def choices(self, engine: int) -> dict[str, list[int | None]]:
        """Each knob's values, with None where a heuristic entry leaves the knob to cuDNN."""
        if engine not in self._choices:
            listed = self.space.listed(engine)
            offered = {knob.name: knob.values for knob in self.engines[engine].knobs}
            names = dict.fromkeys([*offered, *(name for config in listed for name, _ in config.knobs)])
            self._choices[engine] = {
                name: list(dict.fromkeys([*offered.get(name, [None]), *(each.get(name) for each in listed)]))
                for name in names
            }
        return self._choices[engine]

    def adapted(self, config: EngineConfig) -> EngineConfig:
        """A config from another problem or search, moved onto the nearest values that are on offer here."""
        offered = self.choices(config.engine).items()
        moved = {k: nearest(values, config.get(k)) for k, values in offered if config.get(k) not in values}
        kept = {name: value for name, value in config.knobs if name in self.choices(config.engine)}
        return EngineConfig.of(config.engine, kept | moved)

    def compiler(self, engine: int) -> str | None:
        """The provider that compiles the engine's configs, if they need it. Each has slots of its own."""
        ready = engine not in self._compiled if self.traits.precompiled else self.traits.compiles == "nowhere"
        return None if ready else self.traits.provider

    def put(self, candidate: Candidate, config: EngineConfig) -> Candidate:
        """The candidate with this stage changed."""
        configs = (config if at in self.positions else held for at, held in enumerate(candidate.configs))
        return Candidate(candidate.formulation, tuple(configs))

    def note(self, config: EngineConfig, cost_us: float) -> None:
        if config not in self.costs_us:
            self.ranked.setdefault(config.engine, []).append(config)
        self.costs_us[config] = cost_us
        self.ranked[config.engine].sort(key=self.costs_us.__getitem__)


class FormulationState:
    def __init__(self, log: TrialLog, name: str, within: KnobSpace | None) -> None:
        self.name = name
        self.best: Candidate | None = None
        self.time_us = inf
        formulation = log.formulations[name]
        once = memory_plan(log.problem, formulation).once
        equal: dict[Hashable, StageState] = {}
        for at, parts in enumerate(zip(formulation.stages, log.spaces(name), log.denials(name), strict=True)):
            if not (stage := equal.get(key := stage_key(parts[0]))):
                stage = equal[key] = StageState(*parts, within)
            stage.positions.append(at)
            stage.once &= once[at]
        self.stages, self.length = list(equal.values()), len(once)
        self.tuned_stages = [stage for stage in self.stages if not stage.once or self.length == 1]

    def changed(self, stage: StageState, config: EngineConfig) -> Candidate:
        """The best candidate with one stage changed. Only a formulation of one stage needs no best."""
        return stage.put(self.best or Candidate(self.name, (config,)), config)

    def time_with(self, stage: StageState, config: EngineConfig) -> float:
        """The microseconds that the best candidate would take with a config that has been timed."""
        assert self.best
        return self.time_us + stage.costs_us[config] - stage.costs_us[self.best.configs[stage.positions[0]]]

    def observe(self, candidate: Candidate, time_us: float) -> None:
        held = self.best.configs if self.best else (None,) * self.length
        pairs = {s: (held[s.positions[0]], candidate.configs[s.positions[0]]) for s in self.stages}
        changed = {stage: (old, new) for stage, (old, new) in pairs.items() if old != new}
        for stage, (old, new) in changed.items():
            stage.drawn.add(new)
            if old and len(changed) == 1:
                stage.note(new, stage.costs_us[old] + time_us - self.time_us)
            elif time_us < self.time_us:  # no one stage explains the gain, so their comparisons start afresh
                stage.costs_us, stage.ranked = {new: 0.0}, {new.engine: [new]}
        if time_us < self.time_us:
            self.best, self.time_us = candidate, time_us


@dataclass
class SearchState:
    """`within` restricts the search to that space of the graph as given."""

    log: TrialLog
    budget: Budget
    rng: Random
    within: KnobSpace | None
    hints: Sequence[Candidate]  # good on similar problems
    priors: Priors | None = None
    best_us: float = inf
    until_s: float = inf  # when the final rounds are due, once there is something that may win
    compiles_only: bool = False  # while the first heuristic entries have the GPU
    may_compile: bool = True
    _formulations: dict[str, FormulationState] = field(default_factory=dict)

    @property
    def effort(self) -> float:
        return self.budget.effort

    @property
    def names(self) -> list[str]:
        return [self.log.as_given] if self.within else list(self.log.formulations)

    @property
    def left_s(self) -> float:
        return inf if self.best_us == inf else self.until_s - self.log.elapsed_s

    def formulation(self, name: str) -> FormulationState:
        if name not in self._formulations:
            self._formulations[name] = FormulationState(self.log, name, self.within)
        return self._formulations[name]

    def entries(self, formulation: FormulationState, stage: StageState) -> list[EngineConfig]:
        """The configs that a stage tries before any moves: its hints, and then its heuristic list."""
        shape = (formulation.name, formulation.length)
        hints = (each for each in self.hints if (each.formulation, len(each.configs)) == shape)
        hinted = (hint.configs[stage.positions[0]] for hint in hints)
        adapted = (stage.adapted(config) for config in hinted if config.engine in stage.engines)
        return list(dict.fromkeys([*adapted, *stage.space.heuristics]))

    def predicted(self, stage: StageState, around: Candidate) -> list[EngineConfig]:
        """The priors' configs for one stage of a candidate. Each is on offer here, and passes the screen."""

        def applies(config: EngineConfig) -> bool:
            if config.engine not in stage.engines:
                return False
            changed = stage.put(around, stage.adapted(config))
            return changed in self.log.ran or self.log.admit(changed)

        configs = self.priors.configs(stage.stage, applies) if self.priors else ()
        return list(dict.fromkeys(map(stage.adapted, islice(configs, policy.PREDICTED))))

    def eligible(self, candidate: Candidate) -> bool:
        """Whether a candidate may win. The baseline is timed even where it may not."""
        given = candidate.formulation == self.log.as_given
        return not self.within or (given and self.within.allows(candidate.configs[0]))
