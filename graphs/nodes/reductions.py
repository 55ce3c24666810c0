"""Nodes that combine the elements along axes or in windows."""

from collections.abc import Sequence
from math import inf, isfinite
from typing import Literal

from tuner.graphs import operations
from tuner.graphs.errors import InputError
from tuner.graphs.functions import kind_of
from tuner.graphs.nodes.base import Operation, Source, check_axes, check_floats, like
from tuner.graphs.norm import Norm, norm_problem
from tuner.graphs.pooling import Window
from tuner.graphs.tensor import Shape, Tensor, layout_of, packed

Reduction = Literal["sum", "mean", "prod", "max", "min", "argmax", "argmin"]


class Pool(Operation, frozen=True):
    operands: tuple[Source]
    window: Window

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        if isinstance(self, AvgPool) or x.item_bytes > 1 or kind_of(x.dtype) == "bool":
            check_floats(self.op, x)
        return packed(self.window.output_shape(x.shape), x.dtype, layout_of(x))


class MaxPool(Pool, frozen=True, tag="max_pool"):
    pass


class AvgPool(Pool, frozen=True, tag="avg_pool"):
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        if set(self.window.dilation) - {1}:
            raise InputError(f"avg_pool has no dilation, so it must be 1 and not {self.window.dilation}")


class GroupNorm(Operation, frozen=True, tag="group_norm"):
    """The operands are x, and then the weight and the bias where it has them."""

    operands: tuple[Source, ...]
    groups: int
    eps: float
    has_weight: bool = True
    has_bias: bool = True

    def __post_init__(self) -> None:
        if len(self.operands) != (count := 1 + self.has_weight + self.has_bias):
            raise InputError(f"this group_norm needs {count} operands, not {len(self.operands)}")

    def problem(self, x: Tensor, *parameters: Tensor) -> Norm:
        weight, bias = parameters[0] if self.has_weight else None, parameters[-1] if self.has_bias else None
        return norm_problem(x, self.groups, weight, bias, self.eps)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        check_floats(self.op, *operands)
        return self.problem(*operands).out


class LayerNorm(Operation, frozen=True, tag="layer_norm"):
    """Over the axes from `axis` on. With `rms`, no mean is subtracted. The operands are as a group norm's."""

    axis: int
    eps: float
    rms: bool = False
    has_weight: bool = True
    has_bias: bool = True

    def __post_init__(self) -> None:
        if len(self.operands) != (count := 1 + self.has_weight + self.has_bias):
            raise InputError(f"this layer_norm needs {count} operands, not {len(self.operands)}")
        if not 0 <= self.eps < inf:
            raise InputError(f"eps must be finite and at least 0, not {self.eps}")

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        x, *parameters = operands
        check_floats("rms_norm" if self.rms else self.op, *operands)
        check_axes((self.axis,), x)
        for role, tensor in zip(["weight"] * self.has_weight + ["bias"], parameters, strict=False):
            if tensor.shape != x.shape[self.axis :]:
                raise InputError(
                    f"{role} has shape {tensor.shape}, but needs {x.shape[self.axis :]}: "
                    f"the sizes of x {x.shape} from axis {self.axis} on"
                )
        return like(x)


class Reduce(Operation, frozen=True, tag="reduce"):
    """The reduced axes stay, with size 1."""

    operands: tuple[Source]
    function: Reduction
    axes: Shape

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        check_axes(self.axes, x)
        finds = self.function in ("argmax", "argmin")
        if not self.axes or sorted(self.axes) != list(self.axes) or (finds and len(self.axes) > 1):
            rule = "one axis" if finds else "one or more axes in ascending order"
            raise InputError(f"{self.function} takes {rule}, not {self.axes}")
        if self.function == "mean" or kind_of(x.dtype) == "float8":
            check_floats(self.function, x)
        dtype = "int64" if finds else _sum_dtype(x) if self.function in ("sum", "prod") else x.dtype
        return like(x, [1 if axis in self.axes else size for axis, size in enumerate(x.shape)], dtype)


class CumSum(Operation, frozen=True, tag="cumsum"):
    operands: tuple[Source]
    axis: int

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        check_axes((self.axis,), x)
        if kind_of(x.dtype) == "float8":
            check_floats(self.op, x)
        return like(x, dtype=_sum_dtype(x))


class Softmax(Operation, frozen=True, tag="softmax"):
    operands: tuple[Source]
    axis: int
    log: bool = False

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        check_floats(self.op, x)
        check_axes((self.axis,), x)
        return like(x)


class Attention(Operation, frozen=True, tag="attention"):
    """`softmax(scale * q @ k^T + mask) @ v`. The operands are q, k, v and perhaps a mask, all 4-D."""

    scale: float
    causal: bool = False

    def __post_init__(self) -> None:
        if len(self.operands) not in (3, 4):
            raise InputError(f"attention needs 3 or 4 operands, not {len(self.operands)}")
        if not isfinite(self.scale):
            raise InputError(f"scale must be finite, not {self.scale}")

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        q, k, v, *masks = operands
        check_floats(self.op, q, k, v)
        if not q.dtype == k.dtype == v.dtype:
            raise InputError(f"q, k and v need one dtype, not {q.dtype}, {k.dtype} and {v.dtype}; cast them")
        if any(each.rank != 4 for each in operands):
            raise InputError(f"attention's operands need 4 axes, not {[each.shape for each in operands]}")
        if k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
            raise InputError(
                f"q {q.shape}, k {k.shape} and v {v.shape} must be [batch, heads, queries, size], "
                "[batch, key heads, keys, size] and [batch, key heads, keys, value size]"
            )
        if q.shape[1] % k.shape[1]:
            raise InputError(f"the {k.shape[1]} heads of k and v must divide the {q.shape[1]} of q")
        for mask in masks:
            if kind_of(mask.dtype) not in ("bool", "float"):
                raise InputError(
                    f"mask must be bool (True attends) or a float to add, not {mask.dtype}; cast it"
                )
            operations.broadcast_operand("mask", mask, (*q.shape[:3], k.shape[2]))
        return like(q, (*q.shape[:3], v.shape[3]))


def _sum_dtype(x: Tensor) -> str:
    return "int64" if x.item_bytes == 1 else x.dtype
