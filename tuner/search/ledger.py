"""The trials of one problem. Every candidate reaches the runner through here, once, past the deny rules."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tuner.errors import NoCandidateError
from tuner.graphs.describe import describe
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CudnnStage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.runner import Runner
from tuner.result import time_of


class Ledger:
    """Opens `problem` on the runner. The caller closes the runner."""

    def __init__(self, runner: Runner, problem: Problem, limits: Limits) -> None:
        self.runner = runner
        self.problem = problem
        self.limits = limits
        self._start_s = runner.now_s()
        self.formulations = {formulation.name: formulation for formulation in runner.open(problem, limits)}
        self.as_given = next(iter(self.formulations))
        self.trials: dict[Candidate, Trial] = {}
        self.ran: list[Candidate] = []  # in order, with those of an earlier search
        self.restored: set[Candidate] = set()
        self._screened: set[Candidate] = set()
        self._spaces: dict[str, tuple[KnobSpace, ...]] = {}
        self._denials: dict[str, list[Denials]] = {}

    @property
    def elapsed_s(self) -> float:
        return self.runner.now_s() - self._start_s

    @property
    def runs(self) -> int:
        return len(self.ran) - len(self.restored)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        start_s = self.runner.now_s()
        yield
        self._start_s += self.runner.now_s() - start_s

    def restore(self, trial: Trial) -> None:
        """Take a trial from an earlier search in place of running it. Finalists are always run afresh."""
        candidate = trial.candidate
        formulation = self.formulations.get(candidate.formulation)
        fits = formulation is not None and len(formulation.stages) == len(candidate.configs)
        whole = trial.outcome is not Outcome.TIMED or (trial.time_us or 0) > 0
        if fits and whole and candidate not in self.trials and not self.deny(candidate):
            self.trials[candidate] = trial
            self.ran.append(candidate)
            self.restored.add(candidate)

    def spaces(self, formulation: str) -> tuple[KnobSpace, ...]:
        if formulation not in self._spaces:
            self._spaces[formulation] = self.runner.spaces(formulation)
        return self._spaces[formulation]

    def denials(self, formulation: str) -> list[Denials]:
        if formulation not in self._denials:
            stages = zip(self.formulations[formulation].stages, self.spaces(formulation), strict=True)
            platform = self.runner.platform
            self._denials[formulation] = [Denials(*pair, platform, self.limits) for pair in stages]
        return self._denials[formulation]

    def deny(self, candidate: Candidate) -> bool:
        """Whether the candidate is denied, which is then its outcome."""
        for denials, config in zip(self.denials(candidate.formulation), candidate.configs, strict=True):
            if reason := denials.reason(config):
                self.trials[candidate] = Trial(candidate, Outcome.DENIED, reason)
                return True
        return False

    def admit(self, candidate: Candidate) -> bool:
        """Whether the candidate is new and may be run. If it is turned down, that is its outcome."""
        if candidate in self.trials:
            return False
        if candidate not in self._screened:
            if self.deny(candidate):
                return False
            if rejection := self.runner.screen(candidate):
                self.trials[candidate] = rejection
                return False
            self._screened.add(candidate)
        return True

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        """The candidate's trial, which is run only if it is admitted."""
        if self.admit(candidate):
            self.trials[candidate] = self.runner.run(candidate, cutoff_us)
            self.ran.append(candidate)
            if self.trials[candidate].outcome is Outcome.TIMED_OUT:
                self._deny_engine(candidate)
        return self.trials[candidate]

    def _deny_engine(self, late: Candidate) -> None:
        """A time-out costs seconds, so no other config of its engine gets the chance of a second one."""
        stages = self.formulations[late.formulation].stages
        for stage, denials, config in zip(stages, self.denials(late.formulation), late.configs, strict=True):
            if isinstance(stage, CudnnStage):
                denials.engines[config.engine] = f"engine {config.engine} has timed out"
        self._screened.clear()

    def finals(self, candidates: Sequence[Candidate], seed: int) -> list[Trial]:
        """The fresh trials of those that pass. A failure replaces the candidate's earlier trial."""
        fresh = self.runner.finals(candidates, seed)
        self.trials.update((t.candidate, t) for t in fresh if t.outcome is not Outcome.TIMED)
        return [trial for trial in fresh if trial.outcome is Outcome.TIMED]

    def timed(self) -> list[Trial]:
        """Fastest first."""
        return sorted((t for t in self.trials.values() if t.outcome is Outcome.TIMED), key=time_of)

    def failure(self, trials: Sequence[Trial] | None = None) -> NoCandidateError:
        """Why none of `trials`, by default all of them, gave a winner."""
        trials = list(self.trials.values()) if trials is None else trials
        reasons = "; ".join(_reasons(trials)) or "cuDNN offers no engine for it"
        return NoCandidateError(f"no candidate for {describe(self.problem)}: {reasons}")


def _reasons(trials: Sequence[Trial]) -> Iterator[str]:
    for outcome, setting, what, needs in (
        (Outcome.OVER_WORKSPACE, "max_workspace", "workspace", "workspace_bytes"),
        (Outcome.OVER_SHARED_MEMORY, "max_shared_memory", "shared memory", "shared_memory_bytes"),
    ):
        sizes = [size for t in trials if t.outcome is outcome and (size := getattr(t, needs)) is not None]
        if sizes:
            yield (
                f"the smallest candidate over {setting} needs {min(sizes):,} bytes of {what}, "
                f"so raise {setting} to at least that"
            )
    for outcome, count in Counter(trial.outcome for trial in trials).items():
        example = next((t.reason for t in trials if t.outcome is outcome and t.reason), "")
        yield f"{count} {outcome.replace('_', ' ')}" + (f" ({example})" if example else "")
