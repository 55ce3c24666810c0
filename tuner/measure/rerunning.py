"""Running stored programs on the GPU, in a worker, against the reference."""

from contextlib import closing

from msgspec.structs import replace

from tuner.cache.checking import EntryCheck, judged
from tuner.cache.entry import Entry
from tuner.cuda.driver import why_not_shared
from tuner.errors import TunerError, UnavailableError
from tuner.execution.rebuilding import rebuilt
from tuner.knob_spaces.trials import Candidate
from tuner.measure.gpu_runner import GpuRunner
from tuner.measure.worker import WorkerStartError
from tuner.program import Program
from tuner.providers.registry import Providers


class StoredRunner(GpuRunner):
    """Measures an entry's own stages and native code, where its parent would make them anew."""

    def __init__(self, ordinal: int) -> None:
        try:
            super().__init__(ordinal)
        except WorkerStartError as error:
            raise UnavailableError(f"{error}. {why_not_shared(ordinal)}".strip()) from error
        self._stored_on = ordinal

    def program(self, candidate: Candidate) -> Program:
        return self._stored

    def rerun(self, check: EntryCheck, entry: Entry, most_slowdown: float) -> EntryCheck:
        try:
            if entry.needs_rebuild:
                entry = rebuilt(entry, Providers.for_device(self._stored_on))
            self._stored = entry.program
            self._keep_warm = not entry.winner.cold_weights  # as it was timed when it was tuned
            with closing(self):
                self.open(entry.key.problem, entry.key.limits)
                (trial,) = self.finals([entry.winner.candidate], 0)
        except UnavailableError:
            raise
        except TunerError as error:
            return replace(check, status="failed", reason=str(error))
        return judged(check, trial, most_slowdown)
