"""Leads: the lines of enquiry that compete for a search's trials."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, islice, zip_longest
from math import inf
from random import Random

from graphs.stages import Contraction
from knob_spaces.engines import Engine, EngineConfig
from knob_spaces.trials import Candidate
from tuner.search import moves
from tuner.search.baseline import listed_candidates
from tuner.search.ledger import Ledger
from tuner.search.standings import StageStandings, Standings

_FIRST_ENTRIES = 10  # as many as PyTorch times
_FIRST_COMPILED_ENTRIES = 2
_SCREENS_PER_TRIAL = 12  # about as many as take the time of one trial
_CENTRES = 3
_CENTRE_MARGIN = 1.15


class Tier(IntEnum):
    """A lead waits until those of earlier tiers have nothing to offer."""

    FIRST_ENTRIES = 0
    OPENINGS = 1
    HEURISTICS = 2
    CONTEST = 3
    FALLBACKS = 4


@dataclass
class Outlook:
    """What all the leads of a search see."""

    ledger: Ledger
    rng: Random
    effort: float
    best_us: float = inf
    can_risk: bool = True  # whether a candidate hundreds of times slower than the best is affordable
    hints: dict[Hashable, EngineConfig] = field(default_factory=dict)  # the best config of each stage

    def patience(self, trials: float, time_us: float, steepness: int) -> float:
        """`trials` for a lead that stands level with the best, and ever fewer the further it is behind."""
        lead = 1.0 if time_us <= self.best_us else self.best_us / time_us
        return trials * self.effort * lead**steepness


class Lead(ABC):
    """A source of candidates. It is followed while its trials since its last gain are within its patience."""

    compiles = False
    awaited = True  # whether a search with nothing else to do waits for this lead's compiles

    def __init__(self, outlook: Outlook, standings: Standings) -> None:
        self.outlook = outlook
        self.standings = standings
        self.stale = 0
        self.in_flight = 0

    @property
    def tier(self) -> Tier:
        return Tier.CONTEST

    @abstractmethod
    def patience(self) -> float:
        """Zero while there is nothing to draw."""

    @abstractmethod
    def draw(self) -> Candidate | None:
        """The next candidate that passes the screen."""

    def refreshed(self, candidate: Candidate) -> Candidate:
        """A candidate drawn earlier, brought up to date with what was learnt while it compiled."""
        return candidate

    def record_us(self) -> float:
        """The time to beat for a trial to count as a gain."""
        return self.standings.time_us


class Opening(Lead):
    """Looks for a first timed candidate of a formulation with several stages."""

    def __init__(self, outlook: Outlook, standings: Standings) -> None:
        super().__init__(outlook, standings)
        self._candidates: Iterator[Candidate] | None = listed_candidates(outlook.ledger, standings.name)
        self.compiles = any(stage.compiles(id) for stage in standings.stages for id in stage.engines)

    @property
    def tier(self) -> Tier:
        return Tier.OPENINGS if self.stale < 2 else Tier.CONTEST

    def patience(self) -> float:
        if self.standings.leader or self.in_flight or not self._candidates:
            return 0
        return inf if self.outlook.best_us == inf else 24 * self.outlook.effort

    def draw(self) -> Candidate | None:
        candidate = next(filter(self.outlook.ledger.admit, self._candidates or ()), None)
        if candidate is None:
            self._candidates = None
        return candidate


class StageLead(Lead):
    """Changes one stage of its formulation's leader."""

    def __init__(self, outlook: Outlook, standings: Standings, stage: StageStandings) -> None:
        super().__init__(outlook, standings)
        self.stage = stage

    def refreshed(self, candidate: Candidate) -> Candidate:
        return self.standings.candidate(self.stage, candidate.configs[self.stage.positions[0]])

    def _first_admitted(self, configs: Iterable[EngineConfig]) -> Candidate | None:
        candidates = (self.standings.candidate(self.stage, config) for config in configs)
        return next(filter(self._admit, candidates), None)

    def _admit(self, candidate: Candidate) -> bool:
        config = candidate.configs[self.stage.positions[0]]
        if config in self.stage.drawn:
            return False
        self.stage.drawn.add(config)
        return self.outlook.ledger.admit(candidate)


class Listed(StageLead):
    """Walks down a list of entries, either all precompiled or all in need of compiling."""

    def __init__(
        self, outlook: Outlook, standings: Standings, stage: StageStandings, entries: list[EngineConfig]
    ) -> None:
        super().__init__(outlook, standings, stage)
        self._entries = deque(entries)
        self._drawn = 0
        self._as_given = standings.name == outlook.ledger.as_given
        self.compiles = stage.compiles(entries[0].engine)

    @property
    def tier(self) -> Tier:
        if self._as_given and self._drawn < (_FIRST_COMPILED_ENTRIES if self.compiles else _FIRST_ENTRIES):
            return Tier.FIRST_ENTRIES
        if not self.standings.leader and self._drawn < 2:
            return Tier.OPENINGS
        contends = self.standings.time_us <= self.outlook.best_us * (2.0 if self._as_given else 1.0)
        contends |= self._as_given and not self.standings.leader
        return Tier.HEURISTICS if contends and not self.compiles else Tier.CONTEST

    def patience(self) -> float:
        if not self._entries:
            return 0
        if self.tier < Tier.CONTEST or self.outlook.best_us == inf:
            return inf
        if not self.standings.leader:
            return 24 * self.outlook.effort
        # Entries far down a list can be several times faster than its first, so this falls slowly.
        return self.outlook.patience(48, self.standings.time_us, steepness=3)

    def draw(self) -> Candidate | None:
        self._drawn += 1
        hint = self.outlook.hints.get(self.stage.key)
        hints = [hint] if hint and self.stage.compiles(hint.engine) == self.compiles else []
        return self._first_admitted(chain(hints, self._remaining()))

    def _remaining(self) -> Iterator[EngineConfig]:
        while self._entries:
            yield self._entries.popleft()


class Fallbacks(Listed):
    """The fallback list, whose engines can be a hundred times slower than the best."""

    @property
    def tier(self) -> Tier:
        return Tier.FALLBACKS if self.standings.leader or self.stage.heuristics else Tier.HEURISTICS

    def patience(self) -> float:
        if not self._entries:
            return 0
        if self.outlook.best_us == inf:
            return inf
        if not self.outlook.can_risk:
            return 0
        if not self.standings.leader:
            return 2
        return self.outlook.patience(8, self.standings.time_us, steepness=5)


class EngineLead(StageLead):
    def __init__(self, outlook: Outlook, standings: Standings, stage: StageStandings, engine: Engine) -> None:
        super().__init__(outlook, standings, stage)
        self.engine = engine
        self.compiles = stage.compiles(engine.id)

    def _engine_us(self) -> float:
        """The formulation's time with the best config of this engine."""
        ranked = self.stage.ranked(self.engine.id)
        return self.standings.time_with(self.stage, ranked[0]) if ranked else inf


class Neighbours(EngineLead):
    """Changes one or two knobs of the best few configs of an engine."""

    def __init__(self, outlook: Outlook, standings: Standings, stage: StageStandings, engine: Engine) -> None:
        super().__init__(outlook, standings, stage, engine)
        self._near: dict[EngineConfig, Iterator[EngineConfig]] = {}
        self._far: dict[EngineConfig, Iterator[EngineConfig]] = {}
        self._exhausted_at = 0  # how many configs had been timed when the neighbourhoods last ran out

    def record_us(self) -> float:
        return self._engine_us()

    def patience(self) -> float:
        timed = len(self.stage.ranked(self.engine.id))
        if timed in (0, self._exhausted_at) or self.engine.id in self.stage.fatal_engines:
            return 0
        # The right split, or the right shape for one of our kernels, makes up a far wider gap than a tile.
        elastic = not isinstance(self.stage.stage, Contraction) or self.engine.has_knob("SPLIT_K")
        return self.outlook.patience(120, self.record_us(), steepness=4 if elastic else 6)

    def draw(self) -> Candidate | None:
        ranked = self.stage.ranked(self.engine.id)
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


class Exploration(EngineLead):
    """Looks for a first timed config of an engine that no list has supplied one for."""

    def __init__(self, outlook: Outlook, standings: Standings, stage: StageStandings, engine: Engine) -> None:
        super().__init__(outlook, standings, stage, engine)
        self._draws = moves.fresh_draws(engine, stage.popularity, outlook.rng)
        self._exhausted = False
        listed = any(config.engine == engine.id for config in stage.heuristics)
        self._last_resort = not listed and any(config.engine == engine.id for config in stage.fallbacks)
        # The general fusion engines take seconds to compile, and the heuristics list them for the
        # convolutions that they suit.
        is_conv = isinstance(stage.stage, Contraction) and stage.stage.problem.conv is not None
        self.awaited = listed or not (is_conv and engine.has_knob("KERNEL_CFG"))

    @property
    def tier(self) -> Tier:
        return Tier.FALLBACKS if self._last_resort else Tier.CONTEST

    def patience(self) -> float:
        if self._exhausted or self.engine.id in self.stage.fatal_engines:
            return 0
        if self.stage.ranked(self.engine.id):
            # One config says little of an engine, so one that is not hopeless gets a second draw.
            return 2 if self.stale == 1 and self._engine_us() < 4 * self.outlook.best_us else 0
        if self.outlook.best_us == inf:
            return 4
        return self.outlook.patience(3, self.standings.time_us, steepness=8) * self.outlook.can_risk

    def record_us(self) -> float:
        return 0.0

    def draw(self) -> Candidate | None:
        screens = 600 if self.outlook.best_us == inf else int(32 * self.outlook.effort)
        candidate = self._first_admitted(islice(self._draws, screens))
        self._exhausted = candidate is None
        return candidate


def stage_leads(outlook: Outlook, standings: Standings) -> Iterator[Lead]:
    for stage in standings.stages:
        for kind, entries in ((Listed, stage.heuristics), (Fallbacks, stage.fallbacks)):
            for compiles in (False, True):
                if alike := [config for config in entries if stage.compiles(config.engine) == compiles]:
                    yield kind(outlook, standings, stage, alike)
        for engine in stage.engines.values():
            yield Neighbours(outlook, standings, stage, engine)
            yield Exploration(outlook, standings, stage, engine)


def _alternating(*sources: Iterator[EngineConfig]) -> Iterator[EngineConfig]:
    return (config for turn in zip_longest(*sources) for config in turn if config)
