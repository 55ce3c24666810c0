"""What the search needs from whatever measures its candidates."""

from collections.abc import Sequence
from typing import Protocol

from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Formulation
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Trial


class Runner(Protocol):
    """Measures the candidates of one problem at a time. A candidate's failure is a trial, never raised."""

    @property
    def platform(self) -> Platform: ...

    @property
    def compile_slots(self) -> int:
        """How many candidates can be compiling side by side."""

    def now_s(self) -> float:
        """The clock that budgets are kept by."""

    def open(self, problem: AnyProblem, limits: Limits) -> tuple[Formulation, ...]:
        """Turn to `problem`, and give the formulations on offer, the graph as given first."""

    def spaces(self, formulation: str) -> tuple[KnobSpace, ...]:
        """The space of each stage, with each knob's whole range and no `values` chosen yet."""

    def screen(self, candidate: Candidate) -> Trial | None:
        """The rejection of a candidate that is unsupported or over the workspace limit, else None.

        This neither compiles nor uses the GPU, so a candidate that passes may still fail in `run`.
        """

    def ready(self, candidates: Sequence[Candidate], wait_s: float = 0.0) -> list[Candidate]:
        """Those that `run` need not compile for, in order. The others start compiling in the background.

        Waits up to `wait_s` for the first to become ready.
        """

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        """Build, check and time a candidate. One clearly slower than `cutoff_us` is dropped after one run."""

    def finals(self, candidates: Sequence[Candidate], seed: int) -> list[Trial]:
        """Check timed candidates again and time them afresh in shuffled rounds; one trial each, in order.

        Under `Limits.deterministic`, one that does not repeat bit for bit is denied.
        """

    def close(self) -> None:
        """Release what the open problem holds."""
