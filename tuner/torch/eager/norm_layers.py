"""The forward method that `optimize` gives a group, instance or batch norm."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tuner import torch_compat as compat
from tuner.errors import InputError
from tuner.torch import recording
from tuner.torch.adaptive import Needs
from tuner.torch.decisions import decide
from tuner.torch.eager.norms import layout_of_operand, norm_ops
from tuner.torch.eager.policies import PLAIN, POLICIES, LayerPolicy
from tuner.torch.flags import makes_gradients, read_flags
from tuner.torch.norms import NormOp, norm_geometry
from tuner.torch.ops import DTYPES, Signature

# The function that each calls, and the ranks of its batched inputs.
NORM_KINDS: dict[type[nn.Module], tuple[str, tuple[int, ...]]] = {
    nn.GroupNorm: ("group_norm", (2, 3, 4, 5)),
    nn.InstanceNorm1d: ("instance_norm", (3,)),
    nn.InstanceNorm2d: ("instance_norm", (4,)),
    nn.InstanceNorm3d: ("instance_norm", (5,)),
    nn.BatchNorm1d: ("batch_norm", (2, 3)),
    nn.BatchNorm2d: ("batch_norm", (4,)),
    nn.BatchNorm3d: ("batch_norm", (5,)),
}


def norm_forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    original, kind = self.original_class.forward, self.norm_function
    if torch.compiler.is_compiling() or type(input) not in PLAIN:
        return original(self, input)
    if (running := _running_averages(self, kind)) is None:
        return original(self, input)
    w, bias = self.weight, self.bias
    if any(type(each) not in PLAIN for each in (w, bias, *running)):
        return original(self, input)
    if compat.intercepted():
        return _recorded(self, input, running) if recording.is_active() else original(self, input)
    try:
        key = (
            (self.eps, kind == "group_norm" and self.num_groups, makes_gradients()),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            read_flags(input.dim() > 2, input.dtype),
            *[
                each is None or (each.shape, each.stride(), each.dtype, each.device, each.requires_grad)
                for each in (input, w, bias, *running)
            ],
        )
        policy = self.__dict__[POLICIES].get(key)
    except (RuntimeError, TypeError, AttributeError, KeyError):
        # A nested tensor, no tensor, or a new layer made from this one's class.
        return original(self, input)
    if policy is None:
        if input.is_cuda and torch.cuda.is_current_stream_capturing():  # the trial run would be captured
            return original(self, input)
        policy = self.__dict__[POLICIES].missed(key, kind, partial(_needs, self, input, running))
    if isinstance(policy, str):
        return original(self, input)
    capturing = (policy.captured or policy.eager) and torch.cuda.is_current_stream_capturing()
    if (autograd := policy.captured if capturing else policy.autograd_now()) is None:
        return original(self, input)
    return autograd(
        [each for each in (input, w, bias) if each is not None], running, _count_batch(self, kind)
    )


def _needs(layer: Any, x: torch.Tensor, running: Sequence[Any]) -> Needs | str:
    try:
        signature = _signature(layer, x, running)
    except InputError as error:
        return str(error)
    ops, device = norm_ops(signature), x.device
    return Needs(
        ops, device, lambda: LayerPolicy(signature, [decide(op, device, benchmark=False) for op in ops])
    )


def _recorded(layer: Any, x: torch.Tensor, running: Sequence[Any]) -> torch.Tensor:
    y = layer.original_class.forward(layer, x)
    with suppress(InputError):
        forward, *backward = norm_ops(_signature(layer, x, running))
        recording.note_op(forward)
        if backward:
            y.register_hook(lambda _: recording.note_op(backward[0]))
    return y


def _running_averages(layer: Any, kind: str) -> tuple[Any, ...] | None:
    """Those that this call updates. None if it normalises with them instead."""
    if kind == "group_norm":
        return ()
    mean, variance = layer.running_mean, layer.running_var
    held = () if mean is None and variance is None else (mean, variance)
    if kind == "instance_norm":
        return held if layer.training or not layer.track_running_stats else None
    if layer.training:
        return held if layer.track_running_stats else ()
    return None if held else ()


def _count_batch(layer: Any, kind: str) -> float:
    """Count this call as the layer itself does, and give its share of the running averages."""
    if kind == "batch_norm" and layer.training and layer.track_running_stats:
        counter = layer.num_batches_tracked
        if counter is not None:
            counter.add_(1)
            if layer.momentum is None:
                return 1.0 / float(counter)
    return getattr(layer, "momentum", None) or 0.0


def _signature(layer: Any, x: Any, running: Sequence[Any]) -> Signature:
    """Raises InputError with the reason why no plan could serve the call."""
    kind, ranks = next(about for each, about in NORM_KINDS.items() if isinstance(layer, each))
    is_group, w, bias = kind == "group_norm", layer.weight, layer.bias
    channels = layer.num_channels if is_group else layer.num_features
    if x.dim() not in ranks or x.shape[1] != channels:
        raise InputError(f"an input of shape {tuple(x.shape)} is not a batch of {channels} channels")
    operands = [each for each in (x, w, bias) if each is not None]
    for each in (*operands, *running):
        if each is None or each.layout is not torch.strided or each.device != x.device:
            raise InputError("its tensors are not all dense and on one device")
        if each.dtype not in DTYPES:
            raise InputError(f"its dtype is {each.dtype}, not one of {', '.join(DTYPES.values())}")
    # PyTorch's own result shows the dtype and the layout, which differ between devices and releases.
    try:
        with torch.no_grad():
            if is_group:
                y = functional.group_norm(x, layer.num_groups, w, bias, layer.eps)
            else:
                mean, variance = [each.clone() for each in running] or (None, None)
                y = getattr(functional, kind)(x, mean, variance, w, bias, True, 0.0, layer.eps)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise InputError(f"PyTorch refuses it: {error}") from None
    geometry = norm_geometry(x.dim(), x.dim() > 3 and compat.memory_format_of(y) != torch.contiguous_format)
    if not y.is_contiguous(memory_format=geometry.memory_format):
        raise InputError(f"PyTorch gives its result the strides {y.stride()}")
    needs = tuple(makes_gradients() and each.requires_grad for each in operands)
    dtypes: Any = (x.dtype, y.dtype, *(None if each is None else each.dtype for each in (w, bias)))
    op = NormOp(
        "fprop",
        kind,
        geometry,
        tuple(x.shape),
        layer.num_groups if is_group else channels,
        layer.eps,
        *dtypes,
    )
    op = op._replace(statistics=3 if running else 2 if any(needs) else 0)
    op.problem()
    unfit = [
        n
        for n, each in enumerate(operands)
        if not each.is_contiguous(memory_format=layout_of_operand(geometry, n))
    ]
    return Signature(op, tuple(unfit), (), needs)  # type: ignore[arg-type]
