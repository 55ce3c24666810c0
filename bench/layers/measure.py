"""Checking and timing our plans and PyTorch on the same tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy
import torch

from tuner.errors import InputError
from tuner.execution.executable import Executable
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Tensor
from tuner.measure.data import GuardedBuffer
from tuner.measure.timing import FINAL_SAMPLE_US, TimedGraph, Timer, repeats_for
from tuner.measure.verify import Verifier
from tuner.program import Program

_ROUNDS = 15
_FEWEST_ROUNDS = 5
_TIMING_US = 150_000.0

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
}


class _TorchGraph:
    """PyTorch's own capture, which keeps its allocations alive, in the shape of a CapturedGraph."""

    def __init__(self, work: Callable[[], object], repeats: int) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        for _ in range(repeats):
            work()
        self._graph.capture_end()

    def launch(self, stream: int) -> None:
        self._graph.replay()


class Bench:
    def __init__(self, allow_tf32: bool) -> None:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allow_tf32
        self._allow_tf32 = allow_tf32
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        torch.cuda.set_stream(torch.cuda.ExternalStream(self._stream.ptr))
        self._timer = Timer(self._stream.ptr)

    def measure(self, problem: Problem, programs: Mapping[str, Program], slowest_us: float) -> dict[str, Any]:
        """For each program and for PyTorch: its time, its spread, its error, and what is wrong with it."""
        try:
            return self._measure(problem, programs, slowest_us)
        finally:
            self._stream.synchronize()
            torch.cuda.empty_cache()
            cupy.get_default_memory_pool().free_all_blocks()

    def _measure(
        self, problem: Problem, programs: Mapping[str, Program], slowest_us: float
    ) -> dict[str, Any]:
        verifier, stream = Verifier(problem, seed=1, allow_tf32=self._allow_tf32), self._stream.ptr
        executables = {name: Executable(problem, program, 0) for name, program in programs.items()}
        constants = {name: GuardedBuffer(each.constant_bytes) for name, each in executables.items()}
        workspace_bytes = max(each.workspace_bytes for each in executables.values())
        repeats = repeats_for(slowest_us, 2 * FINAL_SAMPLE_US)
        verdicts, replays = {}, {}
        for name, executable in executables.items():
            arguments = (verifier.pointers, verifier.arm(workspace_bytes), constants[name].pointer, stream)
            executable.prepare(*arguments)
            executable.launch(*arguments)
            verdicts[name] = verifier.check()
            replays[name] = self._timer.capture(partial(executable.launch, *arguments), repeats)

        tensors = [_as_torch(*pair) for pair in zip(verifier.pointers, problem.tensors, strict=True)]
        verifier.arm(workspace_bytes)
        tensors[-1].copy_(_in_pytorch(problem, tensors))  # the first call runs PyTorch's own search
        verdicts["pytorch"] = verifier.check()
        graph: Any = _TorchGraph(partial(_in_pytorch, problem, tensors), repeats)
        replays["pytorch"] = TimedGraph(graph, repeats)

        rounds = max(_FEWEST_ROUNDS, min(_ROUNDS, int(_TIMING_US / (slowest_us * repeats * len(replays)))))
        timings = self._timer.compare(list(replays.values()), rounds, seed=0)
        return {
            name: {
                "time_us": round(timing.time_us, 3),
                "spread_us": round(timing.spread_us, 3),
                "error": float(f"{min(verdicts[name].error, 1e9):.3g}"),
                "fault": verdicts[name].fault,
            }
            for name, timing in zip(replays, timings, strict=True)
        }


def _as_torch(pointer: int, tensor: Tensor) -> Any:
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
    return flat.as_strided(tensor.shape, tensor.strides)


def _in_pytorch(problem: Problem, tensors: Sequence[Any]) -> Any:
    a, b, *operands, out = tensors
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
        extra = [operands.pop(0)] if step.operand else [] if step.value is None else [step.value]
        result = _STEPS[step.kind](result, *extra)
    return result
