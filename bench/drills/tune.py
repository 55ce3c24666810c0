"""`cudnn-tuner tune` with a recording in the GPU's place, for the drills and nothing else.

The command, the search, the locks, the cache and the worker process are the real ones. The product never
stores a replayed winner, so these are stored under a card whose name no GPU has.
"""

import signal
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from tuner.graphs.builder import Graph
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Formulation
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.measure.recording import SHIPPED_RECORDING, Recording, read_recording
from tuner.measure.replay import ReplayRunner
from tuner.measure.worker import Worker
from tuner.program import Program

_TIMEOUT_S = 60.0
_TRIALS = 30


@cache
def recording() -> Recording:
    shipped = read_recording(SHIPPED_RECORDING)
    device = replace(shipped.platform.device, name="Replayed for a drill")
    return replace(shipped, platform=replace(shipped.platform, device=device))


class Replayer:
    """Runs in the worker."""

    def __init__(self) -> None:
        self._runner = ReplayRunner(recording())

    def open(self, problem: Problem, limits: Limits) -> None:
        self._runner.open(problem, limits)

    def run(self, candidate: Candidate) -> Trial:
        return self._runner.run(candidate)


class _WorkerReplay(ReplayRunner):
    def __init__(self, ordinal: int) -> None:
        super().__init__(recording())
        self._worker = Worker("bench.drills.tune:Replayer")

    def open(self, problem: Problem, limits: Limits) -> tuple[Formulation, ...]:
        self._worker.call("open", problem, limits, timeout_s=_TIMEOUT_S)
        self._offered = super().open(problem, limits)
        return self._offered

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        super().run(candidate, cutoff_us)  # advances the clock
        trial: Trial = self._worker.call("run", candidate, returns=Trial, timeout_s=_TIMEOUT_S)
        return trial

    def program(self, candidate: Candidate) -> Program:
        (formulation,) = (each for each in self._offered if each.name == candidate.formulation)
        return Program(formulation, candidate.configs, (None,) * len(candidate.configs))

    def stop(self) -> None:
        self._worker.kill()


def write_workloads(folder: Path) -> list[str]:
    """The recorded problems as files, in order."""
    paths = [folder / f"problem-{number}.json" for number in range(len(recording().items))]
    for path, item in zip(paths, recording().items, strict=True):
        path.write_text(Graph.from_problem(item.problem).to_json())
    return list(map(str, paths))


def tune(arguments: Sequence[str]) -> None:
    from tuner.cli import gpu, main
    from tuner.measure import gpu_runner
    from tuner.providers import platform
    from tuner.tuning import live

    gpu.usable_gpu = platform.live_platform = lambda ordinal=0: recording().platform
    live.ordinal_of = lambda device: 0
    gpu_runner.GpuRunner = _WorkerReplay
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    sys.argv[1:] = ["tune", *arguments, "--trials", str(_TRIALS)]
    main()


if __name__ == "__main__":
    tune(sys.argv[1:])
