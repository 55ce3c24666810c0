"""Compiling stages side by side on the CPU, while the worker goes on timing."""

import os
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from tuner.cuda.driver import why_not_shared
from tuner.errors import CudaError, TunerError
from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.platform import Platform
from tuner.measure.worker import Worker, WorkerTimeoutError
from tuner.program import Binary
from tuner.providers.registry import Providers

_MOST_SLOTS = 12
_FREE_BYTES_PER_SLOT = 4 << 30  # a context takes about an eighth of this
_TIMEOUT_S = 60.0

Compiled = Binary | str  # or why it does not build


@dataclass
class _Tally:
    """How the compiler processes that need the device have fared in one search."""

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


class Compiler:
    """The provider of `sample`, made at once, so that no config is blamed for a device that is refused."""

    def __init__(self, sample: Stage, platform: Platform, ordinal: int | None) -> None:
        self._provider = Providers(platform, ordinal).provider_for(sample)

    def compile(self, stage: Stage, config: EngineConfig) -> Compiled:
        try:
            return self._provider.compile(stage, config)
        except CudaError as error:
            return error.status


class CompilePool:
    """Each provider has a queue and compilers of its own, so that a quick one never waits for a slow one.

    Its threads are daemons, so a program never waits at exit for a compile that nobody needs.
    """

    def __init__(self, ordinal: int, platform: Platform, free_bytes: int) -> None:
        # Two cores stay free for the search and the worker.
        cores = len(os.sched_getaffinity(0)) - 2
        self.slots = max(1, min(_MOST_SLOTS, cores, free_bytes // _FREE_BYTES_PER_SLOT))
        self._ordinal, self._platform = ordinal, platform
        self._tally = _Tally()
        self._workers: list[Worker] = []
        self._queues: dict[str, queue.SimpleQueue[_Job]] = {}
        self._futures: dict[tuple[Stage, EngineConfig], Future[Compiled]] = {}

    def submit(self, stage: Stage, config: EngineConfig) -> "Future[Compiled]":
        key = (stage_key(stage), config)
        if key not in self._futures:
            self._futures[key] = Future()
            tally = self._tally if stage.traits.needs_device else _Tally()
            tally.asked, _tallies[self._ordinal] = True, self._tally
            jobs = self._queues.get(stage.traits.provider) or self._new_queue(stage)
            jobs.put((self._futures[key], stage, config, tally))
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

    def _new_queue(self, stage: Stage) -> "queue.SimpleQueue[_Job]":
        jobs = self._queues[stage.traits.provider] = queue.SimpleQueue()
        idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # a running process is taken first
        ordinal = self._ordinal if stage.traits.needs_device else None
        for _ in range(self.slots):
            self._workers.append(Worker(f"{__name__}:Compiler", stage, self._platform, ordinal))
            idle.put(self._workers[-1])
            threading.Thread(
                target=self._serve, args=(jobs, idle), name="cudnn-tuner-compile", daemon=True
            ).start()
        return jobs

    def _serve(self, jobs: "queue.SimpleQueue[_Job]", idle: "queue.LifoQueue[Worker]") -> None:
        while True:
            future, stage, config, tally = jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._compile(stage, config, tally, idle))
                except TunerError as error:
                    future.set_result(
                        error.status if isinstance(error, CudaError) else f"compiling failed: {error}"
                    )
                except Exception as error:
                    future.set_exception(error)

    def _compile(
        self, stage: Stage, config: EngineConfig, tally: _Tally, idle: "queue.LifoQueue[Worker]"
    ) -> Compiled:
        if stage.traits.compiles == "in_thread":
            return Compiler(stage, self._platform, None).compile(stage, config)
        worker = idle.get()
        try:
            compiled: Compiled = worker.call("compile", stage, config, returns=Compiled, timeout_s=_TIMEOUT_S)
        except TunerError as error:
            if not (worker.alive or isinstance(error, WorkerTimeoutError)):  # those are the config's doing
                tally.loss = str(error)
            raise
        finally:
            idle.put(worker)
        tally.answered = True
        return compiled
