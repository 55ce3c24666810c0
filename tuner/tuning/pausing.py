"""The process of a `BackgroundSearch`: an ordinary search, which pauses before it uses the GPU."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from tuner.cache import Cache, Key
from tuner.cache.locks import open_marker
from tuner.cache.vetting import CUT_SHORT
from tuner.errors import InputError, NoCandidateError, UnavailableError
from tuner.measure import turns
from tuner.search.budget import Budget
from tuner.search.request import Request
from tuner.tuning import live
from tuner.tuning.background import Order, Report


class PausingSearch:
    """Each call returns once the search has paused or ended. Its budget's clock stops while it is paused."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._until_s = self._busy_s = 0.0
        self._is_granted = False
        self._outcome: Report | Exception | None = Report("dropped")
        turns.gate = self._gate

    def begin(self, order: Order) -> Report:
        self._outcome, self._until_s = None, 0.0
        threading.Thread(target=self._run, args=[order], daemon=True).start()
        return self._next_report()

    def resume(self, turn_s: float) -> Report:
        with self._changed:
            if self._outcome == Report("paused"):
                self._outcome, self._until_s, self._is_granted = None, time.perf_counter() + turn_s, True
                self._changed.notify_all()
        return self._next_report()

    def _next_report(self) -> Report:
        with self._changed:
            outcome = self._changed.wait_for(lambda: self._outcome)
            busy_s, self._busy_s = self._busy_s, 0.0
        if isinstance(outcome, Report):
            return replace(outcome, busy_s=busy_s)
        raise outcome or AssertionError

    def _tell(self, outcome: Report | Exception) -> None:
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()

    @contextmanager
    def _gate(self) -> Iterator[None]:
        with self._changed:
            if time.perf_counter() > self._until_s:
                self._is_granted = False
                self._tell(Report("paused"))
                self._changed.wait_for(lambda: self._is_granted)
        began_s = time.perf_counter()
        try:
            yield
        finally:
            self._busy_s += time.perf_counter() - began_s

    def _run(self, order: Order) -> None:
        try:
            self._tell(_searched(order))
        except (InputError, NoCandidateError, MemoryError) as error:  # the problem's own
            self._tell(Report("failed", reason=str(error)))
        except Exception as error:
            self._tell(error)


def _searched(order: Order) -> Report:
    cache = Cache(order.layers[0], order.layers[1:], order.shared)
    key = Key(order.item.problem, live.platform_of(order.ordinal), order.limits)
    with _claim(cache, key) as is_ours:
        if cache.get(key):
            return Report("stored")
        if not is_ours:
            return Report("claimed")
        request = Request(order.limits, Budget(order.budget_s))
        _, entry = live.measure(order.ordinal, order.item, request, cache)
        if order.is_short and not entry.winner.reason:
            entry = replace(entry, winner=replace(entry.winner, reason=CUT_SHORT))
        if not cache.get(key):  # or a search that was not paused has won, and a program may run its plan
            live.store(cache, entry)
    if not cache.get(key):
        raise UnavailableError(f"plans cannot be stored in {cache.folder}; choose a folder that is writable")
    return Report("stored")


@contextmanager
def _claim(cache: Cache, key: Key) -> Iterator[bool]:
    """Not the key's own lock, which would keep another rank waiting for as long as this search is paused."""
    with ExitStack() as stack:
        is_ours = True
        with suppress(OSError):  # where no lock can be had, tuning twice is better than not at all
            stack.callback(os.close, marker := open_marker(cache.folder, cache.shared))
            try:
                fcntl.lockf(marker, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key.digest[15:30], 16))
            except (BlockingIOError, PermissionError):
                is_ours = False
        yield is_ours
