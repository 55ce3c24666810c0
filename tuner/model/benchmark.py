"""Timing runs from many threads."""

import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from tuner.thread_pool import ThreadPool


class Benchmark(Struct, frozen=True):
    """Latencies run by the wall clock from a call to its outputs, any wait for a runtime included."""

    runs: int
    elapsed_s: float
    mean_us: float
    median_us: float
    p99_us: float

    @property
    def runs_per_s(self) -> float:
        return self.runs / self.elapsed_s


def time_threads(calls: Sequence[Callable[[], object]], count: int) -> Benchmark:
    """Make each call `count` times, in a thread of its own."""
    go, stop = threading.Event(), threading.Event()

    def repeat(call: Callable[[], object]) -> list[float]:
        go.wait()
        moments = [time.perf_counter()]
        while len(moments) <= count and not stop.is_set():
            call()
            moments.append(time.perf_counter())
        return moments

    with ThreadPool(len(calls)) as pool:
        try:
            futures = [pool.submit(repeat, call) for call in calls]
            go.set()
            threads = [future.result() for future in futures]
        finally:
            stop.set()
            go.set()
    latencies_us = 1e6 * np.concatenate([np.diff(moments) for moments in threads])
    elapsed_s = max(moments[-1] for moments in threads) - min(moments[0] for moments in threads)
    median_us, p99_us = np.percentile(latencies_us, [50, 99]).tolist()
    return Benchmark(latencies_us.size, elapsed_s, float(latencies_us.mean()), median_us, p99_us)
