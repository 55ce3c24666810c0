"""What tuning one problem gives back."""

from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from tuner.graphs.errors import TunerError
from tuner.graphs.problem import Problem
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.trials import Trial

if TYPE_CHECKING:
    from optuna import Study
else:
    Study = Any  # for whatever reads the annotations at run time, since optuna is slow to import

Source = Literal["searched", "cached", "replayed"]


class TuneResult(Struct, frozen=True, kw_only=True):
    """The winner and the baseline carry the figures of the final rounds; `trials`, those of the search.

    A result from the cache has no trials and no study. A replayed one holds recorded times, and its
    `elapsed_s` is the sum of recorded costs.
    """

    name: str
    problem: Problem
    count: int
    platform: Platform
    limits: Limits
    winner: Trial
    baseline: Trial
    trials: tuple[Trial, ...] = ()
    study: "Study | None" = None
    elapsed_s: float = 0.0
    source: Source = "searched"

    @property
    def time_us(self) -> float:
        return time_of(self.winner)

    @property
    def speedup(self) -> float:
        """The baseline's time over the winner's."""
        return time_of(self.baseline) / self.time_us

    @property
    def tflops(self) -> float:
        return self.problem.flops / self.time_us / 1e6

    @property
    def noisy(self) -> bool:
        """Whether other work shared the GPU during the final rounds. The winner is verified all the same."""
        return self.winner.noisy

    def __repr__(self) -> str:
        from tuner.report.text import plain  # the report's modules import this one

        return (
            f"<TuneResult {plain(self.name)}: {self.time_us:.1f} us, {self.speedup:.2f}x the baseline, "
            f"{self.winner.candidate}, {len(self.trials)} trials, {self.source}{', noisy' * self.noisy}>"
        )

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        from tuner.report.details import notebook_html

        return notebook_html(self)


class TuneFailure(Struct, frozen=True):
    """A problem that could not be tuned, and why."""

    name: str
    problem: Problem
    count: int
    error: TunerError


def time_of(trial: Trial) -> float:
    """The microseconds of a timed trial."""
    if trial.time_us is None:
        raise ValueError(f"{trial.candidate} ended {trial.outcome}, so it has no time")
    return trial.time_us
