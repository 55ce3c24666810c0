"""Record ordinary searches of many layers, to make priors from.

    python -m bench.search.survey OUT.json.gz WORKLOAD ... [--seconds 240]

On replayed layers, searches of 0.6 s taught as much as searches of 1.5 s, so the seconds go to breadth.
Layers are compiled for ahead, so the recording's compile times do not serve a replay; `record`'s do.
"""

import argparse
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from random import Random

from msgspec.structs import replace

from bench.search.record import EXTRAS
from tuner.errors import TunerError, UnavailableError
from tuner.graphs.problem import Problem, Step
from tuner.graphs.readers import read_workloads
from tuner.graphs.tensor import packed
from tuner.graphs.workload import Defaults, Item
from tuner.knob_spaces.limits import Limits
from tuner.measure.recording import RecordedProblem, Recorder, Recording, check_writable, write_recording
from tuner.measure.runner import Runner
from tuner.search.budget import Budget
from tuner.search.priors import priors_for
from tuner.search.request import Request, run_search
from tuner.settings import resolve
from tuner.tuning import ahead, live

LEAST_S = 0.6  # for a layer; with less, the last ones are left out
FUSED_EVERY = 3  # forward layers
LOOK_AHEAD = 3  # layers
SAVE_EVERY_S = 20.0
GRACE_S = 20.0


def layers_of(workloads: Sequence[str], seed: int) -> list[Item]:
    """Shuffled, so that a run that is cut short is still varied. Fused graphs have engines of their own."""
    items = list({item.problem: item for item in read_workloads([*workloads, *EXTRAS], Defaults())}.values())
    forward = [i for i in items if i.problem.op in ("conv_fprop", "matmul") and not i.problem.epilogue]
    items += (replace(item, problem=_fused(item.problem)) for item in forward[::FUSED_EVERY])
    return Random(seed).sample(items, len(items))


def _fused(problem: Problem) -> Problem:
    out = problem.out
    shape = tuple(
        size if axis == (1 if problem.conv else out.rank - 1) else 1 for axis, size in enumerate(out.shape)
    )
    return replace(problem, epilogue=(Step("add", packed(shape, out.dtype)), Step("relu")))


def time_limit(seconds: float) -> float:
    """The `time.monotonic` at which they are up. Some time later the process is ended, whatever it does."""
    watchdog = threading.Timer(seconds + GRACE_S, os._exit, (1,))
    watchdog.daemon = True
    watchdog.start()
    return time.monotonic() + seconds


def surveyed(
    items: Sequence[Item], end_s: float, runner_for: Callable[[], AbstractContextManager[Runner]]
) -> Iterator[Recording]:
    """All that has been recorded, after each layer."""
    problems: list[RecordedProblem] = []
    for number, item in enumerate(items):
        if (left_s := end_s - time.monotonic()) < LEAST_S:
            return
        ahead.start(items[number + 1 :][:LOOK_AHEAD], resolve(), 0)
        budget = Budget(max(left_s / (len(items) - number), LEAST_S))
        try:
            with runner_for() as runner:
                recorder = Recorder(runner)
                result = run_search(
                    recorder, item, Request(Limits(), budget, priors=priors_for(runner.platform)), "searched"
                )
        except UnavailableError:
            raise
        except TunerError as error:
            print(f"{item.name}: {error}", flush=True)
            continue
        finally:
            ahead.drop(0, [item.problem])
        print(f"{item.name}: {result.winner.candidate.formulation}, {result.time_us:.1f} us", flush=True)
        if (recorded := recorder.recorded(item, exhaustive=False)) and not result.noisy:
            problems.append(replace(recorded, rejections=(), compiles=()))
            yield Recording(runner.platform, tuple(problems), runner.compile_slots)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("output")
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD", help="as for cudnn-tuner tune")
    parser.add_argument("--seconds", type=float, default=240.0, help="for everything")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    check_writable(arguments.output)
    items, recording, saved_s = layers_of(arguments.workloads, arguments.seed), None, 0.0
    try:
        for recording in surveyed(items, time_limit(arguments.seconds), lambda: live.gpu_runner(0)):
            if time.monotonic() > saved_s + SAVE_EVERY_S:
                write_recording(arguments.output, recording)
                saved_s = time.monotonic()
    finally:
        if recording:
            write_recording(arguments.output, recording)
            print(f"{arguments.output}: {len(recording.problems)} of {len(items)} layers")


if __name__ == "__main__":
    main()
