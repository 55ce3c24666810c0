"""What runs beside each GPU, in a process of its own, and what passes to and from it."""

from contextlib import closing
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.trials import Candidate
from tuner.measure.recording import Recording
from tuner.measure.replay import ReplayRunner
from tuner.program import Program
from tuner.result import TuneResult
from tuner.search.budget import Budget
from tuner.search.request import Request, run_search
from tuner.tuning import live

AGENT = f"{__name__}:Agent"


class Job(Struct, frozen=True):
    item: Item
    limits: Limits
    budget_s: float
    trials: int | None = None
    seed: int = 0
    exhaustive: bool = False
    hints: tuple[Candidate, ...] = ()
    sampler: str | None = None


class Answer(Struct, frozen=True):
    """A replay has no `program`, so nothing that could be stored."""

    result: TuneResult  # without its study, which stays in the agent
    program: Program | None = None


class Agent:
    """Searches on one GPU, or in `recording` if there is one. It never opens a cache."""

    def __init__(self, ordinal: int, recording: Recording | None) -> None:
        self._ordinal, self._recording = ordinal, recording

    def platform(self) -> Platform:
        """Starts the worker too, so that a GPU that cannot measure is found before it is given a problem."""
        if self._recording:
            return self._recording.platform
        with live.gpu_runner(self._ordinal) as runner:
            return runner.platform

    def tune(self, job: Job) -> Answer:
        budget = Budget(job.budget_s, job.trials or inf)
        request = Request(job.limits, budget, job.seed, job.exhaustive, sampler=job.sampler, hints=job.hints)
        if self._recording:
            with closing(ReplayRunner(self._recording)) as runner:
                return Answer(replace(run_search(runner, job.item, request, "replayed"), study=None))
        result, program = live.search_on(self._ordinal, job.item, request)
        return Answer(replace(result, study=None), program)
