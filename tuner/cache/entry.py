"""What the cache holds: keys, and the winners that they map to."""

import hashlib
import time
from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec import Struct, field
from msgspec.structs import force_setattr

from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform, installed_version
from tuner.knob_spaces.trials import Outcome, Trial
from tuner.program import Program
from tuner.result import TuneResult

UNTUNED = "untuned"  # starts the `reason` of a winner that the heuristics chose


class Key(Struct, frozen=True, omit_defaults=True):
    """All that a winner depends on. Defaults are omitted, so that a new field leaves old digests valid."""

    problem: AnyProblem
    platform: Platform
    limits: Limits
    alignment_bytes: int = ALIGNMENT_BYTES

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:32]


def outdated(winner: Trial) -> list[str]:
    """Each optional library that it uses and that has another version here. A cubin needs none installed."""
    versions = ((name, then, installed_version(name)) for name, then in winner.libraries)
    return [f"{name} {then}, not {now}" for name, then, now in versions if now not in (None, then)]


class Summary(Struct, frozen=True):
    """The part of an entry that lists and reports need. It is read without the code and the trials."""

    key: Key
    name: str
    count: int
    winner: Trial
    baseline: Trial
    outcomes: dict[str, int]
    elapsed_s: float
    created_s: float
    needs_rebuild: bool = False


class Entry(Struct, frozen=True):
    """A winner, how to build it, and the search that found it.

    Unsupported trials are most of a search and tell the least, so they are counted in `outcomes` and left
    out of `trials`.
    """

    key: Key
    name: str
    count: int
    program: Program
    winner: Trial
    baseline: Trial
    trials: Sequence[Trial] = ()
    elapsed_s: float = 0.0  # how long the search took
    outcomes: dict[str, int] = {}  # counted from `trials` unless given
    created_s: float = field(default_factory=time.time)  # since the Unix epoch
    needs_rebuild: bool = False  # imported without trust: no native code, and configs yet to be checked
    tuned: bool = True  # False for the choice that `on_miss="heuristic"` makes, which is never stored

    def __post_init__(self) -> None:
        if not self.outcomes:
            force_setattr(self, "outcomes", dict(Counter(trial.outcome.value for trial in self.trials)))
            kept = tuple(trial for trial in self.trials if trial.outcome is not Outcome.UNSUPPORTED)
            force_setattr(self, "trials", kept)

    @property
    def summary(self) -> Summary:
        return Summary(*(getattr(self, name) for name in Summary.__struct_fields__))

    def result_for(self, item: Item) -> TuneResult:
        """Under the item's own name and count, as another workload may have tuned the problem."""
        return TuneResult(
            name=item.name,
            problem=item.problem,
            count=item.count,
            platform=self.key.platform,
            limits=self.key.limits,
            winner=self.winner,
            baseline=self.baseline,
            source="cached",
        )
