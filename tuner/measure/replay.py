"""A runner that answers from a recording, on a clock that advances by the recorded costs."""

from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from tuner.errors import InputError
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Formulation
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.recording import RecordedProblem, Recording

NOT_RECORDED = "not recorded"


class ReplayRunner:
    """Needs neither a GPU nor cuDNN. A candidate that the recording lacks is unsupported: not recorded."""

    def __init__(self, recording: Recording) -> None:
        self.platform: Platform = recording.platform
        self.compile_slots = recording.compile_slots
        self._problems = {recorded.item.problem: recorded for recorded in recording.problems}
        self._clock_s = 0.0
        self._open: _Answers | None = None

    @property
    def _answers(self) -> "_Answers":
        if self._open is None:
            raise RuntimeError("no problem is open")
        return self._open

    @property
    def path(self) -> list[Candidate]:
        """What the recorded search of the open problem ran, in order. An exhaustive recording has no path."""
        recorded = self._answers.recorded
        return [] if recorded.exhaustive else [trial.candidate for trial in recorded.trials]

    def now_s(self) -> float:
        return self._clock_s

    def open(self, problem: AnyProblem, limits: Limits) -> tuple[Formulation, ...]:
        if problem not in self._problems:
            held = "; ".join(describe(known) for known in self._problems)
            raise InputError(f"the recording does not hold {describe(problem)}; it holds {held or 'nothing'}")
        recorded = self._problems[problem]
        if limits.cold_l2 != recorded.limits.cold_l2:
            raise InputError(
                f"{describe(problem)} was recorded with cold_l2={recorded.limits.cold_l2}, which changes "
                "every time; replay it with the same setting"
            )
        self._open = _Answers(recorded, self.platform, limits, self._clock_s)
        self._clock_s += recorded.open_s
        return tuple(each.formulation for each in recorded.formulations)

    def spaces(self, formulation: str) -> tuple[KnobSpace, ...]:
        """An exhaustive recording gives the values that it ran through, so that a search stays on them."""
        recorded = self._answers.formulations[formulation]
        self._clock_s += recorded.spaces_s
        return recorded.spaces

    def screen(self, candidate: Candidate) -> Trial | None:
        rejection = self._answers.rejection(candidate)
        if not rejection or rejection.reason != NOT_RECORDED:
            self._clock_s += self._answers.recorded.screen_s
        return rejection

    def ready(self, candidates: Sequence[Candidate], wait_s: float = 0.0) -> list[Candidate]:
        due_s = {candidate: self._answers.due_s(candidate, self._clock_s) for candidate in candidates}
        if due_s:
            self._clock_s = max(self._clock_s, min(*due_s.values(), self._clock_s + wait_s))
        return [candidate for candidate, at_s in due_s.items() if at_s <= self._clock_s]

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        """The trial as it was recorded, dropped or not."""
        if rejection := self._answers.rejection(candidate):
            return rejection
        trial = self._answers.trial(candidate)
        compiled_at_s = self._answers.due_s(candidate, self._clock_s)
        self._clock_s = max(self._clock_s, compiled_at_s) + trial.cost_s
        return trial

    def finals(self, candidates: Sequence[Candidate], seed: int) -> list[Trial]:
        """The recorded final rounds if they held all of these, else the figures of the recorded search.

        Times from the two are never mixed, as they were taken at different moments.
        """
        answers = self._answers
        together = all(candidate in answers.finals for candidate in candidates)
        trials = []
        for candidate in candidates:
            trial = answers.rejection(candidate) or answers.trial(candidate)
            final = answers.finals.get(candidate)
            if final and trial.outcome is Outcome.TIMED and (together or final.outcome is not Outcome.TIMED):
                trial = final
            trials.append(trial)
            self._clock_s += final.cost_s if final else answers.final_s
        return trials

    def close(self) -> None:
        self._open = None


class _Answers:
    """One recorded problem, under limits that may differ from those it was recorded with."""

    def __init__(self, recorded: RecordedProblem, platform: Platform, limits: Limits, start_s: float) -> None:
        self.recorded = recorded
        self.formulations = {each.formulation.name: each for each in recorded.formulations}
        self.finals = {trial.candidate: trial for trial in recorded.finals}
        self.final_s = fmean([trial.cost_s for trial in recorded.finals] or [0.0])
        self._compiles = {each.candidate: each.cost_s for each in recorded.compiles}
        # A path is followed one candidate at a time, whereas the search that took it compiled ahead.
        self._due_s = (
            {} if recorded.exhaustive else {each: start_s + self._compiles[each] for each in self._compiles}
        )
        self._limits = limits
        self._trials = {trial.candidate: trial for trial in recorded.trials}
        self._rejections = {trial.candidate: trial for trial in recorded.rejections}
        self._given = given = recorded.formulations[0]
        self._denials = Denials(given.formulation.stages[0], given.spaces[0], platform, recorded.limits)

    def due_s(self, candidate: Candidate, now_s: float) -> float:
        """When a candidate is compiled. Asking for the first time starts it."""
        return self._due_s.setdefault(candidate, now_s + self._compiles.get(candidate, 0.0))

    def rejection(self, candidate: Candidate) -> Trial | None:
        known = self._trials.get(candidate) or self._rejections.get(candidate)
        if known is None:
            reason = "it did not build when recorded" if self._was_screened(candidate) else NOT_RECORDED
            return Trial(candidate, Outcome.UNSUPPORTED, reason)
        most_bytes = self._limits.max_workspace_bytes
        if most_bytes is not None and (known.workspace_bytes or 0) > most_bytes:
            reason = f"it needs {known.workspace_bytes} bytes of workspace, over the limit of {most_bytes}"
            return Trial(candidate, Outcome.OVER_WORKSPACE, reason, workspace_bytes=known.workspace_bytes)
        if self._might_fit_now(known):
            return Trial(candidate, Outcome.UNSUPPORTED, NOT_RECORDED)
        return None if candidate in self._trials else known

    def trial(self, candidate: Candidate) -> Trial:
        trial = self._trials[candidate]
        if not self._over_shared_memory(trial):
            return trial
        reason = (
            f"it needs {trial.shared_memory_bytes} bytes of shared memory, "
            f"over the limit of {self._limits.max_shared_memory_bytes}"
        )
        unmeasured = replace(trial, time_us=None, spread_us=None, dropped=False, error=None)
        return replace(unmeasured, outcome=Outcome.OVER_SHARED_MEMORY, reason=reason)

    def _over_shared_memory(self, trial: Trial) -> bool:
        most_bytes = self._limits.max_shared_memory_bytes
        return most_bytes is not None and (trial.shared_memory_bytes or 0) > most_bytes

    def _might_fit_now(self, trial: Trial) -> bool:
        """Whether a limit that has since been raised is all that kept a candidate from being timed."""
        now, then = self._limits, self.recorded.limits
        if trial.outcome is Outcome.OVER_WORKSPACE:
            return now.max_workspace_bytes != then.max_workspace_bytes
        if trial.outcome is Outcome.OVER_SHARED_MEMORY:
            changed = now.max_shared_memory_bytes != then.max_shared_memory_bytes
            return changed and not self._over_shared_memory(trial)
        return False

    def _was_screened(self, candidate: Candidate) -> bool:
        if not self.recorded.exhaustive or candidate.formulation != self._given.formulation.name:
            return False
        return self._given.spaces[0].allows(candidate.configs[0]) and not self._denials.reason(
            candidate.configs[0]
        )
