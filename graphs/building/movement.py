"""Changing shapes, and choosing and moving elements."""

from collections.abc import Sequence
from itertools import accumulate
from math import floor, inf, isfinite, prod
from numbers import Integral
from typing import Any, get_args

from tuner.graphs import nodes
from tuner.graphs.arguments import (
    MAX_INTEGER,
    axes_of,
    axis_of,
    choice,
    flag,
    integer,
    integer_per_axis,
    integers,
    is_sequence,
    per_axis,
    real,
)
from tuner.graphs.core import GraphCore, Value
from tuner.graphs.errors import InputError
from tuner.graphs.nodes.movement import PadMode
from tuner.graphs.nodes.resize import Coordinates, Mode, Rounding
from tuner.graphs.operations import PerAxis

Bound = int | Sequence[int | None] | None


def reshape(self: GraphCore, x: Value, shape: Sequence[int]) -> Value:
    """The same elements in the same logical order, whatever the layout. One size may be -1."""
    elements, sizes = self._tensor("x", x).elements, integers("shape", shape, least=-1)
    if sizes.count(-1) == 1 and 0 not in sizes and elements % prod(sizes) == 0:
        sizes = tuple(elements // -prod(sizes) if size == -1 else size for size in sizes)
    return self._append(nodes.Reshape((x.source,), sizes))


def flatten(self: GraphCore, x: Value, start_axis: int = 1, end_axis: int = -1) -> Value:
    """Merge the axes from `start_axis` to `end_axis`, both included."""
    shape = self._tensor("x", x).shape
    start, end = axis_of("start_axis", start_axis, len(shape)), axis_of("end_axis", end_axis, len(shape))
    if start > end:
        raise InputError(f"start_axis {start_axis} must not come after end_axis {end_axis}")
    return reshape(self, x, (*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]))


def concat(self: GraphCore, values: Sequence[Value], axis: int = 1) -> Value:
    """Join values of one dtype whose shapes differ only on `axis`."""
    if not is_sequence(values) or not len(values):
        raise InputError(f"values must be a list of one or more values, not {values!r}")
    first, *_ = (self._tensor("each of values", value) for value in values)
    return self._append(nodes.Concat(tuple(v.source for v in values), axis_of("axis", axis, first.rank)))


def squeeze(self: GraphCore, x: Value, axes: PerAxis | None = None) -> Value:
    """Drop `axes`, which have size 1; by default all that have."""
    shape = self._tensor("x", x).shape
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    dropped = ones if axes is None else axes_of("axes", axes, len(shape))
    if set(dropped) - set(ones):
        raise InputError(f"axes {axes} of x {shape} must have size 1 to be dropped")
    return reshape(self, x, [size for axis, size in enumerate(shape) if axis not in dropped])


def unsqueeze(self: GraphCore, x: Value, axes: PerAxis) -> Value:
    """Add axes of size 1, which are `axes` of the result."""
    shape = list(self._tensor("x", x).shape)
    for axis in sorted(axes_of("axes", axes, len(shape) + len(_entries(axes)))):
        shape.insert(axis, 1)
    return reshape(self, x, shape)


def transpose(self: GraphCore, x: Value, axes: Sequence[int] | None = None) -> Value:
    """Permute the axes as `numpy.transpose` does; by default, reverse them."""
    rank = self._tensor("x", x).rank
    order = tuple(reversed(range(rank))) if axes is None else axes_of("axes", axes, rank)
    return self._append(nodes.Transpose((x.source,), order))


def slice_axes(
    self: GraphCore, x: Value, axis: PerAxis, start: Bound = None, stop: Bound = None, step: PerAxis = 1
) -> Value:
    """`start:stop:step` along `axis`, by Python's rules. With a list of axes, the others may be lists too."""
    shape = self._tensor("x", x).shape
    axes, kept = axes_of("axis", axis, len(shape)), list(map(range, shape))
    columns = [
        [
            each if each is None else integer(name, each, -MAX_INTEGER - 1)
            for each in _each(name, value, len(axes))
        ]
        for name, value in (("start", start), ("stop", stop), ("step", step))
    ]
    for at, first, last, stride in zip(axes, *columns, strict=True):
        if stride == 0:
            raise InputError("step must not be 0")
        kept[at] = kept[at][first:last:stride]
        if not kept[at]:
            raise InputError(
                f"{first}:{last}:{stride} leaves nothing of axis {at} of x {shape}; no value is empty"
            )
    steps = tuple(each.step if len(each) > 1 else 1 for each in kept)
    return self._append(
        nodes.Slice((x.source,), tuple(each[0] for each in kept), steps, tuple(map(len, kept)))
    )


def flip(self: GraphCore, x: Value, axes: PerAxis) -> Value:
    """Reverse the order of the elements along `axes`."""
    return slice_axes(self, x, axes_of("axes", axes, self._tensor("x", x).rank), step=-1)


def split(self: GraphCore, x: Value, sizes: PerAxis, axis: int = 1) -> tuple[Value, ...]:
    """Cut `x` along `axis` into parts of `sizes`, or into that many equal parts."""
    shape = self._tensor("x", x).shape
    size = shape[axis_of("axis", axis, len(shape))]
    if is_sequence(sizes):
        parts = integers("sizes", sizes, least=1)
        if sum(parts) != size:
            raise InputError(f"sizes {parts} must add up to the {size} of axis {axis} of x {shape}")
    else:
        count = integer("sizes", sizes, least=1)
        if size % count:
            raise InputError(f"axis {axis} of x {shape} has no {count} equal parts; give a list of sizes")
        parts = (size // count,) * count
    return tuple(
        slice_axes(self, x, axis, end - n, end) for n, end in zip(parts, accumulate(parts), strict=True)
    )


def expand(self: GraphCore, x: Value, shape: Sequence[int], batch_axis: int | None = None) -> Value:
    """Broadcast to `shape`, in which -1 keeps a size. `batch_axis` of the result follows the batch's size."""
    own, sizes = self._tensor("x", x).shape, integers("shape", shape, least=-1)
    if len(sizes) >= len(own):
        aligned = (-1,) * (len(sizes) - len(own)) + own
        sizes = tuple(kept if size == -1 else size for size, kept in zip(sizes, aligned, strict=True))
    axis = None if batch_axis is None else axis_of("batch_axis", batch_axis, len(sizes))
    return self._append(nodes.Expand((x.source,), sizes, axis if self.batch_sizes else None))


def tile(self: GraphCore, x: Value, repeats: Sequence[int]) -> Value:
    """Repeat the whole of `x` along each axis, as `numpy.tile` does."""
    shape, counts = self._tensor("x", x).shape, integers("repeats", repeats, least=1)
    rank = max(len(shape), len(counts))
    pairs = list(zip(*((1,) * (rank - len(each)) + each for each in (counts, shape)), strict=True))
    apart = [pair for count, size in pairs for pair in ([(1, count)] if count > 1 else []) + [(size, size)]]
    repeated = expand(self, reshape(self, x, [own for own, _ in apart]), [full for _, full in apart])
    return reshape(self, repeated, [count * size for count, size in pairs])


def pad(
    self: GraphCore,
    x: Value,
    padding: Sequence[int | Sequence[int]],
    mode: str = "constant",
    value: float = 0,
) -> Value:
    """Pad the last axes, each by an integer or a (before, after) pair, in the order of the axes.

    `mode` is "constant", "reflect", "edge" or "wrap", as in `numpy.pad`. Negative padding crops first.
    """
    shape = self._tensor("x", x).shape
    if not is_sequence(padding) or len(padding) > len(shape):
        raise InputError(
            f"padding must be a list for up to {len(shape)} last axes of x {shape}, not {padding!r}"
        )
    pairs = [(0, 0)] * (len(shape) - len(padding)) + [_padding_pair(entry) for entry in padding]
    kind: Any = choice("mode", mode, get_args(PadMode))
    fill: Any = int(value) if isinstance(value, Integral) else real("value", value)
    if isinstance(fill, float) and not (isfinite(fill) and fill % 1):
        fill = str(fill) if not isfinite(fill) else int(fill) if abs(fill) < MAX_INTEGER else fill
    if any(min(pair) < 0 for pair in pairs):
        stops = [max(size + min(after, 0), 0) for size, (_, after) in zip(shape, pairs, strict=True)]
        x = slice_axes(self, x, range(len(shape)), [max(-before, 0) for before, _ in pairs], stops)
    before, after = (tuple(max(pair[side], 0) for pair in pairs) for side in (0, 1))
    return self._append(nodes.Pad((x.source,), before, after, kind, fill))


def resize(
    self: GraphCore,
    x: Value,
    sizes: PerAxis | None = None,
    scales: float | Sequence[float] | None = None,
    mode: str = "nearest",
    coordinates: str | None = None,
    rounding: str = "floor",
    axes: PerAxis | None = None,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
) -> Value:
    """Resample 1 to 3 `axes`, by default the spatial ones, to `sizes` or by `scales`.

    `mode` is "nearest", "linear" or "cubic". The defaults are those of PyTorch's `interpolate`, and the other
    arguments have the meanings of ONNX's Resize.
    """
    shape = self._tensor("x", x).shape
    chosen = tuple(range(2, len(shape))) if axes is None else axes_of("axes", axes, len(shape))
    if not 1 <= len(chosen) <= 3:
        raise InputError(f"resize takes 1 to 3 axes of x {shape}, not {chosen}; name them with axes")
    old = [shape[axis] for axis in chosen]
    if sizes is None and scales is None:
        raise InputError("resize needs sizes or scales")
    new = None if sizes is None else integer_per_axis("sizes", sizes, len(old), least=1)
    if new and scales is None:
        scales = [after / before for after, before in zip(new, old, strict=True)]
    factors = tuple(real("scales", each) for each in per_axis("scales", scales, len(old)))
    if not all(0 < factor < inf for factor in factors):
        raise InputError(f"scales must be finite and above 0, not {scales}")
    new = new or tuple(floor(size * factor) for size, factor in zip(old, factors, strict=True))
    if 0 in new:
        raise InputError(f"scales {scales} leave nothing of x {shape}")
    kind = choice("mode", mode, get_args(Mode))
    default = "asymmetric" if kind == "nearest" else "half_pixel"
    options: tuple[Any, ...] = (
        kind,
        choice("coordinates", coordinates or default, get_args(Coordinates)),
        choice("rounding", rounding, get_args(Rounding)),
        real("cubic_a", cubic_a),
        flag("exclude_outside", exclude_outside),
        flag("antialias", antialias),
    )
    return self._append(nodes.Resize((x.source,), chosen, new, factors, *options))


def take(self: GraphCore, x: Value, indices: Value, axis: int = 0) -> Value:
    """As `numpy.take`. A negative index counts from the end, and one that is out of range gives zeros."""
    return _index(self, nodes.Take, x, indices, axis)


def embedding(self: GraphCore, table: Value, indices: Value) -> Value:
    """The rows of `table` at integer `indices`."""
    self._tensor("table", table)
    return take(self, table, indices)


def take_along(self: GraphCore, x: Value, indices: Value, axis: int) -> Value:
    """As `torch.gather`: one element for each index. The indices are read as `take` reads them."""
    return _index(self, nodes.TakeAlong, x, indices, axis)


def _index(
    self: GraphCore, kind: type[nodes.Take | nodes.TakeAlong], x: Value, indices: Value, axis: int
) -> Value:
    rank, _ = self._tensor("x", x).rank, self._tensor("indices", indices)
    return self._append(kind((x.source, indices.source), axis_of("axis", axis, rank)))


def _entries(value: Any) -> list[Any]:
    return list(value) if is_sequence(value) else [value]


def _each(name: str, value: Any, count: int) -> list[Any]:
    if is_sequence(value) and len(value) != count:
        raise InputError(f"{name} {value!r} must have one entry for each of {count} axes")
    return list(value) if is_sequence(value) else [value] * count


def _padding_pair(entry: Any) -> tuple[int, int]:
    if is_sequence(entry) and len(entry) != 2:
        raise InputError(f"padding {entry!r} for one axis must be an integer or a (before, after) pair")
    before, after = integers("padding", _each("padding", entry, 2), least=-MAX_INTEGER)
    return before, after
