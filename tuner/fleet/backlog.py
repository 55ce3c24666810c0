"""The jobs that wait for this machine's GPUs of one kind, and which GPU may take which."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from tuner.errors import WorkerError
from tuner.fleet.agent import Answer, Job


class Ticket(NamedTuple):
    job: Job
    future: "Future[Answer]"
    losses: int = 0


class Backlog:
    """A GPU whose last job was lost leaves retries to the others, unless theirs were lost too.

    One that fails at once, as when another program has its memory, is always the first to be free. It
    would otherwise use up every retry of problems that its neighbours can tune.
    """

    def __init__(self, kind: str, gpus: Iterable[str]) -> None:
        self._kind = kind
        self._sound = dict.fromkeys(gpus, True)  # the GPUs that are left
        self._tickets: list[Ticket] = []
        self._changed = threading.Condition()

    def put(self, ticket: Ticket) -> None:
        with self._changed:
            self._tickets.append(ticket)
            self._settle()

    def take(self, gpu: str) -> Ticket | None:
        """Waits for one. None once the GPU has left."""
        with self._changed:
            while gpu in self._sound:
                retries = self._sound[gpu] or not any(self._sound.values())
                for place, ticket in enumerate(self._tickets):
                    if retries or not ticket.losses:
                        return self._tickets.pop(place)
                self._changed.wait()
        return None

    def report(self, gpu: str, sound: bool) -> None:
        with self._changed:
            if gpu in self._sound:
                self._sound[gpu] = sound
            self._settle()

    def leave(self, gpu: str) -> None:
        with self._changed:
            self._sound.pop(gpu, None)
            self._settle()

    def _settle(self) -> None:
        while self._tickets and not self._sound:
            self._tickets.pop(0).future.set_exception(WorkerError(f"no {self._kind} is left to tune it"))
        self._changed.notify_all()
