"""Objects that live in processes of their own, so that several can compile at once and be timed in turn."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_own: Any = None  # this process's object


def compile_into(folder: Path) -> None:
    """Call it before CUDA starts. cuDNN's compiles are kept on disk too, where a later side finds them."""
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = str(folder / name.lower())


def _make(make: Callable[[], object]) -> None:
    global _own
    _own = make()


def _call(method: str, arguments: Sequence[Any]) -> Any:
    return getattr(_own, method)(*arguments)


class Remote:
    def __init__(self, make: Callable[[], object]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid, self.made = self._pool.submit(os.getpid), self._pool.submit(_make, make)

    def ask(self, method: str, *arguments: Any, limit_s: float | None = None) -> Any:
        """After `limit_s` the process is killed, as a compile that is interrupted leaves it unfit to time."""
        self.made.result()
        answer = self._pool.submit(_call, method, arguments)
        try:
            return answer.result(limit_s)
        finally:
            if not answer.done():
                os.kill(self._pid.result(), signal.SIGKILL)

    def idle_its_children(self) -> None:
        """They, and those that they start, then run only on cores that nothing else wants."""
        for child in psutil.Process(self._pid.result()).children(recursive=True):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in child.threads():
                    os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))

    def close(self) -> None:
        self._pool.shutdown()


@contextmanager
def remotes(makers: Sequence[Callable[[], object]]) -> Iterator[list[Remote]]:
    """The processes start together, and each has made its object, or failed to, before any is asked."""
    started = list(map(Remote, makers))
    try:
        wait([each.made for each in started])
        yield started
    finally:
        with ThreadPoolExecutor() as pool:  # each takes seconds to end
            pool.map(Remote.close, started)


def ask_all(
    team: Mapping[Hashable, Remote], method: str, *arguments: Any, jobs: int = 1, limit_s: float | None = None
) -> dict[Hashable, Any]:
    return for_all(team, lambda each: each.ask(method, *arguments, limit_s=limit_s), method, jobs)


def for_all(
    team: Mapping[Hashable, Remote], work: Callable[[Remote], Any], label: str, jobs: int
) -> dict[Hashable, Any]:
    """So many at a time, in order. One that fails or outlasts a limit is reported, and has no answer."""
    with ThreadPoolExecutor(jobs) as pool:
        asked = {name: pool.submit(work, each) for name, each in team.items()}
    for name, answer in asked.items():
        if error := answer.exception():
            print(f"{name}: {label} failed:", *traceback.format_exception(error, limit=-12), flush=True)
    return {name: answer.result() for name, answer in asked.items() if not answer.exception()}


def groups(cases: Sequence[Any], jobs: int) -> list[Sequence[Any]]:
    """Those that are on the GPU together. With one job, nothing is gained by keeping another there."""
    return [cases] if jobs > 1 else [[each] for each in cases]
