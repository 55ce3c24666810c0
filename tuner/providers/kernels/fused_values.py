"""A fused kernel's values: the fields that address them, and the C type that holds each."""

from collections.abc import Hashable, Sequence
from math import gcd, inf
from typing import NamedTuple

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.model.work import Fused, Op, Operand
from tuner.graphs.tensor import packed_strides
from tuner.providers.kernels.fused_loops import Field

_Range = tuple[float, float]
_ANY: _Range = (-inf, inf)
PLACE_IN_ROW = "place"  # the key of the field that counts a row's elements, for argmax and argmin


class Value(NamedTuple):
    """An operation. A gather has lost the coordinates that are plain indices, which its field now adds."""

    op: Op
    c_type: str
    table_axes: tuple[int, ...] = ()  # a gather's, one for each argument that is left


def lower(work: Fused) -> tuple[dict[int, Value], dict[Hashable, Field]]:
    """The values that the outputs need, by position, and the fields of the inputs' and indices' values."""
    ranges: list[_Range] = []
    for op in work.ops:
        ranges.append(
            _range(op, [ranges[each] for each in op.arguments], work) if op.holds == "int" else _ANY
        )
    values: dict[int, Value] = {}
    fields: dict[Hashable, Field] = {}
    live = set(work.results)
    for position, op in reversed(list(enumerate(work.ops))):
        if position not in live:
            continue
        narrow = max(map(abs, ranges[position])) < 2**31
        value = Value(op, op.holds if op.holds != "int" or narrow else "i64")
        if op.kind == "load":
            fields[position] = field_of(work.inputs[int(op.detail)])
        elif op.kind == "index":
            fields[position] = Field(tuple(int(axis == op.detail) for axis in range(len(work.shape))))
        elif op.kind == "gather":
            value, fields[position] = _lower_gather(value, work)
        elif op.kind in ("argmax", "argmin"):
            sizes = [size if axis in work.axes else 1 for axis, size in enumerate(work.shape)]
            counted = packed_strides(sizes, range(len(sizes)))
            fields[PLACE_IN_ROW] = Field(tuple(s * (n > 1) for n, s in zip(sizes, counted, strict=True)))
        values[position] = value
        live.update(value.op.arguments)
    return dict(reversed(values.items())), dict(reversed(fields.items()))


def field_of(operand: Operand) -> Field:
    tensor = operand.tensor
    strides = tuple(s * (size > 1) for size, s in zip(tensor.shape, tensor.strides, strict=True))
    return Field(strides, tensor.item_bytes, operand.alignment_bytes // tensor.item_bytes)


def _lower_gather(value: Value, work: Fused) -> tuple[Value, Field]:
    operand = work.inputs[int(value.op.detail)]
    own, strides, left = field_of(operand), [0] * len(work.shape), []
    for table_axis, position in enumerate(value.op.arguments):
        at = work.ops[position]
        if at.kind == "index" and work.shape[int(at.detail)] <= operand.tensor.shape[table_axis]:
            strides[int(at.detail)] += own.strides[table_axis]
        else:
            left.append(table_axis)
    op = replace(value.op, arguments=tuple(value.op.arguments[each] for each in left))
    aligned_to = gcd(own.aligned_to, *(own.strides[each] for each in left))
    return Value(op, value.c_type, tuple(left)), Field(tuple(strides), own.item_bytes, aligned_to)


def _range(op: Op, given: Sequence[_Range], work: Fused) -> _Range:
    """Bounds of an integer. Arithmetic in 32 bits is several times quicker, and indices nearly always fit."""
    if op.kind == "constant":
        return int(op.detail), int(op.detail)
    if op.kind == "index":
        return 0, work.shape[int(op.detail)] - 1
    if op.kind in ("load", "gather", "cast"):
        dtype = DTYPES[str(op.detail) if op.kind == "cast" else work.inputs[int(op.detail)].tensor.dtype]
        return dtype.least, dtype.largest
    if op.kind in ("maximum", "minimum", "where", "max", "min"):
        lows, highs = zip(*given[op.kind == "where" :], strict=True)
        return (max if op.kind == "maximum" else min)(lows), (min if op.kind == "minimum" else max)(highs)
    sizes = [max(map(abs, each)) for each in given]
    if op.kind in ("add", "sub", "neg", "abs", "relu", "sign"):
        size = sum(sizes)
    elif op.kind == "mul":
        size = max(sizes[0], 1) * max(sizes[1], 1)
    elif op.kind in ("floor_div", "trunc_div", "mod", "fmod"):
        size = sizes[op.kind.endswith("mod")]
    else:
        return _ANY
    return (-size, size) if size < 2**63 else _ANY
