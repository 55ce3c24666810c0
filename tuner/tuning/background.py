"""Searching beside a running program. The search uses the GPU only in the turns that the program gives it.

It has a process of its own: a thread would take the interpreter's lock from a program that launches
kernels, and would hold the runner against the program's other searches while it is paused.
"""

import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.measure.worker import Worker
from tuner.settings import Settings

_TIMEOUT_S = 900.0  # above every time-out of the search's own


class Order(Struct, frozen=True):
    ordinal: int
    item: Item
    limits: Limits
    budget_s: float
    is_short: bool  # whether `tune --missed` should go on with it
    layers: list[str]  # the cache's folder, and then the read-only ones
    shared: bool


class Report(Struct, frozen=True):
    """A search is "claimed" if another process is at it, and "dropped" if it got no turn for too long."""

    state: Literal["paused", "stored", "claimed", "dropped", "failed"]
    busy_s: float = 0.0  # on the GPU, since the last report
    reason: str = ""


class BackgroundSearch:
    """One problem at a time. No method waits, but `give_turn` for as long as it is told."""

    _service = "tuner.tuning.pausing:PausingSearch"

    def __init__(self, idle_s: float) -> None:
        """After `idle_s` without a turn or a problem the processes end, which frees their memory."""
        self._worker, self._idle_s = Worker(self._service), idle_s
        self._in_use = threading.Lock()
        self._reply: Future[Report] = Future()
        self._superseded = threading.Event()

    def begin(self, ordinal: int, item: Item, settings: Settings) -> None:
        layers = [str(each) for each in (settings.cache, *settings.read_only_caches)]
        short = not settings.budget_chosen
        order = Order(ordinal, item, settings.limits, settings.budget_s, short, layers, settings.shared_cache)
        self._send("begin", order)

    @property
    def is_at_work(self) -> bool:
        return not self._reply.done()

    def report(self) -> Report | None:
        """None while the search is at work. Raises what ended its process."""
        return None if self.is_at_work else self._reply.result()

    def give_turn(self, turn_s: float, longest_s: float) -> None:
        """Let a paused search start work on the GPU for `turn_s`, and wait until it pauses again."""
        self._send("resume", turn_s)
        wait([self._reply], longest_s)

    def stop(self) -> None:
        """End the processes, without waiting for them. The object is not to be used again."""
        self._superseded.set()
        with suppress(RuntimeError):  # no thread starts while the interpreter exits, which ends them too
            threading.Thread(target=self._worker.kill, daemon=True).start()

    def _send(self, method: str, argument: Any) -> None:
        self._superseded.set()
        self._reply, self._superseded = Future(), threading.Event()
        arguments = (method, argument, self._reply, self._superseded)
        threading.Thread(target=self._call, args=arguments, name="cudnn-tuner-search", daemon=True).start()

    def _call(self, method: str, argument: Any, reply: "Future[Report]", superseded: threading.Event) -> None:
        with self._in_use:
            try:
                reply.set_result(self._worker.call(method, argument, returns=Report, timeout_s=_TIMEOUT_S))
            except Exception as error:
                reply.set_exception(error)
        superseded.wait(self._idle_s)
        with self._in_use, suppress(OSError):
            if reply is self._reply:
                self._worker.stop()
