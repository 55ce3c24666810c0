"""The leads that change one stage of a formulation."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, zip_longest
from math import inf

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.stages import CudnnStage, Gather
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.floor import peak_flops, trusted_us
from tuner.knob_spaces.trials import Candidate
from tuner.search import moves
from tuner.search.lead import Compiler, Lead, Outlook, Tier
from tuner.search.standings import StageStandings, Standings

_FIRST_ENTRIES = 10  # as many as PyTorch times
_FIRST_COMPILED_ENTRIES = 2
_PROBES = 4  # compiles of an engine before any of them has been timed
_SCREENS_PER_TRIAL = 12  # about as many as take the time of one trial
_CENTRES = 3
_CENTRE_MARGIN = 1.15
_DEEP_EFFORT = 1.5  # from here on, engines that seldom win are compiled too

# How far behind the best time a formulation may be, to deserve:
_LIST_WITHIN = 1.5  # the first entries of its lists
_COMPILES_WITHIN = 1.2  # a first compile of each engine
_POLISH_WITHIN = 1.1  # other configs of its gathers

# What one run of an engine that no heuristic names may take, in runs of the best candidate.
_SLOWEST_WITH_TENSOR_CORES = 30
_SLOWEST_WITHOUT = 1000


class StageLead(Lead):
    """Changes one stage of its formulation's leader. If `engine` is compiled, so is all that it draws."""

    def __init__(self, outlook: Outlook, standings: Standings, stage: StageStandings, engine: int) -> None:
        super().__init__(outlook, standings)
        self.stage = stage
        self.engine_id = engine
        self.engine_key = (stage.kind, engine)
        if stage.compiles(engine):
            self.compiler = Compiler.CUDNN if stage.kind else Compiler.OURS

    def refreshed(self, candidate: Candidate) -> Candidate:
        return self.standings.candidate(self.stage, candidate.configs[self.stage.positions[0]])

    def _engine_us(self) -> float:
        """The formulation's time with the best config of this engine."""
        ranked = self.stage.ranked(self.engine_id)
        return self.standings.time_with(self.stage, ranked[0]) if ranked else inf

    def _too_early(self) -> bool:
        """A gather's default is close to its best, so its knobs wait until the winner is in sight."""
        if not isinstance(self.stage.stage, Gather) or not self.standings.leader:
            return False
        return not (self.outlook.polishing and self.within(_POLISH_WITHIN))

    def _worth_the_risk(self, engine: Engine | None) -> bool:
        """Whether an engine that no heuristic names could win, and is affordable if it does not."""
        outlook = self.outlook
        if not self.stage.kind or not engine or _uses_tensor_cores(engine):
            return outlook.best_us * _SLOWEST_WITH_TENSOR_CORES < outlook.risk_us
        return self._least_without_us < outlook.best_us < outlook.risk_us / _SLOWEST_WITHOUT

    @cached_property
    def _least_without_us(self) -> float:
        """What the arithmetic takes without tensor cores. In float32, Winograd and FFT engines do less."""
        work = self.stage.stage
        if not isinstance(work, CudnnStage) or DTYPES[work.problem.dtype].needs_tf32:
            return 0.0
        device = self.outlook.ledger.runner.platform.device
        return trusted_us(work.problem.flops / peak_flops(device, "float32") * 1e6, device)

    def _first_admitted(self, configs: Iterable[EngineConfig]) -> Candidate | None:
        for config in configs:
            if config not in self.stage.drawn:
                self.stage.drawn.add(config)
                if self.outlook.ledger.admit(candidate := self.standings.candidate(self.stage, config)):
                    return candidate
        return None


class Listed(StageLead):
    """Walks down a list of entries: all the precompiled ones, or those of one compiled engine."""

    def __init__(
        self, outlook: Outlook, standings: Standings, stage: StageStandings, entries: list[EngineConfig]
    ) -> None:
        super().__init__(outlook, standings, stage, entries[0].engine)
        self._entries = deque(entries)
        self._drawn = 0
        self._as_given = standings.name == outlook.ledger.as_given

    @property
    def tier(self) -> Tier:
        first = self._drawn < (_FIRST_COMPILED_ENTRIES if self.compiler else _FIRST_ENTRIES)
        if self._as_given and first:
            return Tier.FIRST_ENTRIES
        if not self.standings.leader and self._drawn < 2:
            return Tier.OPENINGS
        if self.compiler:
            return Tier.HEURISTICS if first and self.within(_COMPILES_WITHIN) else Tier.CONTEST
        if self._as_given and not self.standings.leader:
            return Tier.HEURISTICS
        return Tier.HEURISTICS if self.within(_LIST_WITHIN if first else 1.0) else Tier.CONTEST

    def patience(self) -> float:
        if self._too_early():
            return 0
        if self.tier < Tier.CONTEST or self.outlook.best_us == inf:
            return inf
        if not self.standings.leader:
            return 24 * self.outlook.effort
        if self.compiler is Compiler.CUDNN:
            if not self.stage.ranked(self.engine_id):
                unproven = self.outlook.patience(24, self.standings.time_us, steepness=6)
                return unproven if self.in_flight < _PROBES else 0
            return self.outlook.patience(48, self._engine_us(), steepness=4)
        # Entries far down a list can be several times faster than its first, so this falls slowly.
        patience = self.outlook.patience(48, self.standings.time_us, steepness=3)
        has_room = self.standings.floor_us * 2 < self.outlook.best_us and self.within(10)
        return max(patience, 2) if has_room else patience

    def draw(self) -> Candidate | None:
        self._drawn += 1
        shared = self.outlook.stage_bests.get(self.stage.key)
        if shared and (shared.engine == self.engine_id or not self.stage.compiles(shared.engine)):
            self._drawn -= shared not in self.stage.drawn
            self._entries.appendleft(shared)
        candidate = self._first_admitted(self._remaining())
        self.spent = not self._entries
        return candidate

    def _remaining(self) -> Iterator[EngineConfig]:
        while self._entries:
            yield self._entries.popleft()


class Seeded(Listed):
    """Configs that did well on other problems."""

    @property
    def tier(self) -> Tier:
        return Tier.HEURISTICS

    def patience(self) -> float:
        behind = not self.within(_LIST_WITHIN if self.compiler else 3)
        return 0 if behind or self._too_early() or not self.standings.leader else inf


class Fallbacks(Listed):
    """The fallback list, whose engines can be a thousand times slower than the best."""

    @property
    def tier(self) -> Tier:
        return Tier.FALLBACKS if self.standings.leader or self.stage.heuristics else Tier.HEURISTICS

    def patience(self) -> float:
        if self.outlook.best_us == inf:
            return inf
        if not self.standings.leader:
            return 2
        return self.outlook.patience(8, self.standings.time_us, steepness=5)

    def _remaining(self) -> Iterator[EngineConfig]:
        for config in super()._remaining():
            if self.outlook.best_us == inf or self._worth_the_risk(self.stage.engines.get(config.engine)):
                yield config


class Neighbours(StageLead):
    """Changes one or two knobs of the best few configs of an engine."""

    def __init__(self, outlook: Outlook, standings: Standings, stage: StageStandings, engine: Engine) -> None:
        super().__init__(outlook, standings, stage, engine.id)
        self.engine = engine
        self._near: dict[EngineConfig, Iterator[EngineConfig]] = {}
        self._far: dict[EngineConfig, Iterator[EngineConfig]] = {}
        self._exhausted_at = 0  # how many configs had been timed when the neighbourhoods last ran out
        self._trials = 12 if isinstance(stage.stage, Gather) else 120
        # The right split, or the right shape for a compiled kernel, makes up a far wider gap than a tile.
        self._steepness = 3 if not stage.kind else 4 if self.compiler or engine.has_knob("SPLIT_K") else 6

    def record_us(self) -> float:
        return self._engine_us()

    def patience(self) -> float:
        timed = len(self.stage.ranked(self.engine_id))
        if timed in (0, self._exhausted_at) or self.engine_id in self.stage.fatal_engines:
            return 0
        return (
            0 if self._too_early() else self.outlook.patience(self._trials, self.record_us(), self._steepness)
        )

    def draw(self) -> Candidate | None:
        ranked = self.stage.ranked(self.engine_id)
        margin_us = self.record_us() * _CENTRE_MARGIN
        best, *others = [c for c in ranked[:_CENTRES] if self.standings.time_with(self.stage, c) <= margin_us]
        arguments = (self.stage.popularity, self.outlook.rng)
        for centre in (best, *others):
            if centre not in self._near:
                changes = moves.one_knob_changes(self.engine, centre, *arguments)
                self._near[centre] = _alternating(changes, moves.crossings(centre, list(ranked)))
                self._far[centre] = moves.two_knob_changes(self.engine, centre, *arguments)
                if any(centre.get(knob.name) is None for knob in self.engine.knobs):
                    # Where cuDNN's defaults stand is unknown, so nothing is nearer than anything else.
                    anywhere = islice(moves.fresh_draws(self.engine, *arguments), 32)
                    self._far[centre] = _alternating(anywhere, self._far[centre])
        wider = [*(self._near[centre] for centre in others), self._far[best]]
        self.outlook.rng.shuffle(wider)
        configs = chain(self._near[best], *wider, *(self._far[centre] for centre in others))
        for screens, config in enumerate((c for c in configs if c not in self.stage.drawn), start=1):
            if candidate := self._first_admitted([config]):
                return candidate
            if screens == _SCREENS_PER_TRIAL:
                self.stale += 1  # a neighbourhood where little builds costs time too
                return None
        self._exhausted_at = len(ranked)
        return None


class Exploration(StageLead):
    """Looks for a first good config of an engine that no list has supplied one for."""

    def __init__(self, outlook: Outlook, standings: Standings, stage: StageStandings, engine: Engine) -> None:
        super().__init__(outlook, standings, stage, engine.id)
        self.engine = engine
        self._draws = moves.fresh_draws(engine, stage.popularity, outlook.rng)
        self._listed = any(config.engine == engine.id for config in stage.heuristics)
        self._last_resort = not self._listed and any(c.engine == engine.id for c in stage.fallbacks)
        # A compiled engine's configs differ tenfold, so it takes several to judge it.
        self._enough = 2 * _PROBES if self.compiler is Compiler.CUDNN else 2
        # Beside cuBLASLt and the compiled engines that the heuristics name, a matmul's other compiled
        # engines seldom win, and they take longer than a usual search to compile.
        is_matmul = isinstance(stage.stage, CudnnStage) and stage.stage.problem.conv is None
        self._long_shot = bool(self.compiler) and is_matmul and not self._listed

    @property
    def tier(self) -> Tier:
        if self._last_resort:
            return Tier.FALLBACKS
        # A compile costs the search nothing until it is done, and must start early to be done in time.
        return Tier.HEURISTICS if self.compiler and self.stale < _PROBES else Tier.CONTEST

    def patience(self) -> float:
        if self.engine_id in self.stage.fatal_engines or self._too_early():
            return 0
        if self.stage.ranked(self.engine_id):
            hopeful = self.stale and self._engine_us() < 4 * self.outlook.best_us
            return self._enough if hopeful and self.within(_LIST_WITHIN) else 0
        if self.outlook.best_us == inf:
            return _PROBES
        if (self._long_shot and self.outlook.effort < _DEEP_EFFORT) or (self.compiler and self._listed):
            return 0
        patience = self.outlook.patience(_PROBES if self.compiler else 3, self.standings.time_us, steepness=6)
        return patience if patience >= self.stale + 1 and self._worth_the_risk(self.engine) else 0

    def record_us(self) -> float:
        return 0.0

    def draw(self) -> Candidate | None:
        screens = 600 if self.outlook.best_us == inf else int(32 * self.outlook.effort)
        candidate = self._first_admitted(islice(self._draws, screens))
        self.spent = candidate is None
        return candidate


def _uses_tensor_cores(engine: Engine) -> bool:
    # cuBLASLt uses them, and has no note of it.
    return "TENSOR_CORE" in engine.numerical_notes or "CUBLASLT_DEPENDENCY" in engine.behavior_notes


def _alternating(*sources: Iterator[EngineConfig]) -> Iterator[EngineConfig]:
    return (config for turn in zip_longest(*sources) for config in turn if config)
