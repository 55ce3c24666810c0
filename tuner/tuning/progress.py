"""Showing a long wait to a caller in Python. Steps that follow closely, in any thread, are one wait."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tuner import status
from tuner.cache.vetting import is_cut_short
from tuner.result import TuneResult, time_of
from tuner.settings import Settings
from tuner.text import counted, format_time, label

_LONG_S = 2.0
_PAUSE_S = 1.0  # without a step, after which a wait is over
_LINE_GROWTH = 3  # a log gets a line each time that the wait has grown by this factor
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")

_log = logging.getLogger("tuner")


class _Wait:
    """Its methods are called under `_lock`. Only time inside steps counts."""

    def __init__(self) -> None:
        self.steps: dict[object, str] = {}  # those in progress, the latest last
        self.expected = self.done = self.cut_short = 0
        self.baseline_us = self.tuned_us = 0.0
        self.latest, self.replayed = "", False
        self._earlier_s, self._changed_s = 0.0, time.perf_counter()
        self._next_line_s = _LONG_S

    @property
    def elapsed_s(self) -> float:
        return self._earlier_s + (time.perf_counter() - self._changed_s if self.steps else 0.0)

    def update_clock(self) -> None:
        self._earlier_s, self._changed_s = self.elapsed_s, time.perf_counter()

    def add(self, result: TuneResult, times: int) -> None:
        self.done += times
        self.cut_short += times * is_cut_short(result.winner)
        self.baseline_us += times * result.count * time_of(result.baseline)
        self.tuned_us += times * result.count * result.time_us

    def tick(self) -> bool:
        with _lock:
            if _wait is self and not self.steps and time.perf_counter() - self._changed_s > _PAUSE_S:
                _end()
            if _wait is self and self.steps and self.elapsed_s > _LONG_S:
                self._show()
            return _wait is self

    def _show(self) -> None:
        total = self.expected if self.expected > self.done else None
        verb = "cudnn-tuner: replaying" if self.replayed else "cudnn-tuner: tuning"
        now = status.Status(verb, self.done, total, self.elapsed_s, next(reversed(self.steps.values())))
        if status.can_draw():
            status.draw(now)
        elif now.elapsed_s > self._next_line_s:
            self._next_line_s = now.elapsed_s * _LINE_GROWTH
            status.write_line(f"{verb} ({now.figures}) {now.detail}".rstrip())

    def summary(self, interrupted: bool) -> str:
        took = f"{self.elapsed_s:.1f} s"
        if not self.done:
            return f"{'interrupted after' if interrupted else 'waited'} {took}; nothing was tuned here"
        what = self.latest if self.done == 1 else counted(self.done, "problem")
        text = f"{'replayed' if self.replayed else 'tuned'} {what} in {took}: "
        text += f"{self.baseline_us / self.tuned_us:.2f}x as fast as the heuristics' first choice"
        if self.replayed:
            text += ", by recorded times"
        elif self.cut_short:
            text += f"; {self.cut_short} cut short, which `cudnn-tuner tune --missed` goes on with"
        return f"interrupted; {text}" if interrupted else text


_lock = threading.RLock()
_wait: _Wait | None = None
_silenced = False
latest_step = ""  # for a command that shows its own progress


@contextmanager
def step(settings: Settings, doing: str = "", *, problems: int = 0, last: bool = False) -> Iterator[None]:
    """Time that the caller is kept waiting. Steps may nest.

    `problems` is how many searches are known to be coming. With `last`, the closing line is written as the
    step ends, and not after a pause.
    """
    global _wait, latest_step
    latest_step = doing or latest_step
    if _silenced or not settings.progress or not _is_first_rank():
        yield
        return
    token, interrupted = object(), False
    try:
        with _lock:
            if _wait is None:
                _wait = _Wait()
                status.keep_calling(_wait.tick)
            _wait.update_clock()
            _wait.steps[token] = doing
            if problems:
                _wait.expected = max(_wait.expected, _wait.done) + problems
        yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        with _lock:
            if _wait and token in _wait.steps:
                _wait.update_clock()
                del _wait.steps[token]
                if not _wait.steps:
                    status.erase()  # the caller may print next
                    if last or interrupted:
                        _end(interrupted)


def count(result: TuneResult, instead_of: TuneResult | None = None) -> None:
    """Add a finished search to the log, and to the wait in progress."""
    _log.info(
        "%s %s: %s, %.2fx the heuristics' first choice, with %s; %s in %.1f s%s",
        result.source,
        label(result.name, result.problem),
        format_time(result.time_us),
        result.speedup,
        result.winner.candidate,
        counted(len(result.trials), "trial"),
        result.elapsed_s,
        f"; {result.winner.reason}" if result.winner.reason else "",
    )
    tally(result, instead_of)


def tally(result: TuneResult, instead_of: TuneResult | None = None) -> None:
    """Add a problem's winner so far to the wait in progress, in place of its earlier one."""
    with _lock:
        if _wait and _wait.steps:
            if instead_of and _wait.done:
                _wait.add(instead_of, -1)
            _wait.add(result, 1)
            _wait.latest = label(result.name, result.problem)
            _wait.replayed |= result.source == "replayed"


def silence(silenced: bool) -> None:
    """For a command that shows its own progress."""
    global _silenced, latest_step
    _silenced, latest_step = silenced, ""


def _end(interrupted: bool = False) -> None:
    global _wait
    with _lock:
        wait, _wait = _wait, None
        if wait and wait.elapsed_s > _LONG_S:
            status.write_line(f"cudnn-tuner: {wait.summary(interrupted)}")


def _is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    # A build without support for it lacks the function.
    if distributed and getattr(distributed, "is_initialized", bool)():
        return bool(distributed.get_rank() == 0)
    ranks = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(rank) for rank in ranks if rank.isdecimal()), 0) == 0


def _forget() -> None:
    global _lock, _wait
    _lock, _wait = threading.RLock(), None


atexit.register(_end)
os.register_at_fork(after_in_child=_forget)
