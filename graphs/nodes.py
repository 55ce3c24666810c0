"""A graph as data: inputs, nodes and outputs, and how each node's result follows from its operands.

This is also the JSON format. A new operation is a new tagged class in `Node`.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import msgspec
from msgspec import Struct

from tuner.graphs import operations
from tuner.graphs.arguments import choice
from tuner.graphs.errors import InputError
from tuner.graphs.norm import Norm, norm_problem
from tuner.graphs.pooling import Window
from tuner.graphs.problem import ACTIVATIONS, Bounds, Conv, Problem, Step
from tuner.graphs.tensor import Shape, Tensor, layout_of, packed

FORMAT = "cudnn-tuner-graph"
VERSION = 1

# An input's name, or the position of a node.
Source = str | int


class _Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Input(_Record, frozen=True):
    name: str
    shape: Shape
    dtype: str
    strides: Shape | None = None
    constant: bool = False
    min_batch: int | None = None


class Output(_Record, frozen=True):
    name: str
    source: Source
    strides: Shape | None = None
    dtype: str | None = None


class Product(_Record, frozen=True, tag_field="op"):
    """A convolution or matmul: where a problem starts."""

    operands: tuple[Source, Source]

    def problem(self, a: Tensor, b: Tensor) -> Problem:
        raise NotImplementedError

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return self.problem(*operands).out


class Matmul(Product, frozen=True, tag="matmul"):
    def problem(self, a: Tensor, b: Tensor) -> Problem:
        return operations.matmul_problem(a, b)


class ConvFprop(Product, frozen=True, tag="conv_fprop"):
    conv: Conv

    def problem(self, a: Tensor, b: Tensor) -> Problem:
        return operations.conv_problem(a, b, *_arguments(self.conv))


class ConvDgrad(Product, frozen=True, tag="conv_dgrad"):
    conv: Conv
    input_shape: Shape

    def problem(self, a: Tensor, b: Tensor) -> Problem:
        return operations.conv_dgrad_problem(a, b, self.input_shape, *_arguments(self.conv))


class ConvWgrad(Product, frozen=True, tag="conv_wgrad"):
    conv: Conv
    weight_shape: Shape

    def problem(self, a: Tensor, b: Tensor) -> Problem:
        return operations.conv_wgrad_problem(a, b, self.weight_shape, *_arguments(self.conv))


class Binary(_Record, frozen=True, tag_field="op"):
    """The second operand broadcasts to the first: as a vector along `axis`, or else by NumPy's rule."""

    operands: tuple[Source, Source]
    axis: int | None = None

    def step(self, operands: Sequence[Tensor], name: str = "the second operand") -> Step:
        value, other = operands
        if self.axis is not None and not 0 <= self.axis < value.rank:
            raise InputError(f"axis {self.axis} is not one of the {value.rank} axes of {value.shape}")
        operand = operations.broadcast_operand(name, other, value.shape, self.axis)
        return Step(str(self.__struct_config__.tag), operand)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        self.step(operands)
        return _like(operands[0])


class Add(Binary, frozen=True, tag="add"):
    pass


class Mul(Binary, frozen=True, tag="mul"):
    pass


class Unary(_Record, frozen=True, tag_field="op", tag="pointwise"):
    """An activation, or `scale`. `value` is the factor of `scale` and the slope of `leaky_relu`."""

    operands: tuple[Source]
    function: str
    value: float | None = None
    bounds: Bounds | None = None  # of `clamp`

    def step(self, operands: Sequence[Tensor]) -> Step:
        return Step(choice("function", self.function, ("scale", *ACTIVATIONS)), None, self.value, self.bounds)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        self.step(operands)
        return _like(operands[0])


class Pool(_Record, frozen=True, tag_field="op"):
    operands: tuple[Source]
    window: Window

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        return packed(self.window.output_shape(x.shape), x.dtype, layout_of(x))


class MaxPool(Pool, frozen=True, tag="max_pool"):
    pass


class AvgPool(Pool, frozen=True, tag="avg_pool"):
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        if set(self.window.dilation) - {1}:
            raise InputError(f"avg_pool has no dilation, so it must be 1 and not {self.window.dilation}")


class Reshape(_Record, frozen=True, tag_field="op", tag="reshape"):
    operands: tuple[Source]
    shape: Shape

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        if min(self.shape, default=0) < 1 or prod(self.shape) != x.elements:
            raise InputError(
                f"shape {self.shape} must have axes that hold the {x.elements} elements of {x.shape}"
            )
        return packed(self.shape, x.dtype)


class Concat(_Record, frozen=True, tag_field="op", tag="concat"):
    operands: tuple[Source, ...]
    axis: int

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        if not operands or not 0 <= self.axis < operands[0].rank:
            raise InputError(f"concat needs one or more values that have an axis {self.axis}")
        first = operands[0]
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for other in operands:
            if other.dtype != first.dtype:
                raise InputError(f"concat needs one dtype, not {first.dtype} and {other.dtype}")
            if other.rank != first.rank or other.shape != (*before, other.shape[self.axis], *after):
                raise InputError(
                    f"shapes {first.shape} and {other.shape} may differ only on axis {self.axis}"
                )
        shape = (*before, sum(other.shape[self.axis] for other in operands), *after)
        return packed(shape, first.dtype, layout_of(*operands) if first.rank > 2 else None)


class BatchNorm(_Record, frozen=True, tag_field="op", tag="batch_norm"):
    """The operands are x, the mean, the variance, and then the weight and the bias where it has them."""

    operands: tuple[Source, ...]
    eps: float
    has_weight: bool = True
    has_bias: bool = True

    def __post_init__(self) -> None:
        if len(self.operands) != (count := 3 + self.has_weight + self.has_bias):
            raise InputError(f"this batch_norm needs {count} operands, not {len(self.operands)}")
        if not 0 <= self.eps < inf:
            raise InputError(f"eps must be finite and at least 0, not {self.eps}")

    @property
    def parameters(self) -> dict[str, Source]:
        roles = ["mean", "variance", *["weight"] * self.has_weight, *["bias"] * self.has_bias]
        return dict(zip(roles, self.operands[1:], strict=True))

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        x, *parameters = operands
        if x.rank < 2:
            raise InputError(f"x {x.shape} must have at least 2 axes: N and C")
        for role, tensor in zip(self.parameters, parameters, strict=True):
            operations.broadcast_operand(role, tensor, x.shape, axis=1)
        return _like(x)


class GroupNorm(_Record, frozen=True, tag_field="op", tag="group_norm"):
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
        return self.problem(*operands).out


Pointwise = Add | Mul | Unary | BatchNorm
Node = (
    Matmul | ConvFprop | ConvDgrad | ConvWgrad | Pointwise | MaxPool | AvgPool | Reshape | Concat | GroupNorm
)


class Document(_Record, frozen=True):
    format: str
    version: int
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]


class _Header(Struct):
    format: Any = None
    version: Any = None


def product_node(problem: Problem, operands: tuple[Source, Source]) -> Node:
    """The node for a problem's convolution or matmul."""
    if problem.conv is None:
        return Matmul(operands)
    if problem.op == "conv_fprop":
        return ConvFprop(operands, problem.conv)
    return (ConvDgrad if problem.op == "conv_dgrad" else ConvWgrad)(operands, problem.conv, problem.out.shape)


def decode_document(text: str | bytes) -> Document:
    try:
        # The header is read alone, so that a newer file is refused as that and not as a damaged one.
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise InputError(
                f'this JSON is not a graph: "format" must be "{FORMAT}", as Graph.to_json writes it'
            )
        if isinstance(header.version, int) and header.version > VERSION:
            raise InputError(
                f"this graph is {FORMAT} version {header.version}, and this release reads up to "
                f"version {VERSION}; upgrade cudnn-tuner"
            )
        if header.version != VERSION:
            raise InputError(f'"version" must be {VERSION}, not {header.version!r}')
        return msgspec.json.decode(text, type=Document)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"this is not a valid graph: {error}") from None


def _arguments(conv: Conv) -> tuple[Shape, list[Shape], Shape, int]:
    padding: list[Shape] = list(zip(conv.pre_padding, conv.post_padding, strict=True))
    return conv.stride, padding, conv.dilation, conv.groups


def _like(tensor: Tensor) -> Tensor:
    return packed(tensor.shape, tensor.dtype, tensor.order)
