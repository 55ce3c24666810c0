"""Timing by CUDA events over graph replays."""

import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median, quantiles
from typing import NamedTuple

from tuner.backend.driver import CapturedGraph, call, driver

FINAL_SAMPLE_US = 500.0
_MOST_REPEATS = 32


class Timing(NamedTuple):
    time_us: float
    spread_us: float

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Timing":
        low, _, high = quantiles(samples_us, n=4, method="inclusive")
        return cls(median(samples_us), high - low)


class Replay(NamedTuple):
    """A graph that holds the same work `repeats` times, which spreads the cost of launching it."""

    graph: CapturedGraph
    repeats: int


def repeats_for(time_us: float, sample_us: float) -> int:
    """A power of two, so that candidates of similar speed are timed alike."""
    return min(_MOST_REPEATS, 1 << max(0, int(sample_us / max(time_us, 1.0)).bit_length() - 1))


class Timer:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self._events: list[object] = []
        self._destroy = driver().cuEventDestroy

    def __del__(self) -> None:
        for event in self._events:
            self._destroy(event)

    def capture(self, work: Callable[[], object], repeats: int) -> Replay:
        graph = CapturedGraph(self.stream, lambda: [work() for _ in range(repeats)])
        return Replay(graph.instantiate(self.stream), repeats)

    def samples_us(self, replays: Sequence[Replay]) -> list[float]:
        """Launch them back to back, and give the time of one repeat of each."""
        while len(self._events) <= len(replays):
            self._events.append(call("cuEventCreate", 0))
        events = self._events[: len(replays) + 1]
        call("cuEventRecord", events[0], self.stream)
        for replay, event in zip(replays, events[1:], strict=True):
            replay.graph.launch(self.stream)
            call("cuEventRecord", event, self.stream)
        call("cuEventSynchronize", events[-1])
        spans = zip(pairwise(events), replays, strict=True)
        return [1000 * call("cuEventElapsedTime", *ends) / replay.repeats for ends, replay in spans]

    def time(self, replay: Replay, samples: int) -> Timing:
        # The first launch warms the caches, and keeps the GPU busy while the rest are queued.
        return Timing.of(self.samples_us([replay] * (samples + 1))[1:])

    def compare(self, replays: Sequence[Replay], rounds: int, seed: int) -> list[Timing]:
        """Time each once a round, in shuffled order, so that drifting clocks favour none."""
        generator = random.Random(seed)
        # A first round is thrown away.
        order = [n for _ in range(rounds + 1) for n in generator.sample(range(len(replays)), len(replays))]
        samples: list[list[float]] = [[] for _ in replays]
        for n, sample_us in zip(order, self.samples_us([replays[n] for n in order]), strict=True):
            samples[n].append(sample_us)
        return [Timing.of(each[1:]) for each in samples]
