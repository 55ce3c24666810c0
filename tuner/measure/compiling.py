"""Compiling stages side by side on the CPU, while the worker goes on timing."""

import os
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from tuner.cuda.driver import why_not_shared
from tuner.errors import CudaError, TunerError
from tuner.execution.executable import compile_stage
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CudnnStage, Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.measure.worker import Worker, WorkerTimeoutError
from tuner.program import Binary, SerializedPlan
from tuner.providers.cudnn.planner import Planner

_MOST_SLOTS = 12
_FREE_BYTES_PER_SLOT = 4 << 30  # a context takes about an eighth of this
_TIMEOUT_S = 60.0

Compiled = Binary | str  # or why it does not build


@dataclass
class _Tally:
    """How the compiler processes have fared in one search."""

    asked: bool = False
    answered: bool = False
    loss: str = ""  # why the last one that did not start, or died, did so


_Job = tuple[Future[Compiled], Stage, EngineConfig, _Tally]
_tallies: dict[int, _Tally] = {}  # by ordinal: one search runs on a GPU at a time


def why_no_compilers(ordinal: int) -> str:
    """Why every compiler process failed in the search in progress, or "" if one worked or none was needed."""
    tally = _tallies.get(ordinal)
    if tally is None or not tally.asked or tally.answered:
        return ""
    # A short search can end before they have had the time to fail.
    return why_not_shared(ordinal) or tally.loss


class PlanCompiler:
    """Runs in a process of its own, as the frontend holds the GIL while cuDNN compiles.

    It needs a CUDA context: from a device profile, the engines that use clusters do not build.
    """

    def __init__(self, ordinal: int) -> None:
        self._planner = Planner.for_device(ordinal)

    def compile(self, problem: Problem, config: EngineConfig) -> SerializedPlan | str:
        try:
            return SerializedPlan(self._planner.build(problem, config).serialize())
        except CudaError as error:
            return error.status


class CompilePool:
    """Its threads are daemons, so a program never waits at exit for a compile that nobody needs."""

    def __init__(self, ordinal: int, architecture: int, free_bytes: int) -> None:
        # Two cores stay free for the search and the worker.
        cores = len(os.sched_getaffinity(0)) - 2
        self.slots = max(1, min(_MOST_SLOTS, cores, free_bytes // _FREE_BYTES_PER_SLOT))
        self._ordinal, self._architecture = ordinal, architecture
        self._tally = _Tally()
        self._workers = [Worker(f"{__name__}:PlanCompiler", ordinal) for _ in range(self.slots)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # a running process is taken first
        for worker in self._workers:
            self._idle.put(worker)
        # Our kernels compile ten times as fast as cuDNN's, and must not queue behind them.
        self._plans: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._kernels: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        for jobs in [self._plans, self._kernels] * self.slots:
            threading.Thread(
                target=self._serve, args=(jobs,), name="cudnn-tuner-compile", daemon=True
            ).start()
        self._futures: dict[tuple[object, EngineConfig], Future[Compiled]] = {}

    def submit(self, stage: Stage, config: EngineConfig) -> "Future[Compiled]":
        key = (stage_key(stage), config)
        if key not in self._futures:
            self._futures[key] = Future()
            job = (self._futures[key], stage, config, self._tally)
            if isinstance(stage, CudnnStage):
                self._tally.asked = True
                _tallies[self._ordinal] = self._tally
                self._plans.put(job)
            else:
                self._kernels.put(job)
        return self._futures[key]

    def forget(self) -> None:
        """Drop the results, and whatever has not started."""
        for future in self._futures.values():
            future.cancel()
        self._futures.clear()
        self._tally.asked = False
        self._tally = _Tally()  # a compile that is still running counts for the search that asked for it

    def stop(self) -> None:
        """End the processes. They start again when needed."""
        self.forget()
        for worker in self._workers:
            worker.kill()

    def _serve(self, jobs: "queue.SimpleQueue[_Job]") -> None:
        while True:
            future, stage, config, tally = jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._compile(stage, config, tally))
                except TunerError as error:
                    future.set_result(
                        error.status if isinstance(error, CudaError) else f"compiling failed: {error}"
                    )
                except Exception as error:
                    future.set_exception(error)

    def _compile(self, stage: Stage, config: EngineConfig, tally: _Tally) -> Compiled:
        if not isinstance(stage, CudnnStage):
            return compile_stage(stage, config, self._architecture)
        worker = self._idle.get()
        try:
            compiled: Compiled = worker.call(
                "compile", stage.problem, config, returns=SerializedPlan | str, timeout_s=_TIMEOUT_S
            )
        except TunerError as error:
            if not (worker.alive or isinstance(error, WorkerTimeoutError)):  # those are the config's doing
                tally.loss = str(error)
            raise
        finally:
            self._idle.put(worker)
        tally.answered = True
        return compiled
