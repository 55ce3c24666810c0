"""What tuning one problem gives back."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal
from xml.etree.ElementTree import Element

from msgspec import Struct

from tuner.graphs.describe import describe
from tuner.graphs.errors import TunerError
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.trials import Trial
from tuner.markup import duration, factor, html, table, tag
from tuner.text import candidate_text, counted, format_bytes, limits_text, plain, platform_text

if TYPE_CHECKING:
    from optuna import Study
else:
    Study = Any  # for whatever reads the annotations at run time, since optuna is slow to import

Source = Literal["searched", "cached", "replayed"]

REPLAYED = "Replayed from a recording: these times were not measured in this run."
_RUNNERS_UP = 3


class TuneResult(Struct, frozen=True, kw_only=True):
    """The winner and the baseline carry the figures of the final rounds; `trials`, those of the search.

    A result from the cache has no trials and no study. A replayed one holds recorded times, and its
    `elapsed_s` is the sum of recorded costs.
    """

    name: str
    problem: AnyProblem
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
        return (
            f"<TuneResult {plain(self.name)}: {self.time_us:.1f} us, {self.speedup:.2f}x the baseline, "
            f"{self.winner.candidate}, {len(self.trials)} trials, {self.source}{', noisy' * self.noisy}>"
        )

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        shown = (self.winner.candidate, self.baseline.candidate)
        others = sorted((t for t in self.trials if t.time_us and t.candidate not in shown), key=time_of)
        search = f"{counted(len(self.trials), 'trial')} in {self.elapsed_s:.1f} s"
        facts = [describe(self.problem), platform_text(self.platform), f"limits: {limits_text(self.limits)}"]
        facts.append("from the cache" if self.source == "cached" else search)
        return html(
            tag(
                # The classes keep a notebook from typesetting a name that holds dollar signs.
                "div.tex2jax_ignore.mathjax_ignore",
                tag("p", tag("b", self.name or facts[0]), tag("br"), "; ".join(facts)),
                tag("p", tag("b", REPLAYED)) if self.source == "replayed" else None,
                comparison_table(self, others[:_RUNNERS_UP]),
            )
        )


class TuneFailure(Struct, frozen=True):
    """A problem that could not be tuned, and why."""

    name: str
    problem: AnyProblem
    count: int
    error: TunerError


def time_of(trial: Trial) -> float:
    """The microseconds of a timed trial."""
    if trial.time_us is None:
        raise ValueError(f"{trial.candidate} ended {trial.outcome}, so it has no time")
    return trial.time_us


def comparison_table(result: TuneResult, others: Sequence[Trial] = ()) -> Element:
    roles = [("winner", result.winner), ("baseline", result.baseline), *(("also timed", t) for t in others)]
    header = ("", "time", "speed-up", "TFLOP/s", "workspace", "shared memory", "error", "candidate")
    rows = (
        (
            tag("b", role),
            duration(trial.time_us),
            factor(time_of(result.baseline) / time_of(trial)),
            f"{result.problem.flops / time_of(trial) / 1e6:.1f}",
            format_bytes(trial.workspace_bytes),
            format_bytes(trial.shared_memory_bytes),
            "-" if trial.error is None else f"{trial.error:.1e}",
            tag("code", candidate_text(trial.candidate)),
        )
        for role, trial in roles
    )
    return table(header, rows, figures=range(1, 7))
