"""What spreading needs from a set of GPUs, and what local ones and a cluster's have in common."""

import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Protocol

from tuner.errors import CudaError, TunerError, UnavailableError, WorkerError
from tuner.fleet.agent import Answer, Job
from tuner.knob_spaces.platform import Platform
from tuner.measure.worker import Worker

RETRIES = 2
START_TIMEOUT_S = 300.0
_JOB_TIMEOUT_S = 7 * 24 * 3600.0  # an agent times out its own candidates


class Fleet(Protocol):
    @property
    def slots(self) -> Mapping[Platform, int]:
        """How many problems each kind of GPU can tune at a time."""

    def submit(self, platform: Platform, job: Job) -> "Future[Answer]":
        """A job whose agent is lost is started again, up to `RETRIES` times. It fails with a TunerError."""

    def check(self) -> None:
        """Fail the jobs that no GPU is left for."""

    def close(self) -> None:
        """End every agent, busy or not."""


def ask_platform(agent: Worker) -> Platform:
    return agent.call("platform", returns=Platform, timeout_s=START_TIMEOUT_S)


def ask_to_tune(agent: Worker, job: Job) -> Answer:
    return agent.call("tune", job, returns=Answer, timeout_s=_JOB_TIMEOUT_S)


def is_loss(error: BaseException) -> bool:
    """Whether the agent or its GPU may be at fault, and not the problem."""
    return isinstance(error, WorkerError | UnavailableError | CudaError)


def usable(found: Mapping[str, Platform | TunerError]) -> dict[str, Platform]:
    """The places that answered with a platform. The others are warned of, unless there is no other."""
    sound = {place: each for place, each in found.items() if isinstance(each, Platform)}
    reasons = [f"{place}: {each}" for place, each in found.items() if place not in sound]
    if not sound:
        raise UnavailableError("No GPU can be used. " + "\n".join(reasons))
    for reason in reasons:
        warnings.warn(f"going on without {reason}", RuntimeWarning, stacklevel=2)
    return sound
