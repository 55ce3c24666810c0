"""A graph as data: inputs, nodes and outputs, and how each node's result follows from its operands.

This is also the JSON format. A new operation is a new tagged class in `Node`.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from graphs import operations
from graphs.arguments import choice
from graphs.errors import InputError
from graphs.problem import ACTIVATIONS, Conv, Problem, Step
from graphs.tensor import Shape, Tensor, packed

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

    def step(self, operands: Sequence[Tensor]) -> Step:
        return Step(choice("function", self.function, ("scale", *ACTIVATIONS)), value=self.value)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        self.step(operands)
        return _like(operands[0])


Node = Matmul | ConvFprop | ConvDgrad | ConvWgrad | Add | Mul | Unary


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
    return (
        conv.stride,
        list(zip(conv.pre_padding, conv.post_padding, strict=True)),
        conv.dilation,
        conv.groups,
    )


def _like(tensor: Tensor) -> Tensor:
    return packed(tensor.shape, tensor.dtype, tensor.order)
