"""A lead is a line of enquiry that competes for a search's trials."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from math import inf
from random import Random

from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.trials import Candidate
from tuner.search.baseline import listed_candidates
from tuner.search.experience import Experience
from tuner.search.ledger import Ledger
from tuner.search.standings import Standings

_AWAITED_WITHIN = 1.5  # of the best time


class Tier(IntEnum):
    """A lead waits until those of earlier tiers have nothing to offer."""

    FIRST_ENTRIES = 0
    OPENINGS = 1
    HEURISTICS = 2
    CONTEST = 3
    FALLBACKS = 4


class Compiler(Enum):
    """What must compile a lead's candidates. Each has slots of its own."""

    OURS = "ours"
    CUDNN = "cudnn"


@dataclass
class Outlook:
    """What all the leads of a search see."""

    ledger: Ledger
    rng: Random
    effort: float
    experience: Experience
    hints: Sequence[Candidate] = ()  # good on similar problems
    best_us: float = inf
    risk_us: float = inf  # the longest run that is affordable
    polishing: bool = False  # whether the formulations have had their openings
    stage_bests: dict[Hashable, EngineConfig] = field(default_factory=dict)

    def patience(self, trials: float, time_us: float, steepness: int) -> float:
        """`trials` for a lead that stands level with the best, and ever fewer the further it is behind."""
        lead = 1.0 if time_us <= self.best_us else self.best_us / time_us
        return trials * self.effort * lead**steepness


class Lead(ABC):
    """A source of candidates. It is followed while its trials since its last gain are within its patience."""

    compiler: Compiler | None = None
    engine_key: tuple[Hashable, int] = (None, 0)  # what its compile times are remembered under

    def __init__(self, outlook: Outlook, standings: Standings) -> None:
        self.outlook = outlook
        self.standings = standings
        self.stale = 0
        self.in_flight = 0
        self.spent = False  # it will never draw again

    @property
    def tier(self) -> Tier:
        return Tier.CONTEST

    @property
    def awaited(self) -> bool:
        """Whether a search with nothing else to do waits for this lead's compiles."""
        return not self.standings.leader or self.within(_AWAITED_WITHIN)

    def within(self, factor: float) -> bool:
        """Whether its formulation takes at most `factor` times the best time."""
        return self.standings.time_us <= self.outlook.best_us * factor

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
    """Looks for a first timed candidate of a formulation with several stages, precompiled entries first."""

    def __init__(self, outlook: Outlook, standings: Standings) -> None:
        super().__init__(outlook, standings)
        self._candidates: Iterator[Candidate] = listed_candidates(
            outlook.ledger, standings.name, precompiled_first=True
        )
        self.compiler = Compiler.OURS
        for stage in standings.stages:
            if stage.kind and stage.heuristics and all(stage.compiles(c.engine) for c in stage.heuristics):
                self.compiler, self.engine_key = Compiler.CUDNN, (stage.kind, stage.heuristics[0].engine)

    @property
    def tier(self) -> Tier:
        return Tier.OPENINGS if self.stale < 2 else Tier.CONTEST

    def patience(self) -> float:
        if self.standings.leader or self.in_flight:
            return 0
        return inf if self.outlook.best_us == inf else 12 * self.outlook.effort

    def draw(self) -> Candidate | None:
        candidate = next(filter(self.outlook.ledger.admit, self._candidates), None)
        self.spent = candidate is None
        return candidate
