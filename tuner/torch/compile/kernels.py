"""What runs a call of one of our operators that comes through the dispatcher."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tuner import memo
from tuner import torch_compat as compat
from tuner.torch import recording
from tuner.torch.decisions import decide
from tuner.torch.flags import read_flags
from tuner.torch.launches import LaunchSequence
from tuner.torch.ops import Geometry, LayerOp


class _Call(NamedTuple):
    op: LayerOp
    plan: LaunchSequence | None
    unpacked: bool  # whether an input may have to be copied into the op's layout


_calls = memo.Memo(1024)


def fprop(
    x: Any,
    w: Any,
    bias: Any,
    scale: Any,
    residual: Any,
    activation: Any,
    slope: float,
    *fields: Any,
    **_: str,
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
    dtype, benchmark = inputs[0].dtype, compat.cudnn_benchmark()
    key = (
        (direction, x_shape, w_shape, steps, benchmark, read_flags(bool(stride), dtype)),
        (tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups, last),
        *[(each.shape, each.stride(), each.dtype, each.device) for each in inputs],
    )
    call = None if recording.is_active() else _calls.get(key)
    if call is None:
        op = LayerOp(direction, Geometry.of(*fields), tuple(x_shape), tuple(w_shape), dtype, *steps)
        call = _new_call(key, op, inputs, benchmark)
    op, plan, unpacked = call
    if unpacked:
        inputs = [packed(op, each) for each in inputs]
    return plan.run(inputs)[-1] if plan else in_pytorch(op, inputs)


def in_pytorch(op: LayerOp, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    with compat.no_autocast():
        return packed(op, op.in_pytorch(inputs))


def packed(op: LayerOp, tensor: torch.Tensor) -> torch.Tensor:
    return op.geometry.packed(tensor) if tensor.dim() == len(op.w_shape) else tensor.contiguous()


def _new_call(key: Hashable, op: LayerOp, inputs: Sequence[torch.Tensor], benchmark: bool) -> _Call:
    unpacked = any(list(each.stride()) != op.geometry.strides(each.shape, len(op.w_shape)) for each in inputs)
    if recording.is_active():
        recording.note_op(op)
        return _Call(op, None, unpacked)
    since = memo.now()
    decision = decide(op, inputs[0].device, benchmark)
    call = _Call(op, decision.alone if decision.alone and fits(op, inputs) else None, unpacked)
    if decision.lasting:
        _calls.keep(key, call, since, op.problems())
    return call


def fits(op: LayerOp, inputs: Sequence[torch.Tensor]) -> bool:
    """A plan sees only pointers, so anything else is PyTorch's to broadcast or refuse."""
    return all(
        each.shape == wanted.shape and each.dtype is op.dtype and each.device == inputs[0].device
        for each, wanted in zip(inputs, op.tensors(), strict=False)
    )
