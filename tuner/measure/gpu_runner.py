"""The runner that measures on a real GPU, through a worker that is restarted when a candidate kills it."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from math import inf
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace

from tuner.errors import CudaError, WorkerError
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Formulation, Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits, over_workspace
from tuner.knob_spaces.space import KnobSpace, needs_compiling
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.backlog import Backlog, Compiled
from tuner.measure.compiling import CompilePool
from tuner.measure.turns import Turns
from tuner.measure.worker import Worker, WorkerTimeoutError
from tuner.memory_plan import memory_plan
from tuner.program import Binary, Program
from tuner.providers.kernels import compile_cubin
from tuner.providers.platform import live_platform
from tuner.providers.registry import Providers, offered
from tuner.thread_pool import ThreadPool

_TIMEOUT_S = 15.0  # while there is no time to go by
_LEAST_TIMEOUT_S = 1.0  # enough to build a plan and to load its kernels
_TIMEOUT_RUNS = 100  # of the best candidate
_TIMEOUT_OPENINGS = 3  # a wrong candidate can make the worker compute its references again
_COMPILERS_START_S = 2.0
_SLOWEST_FLOPS = 1e11  # a second; a candidate slower than this counts as hung
_OPEN_TIMEOUT_S = 300.0
_IDLE_S = 60.0
_EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'
_PAUSES_S = (0.0, 0.02, 0.05, 0.1, 0.3, 0.5, 1.0)  # before each new try at final rounds that were disturbed
_PAUSES_WHILE_SHARED = 3


class GpuRunner:
    _keep_warm = False  # whether even weights that a model would find cold stay in L2

    def __init__(self, ordinal: int, service: str = "tuner.measure.measurer:Measurer") -> None:
        self.platform = live_platform(ordinal)
        self._worker = Worker(service, ordinal)
        with ThreadPool(1) as meanwhile:
            # A process's first compile takes a second longer, which the first search should not pay.
            meanwhile.submit(compile_cubin, _EMPTY_KERNEL, self.platform.device.architecture)
            free_bytes = self._worker.call("free_bytes", returns=int, timeout_s=_OPEN_TIMEOUT_S)
        self._pool = CompilePool(ordinal, self.platform, free_bytes)
        self._providers = Providers(self.platform)  # for those that need no device
        self.turns = Turns(ordinal)
        self.known_spaces: dict[Stage, KnobSpace] = {}  # as another process on this GPU found them
        self._starting_s = self._paused_s = 0.0
        self._was_noisy = False
        self._submitted: WeakSet[Future[Compiled]] = WeakSet()
        self.compile_slots, self.backlog = self._pool.slots, self._pool.backlog

    def now_s(self) -> float:
        """The clock stops while another process has the GPU, and while a problem's first worker starts."""
        return time.perf_counter() - self._starting_s - self._paused_s - self.turns.waited_s

    def open(self, problem: AnyProblem, limits: Limits) -> tuple[Formulation, ...]:
        self._pool.forget()
        self._problem, self._limits = problem, limits
        self._formulations = {each.name: each for each in offered(problem)}
        self._pool.start_ahead(stage for each in self._formulations.values() for stage in each.stages)
        self._scratch_bytes = cache(lambda name: memory_plan(problem, self._formulations[name]).total_bytes)
        self._answers: dict[tuple[object, ...], Any] = {}
        start_s = time.perf_counter()
        self._worker.start()
        self._starting_s += time.perf_counter() - start_s
        self._open_in_worker()
        return tuple(self._formulations.values())

    def spaces(self, formulation: str) -> tuple[KnobSpace, ...]:
        return tuple(self._space(stage) for stage in self._formulations[formulation].stages)

    def screen(self, candidate: Candidate) -> Trial | None:
        start_s = self.now_s()
        needed = 0
        try:
            for stage, config in self._parts(candidate):
                answer = self._query("screen", stage, config, returns=int | str)
                if isinstance(answer, str):
                    return Trial(candidate, Outcome.UNSUPPORTED, answer, cost_s=self.now_s() - start_s)
                needed = max(needed, answer)
        except WorkerError as error:
            return self._fatal(candidate, error)
        needed += self._scratch_bytes(candidate.formulation)
        if not (reason := over_workspace(needed, self._max_workspace_bytes)):
            return None
        return Trial(
            candidate, Outcome.OVER_WORKSPACE, reason, workspace_bytes=needed, cost_s=self.now_s() - start_s
        )

    def ready(self, candidates: Sequence[Candidate], wait_s: float = 0.0) -> list[Candidate]:
        deadline_s = time.perf_counter() + wait_s
        compiles = [[future for future in self._compiles(candidate) if future] for candidate in candidates]
        while True:
            pending = [[future for future in each if not future.done()] for each in compiles]
            done = [candidate for candidate, left in zip(candidates, pending, strict=True) if not left]
            left_s = deadline_s - time.perf_counter()
            if done or not candidates or left_s <= 0:
                return done
            wait({future for each in pending for future in each}, min(left_s, _TIMEOUT_S), FIRST_COMPLETED)

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        start_s = self.now_s()
        trial = self.screen(candidate) or self._run(candidate, cutoff_us)
        return replace(trial, cost_s=self.now_s() - start_s)

    def finals(self, candidates: Sequence[Candidate], seed: int) -> list[Trial]:
        start_s = self.now_s()
        try:
            trials = self._undisturbed_finals([self.program(each) for each in candidates], seed)
        except (WorkerError, CudaError) as error:
            if len(candidates) == 1:
                return [self._fatal(candidates[0], error)]
            # Find out alone which of them is to blame, and compare the rest.
            self._worker.stop()
            trials = [self.finals([candidate], seed)[0] for candidate in candidates]
            sound = [trial.candidate for trial in trials if trial.outcome is Outcome.TIMED]
            if 1 < len(sound) < len(candidates):
                again = dict(zip(sound, self.finals(sound, seed), strict=True))
                trials = [again.get(trial.candidate, trial) for trial in trials]
        return [replace(trial, cost_s=(self.now_s() - start_s) / len(trials)) for trial in trials]

    def program(self, candidate: Candidate) -> Program:
        """Waits for what is still compiling. Raises CudaError if a stage does not build."""
        binaries: list[Binary | None] = []
        for future in self._compiles(candidate):
            binary = future.result() if future else None
            if isinstance(binary, str):
                raise CudaError("compiling", binary)
            binaries.append(binary)
        return Program(self._formulations[candidate.formulation], candidate.configs, tuple(binaries))

    def close(self) -> None:
        self._pool.forget(getattr(self, "_problem", None))
        if self._worker.alive:
            try:
                self._worker.call("close", timeout_s=_TIMEOUT_S)
            except (WorkerError, CudaError):
                self._worker.stop()

    def stop(self) -> None:
        """End every process, which frees their memory. They start again when needed."""
        self._pool.stop()
        self._worker.kill()

    def release_compilers(self, kept: int) -> None:
        self._pool.leave_the_device(kept)

    def _run(self, candidate: Candidate, cutoff_us: float | None) -> Trial:
        try:
            program = self.program(candidate)
        except CudaError as error:
            return Trial(candidate, Outcome.UNSUPPORTED, error.status)
        timeout_s = inf
        if cutoff_us is not None:
            timeout_s = (
                _LEAST_TIMEOUT_S + _TIMEOUT_RUNS * cutoff_us / 1e6 + _TIMEOUT_OPENINGS * self._opening_s
            )
        try:
            return self._measure("run", program, cutoff_us, returns=Trial, timeout_s=timeout_s)
        except (WorkerError, CudaError) as error:
            return self._fatal(candidate, error)

    def _undisturbed_finals(self, programs: list[Program], seed: int) -> list[Trial]:
        """Our own processes use the GPU for a moment as they start, so only lasting work counts as noise."""
        trials: list[Trial] = self._measure("finals", programs, seed, returns=list[Trial])
        start_s = self.now_s()
        for pause_s in _PAUSES_S[: _PAUSES_WHILE_SHARED if self._was_noisy else None]:
            if not any(trial.noisy for trial in trials):
                break
            if pause_s == _PAUSES_S[-1]:
                wait([*self._submitted, *self.backlog.running], _COMPILERS_START_S)  # rules out our compilers
            time.sleep(pause_s)
            if self._measure("alone", returns=bool):
                trials = self._measure("finals", programs, seed, returns=list[Trial])
        self._paused_s += self.now_s() - start_s
        self._was_noisy = any(trial.noisy for trial in trials)
        return trials

    def _fatal(self, candidate: Candidate, error: Exception) -> Trial:
        self._worker.stop()
        self._open_in_worker()  # raises if the fault is the worker's and not the candidate's
        outcome = Outcome.TIMED_OUT if isinstance(error, WorkerTimeoutError) else Outcome.CRASHED
        return Trial(candidate, outcome, str(error))

    def _open_in_worker(self) -> None:
        self._worker.start()
        try:
            with self.turns.take():
                start_s = time.perf_counter()
                self._max_workspace_bytes: int = self._worker.call(
                    "open",
                    self._problem,
                    self._limits,
                    self._keep_warm,
                    returns=int,
                    timeout_s=_OPEN_TIMEOUT_S,
                )
                self._opening_s = time.perf_counter() - start_s
        except (WorkerError, CudaError):
            self._worker.stop()  # the next problem gets a sound context
            raise

    def _ask(self, method: str, *arguments: Any, returns: Any, timeout_s: float = inf) -> Any:
        if not self._worker.alive:
            self._open_in_worker()
        if timeout_s == inf:
            timeout_s = (
                _TIMEOUT_S + self._problem.flops / _SLOWEST_FLOPS + _TIMEOUT_OPENINGS * self._opening_s
            )
        return self._worker.call(method, *arguments, returns=returns, timeout_s=timeout_s)

    def _measure(self, method: str, *arguments: Any, returns: Any, timeout_s: float = inf) -> Any:
        if not self._worker.alive:
            self._open_in_worker()  # before our turn: the lock does not nest
        with self.turns.take():
            return self._ask(method, *arguments, returns=returns, timeout_s=timeout_s)

    def _parts(self, candidate: Candidate) -> Iterator[tuple[Stage, EngineConfig]]:
        return zip(self._formulations[candidate.formulation].stages, candidate.configs, strict=True)

    def _query(self, method: str, stage: Stage, *arguments: Any, returns: Any) -> Any:
        """What `Providers` answers, in the worker if it needs the device. Each question is asked once."""
        if (key := (method, stage_key(stage), *arguments)) not in self._answers:
            if stage.traits.needs_device:
                self._answers[key] = self._ask(method, stage, *arguments, returns=returns)
            else:
                self._answers[key] = getattr(self._providers, method)(stage, *arguments)
        return self._answers[key]

    def _space(self, stage: Stage) -> KnobSpace:
        known = self.known_spaces.get(stage_key(stage))
        return known or self._query("space", stage, returns=KnobSpace)

    def _compiles(self, candidate: Candidate) -> "Iterator[Future[Compiled] | None]":
        """For each stage, its compilation, started if need be; None if its engine is precompiled."""
        for stage, config in self._parts(candidate):
            future = None
            if needs_compiling(stage, self._space(stage), config):
                future = self._pool.submit(stage, config)
                self._submitted.add(future)
            yield future


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # held by whoever uses the runner
        self._making = threading.Lock()
        self.started: GpuRunner | None = None
        self._idle: threading.Timer | None = None

    def runner(self, ordinal: int) -> GpuRunner:
        with self._making:
            self.started = self.started or GpuRunner(ordinal)
            return self.started

    def stop_when_idle(self) -> None:
        if self._idle:
            self._idle.cancel()
        self._idle = idle = threading.Timer(_IDLE_S, self._stop_if_idle)
        idle.daemon = True
        with suppress(RuntimeError):  # no thread starts while the interpreter exits
            idle.start()

    def release_compilers(self, kept: int) -> None:
        if self.started and self.lock.acquire(blocking=False):
            try:
                self.started.release_compilers(kept)
            finally:
                self.lock.release()

    def _stop_if_idle(self) -> None:
        if self.started and self.lock.acquire(blocking=False):
            if self.started.backlog.running:
                self.stop_when_idle()
            else:
                self.started.stop()
            self.lock.release()


_shared: dict[int, _Shared] = {}
os.register_at_fork(after_in_child=_shared.clear)


@contextmanager
def shared_runner(ordinal: int) -> Iterator[GpuRunner]:
    """This process's runner for a device, for one thread at a time. An idle minute stops it."""
    shared = _shared.setdefault(ordinal, _Shared())
    with shared.lock:
        runner = shared.runner(ordinal)
        try:
            yield runner
        except KeyboardInterrupt:
            runner.stop()
            raise
        finally:
            shared.stop_when_idle()


def release_compilers(kept: int) -> None:
    """Free the GPU memory of all but `kept` of them, if no search is running: about half a GiB for each."""
    for shared in list(_shared.values()):
        shared.release_compilers(kept)


def drop_compiles(ordinal: int, problems: Iterable[AnyProblem]) -> None:
    """Free what the backlog holds for these. No runner is started for it."""
    if (shared := _shared.get(ordinal)) and shared.started:
        shared.started.backlog.drop(*problems)


def shared_backlog(ordinal: int) -> Backlog[Any]:
    """That runner's backlog, which does not wait for a search to end. The first call starts the worker."""
    shared = _shared.setdefault(ordinal, _Shared())
    backlog = shared.runner(ordinal).backlog
    shared.stop_when_idle()
    return backlog
