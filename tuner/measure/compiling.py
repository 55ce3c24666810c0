"""Compiling stages side by side on the CPU, while the worker goes on timing."""

import os
import queue
from concurrent.futures import Future, ThreadPoolExecutor

from graphs.problem import Problem
from graphs.stages import Contraction, Stage
from knob_spaces.engines import EngineConfig
from tuner.backend.planner import Planner
from tuner.errors import CudaError, TunerError
from tuner.measure.worker import Worker
from tuner.program import Binary, SerializedPlan
from tuner.runtime.executable import compile_stage

_MOST_SLOTS = 12
_FREE_BYTES_PER_SLOT = 4 << 30  # a context takes about an eighth of this
_TIMEOUT_S = 60.0

Compiled = Binary | str  # or why it does not build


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
    def __init__(self, ordinal: int, architecture: int, free_bytes: int) -> None:
        # Two cores stay free for the search and the worker.
        cores = len(os.sched_getaffinity(0)) - 2
        self.slots = max(1, min(_MOST_SLOTS, cores, free_bytes // _FREE_BYTES_PER_SLOT))
        self._architecture = architecture
        self._workers = [Worker(f"{__name__}:PlanCompiler", ordinal) for _ in range(self.slots)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # a running process is taken first
        for worker in self._workers:
            self._idle.put(worker)
        # Our kernels compile ten times as fast as cuDNN's, and must not queue behind them.
        self._plan_threads = ThreadPoolExecutor(self.slots, "cudnn-tuner-plan")
        self._kernel_threads = ThreadPoolExecutor(self.slots, "cudnn-tuner-kernel")
        self._futures: dict[tuple[Stage, EngineConfig], Future[Compiled]] = {}

    def submit(self, stage: Stage, config: EngineConfig) -> "Future[Compiled]":
        if (stage, config) not in self._futures:
            if isinstance(stage, Contraction):
                future = self._plan_threads.submit(self._compile_plan, stage.problem, config)
            else:
                future = self._kernel_threads.submit(self._compile_kernel, stage, config)
            self._futures[stage, config] = future
        return self._futures[stage, config]

    def forget(self) -> None:
        """Drop the results, and whatever has not started."""
        for future in self._futures.values():
            future.cancel()
        self._futures.clear()

    def stop(self) -> None:
        """End the processes. They start again when needed."""
        self.forget()
        for worker in self._workers:
            worker.kill()

    def _compile_plan(self, problem: Problem, config: EngineConfig) -> Compiled:
        worker = self._idle.get()
        try:
            return worker.call("compile", problem, config, returns=SerializedPlan | str, timeout_s=_TIMEOUT_S)
        except TunerError as error:
            return f"compiling failed: {error}"
        finally:
            self._idle.put(worker)

    def _compile_kernel(self, stage: Stage, config: EngineConfig) -> Compiled:
        try:
            return compile_stage(stage, config, self._architecture)
        except CudaError as error:
            return error.status
