"""Candidates, and what became of them."""

from enum import StrEnum

from msgspec import Struct

from tuner.knob_spaces.engines import EngineConfig


class Candidate(Struct, frozen=True, order=True):
    """A formulation, by name, with a config for each of its stages."""

    formulation: str
    configs: tuple[EngineConfig, ...]

    def __str__(self) -> str:
        return f"{self.formulation}: {' | '.join(map(str, self.configs))}"


class Outcome(StrEnum):
    TIMED = "timed"
    UNSUPPORTED = "unsupported"
    OVER_WORKSPACE = "over_workspace"
    OVER_SHARED_MEMORY = "over_shared_memory"
    DENIED = "denied"
    WRONG = "wrong"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"


class Trial(Struct, frozen=True, omit_defaults=True):
    """A candidate with its outcome. A figure is None where the trial ended before it was known."""

    candidate: Candidate
    outcome: Outcome
    reason: str = ""
    time_us: float | None = None  # the median, for a timed trial
    spread_us: float | None = None  # the interquartile range of the timings
    dropped: bool = False  # clearly slow, so `time_us` comes from a single run
    workspace_bytes: int | None = None  # scratch buffers included
    shared_memory_bytes: int | None = None
    error: float | None = None  # relative to the reference
    cost_s: float = 0.0  # what the trial took out of the budget
    noisy: bool = False  # other work shared the GPU during its final rounds
    hard_checked: bool = False  # it passed on hard data too, as finalists must
    libraries: tuple[tuple[str, str], ...] = ()  # the optional ones that a finalist uses, with their versions
    cold_weights: bool = False  # it was timed with its weights out of L2
    cold_us: float | None = None  # a short finalist's single run after L2 was emptied, its launch included
