"""Timing a plan against PyTorch's own kernels, in the user's process."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import median
from typing import Any

import torch

from tuner.backend.platform import live_platform
from tuner.measure.turns import Turns
from tuner.torch.comparisons import Comparison, Cost
from tuner.torch.flags import cudnn_benchmark
from tuner.torch.launching import TaskPlan
from tuner.torch.tasks import Task

_ROUNDS = 3
_MOST_REPEATS = 8
_SAMPLE_US = 1000.0

Work = Callable[[], object]


def compare(task: Task, plan: TaskPlan, ordinal: int, benchmark: bool) -> Comparison:
    # A new thread is outside the caller's autocast, fake mode, saved-tensor hooks and CUDA graph pool.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compare, task, plan, ordinal, benchmark).result()


def rivals(task: Task, inputs: list[torch.Tensor]) -> dict[str, Work]:
    """PyTorch's ways to run a task, under the names of Comparison's fields. Repeats are left out."""
    works: dict[str, Work] = {"pytorch": lambda: task.in_pytorch(inputs)}
    # cuBLAS adds a bias for nothing.
    bare = task.bare(task.direction)._replace(bias=task.bias and not task.geometry.stride)
    if bare == task:
        return works

    def product() -> torch.Tensor:
        return bare.in_pytorch(inputs[: 2 + bare.bias])

    def compiled() -> torch.Tensor:
        """One kernel with the memory traffic of the one that Inductor would generate."""
        y = product()
        if task.residual:
            return y.add_(inputs[-1])
        return task.activated(y) if task.activation not in (None, "relu") else y.relu_()

    return works | {"product": product, "compiled": compiled}


def _compare(task: Task, plan: TaskPlan, ordinal: int, benchmark: bool) -> Comparison:
    device = torch.device("cuda", ordinal)
    torch.cuda.set_device(device)
    turns, stream = _bench(ordinal)
    with turns.take(), torch.cuda.stream(stream), torch.no_grad():
        torch.cuda.synchronize()
        generator = torch.Generator(device).manual_seed(0)  # the user's random numbers stay as they were
        inputs = [each.normal_(0.0, 0.5, generator=generator) for each in task.empty_inputs(device)]
        works = rivals(task, inputs)
        # PyTorch picks its kernel on the first call and keeps it.
        with cudnn_benchmark(benchmark):
            for work in works.values():
                work()
        costs = _costs(works | {"pooled": lambda: plan.run_pooled(inputs), "plan": lambda: plan.run(inputs)})
    pytorch, pooled, replayed = costs["pytorch"], costs["pooled"], costs["plan"]
    # A replay starts a little later on the GPU, which is a price of running eagerly like the host's time.
    late_us = max(0.0, replayed.gpu_us - pooled.gpu_us)
    return Comparison(
        Cost(pooled.gpu_us, replayed.host_us + late_us),
        pytorch,
        costs.get("product", pytorch),
        costs.get("compiled", pytorch),
        python_rule_us(),
    )


@cache
def _bench(ordinal: int) -> tuple[Turns, torch.cuda.Stream]:
    return Turns(ordinal), torch.cuda.Stream(ordinal)


def _costs(works: dict[str, Work]) -> dict[str, Cost]:
    """Measured in turn, so that drifting clocks favour none."""
    for work in works.values():
        work()
    first = {name: _sample(work, 2, 0.0) for name, work in works.items()}
    repeats = max(2, min(_MOST_REPEATS, int(_SAMPLE_US / max(1.0, first["pytorch"].gpu_us))))
    samples: dict[str, list[Cost]] = {name: [] for name in works}
    for _ in range(_ROUNDS):
        for name, work in works.items():
            samples[name].append(_sample(work, repeats, (2 * repeats + 2) * first[name].host_us + 100))
    return {
        name: Cost(median(cost.gpu_us for cost in each), min(cost.host_us for cost in each))
        for name, each in samples.items()
    }


def _sample(work: Work, repeats: int, delay_us: float) -> Cost:
    """The GPU spins while the host queues the runs, so neither time includes waiting for the other."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    clock_khz = live_platform(torch.cuda.current_device()).device.clock_khz
    torch.cuda._sleep(int(delay_us * clock_khz / 1000))
    start.record()
    began_s = time.perf_counter()
    for _ in range(repeats):
        work()
    host_s = time.perf_counter() - began_s
    end.record()
    end.synchronize()
    return Cost(1e3 * start.elapsed_time(end) / repeats, 1e6 * host_s / repeats)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, w = ctx.saved_tensors
        return dy * w, dy * x


@cache
def python_rule_us() -> float:
    """The host time that an autograd rule in Python costs over the same one in C++."""
    layers = 32

    def step_us(multiply: Callable[..., torch.Tensor]) -> float:
        y = w = torch.ones((), device="cpu", requires_grad=True)
        began_s = time.perf_counter()
        for _ in range(layers):
            y = multiply(y, w)
        y.backward()
        return 1e6 * (time.perf_counter() - began_s) / layers

    python_us, native_us = (min(step_us(each) for _ in range(5)) for each in (_Product.apply, torch.mul))
    return max(0.0, python_us - native_us)
