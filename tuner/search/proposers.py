"""The sources of candidates that compete for a search's trials."""

from collections import deque
from collections.abc import Hashable, Iterator
from itertools import chain, islice
from math import inf
from typing import Protocol

from tuner.graphs.dtypes import DTYPES
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.floor import peak_flops, trusted_us
from tuner.knob_spaces.trials import Candidate
from tuner.search import moves, policy
from tuner.search.baseline import listed_candidates
from tuner.search.state import FormulationState, SearchState, StageState


class Proposer(Protocol):
    """It is asked for as long as its draws since its last gain, `stale`, are within its patience."""

    formulation: FormulationState
    compiler: str | None = None  # whose slot each of its draws takes
    engine_key: Hashable = None
    opens: bool = False
    stale: float = 0.0
    compiling: int = 0

    @property
    def listed(self) -> bool:
        """Whether its next draw comes from a list."""

    @property
    def record_us(self) -> float:
        """The time to beat for a trial to count as a gain."""

    def patience(self) -> float: ...

    def draw(self) -> Candidate | None:
        """A candidate that has passed the screen, if one turns up soon."""

    def refreshed(self, candidate: Candidate) -> Candidate:
        """A candidate drawn earlier, brought up to date with what was learnt while it compiled."""
        return candidate


class Opening(Proposer):
    """Looks for a first timed candidate of a formulation, precompiled entries first."""

    opens, listed, record_us = True, True, inf

    def __init__(self, state: SearchState, formulation: FormulationState) -> None:
        self._state, self.formulation = state, formulation
        listed = listed_candidates(state.log, formulation.name, precompiled_first=True)
        self._candidates, self._at_once = filter(state.log.admit, listed), 1
        for stage in sorted(formulation.stages, key=lambda stage: bool(stage.problem)):
            engines = [config.engine for config in stage.space.heuristics]
            if engines and all(map(stage.compiler, engines)):
                self.compiler, self.engine_key = stage.traits.provider, (stage.family, engines[0])
                self._at_once = policy.PROBES if stage.problem else 1

    def patience(self) -> float:
        if self.formulation.best or self.compiling >= self._at_once:
            return 0
        return inf if self._state.best_us == inf else policy.OPENING_TRIES * self._state.effort

    def draw(self) -> Candidate | None:
        if not (candidate := next(self._candidates, None)):
            self.stale = inf
        return candidate


class EngineProposer(Proposer):
    """One engine in one stage: its hints and heuristic entries, and then changes to its best configs.

    An engine that has none of those gets fresh draws. The other stages are held at their best.
    """

    def __init__(
        self,
        state: SearchState,
        formulation: FormulationState,
        stage: StageState,
        engine: Engine,
        entries: list[EngineConfig],
    ) -> None:
        self._state, self.formulation, self.stage, self._engine = state, formulation, stage, engine
        self.engine_key = (stage.family, engine.id)
        self.compiler = stage.compiler(engine.id)
        self._entries = deque(config for config in entries if config.engine == engine.id)
        self._named = bool(self._entries)
        fallbacks = (config for config in stage.space.fallbacks if config.engine == engine.id)
        self._fresh = chain(fallbacks, moves.fresh_draws(engine, stage.popularity, state.rng))
        self._around: dict[EngineConfig, Iterator[EngineConfig]] = {}

    @property
    def listed(self) -> bool:
        return bool(self._entries)

    @property
    def record_us(self) -> float:
        ranked = self.stage.ranked.get(self._engine.id)
        return self.formulation.time_with(self.stage, ranked[0]) if ranked else inf

    def patience(self) -> float:
        state, time_us = self._state, self.record_us
        probing = self.compiling < policy.PROBES
        if state.best_us == inf:
            return inf if self._entries and probing else policy.DESPERATE_DRAWS
        if time_us < inf:
            rule = policy.LIST if self._entries else policy.MOVES
        elif probing and (self._named or _worth_the_risk(state, self.stage, self._engine)):
            rule = policy.LIST if self._entries else policy.UNLISTED
            time_us = self.formulation.time_us if self.formulation.best else state.best_us
        else:
            return 0
        rule = rule if self.stage.problem else policy.COPIES
        return rule.draws * state.effort * min(state.best_us / time_us, 1.0) ** rule.steepness

    def draw(self) -> Candidate | None:
        entries, config = (self._entries.popleft() for _ in range(len(self._entries))), None
        new = (config for config in chain(entries, self._moves()) if config not in self.stage.drawn)
        for config in islice(new, policy.SCREENS_PER_DRAW):
            self.stage.drawn.add(config)
            if self._state.log.admit(candidate := self.formulation.changed(self.stage, config)):
                return candidate
        if config is None:
            self.stale = inf
        return None

    def refreshed(self, candidate: Candidate) -> Candidate:
        return self.formulation.changed(self.stage, candidate.configs[self.stage.positions[0]])

    def _moves(self) -> Iterator[EngineConfig]:
        centres = self.stage.ranked.get(self._engine.id, [])[: policy.CENTRES]
        for centre in centres:
            if centre not in self._around:
                start = self.stage.adapted(centre)
                self._around[centre] = moves.around(
                    self._engine, start, self.stage.popularity, self._state.rng
                )
        return chain(*(self._around[centre] for centre in centres), self._fresh)


class Predicted(Proposer):
    """The priors' configs for one stage, of whatever engines. The lists go on beside it as they would."""

    listed = True

    def __init__(
        self,
        state: SearchState,
        formulation: FormulationState,
        stage: StageState,
        configs: list[EngineConfig],
    ) -> None:
        self._state, self.formulation, self.stage, self._configs = state, formulation, stage, deque(configs)
        self.compiler = stage.compiler(configs[0].engine)

    @property
    def record_us(self) -> float:
        return self.formulation.time_us

    def patience(self) -> float:
        if not self._configs or self.compiling >= policy.PROBES:
            return 0
        rule = policy.LIST if self.stage.problem else policy.COPIES
        lead = min(self._state.best_us / self.formulation.time_us, 1.0)
        return policy.PREDICTED_SHARE * rule.draws * self._state.effort * lead**rule.steepness

    def draw(self) -> Candidate | None:
        state, stage, config = self._state, self.stage, self._configs.popleft()
        named = any(each.engine == config.engine for each in stage.space.heuristics)
        if config in stage.drawn or not (
            named or _worth_the_risk(state, stage, stage.engines[config.engine])
        ):
            return None
        stage.drawn.add(config)
        return candidate if state.log.admit(candidate := self.formulation.changed(stage, config)) else None

    def refreshed(self, candidate: Candidate) -> Candidate:
        return self.formulation.changed(self.stage, candidate.configs[self.stage.positions[0]])


def _worth_the_risk(state: SearchState, stage: StageState, engine: Engine) -> bool:
    """Whether an engine that no heuristic names could win, and is affordable if it does not."""
    problem = stage.problem
    if stage.compiler(engine.id) and problem and problem.op == "matmul" and state.effort < policy.DEEP_EFFORT:
        return False
    affordable_us = policy.LONGEST_RISK_S * state.effort * 1e6
    quick = "TENSOR_CORE" in engine.numerical_notes or "CUBLASLT_DEPENDENCY" in engine.behavior_notes
    if quick or not (problem and stage.traits.precompiled):
        return state.best_us * policy.SLOWEST_WITH_TENSOR_CORES < affordable_us
    device = state.log.runner.platform.device
    flops = 0 if DTYPES[problem.dtype].needs_tf32 else problem.flops  # Winograd and FFT engines do less
    least_us = trusted_us(flops / peak_flops(device, "float32") * 1e6, device)
    return least_us < state.best_us < affordable_us / policy.SLOWEST_WITHOUT


def engine_proposers(state: SearchState, formulation: FormulationState) -> Iterator[EngineProposer]:
    """In the order in which hints and heuristics name their engines."""
    for stage in formulation.tuned_stages:
        entries = state.entries(formulation, stage)
        order = dict.fromkeys([*(config.engine for config in entries), *stage.engines])
        for engine in filter(None, map(stage.engines.get, order)):
            yield EngineProposer(state, formulation, stage, engine, entries)


def predicted_proposers(state: SearchState, formulation: FormulationState) -> Iterator[Predicted]:
    """For a formulation that has a time. Configs that compile go apart, so that the others need no slot."""
    assert formulation.best
    for stage in formulation.tuned_stages:
        predicted = state.predicted(stage, formulation.best)
        for compiles in (True, False):
            if configs := [each for each in predicted if bool(stage.compiler(each.engine)) == compiles]:
                yield Predicted(state, formulation, stage, configs)
