"""Timing by CUDA events over launches of captured graphs."""

import random
from collections.abc import Callable, Sequence
from statistics import median, quantiles
from typing import Any, NamedTuple

from tuner.cuda.driver import CapturedGraph, call, driver
from tuner.knob_spaces.cold_weights import EVICTING_L2_SIZES

FINAL_SAMPLE_US = 500.0
_MOST_REPEATS = 32
# A process that starts on the GPU, as our compilers do, can make samples in a row twenty times too long.
_DISTURBED_SPREAD, _TRIES = 0.2, 3


class Timing(NamedTuple):
    time_us: float
    spread_us: float

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Timing":
        low, _, high = quantiles(samples_us, n=4, method="inclusive")
        return cls(median(samples_us), high - low)


class TimedGraph(NamedTuple):
    """A graph that holds the same work `repeats` times, which spreads the cost of launching it."""

    graph: CapturedGraph
    repeats: int
    held: object = None  # memory that only this graph uses


def repeats_for(time_us: float, sample_us: float) -> int:
    """A power of two, so that candidates of similar speed are timed alike."""
    return min(_MOST_REPEATS, 1 << max(0, int(sample_us / max(time_us, 1.0)).bit_length() - 1))


class Timer:
    """With `cold_l2`, L2 is overwritten before each run, outside the span that is timed.

    Make it with the stream's device current.
    """

    _flush: Any = None

    def __init__(self, stream: int, cold_l2: bool = False) -> None:
        self.stream = stream
        self.cold_l2 = cold_l2
        self._events: list[object] = []
        self._destroy = driver().cuEventDestroy
        self._free = driver().cuMemFree
        if cold_l2:
            size = driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
            self._flush_bytes = EVICTING_L2_SIZES * call("cuDeviceGetAttribute", size, call("cuCtxGetDevice"))
            self._flush = call("cuMemAlloc", self._flush_bytes)

    def __del__(self) -> None:
        for event in self._events:
            self._destroy(event)
        if self._flush is not None:
            self._free(self._flush)

    def capture(self, work: Callable[[], object], repeats: int) -> TimedGraph:
        if self.cold_l2:
            repeats = 1  # a repeat would find L2 warm
        graph = CapturedGraph(self.stream, lambda: [work() for _ in range(repeats)])
        return TimedGraph(graph.instantiate(self.stream), repeats)

    def samples_us(self, graphs: Sequence[TimedGraph]) -> list[float]:
        """Launch them back to back, and give the time of one repeat of each."""
        # With a warm L2, the event that ends one span also starts the next.
        step = 2 if self.cold_l2 else 1
        while len(self._events) <= step * len(graphs):
            self._events.append(call("cuEventCreate", 0))
        spans = [self._events[step * number : step * number + 2] for number in range(len(graphs))]
        for number, (timed, (start, end)) in enumerate(zip(graphs, spans, strict=True)):
            if self.cold_l2:
                call("cuMemsetD32Async", self._flush, 0, self._flush_bytes // 4, self.stream)
            if self.cold_l2 or number == 0:
                call("cuEventRecord", start, self.stream)
            timed.graph.launch(self.stream)
            call("cuEventRecord", end, self.stream)
        call("cuEventSynchronize", spans[-1][1])
        pairs = zip(spans, graphs, strict=True)
        return [1000 * call("cuEventElapsedTime", *span) / timed.repeats for span, timed in pairs]

    def time(self, timed: TimedGraph, samples: int) -> Timing:
        return self.compare([timed], samples, 0)[0]

    def compare(self, graphs: Sequence[TimedGraph], rounds: int, seed: int) -> list[Timing]:
        """Time each once a round, in shuffled order, so that drifting clocks favour none.

        Rounds that disagree widely are taken again.
        """
        generator, tries = random.Random(seed), []
        for _ in range(_TRIES):
            tries.append(timings := self._rounds(graphs, rounds, generator))
            if all(each.spread_us <= _DISTURBED_SPREAD * each.time_us for each in timings):
                return timings
        return min(tries, key=lambda timings: sum(each.time_us for each in timings))

    def _rounds(self, graphs: Sequence[TimedGraph], rounds: int, generator: random.Random) -> list[Timing]:
        # A first round warms the caches, and keeps the GPU busy while the rest are queued.
        order = [n for _ in range(rounds + 1) for n in generator.sample(range(len(graphs)), len(graphs))]
        samples: list[list[float]] = [[] for _ in graphs]
        for n, sample_us in zip(order, self.samples_us([graphs[n] for n in order]), strict=True):
            samples[n].append(sample_us)
        return [Timing.of(each[1:]) for each in samples]
