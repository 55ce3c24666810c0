"""Checking and timing our plans and PyTorch on the same tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import cupy
import torch

from tuner.errors import InputError
from tuner.execution.executable import Executable
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Tensor
from tuner.knob_spaces.cold_weights import cold_weights
from tuner.measure.data import GuardedBuffer
from tuner.measure.kinds import random_inputs
from tuner.measure.rotation import Rotation
from tuner.measure.timing import FINAL_SAMPLE_US, TimedGraph, Timer, Timing, repeats_for
from tuner.measure.verify import Verifier
from tuner.program import Program
from tuner.providers.platform import live_platform
from tuner.torch_compat import int_mm, scaled_mm, spin_gpu

_ROUNDS = 15
_FEWEST_ROUNDS = 5
_HEAD_START_CYCLES = 4_000_000  # the GPU spins while the host queues, so that no sample waits for a launch
_TIMING_US = 40_000.0  # for each way of timing

_Work = Callable[[Sequence[Any]], Any]  # PyTorch's result, from a problem's tensors

_STEPS: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "mul": torch.mul,
    "scale": torch.mul,
    "relu": torch.relu,
    "leaky_relu": torch.nn.functional.leaky_relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu6": torch.nn.functional.relu6,
    "hardswish": torch.nn.functional.hardswish,
    "hardsigmoid": torch.nn.functional.hardsigmoid,
    "clamp": torch.clamp,
}


class _TorchGraph:
    """PyTorch's own capture, which keeps its allocations alive, in the shape of a CapturedGraph."""

    def __init__(self, work: Callable[[], object], repeats: int) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            for _ in range(repeats):
                work()
        finally:  # or every later problem would find the stream capturing
            self._graph.capture_end()

    def launch(self, stream: int) -> None:
        self._graph.replay()


class Bench:
    def __init__(self, allow_tf32: bool, max_autotune: bool = False) -> None:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allow_tf32
        self._allow_tf32, self._max_autotune = allow_tf32, max_autotune
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        torch.cuda.set_stream(torch.cuda.ExternalStream(self._stream.ptr))
        self._timer, self._cold_timer = Timer(self._stream.ptr), Timer(self._stream.ptr, cold_l2=True)
        self._device = live_platform(0).device

    def measure(
        self, problem: Problem, programs: Mapping[str, Program], with_pytorch: bool = True, fast: bool = False
    ) -> dict[str, Any]:
        """For each program and for PyTorch: its times, its error, and what is wrong with it.

        `time_us` is warm and `cold_us` has L2 emptied. Where a search keeps the weights cold, so does
        `cold_weights_us`. `fast` is whether FP8 sums accumulate fast, on every side.
        """
        try:
            return self._measure(problem, programs, with_pytorch, fast)
        finally:
            self._release()

    def pytorch_us(self, problem: Problem) -> float:
        """Timed as a search times its candidates, and not checked."""
        try:
            buffers = [*random_inputs(problem), GuardedBuffer(problem.out.span_bytes)]
            pointers = [buffer.pointer for buffer in buffers]
            rotation = Rotation(problem, pointers, cold_weights(problem, self._device), self._stream.ptr)
            work = partial(_in_pytorch, problem)
            work(_as_torch(pointers, problem))  # the first call runs PyTorch's own search
            first_us = min(self._timer.samples_us([_torch_graph(work, problem, rotation, 1)] * 2))
            graph = _torch_graph(work, problem, rotation, repeats_for(first_us, FINAL_SAMPLE_US))
            spin_gpu(_HEAD_START_CYCLES)
            return round(self._timer.time(graph, _FEWEST_ROUNDS).time_us, 3)
        finally:
            self._release()

    def _release(self) -> None:
        self._stream.synchronize()
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()

    def _measure(
        self, problem: Problem, programs: Mapping[str, Program], with_pytorch: bool, fast: bool
    ) -> dict[str, Any]:
        stream = self._stream.ptr
        verifier = Verifier(problem, seed=1, allow_tf32=self._allow_tf32, fast_accumulation=fast)
        executables = {name: Executable(problem, program, 0) for name, program in programs.items()}
        constants = {name: GuardedBuffer(each.constant_bytes) for name, each in executables.items()}
        workspace_bytes = max(each.workspace_bytes for each in executables.values())
        verdicts, results = {}, dict[str, Any]()
        captures: dict[str, Callable[[Rotation, int], TimedGraph]] = {}
        for name, executable in executables.items():
            blocks = (verifier.arm(workspace_bytes), constants[name].pointer)
            executable.prepare(verifier.pointers, *blocks, stream)
            executable.launch(verifier.pointers, *blocks, stream)
            verdicts[name] = verifier.check()
            captures[name] = partial(self._our_graph, executable, *blocks)

        tensors = _as_torch(verifier.pointers, problem)
        rivals: dict[str, _Work] = (
            {"pytorch": partial(_in_pytorch, problem, fast=fast)} if with_pytorch else {}
        )
        if self._max_autotune:
            try:
                rivals["max_autotune"] = autotuned(problem, tensors)
            except Exception as error:  # whatever Inductor raises, the other sides still count
                results["max_autotune_failure"] = repr(error)[:300]
        for name, work in rivals.items():
            verifier.arm(workspace_bytes)
            tensors[-1].copy_(work(tensors))  # the first call runs PyTorch's own search
            verdicts[name] = verifier.check()
            captures[name] = partial(_torch_graph, work, problem)

        warm = Rotation(problem, verifier.pointers, None, stream)
        singles = {name: capture(warm, 1) for name, capture in captures.items()}
        firsts_us = dict(
            zip(singles, self._timer.samples_us([*singles.values()] * 2)[len(singles) :], strict=True)
        )

        def compared(timer: Timer, graphs: dict[str, TimedGraph]) -> dict[str, Timing]:
            round_us = sum(firsts_us[name] * graph.repeats for name, graph in graphs.items())
            rounds = max(_FEWEST_ROUNDS, min(_ROUNDS, int(_TIMING_US / round_us)))
            spin_gpu(_HEAD_START_CYCLES)
            return dict(zip(graphs, timer.compare(list(graphs.values()), rounds, seed=0), strict=True))

        def repeated(rotation: Rotation) -> dict[str, TimedGraph]:
            counts = {name: repeats_for(firsts_us[name], 2 * FINAL_SAMPLE_US) for name in captures}
            return {name: capture(rotation, counts[name]) for name, capture in captures.items()}

        timings = {
            "time_us": compared(self._timer, repeated(warm)),
            "cold_us": compared(self._cold_timer, singles),
        }
        if cold := cold_weights(problem, self._device):
            rotation = Rotation(problem, verifier.pointers, cold, stream)
            timings["cold_weights_us"] = compared(self._timer, repeated(rotation))
        for name, verdict in verdicts.items():
            results[name] = {field: round(each[name].time_us, 3) for field, each in timings.items()} | {
                "spread_us": round(timings["time_us"][name].spread_us, 3),
                "error": float(f"{min(verdict.error, 1e9):.3g}"),
                "fault": verdict.fault,
            }
        return results

    def _our_graph(
        self, executable: Executable, workspace: int, constants: int, rotation: Rotation, repeats: int
    ) -> TimedGraph:
        return rotation.capture(self._timer, executable, workspace, constants, repeats)


def autotuned(problem: Problem, tensors: Sequence[Any]) -> _Work:
    """Inductor's max-autotune kernels. Its own CUDA graphs are off, as every side runs in one of ours."""
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.compiler.reset()
    traced = make_fx(lambda *given: _in_pytorch(problem, given), tracing_mode="fake")(*tensors)
    compiled = torch.compile(traced, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
    compiled(*tensors)
    return lambda given: compiled(*given)


def _torch_graph(work: _Work, problem: Problem, rotation: Rotation, repeats: int) -> TimedGraph:
    turns, repeats = (
        cycle([_as_torch(pointers, problem) for pointers in rotation.turns]),
        rotation.whole(repeats),
    )
    graph: Any = _TorchGraph(lambda: work(next(turns)), repeats)
    return TimedGraph(graph, repeats)


def _as_torch(pointers: Sequence[int], problem: Problem) -> list[Any]:
    return [_tensor_at(*pair) for pair in zip(pointers, problem.tensors, strict=True)]


def _tensor_at(pointer: int, tensor: Tensor) -> Any:
    class Bytes:
        def __init__(self) -> None:
            interface = {
                "shape": (tensor.span_bytes,),
                "typestr": "|u1",
                "data": (pointer, False),
                "version": 2,
            }
            self.__cuda_array_interface__ = interface

    flat = torch.as_tensor(Bytes(), device="cuda").view(getattr(torch, tensor.dtype))
    return flat.as_strided(tensor.shape, tensor.strides).detach()


def _in_pytorch(problem: Problem, tensors: Sequence[Any], fast: bool = False) -> Any:
    a, b, *operands, out = tensors
    if DTYPES[problem.dtype].is_8_bit:
        kinds = [step.kind for step in problem.epilogue]
        if problem.conv or problem.out.rank != 2 or kinds != ["mul", "mul"] * a.is_floating_point():
            raise InputError("in 8 bits PyTorch has only plain int8 matmuls, and FP8 ones with two scales")
        if not a.is_floating_point():
            return int_mm(a, b)
        return scaled_mm(a, b, *operands, out_dtype=out.dtype, use_fast_accum=fast)
    if (conv := problem.conv) is None:
        result = torch.matmul(a, b)
    elif conv.pre_padding != conv.post_padding:
        raise InputError("PyTorch has no convolution with asymmetric padding to compare with")
    else:
        geometry = (conv.stride, conv.pre_padding, conv.dilation, False, [0] * len(conv.stride), conv.groups)
        backward = torch.ops.aten.convolution_backward
        if problem.op == "conv_fprop":
            result = torch.convolution(a, b, None, *geometry)
        elif problem.op == "conv_dgrad":
            result = backward(a, out, b, None, *geometry, [True, False, False])[0]
        else:
            result = backward(b, a, out, None, *geometry, [False, True, False])[1]
    for step in problem.epilogue:
        extra = [operands.pop(0)] if step.operand else list(step.numbers)
        result = _STEPS[step.kind](result, *extra)
    return result
