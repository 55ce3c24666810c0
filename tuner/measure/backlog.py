"""Compiles that later searches are likely to ask for, made in the slots that the present one leaves."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from operator import itemgetter
from typing import Generic, TypeVar

from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.program import Binary

_MOST_BYTES = 256 << 20  # of results; beyond it nothing starts until searches have taken some

Compiled = Binary | str  # or why it does not build
Part = tuple[Stage, EngineConfig]
_Job = TypeVar("_Job", bound=Future[Compiled])


class Backlog(Generic[_Job]):
    """Any thread may use it. `has_room` is given the number of its compiles that are under way.

    A result is kept while any owner wants it. A failure is not, so that a search meets it for itself.
    """

    def __init__(self, start: Callable[[Stage, EngineConfig], _Job], has_room: Callable[[int], bool]) -> None:
        self._start, self._has_room = start, has_room
        self._lock = threading.RLock()
        self._owners: dict[Part, dict[Hashable, float]] = {}  # with what it is worth to each
        self._stakes: dict[Hashable, float] = {}
        self._waiting: dict[Part, float] = {}  # with their values
        self._jobs: dict[Part, _Job] = {}
        self._running: dict[_Job, Part] = {}
        self._bytes: dict[Part, int] = {}

    @property
    def running(self) -> dict[_Job, Part]:
        with self._lock:
            return dict(self._running)

    @property
    def is_wanted(self) -> bool:
        """Whether any search that it works for is still to come."""
        with self._lock:
            return bool(self._owners)

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(self._bytes.values())

    @property
    def next_value(self) -> float:
        """Of the compile that starts next, or 0 if there is none."""
        with self._lock:
            return max(self._waiting.values(), default=0.0) if self.held_bytes < _MOST_BYTES else 0.0

    def add(self, owner: Hashable, wanted: Iterable[tuple[float, Stage, EngineConfig]]) -> None:
        """The most valuable start first. A compile's value is the sum of worth x stake over its owners."""
        with self._lock:
            for worth, stage, config in wanted:
                self._owners.setdefault(part := (stage_key(stage), config), {})[owner] = worth
                if part not in self._jobs:
                    self._waiting[part] = self._value(part)
            self.feed()

    def weigh(self, owner: Hashable, stake: float) -> None:
        """Until it is given, a stake is 1."""
        with self._lock:
            self._stakes[owner] = stake
            self._waiting |= {p: self._value(p) for p in self._waiting if owner in self._owners[p]}

    def expect(self, owner: Hashable) -> None:
        """Its search will be taken up again, until it is dropped."""
        with self._lock:
            self._stakes.setdefault(owner, 1.0)

    def keep(self, owner: Hashable, jobs: Mapping[Part, _Job]) -> None:
        """Take over a search's own compiles, if it is expected or has a stake."""
        with self._lock:
            for part, job in jobs.items() if owner in self._stakes else ():
                self._owners.setdefault(part, {}).setdefault(owner, 0.0)
                if part not in self._jobs and job not in self._running:
                    self._watch(part, job)

    def has(self, stage: Stage, config: EngineConfig) -> bool:
        """Whether it has been compiled."""
        with self._lock:
            return (stage_key(stage), config) in self._bytes

    def is_pending(self, stage: Stage, config: EngineConfig) -> bool:
        """Whether it is waiting or under way."""
        with self._lock:
            part = stage_key(stage), config
            return part in self._waiting or (part in self._jobs and part not in self._bytes)

    def claim(self, part: Part) -> _Job | None:
        """The compile of a part, done or under way. With None it is the caller's to start."""
        with self._lock:
            self._waiting.pop(part, None)
            return self._jobs.get(part)

    def drop(self, *owners: Hashable) -> None:
        with self._lock:
            gone = set(owners)
            self._stakes = {owner: stake for owner, stake in self._stakes.items() if owner not in gone}
            for part, wanting in list(self._owners.items()):
                for owner in gone.intersection(wanting):
                    del wanting[owner]
                if not wanting:
                    for table in (self._owners, self._waiting, self._jobs, self._bytes):
                        table.pop(part, None)
            self.feed()

    def cancel(self) -> None:
        """Start no more of what has been added. Finished results stay."""
        with self._lock:
            self._waiting.clear()
            for job in list(self._running):
                job.cancel()

    def feed(self) -> None:
        """To be called whenever a slot may have come free."""
        with self._lock:
            while self._waiting and self._has_room(len(self._running)) and self.held_bytes < _MOST_BYTES:
                part, _ = max(self._waiting.items(), key=itemgetter(1))
                self._watch(part, self._start(*part))

    def _value(self, part: Part) -> float:
        return sum(worth * self._stakes.get(owner, 1.0) for owner, worth in self._owners[part].items())

    def _watch(self, part: Part, job: _Job) -> None:
        self._waiting.pop(part, None)
        self._jobs[part], self._running[job] = job, part
        job.add_done_callback(partial(self._ended, job))

    def _ended(self, job: _Job, _: object) -> None:
        with self._lock:
            if self._jobs.get(part := self._running.pop(job)) is job:
                if job.cancelled() or job.exception() or isinstance(binary := job.result(), str):
                    del self._jobs[part]
                else:
                    self._bytes[part] = len(binary.code)
            self.feed()
