"""Timing a plan against PyTorch's own kernels, in the user's process."""

import time
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle

import torch

from tuner import torch_compat as compat
from tuner.execution.executable import Executable
from tuner.knob_spaces.cold_weights import ColdWeights, cold_weights
from tuner.measure.turns import Turns
from tuner.providers.platform import live_platform
from tuner.thread_pool import ThreadPool
from tuner.torch.comparisons import Comparison, Cost
from tuner.torch.flags import benchmarking
from tuner.torch.launches import repacked, single
from tuner.torch.norms import AnyOp, NormOp
from tuner.torch.scaled import ScaledOp

_ROUNDS = 4
_MOST_REPEATS = 8
_SAMPLE_US = 1000.0

Work = Callable[[], object]


def compare(op: AnyOp, plan: Executable, benchmark: bool) -> Comparison:
    def works(device: torch.device) -> dict[str, Work]:
        inputs = random_filled(op.empty_inputs(device))
        blocks: list[list[torch.Tensor]] = [[]]
        if plan.constant_bytes:  # the repacked weights are as cold as the others
            constants = [inputs[place] for place in op.constants]
            blocks = [[repacked(op, plan, constants)] for _ in range(cold.copies if cold else 1)]
        alone, block = single(op, plan, bool(plan.constant_bytes)), cycle(blocks)
        ours = {"plan": lambda: alone.run_pooled(inputs + next(block))}
        return rotated(rivals(op, inputs) | ours, inputs, cold)

    cold = cold_input(op, plan.ordinal)
    costs = measured(works, plan.ordinal, benchmark)
    pytorch = costs["pytorch"]
    return Comparison(costs["plan"], pytorch, costs.get("product", pytorch), costs.get("compiled", pytorch))


def rivals(op: AnyOp, inputs: list[torch.Tensor]) -> dict[str, Work]:
    """PyTorch's ways to run an op, under the names of Comparison's fields. Repeats are left out."""
    if isinstance(op, NormOp):
        return {"pytorch": op.rival(inputs)}
    if isinstance(op, ScaledOp):
        return op.rivals(inputs)
    works: dict[str, Work] = {"pytorch": lambda: op.in_pytorch(inputs)}
    # cuBLAS adds a bias for nothing.
    bare = op.bare(op.direction)._replace(bias=op.bias and not op.geometry.stride, constants=op.constants)
    if bare == op:
        return works

    def product() -> torch.Tensor:
        return bare.in_pytorch(inputs[: 2 + bare.bias])

    def compiled() -> torch.Tensor:
        """One kernel with the memory traffic of the one that Inductor would generate."""
        y = product()
        if op.residual:
            return y.add_(inputs[-1])
        return op.activated(y) if op.activation not in (None, "relu") else y.relu_()

    return works | {"product": product, "compiled": compiled}


def cold_input(op: AnyOp, ordinal: int) -> ColdWeights | None:
    """The input that the search times cold, by its place among the op's own."""
    cold = cold_weights(op.problem(), live_platform(ordinal).device)
    return cold._replace(position=1 - cold.position) if cold and op.swapped else cold


def rotated(works: dict[str, Work], inputs: list[torch.Tensor], cold: ColdWeights | None) -> dict[str, Work]:
    """Each call first puts the next copy of the weights into `inputs`, whichever work made the last."""
    if cold is None:
        return works
    weights = inputs[cold.position]
    copies = cycle(
        [weights.detach().clone().requires_grad_(weights.requires_grad) for _ in range(cold.copies)]
    )

    def on_next_copy(work: Work) -> object:
        inputs[cold.position] = next(copies)
        return work()

    return {name: partial(on_next_copy, work) for name, work in works.items()}


def random_filled(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    generator = torch.Generator(tensors[0].device).manual_seed(0)  # the user's numbers stay as they were
    for each in tensors:
        if each.itemsize > 1:
            each.normal_(0.0, 0.5, generator=generator)
        else:  # PyTorch draws no 8-bit floats
            each.copy_(torch.empty_like(each, dtype=torch.float16).normal_(0.0, 30.0, generator=generator))
    return tensors


def measured(
    make: Callable[[torch.device], dict[str, Work]], ordinal: int, benchmark: bool, first_calls: int = 1
) -> dict[str, Cost]:
    def measure() -> dict[str, Cost]:
        torch.cuda.set_device(ordinal)
        turns, stream = bench(ordinal)
        # The caller may be autograd's own thread, as when a checkpoint runs a layer again.
        with turns.take(), torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            works = make(torch.device("cuda", ordinal))
            # PyTorch picks its kernel on the first call and keeps it.
            with benchmarking(benchmark):
                for work in works.values():
                    for _ in range(first_calls):
                        work()
            return _costs(works)

    # A new thread is outside the caller's autocast, fake mode, saved-tensor hooks and CUDA graph pool.
    with ThreadPool(1) as thread:
        return thread.submit(measure).result()


@cache
def bench(ordinal: int) -> tuple[Turns, torch.cuda.Stream]:
    return Turns(ordinal), torch.cuda.Stream(ordinal)


def _costs(works: dict[str, Work]) -> dict[str, Cost]:
    """Measured in turn, so that drifting clocks favour none. The least counts, as other work only adds."""
    for work in works.values():
        work()
    first = {name: _sample(work, 2, 0.0) for name, work in works.items()}
    repeats = max(2, min(_MOST_REPEATS, int(_SAMPLE_US / max(1.0, first["pytorch"].gpu_us))))
    samples: dict[str, list[Cost]] = {name: [] for name in works}
    for _ in range(_ROUNDS):
        for name, work in works.items():
            samples[name].append(_sample(work, repeats, (2 * repeats + 2) * first[name].host_us + 100))
    return {
        name: Cost(min(cost.gpu_us for cost in each), min(cost.host_us for cost in each))
        for name, each in samples.items()
    }


def _sample(work: Work, repeats: int, delay_us: float) -> Cost:
    """The GPU spins while the host queues the runs, so neither time includes waiting for the other."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    clock_khz = live_platform(torch.cuda.current_device()).device.clock_khz
    compat.spin_gpu(int(delay_us * clock_khz / 1000))
    start.record()
    began_s = time.perf_counter()
    for _ in range(repeats):
        work()
    host_s = time.perf_counter() - began_s
    end.record()
    end.synchronize()
    return Cost(1e3 * start.elapsed_time(end) / repeats, 1e6 * host_s / repeats)
