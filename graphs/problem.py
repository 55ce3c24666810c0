"""A problem: one convolution or matmul and the pointwise steps fused after it, with no names."""

import hashlib
from abc import ABC
from collections.abc import Mapping
from math import inf, isfinite, prod
from typing import TYPE_CHECKING, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from tuner.graphs.dtypes import (
    DTYPES,
    FLOAT_DTYPES,
    OPERAND_DTYPES,
    RESULT_DTYPES,
    can_multiply,
    checked_dtype,
)
from tuner.graphs.errors import InputError
from tuner.graphs.tensor import Shape, Tensor, channels_first, layout_of

Op = Literal["conv_fprop", "conv_dgrad", "conv_wgrad", "matmul"]
PRODUCT_OPS: tuple[str, ...] = get_args(Op)
CONV_OPS = ("conv_fprop", "conv_dgrad", "conv_wgrad")

# Stored files that hold one of these get a version which the first release refuses by name.
LATER_ACTIVATIONS = ("relu6", "hardswish", "hardsigmoid", "clamp")
ACTIVATIONS = ("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", *LATER_ACTIVATIONS)
_WITH_OPERAND = ("add", "mul", "add_scaled")
_WITH_VALUE = ("scale", "leaky_relu", "add_scaled")
_LATER_STEPS = (*LATER_ACTIVATIONS, "add_scaled", "round")

Bounds = tuple[float | None, float | None]

_Entry = TypeVar("_Entry")
_Kind = TypeVar("_Kind", bound=type)


class SumTooLongError(InputError):
    """An integer sum could overflow."""


class ByOp(dict[str, _Entry]):
    """A table with an entry for each `op` that it serves. Any other is refused."""

    def __init__(self, holds: str, entries: Mapping[str, _Entry]) -> None:
        super().__init__(entries)
        self._holds = holds

    def __missing__(self, op: str) -> _Entry:
        raise InputError(f"op {op!r} has no {self._holds}; use one of {', '.join(self)}")


_TENSOR_NAMES = ByOp[tuple[tuple[str, ...], tuple[str, ...]]](
    "names for its tensors",
    {
        "conv_fprop": (("x", "w"), ("y",)),
        "conv_dgrad": (("dy", "w"), ("dx",)),
        "conv_wgrad": (("x", "dy"), ("dw",)),
        "matmul": (("a", "b"), ("c",)),
    },
)


class Conv(Struct, frozen=True):
    """The geometry of a forward convolution, one entry for each spatial axis. Its gradients share it."""

    pre_padding: Shape
    post_padding: Shape
    stride: Shape
    dilation: Shape
    groups: int = 1

    def __post_init__(self) -> None:
        if {len(self.pre_padding), len(self.post_padding), len(self.dilation)} != {len(self.stride)}:
            raise InputError("padding, stride and dilation need one entry for each spatial axis")
        for name, values, least in (
            ("padding", self.pre_padding + self.post_padding, 0),
            ("stride", self.stride, 1),
            ("dilation", self.dilation, 1),
            ("groups", (self.groups,), 1),
        ):
            if min(values, default=least) < least:
                raise InputError(f"{name} must be at least {least}, not {min(values)}")

    def output_shape(self, x: Shape, w: Shape) -> Shape:
        """The shape of the forward result, checking that `x` and `w` go together."""
        rank = len(self.stride) + 2
        if not 3 <= rank <= 5 or len(x) != rank or len(w) != rank:
            raise InputError(f"x {x} and w {w} must both have 3, 4 or 5 axes: N, C and the spatial ones")
        if x[1] % self.groups or w[0] % self.groups:
            raise InputError(
                f"groups={self.groups} must divide the input channels ({x[1]}) and output channels ({w[0]})"
            )
        if w[1] * self.groups != x[1]:
            raise InputError(
                f"w {w} must have {x[1] // self.groups} channels on axis 1, as x {x} has {x[1]} "
                f"and groups={self.groups}"
            )
        sizes = []
        for axis, (size, taps) in enumerate(zip(x[2:], w[2:], strict=True)):
            padded = size + self.pre_padding[axis] + self.post_padding[axis]
            reach = (taps - 1) * self.dilation[axis] + 1
            if reach > padded:
                raise InputError(
                    f"the filter w spans {reach} on spatial axis {axis}, "
                    f"more than the padded input's {padded}"
                )
            sizes.append((padded - reach) // self.stride[axis] + 1)
        return (x[0], w[0], *sizes)


class Step(Struct, frozen=True, omit_defaults=True):
    """One pointwise step of an epilogue.

    `add` and `mul` take an `operand` of the result's rank, whose size-1 axes broadcast. `scale`
    multiplies by `value`, and `leaky_relu` has it as its slope. `clamp` has `bounds`, the least and the
    greatest result, of which one may be None. `add_scaled` adds its `operand` times its `value`.
    `round` gives the nearest integer, ties to even, as a requantisation between two steps does.
    """

    kind: str
    operand: Tensor | None = None
    value: float | None = None
    bounds: Bounds | None = None

    def __post_init__(self) -> None:
        kinds = (*_WITH_OPERAND, "scale", "round", *ACTIVATIONS)
        if self.kind not in kinds:
            raise InputError(f"unknown step {self.kind!r}; use one of {', '.join(kinds)}")
        if (self.operand is not None) != (self.kind in _WITH_OPERAND):
            raise InputError(f"only {', '.join(_WITH_OPERAND)} take an operand, and they need one")
        if (self.value is not None) != (self.kind in _WITH_VALUE):
            raise InputError(f"only {', '.join(_WITH_VALUE)} take a value, and they need one")
        if self.value is not None:
            if not isfinite(self.value):
                raise InputError(f"the value of {self.kind} must be finite, not {self.value}")
            force_setattr(self, "value", float(self.value))
        if (self.bounds is not None) != (self.kind == "clamp"):
            raise InputError("only clamp takes bounds, and it needs them")
        if self.bounds is not None:
            given = [bound for bound in self.bounds if bound is not None]
            if not given or not all(map(isfinite, given)) or given != sorted(given):
                raise InputError(
                    f"clamp needs one finite bound, or two with the lower one first, not {self.bounds}"
                )
            force_setattr(self, "bounds", tuple(b if b is None else float(b) for b in self.bounds))

    @property
    def numbers(self) -> tuple[float, ...]:
        """Its value or its bounds, as arguments of its function. A bound that it lacks is infinite."""
        if self.bounds is None:
            return () if self.value is None else (self.value,)
        low, high = self.bounds
        return -inf if low is None else low, inf if high is None else high


class Problem(Struct, frozen=True, omit_defaults=True):
    """`out = epilogue(op(a, b))`. Equal problems compare equal: size-1 axes get canonical strides.

    | op         | a            | b            | out          |
    | conv_fprop | x            | w            | y            |
    | conv_dgrad | dy           | w            | dx           |
    | conv_wgrad | x            | dy           | dw           |
    | matmul     | [..., m, k]  | [..., k, n]  | [..., m, n]  |

    A transposed convolution is a `conv_dgrad`. All tensors have the same rank. `constants` holds the
    positions in `inputs` of those whose contents do not change between runs.

    Sums are exact in int32 for int8 operands, and otherwise in float32. The epilogue runs in float32, and its
    result is rounded as `dtypes.rounded` does it.
    """

    op: Op
    a: Tensor
    b: Tensor
    out: Tensor
    conv: Conv | None = None
    epilogue: tuple[Step, ...] = ()
    constants: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self._check()
        force_setattr(self, "constants", tuple(sorted(set(self.constants))))
        if self.epilogue == () and 1 not in (*self.a.shape, *self.b.shape, *self.out.shape):
            return  # nothing to make canonical
        order = self.layout
        for name in ("a", "b", "out"):
            force_setattr(self, name, getattr(self, name).canonical(order))
        steps = (replace(s, operand=s.operand.canonical(order)) if s.operand else s for s in self.epilogue)
        force_setattr(self, "epilogue", tuple(steps))

    def _check(self) -> None:
        if self.op not in PRODUCT_OPS:
            raise InputError(f"op {self.op!r} is not a product; use one of {', '.join(PRODUCT_OPS)}")
        if (self.conv is None) != (self.op == "matmul"):
            raise InputError(f"{self.op} must {'have' if self.conv is None else 'not have'} a conv geometry")
        if self.conv:
            name = "the output" if self.op == "conv_fprop" else "dy"
            shape, expected = self.y.shape, self.conv.output_shape(self.x.shape, self.w.shape)
        else:
            name, shape, expected = "the output", self.out.shape, matmul_shape(self.a.shape, self.b.shape)
        if shape != expected:
            raise InputError(f"{name} has shape {shape}, but the other tensors give {expected}")
        if self.out.overlaps:
            raise InputError(f"the output's strides {self.out.strides} make its elements overlap")
        for operand in self.inputs[2:]:
            sizes = zip(operand.shape, self.out.shape, strict=False)
            if operand.rank != self.out.rank or any(size not in (1, full) for size, full in sizes):
                raise InputError(f"shape {operand.shape} does not broadcast to the output's {self.out.shape}")
        if any(not 0 <= position < len(self.inputs) for position in self.constants):
            raise InputError(f"constants {self.constants} must be positions among {len(self.inputs)} inputs")
        self._check_dtypes()

    def _check_dtypes(self) -> None:
        if not can_multiply(self.a.dtype, self.b.dtype):
            raise InputError(f"the operands must share a dtype, not {self.a.dtype} and {self.b.dtype}")
        (first, _), (result,) = self.names
        row = DTYPES[checked_dtype(first, self.dtype, OPERAND_DTYPES)]
        out = DTYPES[checked_dtype(f"the result {result}", self.out.dtype, RESULT_DTYPES)]
        for operand in self.inputs[2:]:
            checked_dtype("a scale, bias or residual", operand.dtype, RESULT_DTYPES)
        if row.is_8_bit and self.op not in ("conv_fprop", "matmul"):
            raise InputError(
                f"{first} has dtype {self.dtype}, which only forward convolutions and matmuls take; for "
                f"gradients and transposed convolutions, convert it to one of {', '.join(FLOAT_DTYPES)}"
            )
        if out.is_integer and not out.is_8_bit and (self.epilogue or self.out.dtype != row.sum_dtype):
            raise InputError(
                f"a result in {self.out.dtype} is the exact sum of int8 products, with no scale, bias or "
                f"activation; ask for one of {', '.join(OPERAND_DTYPES)}"
            )
        if not row.is_integer and any(step.kind == "round" for step in self.epilogue):
            raise InputError(f"only exact int8 sums may be rounded within an epilogue, not {self.dtype} ones")
        if row.is_integer and self.sum_length > (most := DTYPES[row.sum_dtype].largest // row.least**2):
            raise SumTooLongError(
                f"a sum of {self.sum_length} {self.dtype} products can overflow {row.sum_dtype}; "
                f"split it into sums of at most {most}"
            )

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """`a`, `b` and the epilogue's operands."""
        return (self.a, self.b, *(step.operand for step in self.epilogue if step.operand))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out,)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The inputs and then the outputs: the order in which pointers are passed everywhere."""
        return (*self.inputs, self.out)

    @property
    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Of the inputs that come before the epilogue's, and of the outputs."""
        return _TENSOR_NAMES[self.op]

    @property
    def x(self) -> Tensor:
        """A convolution's image, or its gradient."""
        return self.out if self.op == "conv_dgrad" else self.a

    @property
    def w(self) -> Tensor:
        """A convolution's filter, or its gradient."""
        return self.out if self.op == "conv_wgrad" else self.b

    @property
    def y(self) -> Tensor:
        """A convolution's forward result, or its gradient."""
        return {"conv_dgrad": self.a, "conv_wgrad": self.b}.get(self.op, self.out)

    @property
    def dtype(self) -> str:
        """That of `a`. Only with 8-bit floats may `b` have another."""
        return self.a.dtype

    @property
    def is_quantised(self) -> bool:
        """Whether its operands or its result have 8 bits. Such a result is rounded only once."""
        return DTYPES[self.dtype].is_8_bit or DTYPES[self.out.dtype].is_8_bit

    @property
    def layout(self) -> Shape:
        """The order of axes that the tensors follow; channels-last where they fit both."""
        return layout_of(self.x, self.y, self.w) if self.conv else channels_first(self.out.rank)

    @property
    def sum_length(self) -> int:
        """The most products that are added up for one output element."""
        if not self.conv:
            return self.a.shape[-1]
        if self.op == "conv_fprop":
            return prod(self.w.shape[1:])
        if self.op == "conv_wgrad":
            return self.y.elements // self.y.shape[1]
        taps = (-(-size // step) for size, step in zip(self.w.shape[2:], self.conv.stride, strict=True))
        return self.w.shape[0] // self.conv.groups * prod(taps)

    @property
    def flops(self) -> int:
        """Twice the multiply-adds."""
        if self.conv:
            return 2 * self.y.elements * prod(self.w.shape[1:])
        return 2 * self.out.elements * self.sum_length

    @property
    def traffic_bytes(self) -> int:
        """The least memory traffic: each element that matters read once, each output written once."""
        total = sum(tensor.size_bytes for tensor in self.tensors)
        if self.conv and self.op != "conv_dgrad":
            # A stride longer than the filter skips part of the image.
            axes = zip(self.x.shape[2:], self.y.shape[2:], self.w.shape[2:], strict=True)
            read = prod(self.x.shape[:2]) * prod(min(size, steps * taps) for size, steps, taps in axes)
            total -= self.x.size_bytes - read * self.x.item_bytes
        return total

    @property
    def key(self) -> str:
        """A digest that is the same for equal problems, in every process and release."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()


# What code that serves every kind takes. Such code reads only op, inputs, outputs, tensors, names, constants,
# epilogue, dtype, flops, traffic_bytes and key, and `ByOp` tables.
if TYPE_CHECKING:
    from tuner.graphs.norm import Norm

    AnyProblem = Problem | Norm
else:

    class AnyProblem(ABC):  # noqa: B024
        """Not a union, which msgspec decodes only with a tag that stored problems lack. See decoding.py."""


def register_kind(kind: _Kind) -> _Kind:
    return AnyProblem.register(kind)  # type: ignore[attr-defined]


register_kind(Problem)


def is_first_release(problem: AnyProblem) -> bool:
    """Whether a reader of version 1 knows its steps and dtypes, and so would not take it for damage."""
    known_steps = all(step.kind not in _LATER_STEPS for step in problem.epilogue)
    return known_steps and all(tensor.dtype in FLOAT_DTYPES for tensor in problem.tensors)


def matmul_shape(a: Shape, b: Shape) -> Shape:
    """The shape of the product of two operands of equal rank, with their batch axes broadcast."""
    if len(a) != len(b) or len(a) < 2:
        raise InputError(f"a {a} and b {b} must have the same number of axes, and at least 2")
    if a[-1] != b[-2]:
        raise InputError(f"a {a} has {a[-1]} columns, but b {b} has {b[-2]} rows")
    batch = list(zip(a[:-2], b[:-2], strict=True))
    if any(left != right and 1 not in (left, right) for left, right in batch):
        raise InputError(f"the batch axes of a {a} and b {b} do not broadcast")
    return (*(right if left == 1 else left for left, right in batch), a[-2], b[-1])
