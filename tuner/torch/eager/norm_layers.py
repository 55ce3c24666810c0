"""The forward method that `optimize` gives a group, instance or batch norm."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tuner import torch_compat as compat
from tuner.errors import InputError
from tuner.torch import recording
from tuner.torch.adaptive import WAITING, Needs
from tuner.torch.decisions import decide
from tuner.torch.eager.norms import Running, layout_of_operand, norm_ops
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

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_NO_BUFFERS, _buffers_in = (None,) * len(_BUFFERS), itemgetter(*_BUFFERS)
_PLAIN_TYPES = frozenset(PLAIN)


def norm_forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    original, kind = self.original_class.forward, self.norm_function
    if torch.compiler.is_compiling() or type(input) not in PLAIN:
        return original(self, input)
    try:  # `Module.__getattr__` is slow
        parameters, buffers = self.__dict__[compat.PARAMETERS], self.__dict__[compat.BUFFERS]
        w, bias = parameters["weight"], parameters["bias"]
        mean, variance, count = _NO_BUFFERS if kind == "group_norm" else _buffers_in(buffers)
    except KeyError:  # pruned, parametrized or replicated
        w, bias = self.weight, self.bias
        mean, variance, count = (getattr(self, name, None) for name in _BUFFERS)
    table = self.__dict__.get(POLICIES)  # which a new layer that was made from this one's class lacks
    if table is None or not _PLAIN_TYPES.issuperset(map(type, (w, bias, mean, variance, count))):
        return original(self, input)
    running = _running_averages(self, kind, mean, variance)
    if compat.intercepted():
        if running is not None and recording.is_active():
            return _recorded(self, input, running)
        return original(self, input)
    is_counted = kind == "batch_norm" and self.training and self.track_running_stats
    count = count if is_counted else None
    if running is None:
        if input is None or input.dim() not in self.norm_ranks:
            return original(self, input)
        return _in_pytorch(self, input, w, bias, (mean, variance), None, measures=False)
    if (rests := table.rests) and rests.passes(table.layers_left, input):
        return (
            _in_pytorch(self, input, w, bias, running, count)
            if _is_sound(self, input)
            else original(self, input)
        )
    if table.left and table.leaves(input, w):
        return _in_pytorch(self, input, w, bias, running, count)
    try:
        key = (
            (self.eps, kind == "group_norm" and self.num_groups, makes_gradients()),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            read_flags(input.dim() > 2, input.dtype),
            count is None or (count.dtype, count.device, count.dim()),
            *[
                each is None or (each.shape, each.stride(), each.dtype, each.device, each.requires_grad)
                for each in (input, w, bias, *running)
            ],
        )
        policy = table.get(key)
    except (RuntimeError, TypeError, AttributeError):  # a nested tensor, or no tensor
        return original(self, input)
    if policy is None:
        if input.is_cuda and torch.cuda.is_current_stream_capturing():  # the trial run would be captured
            return original(self, input)
        policy = table.missed(self, input, key, kind, partial(_needs, self, input, running, count))
    if policy is WAITING and _is_sound(self, input):
        return _in_pytorch(self, input, w, bias, running, count)
    if isinstance(policy, str):
        return original(self, input)
    capturing = (policy.captured or policy.eager) and torch.cuda.is_current_stream_capturing()
    autograd = policy.captured if capturing else policy.autograd_now()
    if autograd is None:
        if not capturing:
            table.leave(input, w, policy)
        return _in_pytorch(self, input, w, bias, running, count)
    if rests:
        rests.ran(policy)
    share = 0.0 if kind == "group_norm" else self.momentum
    if count is not None and share is None:
        share, count = _counted(count, share), None
    inputs = [each for each in (input, w, bias) if each is not None]
    return autograd(inputs, Running(running, share or 0.0, count))


def _is_sound(layer: Any, x: torch.Tensor) -> bool:
    """Whether it passes the layer's own checks."""
    return x.dim() in layer.norm_ranks and x.numel() > x.shape[1]


def _in_pytorch(
    layer: Any, x: torch.Tensor, w: Any, bias: Any, running: Sequence[Any], count: Any, measures: bool = True
) -> torch.Tensor:
    """For a sound input. Skipping a batch norm's own checks repays the model's lookups."""
    if (kind := layer.norm_function) == "group_norm":
        return functional.group_norm(x, layer.num_groups, w, bias, layer.eps)
    if kind != "batch_norm" or layer.eps <= 0:
        return layer.original_class.forward(layer, x)
    share = layer.momentum if count is None else _counted(count, layer.momentum)
    mean, variance = running or (None, None)
    return torch.batch_norm(
        x, w, bias, mean, variance, measures, share or 0.0, layer.eps, compat.cudnn_enabled()
    )


def _counted(count: torch.Tensor, momentum: float | None) -> float:
    """Count a batch, and give its share of the running averages."""
    count.add_(1)
    return 1.0 / float(count) if momentum is None else momentum


def _needs(layer: Any, x: torch.Tensor, running: Sequence[Any], count: Any) -> Needs | str:
    try:
        signature = _signature(layer, x, running)._replace(share=_share_for_our_kernel(layer, running, count))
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


def _running_averages(layer: Any, kind: str, mean: Any, variance: Any) -> tuple[Any, ...] | None:
    """Those that this call updates. None if it normalises with them instead."""
    if kind == "group_norm":
        return ()
    held = () if mean is None and variance is None else (mean, variance)
    if kind == "instance_norm":
        return held if layer.training or not layer.track_running_stats else None
    if layer.training:
        return held if layer.track_running_stats else ()
    return None if held else ()


def _share_for_our_kernel(layer: Any, running: Sequence[Any], count: Any) -> float | None:
    """A batch norm's momentum, if its buffers are the usual ones."""
    if count is None or not running or not isinstance(layer.momentum, float):
        return None
    fit = all(each.dtype is torch.float32 and each.dim() == 1 and each.is_contiguous() for each in running)
    counts = count.dtype is torch.int64 and not count.dim() and count.device == running[0].device
    return layer.momentum if fit and counts else None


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
