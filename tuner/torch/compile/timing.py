"""Timing two compiled forms of a graph in turn."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from tuner import torch_compat as compat
from tuner.torch.compile.verdicts import Pairs
from tuner.torch.measuring import Work, bench

_SETTLING_RUNS = 6  # until the allocator's addresses repeat, and launches are replayed
_SAMPLE_US = 5e3
_RACE_US = 1e6
_FEWEST_PAIRS, _MOST_PAIRS = 8, 40


def paired_times(works: Sequence[Work], reset: Work | None, device: torch.device, captured: bool) -> Pairs:
    """The microseconds of each of two works, host and GPU together. Both must have run before.

    `reset` undoes what a run wrote. With `captured`, each is timed as a CUDA graph on the current stream.
    """
    on_gpu = device.type == "cuda"
    wait: Callable[[], None] = torch.cuda.current_stream(device).synchronize if on_gpu else lambda: None

    def sample_us(work: Work, repeats: int) -> float:
        if reset:
            reset()
        wait()
        began_s = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return 1e6 * (time.perf_counter() - began_s) / repeats

    with _replays(works) if captured else nullcontext(works) as (first, second):
        for _ in range(1 if captured else _SETTLING_RUNS):
            run_us = max(sample_us(first, 1), sample_us(second, 1))
        repeats = 1 if reset else max(1, int(_SAMPLE_US / run_us))
        count = min(max(int(_RACE_US / (2 * repeats * run_us)), _FEWEST_PAIRS), _MOST_PAIRS)
        pairs = []
        with bench(device.index)[0].take() if on_gpu else nullcontext():
            for number in range(count):
                order = -1 if number % 2 else 1  # so that drifting clocks favour neither
                first_us, second_us = [sample_us(work, repeats) for work in (first, second)[::order]][::order]
                pairs.append((first_us, second_us))
        return pairs


def waits_for_the_gpu(work: Work) -> bool:
    """Such work cannot be captured."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(each.message) for each in caught)


@contextmanager
def _replays(works: Sequence[Work]) -> Iterator[Sequence[Work]]:
    """The graphs share their memory, since they never overlap and their results are not read."""
    stream, pool = torch.cuda.current_stream(), torch.cuda.graph_pool_handle()
    graphs = [torch.cuda.CUDAGraph() for _ in works]
    with ExitStack() as stack:
        for graph, work in zip(graphs, works, strict=True):
            stack.callback(graph.reset)
            try:
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    work()
            except BaseException:
                compat.abandon_capture(graph, stream.device.index, pool)
                raise
        stack.callback(stream.synchronize)
        yield [graph.replay for graph in graphs]
