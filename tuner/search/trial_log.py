"""The trials of one problem. Every candidate reaches the runner through here, once, past the deny rules."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from math import inf

from tuner.errors import NoCandidateError
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Stage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.runner import Runner
from tuner.providers.platform import require_dtypes
from tuner.result import time_of
from tuner.search import policy

LASTING = (Outcome.TIMED, Outcome.WRONG, Outcome.CRASHED, Outcome.TIMED_OUT)  # the rest may pass another day


def family_of(stage: Stage) -> Hashable:
    """Equal for stages in which an engine's number means the same engine."""
    return stage.traits, stage.problem and (stage.problem.op, bool(stage.problem.epilogue))


class TrialLog:
    """Opens `problem` on the runner. The caller closes the runner."""

    def __init__(self, runner: Runner, problem: AnyProblem, limits: Limits) -> None:
        require_dtypes(problem, runner.platform.device)
        self.runner = runner
        self.problem = problem
        self.limits = limits
        self._start_s = runner.now_s()
        self.formulations = {formulation.name: formulation for formulation in runner.open(problem, limits)}
        self.as_given = next(iter(self.formulations))
        self.trials: dict[Candidate, Trial] = {}
        self.ran: list[Candidate] = []  # in order, with those of an earlier search
        self.restored: set[Candidate] = set()
        self.fatal: set[tuple[Hashable, int]] = set()  # each stage family's engines that crashed or hung
        self._late_failures: Counter[Hashable] = Counter()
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
            self._add(trial)
            self.restored.add(candidate)

    def take_up(self, trial: Trial) -> None:
        """`restore`, except that a rejection is only remembered, and not told to a sampler."""
        if trial.outcome in LASTING:
            self.restore(trial)
        else:
            self.trials.setdefault(trial.candidate, trial)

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
        if self.fatal and (fatal := self.fatal.intersection(self._engines(candidate))):
            reason = f"engine {min(id for _, id in fatal)} has crashed or timed out"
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

    def run(self, candidate: Candidate, cutoff_us: float = inf) -> Trial:
        """The candidate's trial, which is run only if it is admitted."""
        if self.admit(candidate):
            self._add(self.runner.run(candidate, cutoff_us if cutoff_us < inf else None))
        return self.trials[candidate]

    def finals(self, candidates: Sequence[Candidate], seed: int) -> list[Trial]:
        """The fresh trials of those that pass. A failure replaces the candidate's earlier trial."""
        fresh = self.runner.finals(candidates, seed)
        for failed in (trial for trial in fresh if trial.outcome is not Outcome.TIMED):
            self.trials[failed.candidate] = failed
            self._late_failures[engines := self._engines(failed.candidate)] += 1
            if self._late_failures[engines] > policy.LATE_FAILURES:
                reason = f"many with the same engines failed the final rounds, such as: {failed.reason}"
                for alike in {trial.candidate for trial in self.timed()}.difference(candidates):
                    if self._engines(alike) == engines:
                        self.trials[alike] = Trial(alike, Outcome.DENIED, reason)
        return [trial for trial in fresh if trial.outcome is Outcome.TIMED]

    def timed(self) -> list[Trial]:
        """Fastest first."""
        return sorted((t for t in self.trials.values() if t.outcome is Outcome.TIMED), key=time_of)

    def entrants(self, timed: Sequence[Trial], most: int) -> tuple[list[Candidate], list[Candidate]]:
        """Of these, fastest first: those close to the best, and the best of the graph as given."""
        close = [t for t in timed[:most] if time_of(t) <= time_of(timed[0]) * policy.FINALIST_MARGIN]
        given = [t for t in timed if t.candidate.formulation == self.as_given][:1]
        return [t.candidate for t in close], [t.candidate for t in given]

    def failure(self, trials: Sequence[Trial] | None = None) -> NoCandidateError:
        """Why none of `trials`, by default all of them, gave a winner."""
        trials = list(self.trials.values()) if trials is None else trials
        reasons = "; ".join(_reasons(trials)) or "cuDNN offers no engine for it"
        return NoCandidateError(f"no candidate for {describe(self.problem)}: {reasons}")

    def _add(self, trial: Trial) -> None:
        """A crash or a time-out costs seconds, so its engine gets no second chance in any formulation."""
        candidate, name = trial.candidate, trial.candidate.formulation
        self.trials[candidate] = trial
        self.ran.append(candidate)
        if trial.outcome in (Outcome.CRASHED, Outcome.TIMED_OUT):
            sound = [t.candidate.configs for t in self.timed() if t.candidate.formulation == name]
            new = [at for at, config in enumerate(candidate.configs) if all(s[at] != config for s in sound)]
            # Where several stages are new, those that only copy are the least likely cause.
            blamed = [at for at in new if self.formulations[name].stages[at].problem] or new
            self.fatal.update(self._engines(candidate)[at] for at in blamed)
            self._screened.clear()

    def _engines(self, candidate: Candidate) -> tuple[tuple[Hashable, int], ...]:
        stages = zip(self.formulations[candidate.formulation].stages, candidate.configs, strict=True)
        return tuple((family_of(stage), config.engine) for stage, config in stages)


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
