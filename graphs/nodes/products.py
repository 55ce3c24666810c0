"""Convolutions and matmuls."""

from collections.abc import Sequence

from msgspec.structs import replace

from tuner.graphs import operations
from tuner.graphs.errors import InputError
from tuner.graphs.functions import QUANTIZED
from tuner.graphs.nodes.base import Operation, Source
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.tensor import Shape, Tensor


class Product(Operation, frozen=True):
    """A convolution or matmul: where a problem starts. An 8-bit result takes a `Quantize` after it."""

    operands: tuple[Source, Source]

    def problem(self, a: Tensor, b: Tensor) -> Problem:
        problem, dtype = self._plain(a, b), getattr(self, "out_dtype", None)
        if dtype in QUANTIZED:
            raise InputError(f"a product's own result cannot be {dtype}; quantize it")
        return problem if dtype is None else replace(problem, out=replace(problem.out, dtype=dtype))

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return self.problem(*operands).out

    def _plain(self, a: Tensor, b: Tensor) -> Problem:
        raise NotImplementedError


class Matmul(Product, frozen=True, tag="matmul"):
    out_dtype: str | None = None

    def _plain(self, a: Tensor, b: Tensor) -> Problem:
        return operations.matmul_problem(a, b)


class ConvFprop(Product, frozen=True, tag="conv_fprop"):
    conv: Conv
    out_dtype: str | None = None

    def _plain(self, a: Tensor, b: Tensor) -> Problem:
        return operations.conv_problem(a, b, *_arguments(self.conv))


class ConvDgrad(Product, frozen=True, tag="conv_dgrad"):
    conv: Conv
    input_shape: Shape
    out_dtype: str | None = None

    def _plain(self, a: Tensor, b: Tensor) -> Problem:
        return operations.conv_dgrad_problem(a, b, self.input_shape, *_arguments(self.conv))


class ConvWgrad(Product, frozen=True, tag="conv_wgrad"):
    conv: Conv
    weight_shape: Shape
    out_dtype: str | None = None

    def _plain(self, a: Tensor, b: Tensor) -> Problem:
        return operations.conv_wgrad_problem(a, b, self.weight_shape, *_arguments(self.conv))


def product_node(
    problem: Problem, operands: tuple[Source, Source], out_dtype: str | None = None
) -> Matmul | ConvFprop | ConvDgrad | ConvWgrad:
    """The node for a problem's convolution or matmul."""
    if problem.conv is None:
        return Matmul(operands, out_dtype)
    if problem.op == "conv_fprop":
        return ConvFprop(operands, problem.conv, out_dtype)
    kind = ConvDgrad if problem.op == "conv_dgrad" else ConvWgrad
    return kind(operands, problem.conv, problem.out.shape, out_dtype)


def _arguments(conv: Conv) -> tuple[Shape, list[Shape], Shape, int]:
    padding: list[Shape] = list(zip(conv.pre_padding, conv.post_padding, strict=True))
    return conv.stride, padding, conv.dilation, conv.groups
