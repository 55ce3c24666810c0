"""The GPUs of this machine, each with an agent and a thread that waits for it."""

import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from tuner.errors import InputError, TunerError, WorkerError
from tuner.fleet.agent import AGENT, Answer, Job
from tuner.fleet.backlog import Backlog, Ticket
from tuner.fleet.fleet import RETRIES, ask_platform, ask_to_tune, is_loss, usable
from tuner.knob_spaces.platform import Platform
from tuner.measure.recording import Recording
from tuner.measure.worker import Worker


def read_ordinals(text: str, replaying: bool = False) -> list[int]:
    """The GPUs that "all" or "0,2" names, counted among the visible ones. A replay needs none of them."""
    from tuner.cuda.driver import call, device_handle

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
        self._backlogs: dict[Platform, Backlog] = {}
        try:
            for device in self._devices:
                threading.Thread(target=lambda d=device: d.found.set_result(d.start()), daemon=True).start()
            platforms = usable({device.name: device.found.result() for device in self._devices})
        except BaseException:
            self.close()
            raise
        self.slots = Counter(platforms.values())
        for platform in self.slots:
            alike = [device for device in self._devices if platforms.get(device.name) == platform]
            self._backlogs[platform] = Backlog(platform.device.name, (device.name for device in alike))
            for device in alike:
                threading.Thread(target=self._serve, args=(device, platform), daemon=True).start()

    def submit(self, platform: Platform, job: Job) -> "Future[Answer]":
        future: Future[Answer] = Future()
        self._backlogs[platform].put(Ticket(job, future))
        return future

    def check(self) -> None:
        """A backlog fails its own jobs as its last GPU leaves."""

    def close(self) -> None:
        self._closed = True
        for device in self._devices:
            for backlog in self._backlogs.values():
                backlog.leave(device.name)
            device.agent.kill()

    def _serve(self, device: _Device, platform: Platform) -> None:
        backlog = self._backlogs[platform]
        try:
            while ticket := backlog.take(device.name):
                if self._tune(device, ticket, backlog) or self._closed:
                    continue
                if (found := device.start()) != platform:
                    self._warn(f"going on without {device.name}: {found}")
                    break
        finally:
            backlog.leave(device.name)
            device.agent.stop()

    def _tune(self, device: _Device, ticket: Ticket, backlog: Backlog) -> bool:
        """False if the agent was lost."""
        try:
            ticket.future.set_result(ask_to_tune(device.agent, ticket.job))
            lost = False
        except Exception as error:
            lost = is_loss(error)
            if lost and ticket.losses < RETRIES:
                self._warn(f"{device.name} lost {ticket.job.item.name}, which is started again: {error}")
                backlog.put(ticket._replace(losses=ticket.losses + 1))
            else:
                ticket.future.set_exception(error)
        backlog.report(device.name, sound=not lost)
        return not lost

    def _warn(self, message: str) -> None:
        if not self._closed:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
