"""One direction of a group, instance or training-mode batch norm, as a problem and as PyTorch runs it."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tuner.graphs.errors import InputError
from tuner.graphs.norm import Norm, Statistics, norm_problem
from tuner.graphs.tensor import Shape, Tensor, packed
from tuner.torch.activations import activated, step_of, through_activation
from tuner.torch.ops import DTYPES, Geometry, LayerOp
from tuner.torch.scaled import ScaledOp

NORMS = ("group_norm", "instance_norm", "batch_norm")

_Running = Sequence[torch.Tensor]  # the running mean and variance, or nothing


def norm_geometry(rank: int, channels_last: bool) -> Geometry:
    """Only its layout counts."""
    return Geometry((1,) * (rank - 2), channels_last=channels_last)


class NormOp(NamedTuple):
    """Forward, it is `activation(norm(x) * weight + bias + residual)`. An absent operand has no dtype.

    The inputs and outputs are those of its problem, packed in the geometry's layout.
    """

    direction: str  # "fprop" or "bprop"
    kind: str  # one of NORMS
    geometry: Geometry
    x_shape: Shape
    groups: int
    eps: float
    dtype: torch.dtype
    y_dtype: torch.dtype
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    residual: torch.dtype | None = None
    activation: str | None = None
    slope: float = 0.0
    statistics: Statistics = 0

    @property
    def swapped(self) -> bool:
        return False

    @property
    def constants(self) -> tuple[int, ...]:
        return ()

    def backward(self) -> "NormOp":
        """With no activation, the residual's gradient is just that of the result."""
        residual = self.residual if self.activation else None
        return self._replace(direction="bprop", eps=0.0, residual=residual, statistics=0)

    def bare(self, direction: str) -> "NormOp":
        """As for a layer, the op of a gradient. But a norm's keeps the steps."""
        return self.backward() if direction == "bprop" else self

    def problem(self) -> Norm:
        """Raises InputError where there is none."""
        shape = self.x_shape
        if len(shape) < 2 or 0 in shape:
            raise InputError(f"an input of shape {shape} is empty, or is not a batch")

        def described(dtype: torch.dtype | None, shape: Shape) -> Any:
            if dtype and dtype not in DTYPES:
                raise InputError(f"its dtype is {dtype}, not one of {', '.join(DTYPES.values())}")
            order = self.geometry.order(len(shape)) if len(shape) > 2 else None
            return dtype and packed(shape, DTYPES[dtype], order)

        x, y, residual = (described(each, shape) for each in (self.dtype, self.y_dtype, self.residual))
        weight, bias = (described(each, shape[1:2]) for each in (self.weight, self.bias))
        step = step_of(self.activation, self.slope) if self.activation else None
        given = (x, self.groups, weight, bias, self.eps, step, residual)
        forward = norm_problem(
            *given, over_batch=self.kind == "batch_norm", statistics=self.statistics, out=y
        )
        return forward if self.direction == "fprop" else forward.backward()

    def problems(self) -> list[Norm]:
        """Its problem, if it has one."""
        try:
            return [self.problem()]
        except InputError:
            return []

    @property
    def results(self) -> int:
        if self.direction == "fprop":
            return 1 + self.statistics
        return 1 + sum(each is not None for each in (self.weight, self.bias, self.residual))

    def tensors(self) -> list[Tensor]:
        """The inputs and then the outputs, with PyTorch's strides on axes of one element."""
        order = self.geometry.order(len(self.x_shape))
        return [packed(t.shape, t.dtype, order) if t.rank > 2 else t for t in self.problem().tensors]

    def empty_inputs(self, device: torch.device) -> list[torch.Tensor]:
        return [
            torch.empty_strided(each.shape, each.strides, dtype=getattr(torch, each.dtype), device=device)
            for each in self.tensors()[: -self.results]
        ]

    def optional(self, tensors: Sequence[Any]) -> list[Any]:
        """The weight, the bias and the residual, or their gradients, from those that it has."""
        given = iter(tensors)
        return [each and next(given) for each in (self.weight, self.bias, self.residual)]

    def layer(self, x: Any, *operands: torch.Tensor, running: _Running = ()) -> torch.Tensor:
        """The result from the differentiable operators that an eager model calls."""
        weight, bias, residual = self.optional(operands)
        if self.kind == "group_norm":
            if len({self.dtype, self.y_dtype, self.weight, self.bias} - {None}) > 1:  # as autocast does
                x, weight, bias = (each if each is None else each.float() for each in (x, weight, bias))
            y = functional.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            mean, variance = running or (None, None)
            y = getattr(functional, self.kind)(x, mean, variance, weight, bias, True, 0.1, self.eps)
        return activated(y if residual is None else y + residual, self.activation, self.slope).to(
            self.y_dtype
        )

    def new_running(self, device: torch.device) -> _Running:
        """Stand-ins for a layer's own, if it keeps any."""
        ones = partial(torch.ones, self.x_shape[1], dtype=self.weight or torch.float32, device=device)
        return (ones(), ones()) if self.statistics == 3 else ()

    def rival(self, inputs: Sequence[torch.Tensor]) -> Callable[[], object]:
        """Runs this direction as an eager model would."""
        if self.direction == "fprop":
            return partial(self.layer, *inputs, running=self.new_running(inputs[0].device))
        x, dy, _, _, *operands = inputs
        leaves = [each.detach().requires_grad_() for each in (x, *operands)]
        with torch.enable_grad():
            y = self._replace(eps=1e-5).layer(*leaves)
        return partial(torch.autograd.grad, y, leaves, dy, retain_graph=True)

    def in_pytorch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """All outputs, computed in float32 without autograd."""
        wide = [each.float() for each in inputs]
        results = self._forward(*wide) if self.direction == "fprop" else self._backward(*wide)
        return [
            self.geometry.packed(each.to(getattr(torch, like.dtype)))
            if like.rank > 2
            else each.to(getattr(torch, like.dtype)).reshape(like.shape)
            for each, like in zip(results, self.tensors()[-self.results :], strict=False)
        ]

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        return self.x_shape[0], self.x_shape[1], prod(self.x_shape[2:]), self.groups

    def _forward(self, x: torch.Tensor, *operands: torch.Tensor) -> list[torch.Tensor]:
        weight, bias, residual = self.optional(operands)
        if self.kind == "batch_norm":
            average, variance = x.new_zeros(self.groups), x.new_zeros(self.groups)
            y, mean, rstd = torch.native_batch_norm(x, weight, bias, average, variance, True, 1.0, self.eps)
        else:
            x = x.contiguous()
            y, mean, rstd = torch.native_group_norm(x, weight, bias, *self._sizes, self.eps)
            variance = x.view(len(x), self.groups, -1).var(2) if self.statistics == 3 else rstd
        y = activated(y if residual is None else y + residual, self.activation, self.slope)
        return [y, mean, rstd, variance]

    def _backward(self, x: Any, dy: Any, mean: Any, rstd: Any, *operands: Any) -> list[torch.Tensor]:
        weight, bias, residual = self.optional(operands)
        if self.activation:
            shift, gain = (
                each.repeat_interleave(self.x_shape[1] // self.groups, 1).view(
                    len(each), -1, *[1] * (x.dim() - 2)
                )
                for each in (mean, rstd)
            )
            per_channel = self.geometry.per_channel
            z = (x - shift) * (gain if weight is None else gain * per_channel(weight))
            z = z if bias is None else z + per_channel(bias)
            dy = through_activation(dy, z if residual is None else z + residual, self.activation, self.slope)
        aten, wanted = torch.ops.aten, [True] * 3
        scale = x.new_ones(self.x_shape[1]) if weight is None else weight
        if self.kind == "batch_norm":
            given = (dy, x, scale, None, None, mean[0], rstd[0], True, self.eps)
            dx, *rest = aten.native_batch_norm_backward(*given, wanted)
        else:
            packs = dy.contiguous(), x.contiguous()
            dx, *rest = aten.native_group_norm_backward(*packs, mean, rstd, scale, *self._sizes, wanted)
        pairs = zip((*rest, dy), (weight, bias, residual), strict=True)
        return [dx, *(gradient for gradient, operand in pairs if operand is not None)]


AnyOp = LayerOp | NormOp | ScaledOp
