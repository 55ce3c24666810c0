"""Progress on standard error: a bar on a terminal, and a line for each finished problem in a log."""

import threading
import time
from collections.abc import Sequence

from tuner import status
from tuner.cli.output import note
from tuner.graphs.workload import Item
from tuner.text import label
from tuner.tuning import progress


class ProblemProgress:
    def __init__(self, verb: str, items: Sequence[Item]) -> None:
        self._verb, self._total = verb, len(items)
        self._done, self._latest = 0, ""
        self._started_s = time.perf_counter()
        self._drawn = status.can_draw()
        self._lock = threading.RLock()

    def __enter__(self) -> "ProblemProgress":
        progress.silence(True)
        if self._redraw():
            status.keep_calling(self._redraw)
        return self

    def __exit__(self, *_: object) -> None:
        progress.silence(False)
        with self._lock:
            self._drawn = False
            status.erase()

    def finished(self, item: Item, outcome: str, failed: bool = False) -> None:
        text = f"{label(item.name, item.problem)}: {outcome}"
        self._done, self._latest = self._done + 1, text.split("\n")[0]
        if failed or not self._drawn:
            note(f"[{self._done}/{self._total}] {text}")
        self._redraw()

    def _redraw(self) -> bool:
        with self._lock:
            if self._drawn:
                elapsed_s = time.perf_counter() - self._started_s
                detail = self._latest or progress.latest_step
                status.draw(status.Status(self._verb, self._done, self._total, elapsed_s, detail))
            return self._drawn
