"""Launches that repeat, kept as CUDA graphs: replaying one takes a fraction of cuDNN's host time."""

import os
import weakref
from collections.abc import Callable, Hashable

from tuner.cuda.driver import CapturedGraph
from tuner.runtime.captures import retire
from tuner.runtime.threads import runs_alone

REPLAY_VARIABLE = "CUDNN_TUNER_REPLAY"

FIRST_PATIENCE = 3  # sightings before the first capture; each capture adds one
MOST_PATIENCE = 32  # about as many direct launches as a capture costs
MOST_IN_TABLE = 256
MOST_IN_PROCESS = 4096
MOST_COUNTED = 1024
REFUSALS_PER_SWEEP = 4096


class CachedGraph:
    __slots__ = ("__weakref__", "launch", "managed", "used")

    def __init__(self, graph: CapturedGraph, managed: list[tuple[int, int]]) -> None:
        self.launch = graph.launch
        self.managed = managed
        self.used = True


_tables: "weakref.WeakValueDictionary[int, GraphCache]" = weakref.WeakValueDictionary()
_alive: "weakref.WeakSet[CachedGraph]" = weakref.WeakSet()


class GraphCache:
    """The graphs of one executable on one thread and stream, keyed by every address that they use.

    A full table turns newcomers away, where evicting would recapture for ever if the pointers went round
    a longer cycle. Room is made by an occasional sweep of the graphs that were not used since the last.
    """

    def __init__(self, eager: bool = False) -> None:
        self.ready: dict[Hashable, CachedGraph] = {}
        self._eager = eager
        self._sightings: dict[int, int] = {}
        self._patience = FIRST_PATIENCE
        self._refusals = 0
        self._enabled = _enabled()
        _tables[id(self)] = self

    def is_due(self, key: Hashable) -> bool:
        """Count a launch that has no graph, and say whether to capture it now."""
        if self._eager or not self._enabled:
            return self._enabled
        digest = hash(key)
        count = self._sightings[digest] = self._sightings.get(digest, 0) + 1
        if count < self._patience:
            if len(self._sightings) > MOST_COUNTED:
                self._sightings.clear()
            return False
        if not self._has_room():
            return False
        del self._sightings[digest]
        return may_capture_unasked()

    def may_capture(self) -> bool:
        return self._enabled and (self._eager or may_capture_unasked())

    def add(self, key: Hashable, graph: CachedGraph) -> None:
        if self._eager:
            self._drop(lambda _: True)  # the pointers are fixed, so any other is for memory that has gone
        self.ready[key] = graph
        _alive.add(graph)
        self._patience = min(self._patience + 1, MOST_PATIENCE)

    def give_up(self) -> None:
        self._enabled = False

    def _has_room(self) -> bool:
        crowded = len(_alive) >= MOST_IN_PROCESS
        if not crowded and len(self.ready) < MOST_IN_TABLE:
            return True
        self._refusals += 1
        if not self._refusals % REFUSALS_PER_SWEEP:
            for table in [each() for each in _tables.valuerefs()] if crowded else [self]:
                if table and not table._eager:
                    table._drop(lambda graph: not graph.used)
        return False

    def _drop(self, unwanted: Callable[[CachedGraph], bool]) -> None:
        for key, graph in self.ready.copy().items():
            if unwanted(graph):
                self.ready.pop(key, None)
                retire(graph.launch)
            graph.used = False

    def __del__(self, retire: Callable[[object], None] = retire) -> None:
        retire([graph.launch for graph in self.ready.values()])


def _enabled() -> bool:
    return os.environ.get(REPLAY_VARIABLE) != "0"


def will_replay() -> bool:
    """Whether the calling thread's launches become graphs once their addresses repeat."""
    return _enabled() and may_capture_unasked()


def may_capture_unasked() -> bool:
    """While we capture, another thread's synchronising the device would fail. The user may know none does."""
    return runs_alone() or os.environ.get(REPLAY_VARIABLE) == "always"
