"""Nodes that compute each element of their result from the elements at the same index."""

from collections.abc import Sequence
from math import inf

from tuner.graphs import operations
from tuner.graphs.arguments import choice
from tuner.graphs.dtypes import FLOAT_DTYPES, RESULT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.functions import FUNCTIONS, QUANTIZED, compute_dtype, kind_of
from tuner.graphs.nodes.base import Operation, Source, broadcast_shape, check_axes, check_floats, like
from tuner.graphs.problem import ACTIVATIONS, Bounds, Step
from tuner.graphs.tensor import Tensor, packed


class Binary(Operation, frozen=True):
    """The second operand broadcasts to the first: as a vector along `axis`, or else by NumPy's rule."""

    operands: tuple[Source, Source]
    axis: int | None = None

    def step(self, operands: Sequence[Tensor], name: str = "the second operand") -> Step:
        value, other = operands
        check_floats(self.op, value, other)
        if self.axis is not None:
            check_axes((self.axis,), value)
        operand = operations.broadcast_operand(name, other, value.shape, self.axis)
        return Step(self.op, operand)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        self.step(operands)
        return like(operands[0])


class Add(Binary, frozen=True, tag="add"):
    pass


class Mul(Binary, frozen=True, tag="mul"):
    pass


class Unary(Operation, frozen=True, tag="pointwise"):
    """An activation, or `scale`. `value` is the factor of `scale` and the slope of `leaky_relu`."""

    operands: tuple[Source]
    function: str
    value: float | None = None
    bounds: Bounds | None = None  # of `clamp`

    def step(self, operands: Sequence[Tensor]) -> Step:
        check_floats(self.function, *operands)
        return Step(choice("function", self.function, ("scale", *ACTIVATIONS)), None, self.value, self.bounds)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        self.step(operands)
        return like(operands[0])


class BatchNorm(Operation, frozen=True, tag="batch_norm"):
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
        check_floats(self.op, *operands)
        if x.rank < 2:
            raise InputError(f"x {x.shape} must have at least 2 axes: N and C")
        for role, tensor in zip(self.parameters, parameters, strict=True):
            operations.broadcast_operand(role, tensor, x.shape, axis=1)
        return like(x)


class Elementwise(Operation, frozen=True, tag="elementwise"):
    """One of `FUNCTIONS`. Its operands broadcast by NumPy's rule, and `dtype` is the result's."""

    function: str
    dtype: str

    def __post_init__(self) -> None:
        if choice("function", self.function, FUNCTIONS) != self.function:
            raise InputError(f"function {self.function!r} must be spelt in lower case, with underscores")
        if len(self.operands) != (arity := FUNCTIONS[self.function].arity):
            raise InputError(f"{self.function} needs {arity} operands, not {len(self.operands)}")

    def compute_dtype(self, operands: Sequence[Tensor]) -> str:
        """What the operands, but for the condition of `where`, are converted to: float32, int64 or bool."""
        return compute_dtype(self.function, [each.dtype for each in operands])

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        shape = broadcast_shape(*(each.shape for each in operands))
        full = [each for each in operands if each.shape == shape]
        result = packed(shape, self.dtype, full[0].order if full else None)
        computed = self.compute_dtype(operands)
        kind = "bool" if FUNCTIONS[self.function].gives == "bool" else kind_of(computed)
        if self.function != "cast" and kind_of(result.dtype) != kind:
            raise InputError(
                f"this {self.function} gives {kind} values, not {self.dtype}; cast them after it"
            )
        return result


class Scaling(Operation, frozen=True):
    """The second operand is the scale: one element, or a vector along `axis`. `dtype` is the result's."""

    operands: tuple[Source, Source]
    dtype: str
    axis: int | None = None

    def scale(self, operands: Sequence[Tensor]) -> Tensor:
        """The scale, at the rank of x."""
        x, scale = operands
        check_floats(f"the scale of {self.op}", scale)
        if self.axis is not None:
            check_axes((self.axis,), x)
        elif scale.elements > 1:
            raise InputError(f"scale has shape {scale.shape}; give a single number, or the axis of a vector")
        else:
            return packed((1,) * x.rank, scale.dtype)
        return operations.broadcast_operand("scale", scale, x.shape, self.axis)


class Quantize(Scaling, frozen=True, tag="quantize"):
    """`x / scale`, rounded to nearest even and saturated."""

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        check_floats(self.op, operands[0])
        if self.dtype not in QUANTIZED:
            raise InputError(f"quantize gives one of {', '.join(QUANTIZED)}, not {self.dtype}")
        self.scale(operands)
        return like(operands[0], dtype=self.dtype)


class Dequantize(Scaling, frozen=True, tag="dequantize"):
    """`x * scale`."""

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        result = like(operands[0], dtype=self.dtype)
        if operands[0].dtype not in RESULT_DTYPES.keys() - FLOAT_DTYPES.keys():
            raise InputError(f"dequantize takes {', '.join(QUANTIZED)} or int32, not {operands[0].dtype}")
        if self.dtype not in FLOAT_DTYPES:
            raise InputError(f"dequantize gives float16, bfloat16 or float32, not {self.dtype}")
        self.scale(operands)
        return result
