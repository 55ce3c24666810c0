"""Agents that answer from a recording, and take their orders from files in the folder FLEET_TEST_FOLDER."""

import os
import time
from pathlib import Path

from msgspec.structs import replace

from tests.cache.samples import entry
from tuner.errors import OutOfMemoryError, UnavailableError
from tuner.fleet.agent import Agent, Answer, Job
from tuner.measure.recording import Recording


class Watched(Agent):
    """Logs each job. It waits in the first job that is named "held", until it is killed."""

    def __init__(self, ordinal: int, recording: Recording | None) -> None:
        self.folder = Path(os.environ["FLEET_TEST_FOLDER"])
        self.ordinal = ordinal
        if (self.folder / f"broken{ordinal}").exists():
            raise UnavailableError("it fell off the bus")
        super().__init__(ordinal, recording)

    def tune(self, job: Job) -> Answer:
        with (self.folder / "log").open("a") as log:
            print(job.item.name, os.getpid(), file=log)
        if (self.folder / f"full{self.ordinal}").exists():
            raise OutOfMemoryError("allocating memory", "another program has it all")
        if job.item.name == "fatal":
            os._exit(9)
        if job.item.name == "held" and not (self.folder / "holder").exists():
            (self.folder / "note").write_text(f"{os.getpid()} {os.getppid()} {self.ordinal}")
            (self.folder / "note").rename(self.folder / "holder")
            time.sleep(120)
        if (self.folder / "slow").exists():
            time.sleep(4)  # long enough for another agent to start again, several times
        return super().tune(job)


class Card(Watched):
    """Stands in for a GPU of the kind that its node or its ordinal gives, with made-up programs."""

    def __init__(self, ordinal: int, recording: Recording | None) -> None:
        super().__init__(ordinal, recording)
        self.kind = os.environ.get("FLEET_TEST_KIND", "AB"[ordinal % 2])

    def platform(self):
        platform = entry().key.platform
        return replace(platform, device=replace(platform.device, name=self.kind))

    def tune(self, job: Job) -> Answer:
        made = entry(job.item.problem)
        winner = replace(made.winner, reason=self.kind, noisy=(self.folder / "noise").exists())
        found = replace(made.result_for(job.item), platform=self.platform(), limits=job.limits, winner=winner)
        return Answer(
            replace(found, trials=tuple(made.trials), elapsed_s=0.1, source="searched"), made.program
        )
