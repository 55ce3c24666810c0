"""Writing the expression of a `Fused`."""

from collections.abc import Hashable, Sequence
from math import gcd, inf, prod
from typing import Generic, TypeVar

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.model.work import REDUCTIONS, Fused, Holds, Op, Operand, holder
from tuner.graphs.operations import broadcast_operand
from tuner.graphs.problem import Step
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Tensor

Location = TypeVar("Location", bound=Hashable)

_WIDEST: dict[Holds, str] = {"bool": "bool", "int": "int64", "float": "float32"}  # in order of promotion

OF_FLOATS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "erf"),
    *("floor", "ceil", "round", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("softplus", "mish", "sigmoid", "silu", "gelu", "gelu_tanh", "relu6", "hardswish", "hardsigmoid"),
    *("div", "elu", "leaky_relu", "isnan", "isinf"),
)
OF_NUMBERS = (
    *("abs", "neg", "sign", "relu", "add", "sub", "mul", "pow", "maximum", "minimum"),
    *("floor_div", "trunc_div", "mod", "fmod"),
)
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")

# A power of two that absorbs any score, and which the fused engine multiplies by log2(e) exactly.
_LOWEST_MASK = -(2.0**100)


class FusedBuilder(Generic[Location]):
    """A value is the position of its operation. Equal ones are shared, and unused ones are dropped."""

    def __init__(self, shape: Sequence[int], axes: Sequence[int] = ()) -> None:
        self.shape, self.axes = tuple(shape), tuple(sorted(axes))
        self._ops: list[Op] = []
        self._positions: dict[Op, int] = {}
        self._inputs: dict[tuple[Tensor, Location, int], int] = {}
        self._stores: list[tuple[int, tuple[Tensor, Location, int]]] = []

    def holds(self, x: int) -> Holds:
        return self._ops[x].holds

    def load(self, tensor: Tensor, location: Location, offset_bytes: int = 0) -> int:
        tensor = broadcast_operand("an operand", tensor, self.shape)
        return self._add(Op("load", holder(tensor.dtype), (), self._input(tensor, location, offset_bytes)))

    def gather(
        self, tensor: Tensor, location: Location, coordinates: Sequence[int], offset_bytes: int = 0
    ) -> int:
        """The element at these coordinates; 0 if one is outside the tensor, where nothing is ever read."""
        assert len(coordinates) == tensor.rank
        at = tuple(self._as(each, "int") for each in coordinates)
        return self._add(Op("gather", holder(tensor.dtype), at, self._input(tensor, location, offset_bytes)))

    def index(self, axis: int) -> int:
        axis %= len(self.shape)
        return self._add(Op("index", "int", (), axis)) if self.shape[axis] > 1 else self.constant(0)

    def constant(self, number: float) -> int:
        number = number.item() if hasattr(number, "item") else number
        holds: Holds = "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"
        return self._add(Op("constant", holds, (), repr(float(number) if holds == "float" else int(number))))

    def cast(self, x: int, dtype: str, truncate: bool = False) -> int:
        """To integers and FP8, a float rounds to nearest even and saturates. NaN gives the integer 0."""
        op = self._ops[x]
        if dtype == _WIDEST[op.holds] or (op.kind, op.detail) == ("cast", dtype):
            return x
        if truncate and (op.holds, holder(dtype)) == ("float", "int"):
            x = self.apply("trunc", x)
        return self._add(Op("cast", holder(dtype), (x,), dtype))

    def apply(self, kind: str, *values: int) -> int:
        condition = (self._as(values[0], "bool"),) if kind == "where" else ()
        values = values[len(condition) :]
        takes = max(map(self.holds, values), key=list(_WIDEST).index)
        if kind in OF_FLOATS:
            takes = "float"
        elif kind in LOGICAL:
            takes = "bool"
        elif kind in (*OF_NUMBERS, *COMPARISONS, *REDUCTIONS, "cumsum"):
            if takes == "bool" and kind in ("max", "min", "maximum", "minimum"):
                return self._as(self.apply(kind, *(self._as(each, "int") for each in values)), "bool")
            takes = "int" if takes == "bool" else takes
        elif kind != "where":
            raise ValueError(f"no kernel computes {kind!r}")
        gives: Holds = "bool" if kind in (*COMPARISONS, "isnan", "isinf") else takes
        arguments = (*condition, *(self._as(each, takes) for each in values))
        if kind in (*REDUCTIONS, "cumsum") and self._row_length == 1:
            return self.constant(0) if kind.startswith("arg") else arguments[0]
        return self._add(Op(kind, "int" if kind.startswith("arg") else gives, arguments))

    def step(self, step: Step, x: int, operand: int | None = None) -> int:
        if step.kind == "clamp":
            for kind, bound in zip(("maximum", "minimum"), step.bounds or (), strict=True):
                x = x if bound is None else self.apply(kind, x, self.constant(bound))
            return x
        others = map(self.constant, step.numbers) if operand is None else [operand]
        return self.apply("mul" if step.kind == "scale" else step.kind, x, *others)

    def mean(self, x: int) -> int:
        total = self.apply("sum", self._as(x, "float"))
        return self.apply("div", total, self.constant(float(self._row_length)))

    def softmax(self, x: int, log: bool = False, masked_rows_zero: bool = False) -> int:
        """A row that is all -inf gives NaN, unless `masked_rows_zero`."""
        apply, x = self.apply, self._as(x, "float")
        top = apply("max", x)
        masked = apply("equal", top, self.constant(-inf))
        if masked_rows_zero:
            top = apply("where", masked, self.constant(0.0), top)
        shifted = apply("sub", x, top)
        total = apply("sum", apply("exp", shifted))
        if masked_rows_zero:
            total = apply("where", masked, self.constant(1.0), total)
        if log:
            return apply("sub", shifted, apply("log", total))
        return apply("mul", apply("exp", shifted), apply("reciprocal", total))

    def normalize(self, x: int, eps: float, centre: bool = True) -> int:
        """A layer norm without weight and bias; an RMS norm unless `centre`."""
        apply, x = self.apply, self._as(x, "float")
        if centre:
            # The second mean is what rounding left in the first, which matters where that is large.
            rough = apply("sub", x, self.mean(x))
            rest = self.mean(rough)
            x = apply("sub", rough, rest)
            variance = apply("sub", self.mean(apply("mul", rough, rough)), apply("mul", rest, rest))
            variance = apply("relu", variance)
        else:
            variance = self.mean(apply("mul", x, x))
        return apply("mul", x, apply("rsqrt", apply("add", variance, self.constant(float(eps)))))

    def wrapped(self, index: int, size: int) -> int:
        """An index that counts from the end where it is negative."""
        negative = self.apply("less", index, self.constant(0))
        return self.apply("where", negative, self.apply("add", index, self.constant(size)), index)

    def padded(self, index: int, size: int, mode: str) -> int:
        """Any index brought into an axis of `size`, as by NumPy's `pad`."""
        apply, constant = self.apply, self.constant
        if mode == "edge" or size == 1:
            return apply("minimum", apply("maximum", index, constant(0)), constant(size - 1))
        if mode == "wrap":
            return apply("mod", index, constant(size))
        assert mode == "reflect", mode
        place = apply("mod", index, constant(2 * size - 2))
        return apply("minimum", place, apply("sub", constant(2 * size - 2), place))

    def additive_mask(self, mask: int, dtype: str) -> int:
        """An `Attention`'s mask in `dtype`, from a boolean or additive one. Finite values stay finite."""
        apply, never = self.apply, self.constant(-inf)
        if self.holds(mask) != "float":
            return apply("where", mask, self.constant(0.0), never)
        lowest = self.constant(max(-DTYPES[dtype].largest, _LOWEST_MASK))
        return apply("where", apply("equal", mask, never), never, apply("maximum", mask, lowest))

    def store(self, x: int, tensor: Tensor, location: Location, offset_bytes: int = 0) -> None:
        tensor = broadcast_operand("a result", tensor, self.shape)
        of_rows = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        assert tensor.shape in (self.shape, of_rows), (tensor, self.shape, self.axes)
        # Storing converts as a cast does, so a cast to the same dtype would be done twice.
        op = self._ops[x]
        x = op.arguments[0] if (op.kind, op.detail) == ("cast", tensor.dtype) else x
        self._stores.append((x, (tensor, location, offset_bytes)))

    def finish(self) -> tuple[Fused, tuple[Location, ...], tuple[int, ...]]:
        """The work, and the location and the offset in bytes of each of its pointers."""
        live = {x for x, _ in self._stores}
        for position in reversed(range(len(self._ops))):
            if position in live:
                live.update(self._ops[position].arguments)
        moved = {old: new for new, old in enumerate(sorted(live))}
        ops, read = [], dict[int | str, int]()
        for op in (self._ops[old] for old in moved):
            detail = read.setdefault(op.detail, len(read)) if op.kind in ("load", "gather") else op.detail
            ops.append(replace(op, arguments=tuple(moved[each] for each in op.arguments), detail=detail))
        known = list(self._inputs)
        pointers = [*(known[int(number)] for number in read), *(place for _, place in self._stores)]
        operands = tuple(Operand(tensor, gcd(ALIGNMENT_BYTES, offset)) for tensor, _, offset in pointers)
        results = tuple(moved[x] for x, _ in self._stores)
        work = Fused(self.shape, self.axes, operands[: len(read)], tuple(ops), operands[len(read) :], results)
        return work, tuple(each[1] for each in pointers), tuple(each[2] for each in pointers)

    @property
    def _row_length(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)

    def _as(self, x: int, holds: Holds) -> int:
        return self.cast(x, _WIDEST[holds])

    def _input(self, tensor: Tensor, location: Location, offset_bytes: int) -> int:
        return self._inputs.setdefault((tensor, location, offset_bytes), len(self._inputs))

    def _add(self, op: Op) -> int:
        if op not in self._positions:
            self._positions[op] = len(self._ops)
            self._ops.append(op)
        return self._positions[op]
