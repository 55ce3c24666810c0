"""Compiling stages side by side on the CPU, while the worker goes on timing."""

import atexit
import os
import queue
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module

from tuner.cuda.driver import why_not_shared
from tuner.errors import CudaError, TunerError
from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.platform import Platform
from tuner.measure.backlog import Backlog, Compiled, Part
from tuner.measure.worker import Worker, WorkerTimeoutError
from tuner.providers.registry import Providers
from tuner.thread_pool import ThreadPool

_MOST_SLOTS = 12
_FREE_BYTES_PER_SLOT = 4 << 30  # a context takes about an eighth of this
_TIMEOUT_S = 60.0
_STARTED_AHEAD = 4  # processes, for the first compiles of a formulation
_BACKLOG_SHARE = 1 / 3  # of the slots, even if a search fills them all: its last guesses are worth less
NICENESS = 5  # where compiles outnumber the cores, the search and the timing go first


@dataclass
class _Tally:
    """How the compiler processes that need the device have fared in one search."""

    asked: bool = False
    answered: bool = False
    loss: str = ""  # why the last one that did not start, or died, did so

    def include(self, other: "_Tally") -> None:
        self.answered |= other.answered
        self.loss = other.loss or self.loss


class _Job(Future[Compiled]):
    def __init__(self, stage: Stage, config: EngineConfig, tally: _Tally) -> None:
        super().__init__()
        self.stage, self.config, self.tally = stage, config, tally


_tallies: dict[int, _Tally] = {}  # by ordinal: one search runs on a GPU at a time
_in_threads: set[_Job] = set()
_exiting = threading.Event()
os.register_at_fork(after_in_child=_in_threads.clear)


@atexit.register
def _await_threads() -> None:
    """NVRTC crashes if it is running while its library is unloaded. Later compiles go to processes."""
    _exiting.set()
    wait(_in_threads.copy(), _TIMEOUT_S)


@contextmanager
def _awaited_at_exit(job: _Job) -> Iterator[bool]:
    """False if it is too late for that."""
    _in_threads.add(job)
    try:
        yield not _exiting.is_set()
    finally:
        _in_threads.discard(job)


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


class CompilerProcess(Compiler):
    def __init__(self, sample: Stage, platform: Platform, ordinal: int | None) -> None:
        with suppress(OSError):
            os.nice(NICENESS)
        super().__init__(sample, platform, ordinal)
        if sample.traits.library:
            with suppress(Exception):  # a broken one is reported by each compile
                import_module(sample.traits.library)


class _Slot:
    """A compiler process. A job that comes while it is starting waits for it."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.lock = worker, threading.Lock()

    def start(self) -> None:
        with self.lock, suppress(TunerError, OSError):  # its first job tries again, and reports it
            self.worker.start()


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="cudnn-tuner-compile", daemon=True).start()


class CompilePool:
    """Each provider has a queue and compilers of its own, so that a quick one never waits for a slow one.

    Its threads are daemons, so at exit a program waits only for the compiles that are running in them.
    """

    def __init__(self, ordinal: int, platform: Platform, free_bytes: int) -> None:
        # Two cores stay free for the search and the worker.
        cores = len(os.sched_getaffinity(0)) - 2
        self.slots = max(1, min(_MOST_SLOTS, cores, free_bytes // _FREE_BYTES_PER_SLOT))
        self._ordinal, self._platform = ordinal, platform
        self._tally = _Tally()
        self._workers: list[Worker] = []
        self._on_device: list[Worker] = []  # those of them that hold a context
        self._queues: dict[str, queue.SimpleQueue[_Job]] = {}
        self._idle: dict[str, list[_Slot]] = {}  # the last is taken first, as it is likeliest to be running
        self._futures: dict[Part, _Job] = {}  # of the search in progress
        self._unfinished: set[Future[Compiled]] = set()
        self._lock = threading.Lock()  # the backlog starts jobs from any thread
        self.backlog = Backlog(
            lambda stage, config: self._start(_Job(stage, config, _Tally())),
            lambda running: len(self._unfinished) < self.slots or running + 1 <= self.slots * _BACKLOG_SHARE,
        )

    def submit(self, stage: Stage, config: EngineConfig) -> "Future[Compiled]":
        key = (stage_key(stage), config)
        if key not in self._futures:
            tally = self._tally if stage.traits.needs_device else _Tally()
            tally.asked, _tallies[self._ordinal] = True, self._tally
            if job := self.backlog.claim(key):
                job.add_done_callback(lambda _, theirs=job.tally: tally.include(theirs))  # type: ignore[misc]
            self._futures[key] = job or self._start(_Job(stage, config, tally))
        return self._futures[key]

    def start_ahead(self, stages: Iterable[Stage]) -> None:
        """Start in the background a few of the processes that these stages are sure to need.

        Those that need the device wait for their first job, as a context takes memory and disturbs timing.
        """
        for stage in {each.traits.provider: each for each in stages}.values():
            if stage.traits.compiles == "in_process" and not stage.traits.needs_device:
                self._queue(stage)
                for slot in self._idle[stage.traits.provider][-_STARTED_AHEAD:]:
                    if not slot.worker.alive:
                        _in_background(slot.start)

    def forget(self, owner: Hashable = None) -> None:
        """Drop whatever of a search has not started. The backlog keeps the rest, if it works for `owner`."""
        self.backlog.keep(owner, {part: job for part, job in self._futures.items() if not job.cancel()})
        self._futures.clear()
        self._tally.asked = False
        self._tally = _Tally()  # a compile that is still running counts for the search that asked for it

    def stop(self) -> None:
        """End the processes. They start again when needed."""
        self.backlog.cancel()
        self.forget()
        for worker in self._workers:
            worker.kill()

    def leave_the_device(self, kept: int) -> None:
        """End all but `kept` of the processes that hold GPU memory, unless a later search needs them."""
        if not self.backlog.is_wanted:
            next_up = [slot.worker for idle in self._idle.values() for slot in idle[::-1][:kept]]
            with ThreadPool(self.slots) as threads:  # each takes a moment to give up its context
                for worker in (each for each in self._on_device if each.alive and each not in next_up):
                    threads.submit(worker.kill)

    def _start(self, job: _Job) -> _Job:
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.discard)
        self._queue(job.stage).put(job)
        return job

    def _queue(self, stage: Stage) -> "queue.SimpleQueue[_Job]":
        with self._lock:
            if (provider := stage.traits.provider) not in self._queues:
                jobs = self._queues[provider] = queue.SimpleQueue()
                idle = self._idle[provider] = []
                arguments = stage, self._platform, self._ordinal if stage.traits.needs_device else None
                for _ in range(self.slots):
                    worker = Worker(f"{__name__}:CompilerProcess", *arguments)
                    self._workers.append(worker)
                    if stage.traits.needs_device:
                        self._on_device.append(worker)
                    idle.append(_Slot(worker))
                    _in_background(self._serve, jobs, idle)
            return self._queues[provider]

    def _serve(self, jobs: "queue.SimpleQueue[_Job]", idle: list[_Slot]) -> None:
        while True:
            if (job := jobs.get()).set_running_or_notify_cancel():
                try:
                    job.set_result(self._in_a_slot(job, idle))
                except TunerError as error:
                    job.set_result(
                        error.status if isinstance(error, CudaError) else f"compiling failed: {error}"
                    )
                except Exception as error:
                    job.set_exception(error)
            del job  # or an idle thread would keep its result
            self.backlog.feed()

    def _in_a_slot(self, job: _Job, idle: list[_Slot]) -> Compiled:
        slot = idle.pop()  # there is one for each thread
        try:
            with slot.lock:
                return self._compile(job, slot.worker)
        finally:
            idle.append(slot)

    def _compile(self, job: _Job, worker: Worker) -> Compiled:
        stage, config, tally = job.stage, job.config, job.tally
        if stage.traits.compiles == "in_thread":
            with _awaited_at_exit(job) as is_awaited:
                if is_awaited:
                    return Compiler(stage, self._platform, None).compile(stage, config)
        try:
            compiled: Compiled = worker.call("compile", stage, config, returns=Compiled, timeout_s=_TIMEOUT_S)
        except TunerError as error:
            if not (worker.alive or isinstance(error, WorkerTimeoutError)):  # those are the config's doing
                tally.loss = str(error)
            raise
        tally.answered = True
        return compiled
