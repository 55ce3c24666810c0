"""What runs a call of one of our operators, at the least host cost."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tuner import memo
from tuner.torch import recording
from tuner.torch.decisions import choose
from tuner.torch.flags import read_flags
from tuner.torch.passes import Pass
from tuner.torch.tasks import Geometry, Task


class _Call(NamedTuple):
    task: Task
    plan: Pass | None
    unpacked: bool  # whether an input must be copied into the task's layout


_calls = memo.Memo(1024)


def fprop(
    x: Any, w: Any, bias: Any, scale: Any, residual: Any, activation: Any, slope: float, *fields: Any
) -> torch.Tensor:
    steps = (bias is not None, scale is not None, residual is not None, activation, slope)
    inputs = [each for each in (x, w, bias, scale, residual) if each is not None]
    return _run(inputs, "fprop", fields, x.shape, w.shape, steps)


def dgrad(dy: Any, w: Any, x_shape: Sequence[int], *fields: Any) -> torch.Tensor:
    return _run([dy, w], "dgrad", fields, tuple(x_shape), w.shape)


def wgrad(x: Any, dy: Any, w_shape: Sequence[int], *fields: Any) -> torch.Tensor:
    return _run([x, dy], "wgrad", fields, x.shape, tuple(w_shape))


def _run(
    inputs: list[torch.Tensor],
    direction: str,
    fields: Sequence[Any],
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    steps: tuple[Any, ...] = (),
) -> torch.Tensor:
    stride, padding, dilation, transposed, extra, groups, last = fields
    dtype, benchmark = inputs[0].dtype, torch._C._get_cudnn_benchmark()
    key = (
        (direction, x_shape, w_shape, steps, benchmark, read_flags(bool(stride), dtype)),
        (tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups, last),
        *[(each.shape, each.stride(), each.dtype, each.device) for each in inputs],
    )
    call = None if recording.is_active() else _calls.get(key)
    if call is None:
        task = Task(direction, Geometry.of(*fields), tuple(x_shape), tuple(w_shape), dtype, *steps)
        call = _new_call(key, task, inputs, benchmark)
    task, plan, unpacked = call
    if unpacked:
        inputs = [each.contiguous(memory_format=_layout(task, each)) for each in inputs]
    if plan:
        return plan.run(inputs)[-1]
    with torch._C._DisableAutocast():
        return task.in_pytorch(inputs).contiguous(memory_format=task.geometry.memory_format)


def _new_call(key: Hashable, task: Task, inputs: Sequence[torch.Tensor], benchmark: bool) -> _Call:
    unpacked = not all(each.is_contiguous(memory_format=_layout(task, each)) for each in inputs)
    if recording.is_active():
        recording.note_task(task)
        return _Call(task, None, unpacked)
    since = memo.now()
    choice = choose(task, inputs[0].device, benchmark)
    call = _Call(task, choice.alone if choice.alone and _fits(task, inputs) else None, unpacked)
    if choice.lasting:
        _calls.keep(key, call, since, task.problems())
    return call


def _layout(task: Task, tensor: torch.Tensor) -> torch.memory_format:
    return task.geometry.memory_format if tensor.dim() == len(task.w_shape) else torch.contiguous_format


def _fits(task: Task, inputs: Sequence[torch.Tensor]) -> bool:
    """A plan sees only pointers, so anything else is PyTorch's to broadcast or refuse."""
    return all(
        each.shape == wanted.shape and each.dtype is task.dtype and each.device == inputs[0].device
        for each, wanted in zip(inputs, task.tensors(), strict=False)
    )
