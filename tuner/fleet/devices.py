"""The GPUs of this machine, each with an agent and a thread that waits for it."""

import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

from knob_spaces.platform import Platform
from tuner.errors import InputError, TunerError, WorkerError
from tuner.fleet.agent import AGENT, Answer, Job
from tuner.fleet.fleet import RETRIES, ask_platform, ask_to_tune, is_loss, usable
from tuner.measure.recording import Recording
from tuner.measure.worker import Worker

_Ticket = tuple[Job, "Future[Answer]", int]  # with the retries that it has left


def read_ordinals(text: str, replaying: bool = False) -> list[int]:
    """The GPUs that "all" or "0,2" names, counted among the visible ones. A replay needs none of them."""
    from tuner.backend.driver import call, device_handle

    if text == "all":
        return list(range(call("cuDeviceGetCount")))
    if not re.fullmatch(r" *[0-9]{1,3} *(, *[0-9]{1,3} *)*", text):
        raise InputError(f"--devices must be all, or GPU numbers such as 0,2, not {text!r}")
    ordinals = [int(part) for part in text.split(",")]
    if len(set(ordinals)) < len(ordinals):
        raise InputError(f"--devices {text} names a GPU twice; name each once")
    for ordinal in () if replaying else ordinals:
        device_handle(ordinal)
    return ordinals


class _Device:
    def __init__(self, ordinal: int, agent: Worker, cores: list[int]) -> None:
        self.name, self.agent, self._cores = f"GPU {ordinal}", agent, cores
        self.found: Future[Platform | TunerError] = Future()

    def start(self) -> Platform | TunerError:
        try:
            self.agent.stop()
            self.agent.start()
            # An agent starts as many compilers as it has cores, so the agents share the cores out.
            with suppress(OSError):
                if self._cores and self.agent.pid:
                    os.sched_setaffinity(self.agent.pid, self._cores)
            return ask_platform(self.agent)
        except TunerError as error:
            return error
        except OSError as error:
            return WorkerError(f"its agent did not start: {error}")


class LocalFleet:
    def __init__(
        self, ordinals: Sequence[int], recording: Recording | None = None, service: str = AGENT
    ) -> None:
        cores = sorted(os.sched_getaffinity(0))
        self._devices = [
            _Device(ordinal, Worker(service, ordinal, recording), cores[place :: len(ordinals)])
            for place, ordinal in enumerate(ordinals)
        ]
        self._closed = False
        self._queues: dict[Platform, SimpleQueue[_Ticket | None]] = {}
        self._threads: dict[Platform, list[threading.Thread]] = {}
        try:
            for device in self._devices:
                threading.Thread(target=lambda d=device: d.found.set_result(d.start()), daemon=True).start()
            platforms = usable({device.name: device.found.result() for device in self._devices})
        except BaseException:
            self.close()
            raise
        self.slots = Counter(platforms.values())
        for device in self._devices:
            if platform := platforms.get(device.name):
                self._queues.setdefault(platform, SimpleQueue())
                thread = threading.Thread(target=self._serve, args=(device, platform), daemon=True)
                self._threads.setdefault(platform, []).append(thread)
                thread.start()

    def submit(self, platform: Platform, job: Job) -> "Future[Answer]":
        future: Future[Answer] = Future()
        self._queues[platform].put((job, future, RETRIES))
        self.check()
        return future

    def check(self) -> None:
        for platform, tickets in self._queues.items():
            if not any(thread.is_alive() for thread in self._threads[platform]):
                while not tickets.empty() and (ticket := tickets.get()):
                    ticket[1].set_exception(WorkerError(f"no {platform.device.name} is left to tune it"))

    def close(self) -> None:
        self._closed = True
        for platform, threads in self._threads.items():
            for _ in threads:
                self._queues[platform].put(None)
        for device in self._devices:
            device.agent.kill()

    def _serve(self, device: _Device, platform: Platform) -> None:
        tickets = self._queues[platform]
        while (ticket := tickets.get()) and not self._closed:
            job, future, retries = ticket
            try:
                future.set_result(ask_to_tune(device.agent, job))
            except Exception as error:
                if self._closed:
                    break
                if is_loss(error) and retries:
                    tickets.put((job, future, retries - 1))
                else:
                    future.set_exception(error)
                # A GPU that has failed for good would fail every problem, faster than the others tune them.
                if is_loss(error) and (found := device.start()) != platform:
                    if not self._closed:
                        warnings.warn(
                            f"going on without {device.name}: {found}", RuntimeWarning, stacklevel=1
                        )
                    break
        device.agent.stop()
