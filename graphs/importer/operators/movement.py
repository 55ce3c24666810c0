"""Constants, shapes, and the operators that move elements."""

from collections.abc import Callable
from itertools import accumulate
from math import floor, prod
from typing import Any

import numpy as np

from tuner.graphs.arguments import axes_of, axis_of, choice
from tuner.graphs.core import Value
from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Constant, Draft, Ints, Operand, OwnIndices, Varying, varying
from tuner.graphs.importer.folding import MAX_VARYING_ELEMENTS
from tuner.graphs.tensor import Shape, packed


def _constant(
    g: Draft,
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> np.ndarray:
    forms = (value, None), (sparse_value, None), (value_float, "f4"), (value_floats, "f4")
    [(given, dtype)] = [
        each for each in (*forms, (value_int, "i8"), (value_ints, "i8")) if each[0] is not None
    ]
    return np.asarray(given, dtype)


def _shape(g: Draft, x: Operand, *, start: int = 0, end: int | None = None) -> Constant:
    return varying([np.array(shape[start:end], np.int64) for shape in g.shapes_by_batch(x)])


def _size(g: Draft, x: Operand) -> Constant:
    return varying([np.array(prod(shape), np.int64) for shape in g.shapes_by_batch(x)])


def _expand(g: Draft, x: Operand, shape: Operand) -> Operand:
    pairs = zip(g.shapes_by_batch(x), g.arrays_by_batch(shape), strict=True)
    shapes = [np.broadcast_shapes(own, tuple(sizes.tolist())) for own, sizes in pairs]
    if isinstance(x, np.ndarray) and len(set(shapes)) == 1:
        return np.broadcast_to(x, shapes[0])
    # A float that is repeated for each item is no shape arithmetic, and may be one of a model's weights.
    is_weight = isinstance(x, np.ndarray) and x.dtype.kind not in "biu" and x.size > 1
    if isinstance(x, Value) or is_weight or prod(shapes[-1]) > MAX_VARYING_ELEMENTS:
        return g.broadcast(g.value(x), shapes)
    return varying(list(map(np.broadcast_to, g.arrays_by_batch(x), shapes)))


def _constant_of_shape(g: Draft, shape: Operand, *, value: Any = None) -> Operand:
    return _expand(g, np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def _range(g: Draft, *operands: Operand) -> Operand:
    """One of constants has been folded."""
    raise InputError("its bounds must follow from shapes and constants")


def _dropout(
    g: Draft, x: Operand, ratio: Any = None, training_mode: np.ndarray | None = None, *, seed: int = 0
) -> Any:
    if training_mode and (ratio is None or g.constant(ratio)):
        raise InputError("it is in training mode; export the model after eval()")
    return x if g.opset < 12 else (x, _expand(g, np.array(True), _shape(g, x)))


def _reshape(g: Draft, x: Value, shape: Operand, *, allowzero: int = 0) -> Value:
    def resolved(own: Shape, given: np.ndarray) -> Shape:
        sizes = [
            own[axis] if size == 0 and not allowzero else size for axis, size in enumerate(given.tolist())
        ]
        return tuple(prod(own) // -prod(sizes) if size == -1 else size for size in sizes)

    shapes = list(map(resolved, g.shapes_by_batch(x), g.arrays_by_batch(shape)))
    return g.shaped(g.reshape(x, shapes[-1]), shapes)


def _flatten(g: Draft, x: Value, *, axis: int = 1) -> Value:
    shapes = [(prod(own[:axis]), prod(own[axis:])) for own in g.shapes_by_batch(x)]
    return g.shaped(g.reshape(x, shapes[-1]), shapes)


def _squeeze(g: Draft, x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        axes = g.same(lambda own: [axis for axis, size in enumerate(own) if size == 1], g.shapes_by_batch(x))
    return g.squeeze(x, axes)


def _unsqueeze(g: Draft, x: Value, axes: Ints) -> Value:
    return g.unsqueeze(x, axes)


def _transpose(g: Draft, x: Value, *, perm: Ints | None = None) -> Value:
    return g.transpose(x, perm)


def _concat(g: Draft, *parts: Operand, axis: int) -> Value:
    first, last = parts[0], parts[-1]
    if axis in (-1, len(first.shape) - 1) and first.shape[-1] == 1 and g.places(first, last) == 1:
        at = _concat(g, *parts[1:], axis=axis)
        tensor = packed((*first.shape[:-1], 1 + at.shape[-1]), at.dtype)
        return OwnIndices(g, "", tensor, batch=at.batch, at=g.value(at))
    values = [g.value(each) for each in parts if 0 not in each.shape]
    return g.concat(values, axis) if len(values) > 1 else values[0]


def sliced(g: Draft, x: Value, kept: dict[int, range]) -> Operand:
    """A value is never empty, so an empty slice is a constant."""
    if all(kept.values()):
        stops = [each.stop if each.stop >= 0 else None for each in kept.values()]
        return g.slice(
            x, list(kept), [r.start for r in kept.values()], stops, [r.step for r in kept.values()]
        )
    shapes = ([len(kept.get(axis, range(n))) for axis, n in enumerate(own)] for own in g.shapes_by_batch(x))
    return varying([np.empty(shape, numpy_dtype(x.dtype)) for shape in shapes])


def _slice(
    g: Draft, x: Value, starts: Operand, ends: Operand, axes: Ints | None = None, steps: Ints | None = None
) -> Operand:
    def ranges(shape: Shape, firsts: np.ndarray, lasts: np.ndarray) -> dict[int, range]:
        chosen, kept = axes_of("axes", axes or range(len(firsts)), len(shape)), {}
        for axis, first, last, step in zip(
            chosen, firsts.tolist(), lasts.tolist(), steps or [1] * len(chosen), strict=True
        ):
            whole = range(shape[axis])
            # ONNX starts a backward slice at 0 where Python would leave it empty.
            part = whole[max(first, -len(whole)) : last : step]
            if part != whole:
                kept[axis] = part
        return kept

    return sliced(g, x, g.same(ranges, g.shapes_by_batch(x), *map(g.arrays_by_batch, (starts, ends))))


def _split(
    g: Draft, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Operand]:
    axis = axis_of("axis", axis, len(x.shape))
    size = x.shape[axis]
    if split and sum(split) != size:
        raise InputError(f"its parts {split} do not add up to the {size} of axis {axis}")
    parts = split or [-(-size // outputs)] * outputs
    return [
        sliced(g, x, {axis: range(size)[end - n : end]})
        for n, end in zip(parts, accumulate(parts), strict=True)
    ]


def _tile(g: Draft, x: Value, repeats: Operand) -> Value:
    if not isinstance(repeats, Varying):
        return g.tile(x, g.ints(repeats))
    columns = np.transpose(repeats.arrays).tolist()
    x = g.tile(x, [counts[0] if len(set(counts)) == 1 else 1 for counts in columns])
    for axis, counts in enumerate(columns):
        x = g.tiled(x, axis, counts) if len(set(counts)) > 1 else x
    return x


def _pad(
    g: Draft,
    x: Value,
    pads: Ints,
    constant: np.ndarray | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Value:
    rank = len(x.shape)
    chosen = axes_of("axes", axes or range(rank), rank)
    pairs = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    fill = constant.item() if constant is not None and constant.size else value
    return g.pad(x, [pairs.get(axis, 0) for axis in range(rank)], mode, fill if mode == "constant" else 0)


def _resize(
    g: Draft,
    x: Value,
    roi: Operand | None = None,
    scales: Any = None,
    sizes: Operand | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    chosen = axes_of("axes", axes or range(len(x.shape)), len(x.shape))
    policy = choice(
        "keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller")
    )
    is_old, by_sizes = g.opset < 11, sizes is not None and 0 not in sizes.shape
    given: Any = sizes if by_sizes else roi if scales is None else scales

    def changed(shape: Shape, numbers: np.ndarray) -> list[tuple[int, int, float]]:
        old, factors = [shape[axis] for axis in chosen], numbers.tolist()
        if not by_sizes:  # the product is rounded to float32, or 10 * 0.7 would be 6
            new = [floor(np.float32(size) * np.float32(by)) for size, by in zip(old, factors, strict=True)]
        else:
            new, factors = factors, [after / before for after, before in zip(factors, old, strict=True)]
            if policy != "stretch":
                factors = [(min if policy == "not_larger" else max)(factors)] * len(old)
                new = [floor(size * factors[0] + 0.5) for size in old]
        return [each for each in zip(chosen, new, factors, strict=True) if each[2] != 1]

    steps = g.same(changed, g.shapes_by_batch(x), g.arrays_by_batch(given))
    if not steps:
        return x
    parts = {nearest_mode: steps}
    if is_old:
        coordinate_transformation_mode = "asymmetric"
    if is_old and mode == "nearest":  # an axis that shrinks rounds up, and one that grows rounds down
        parts = {"ceil": [s for s in steps if s[2] < 1], "floor": [s for s in steps if s[2] > 1]}
    elif is_old:
        parts = {"floor": steps}
    mode = mode.removeprefix("bi")
    options = cubic_coeff_a, bool(exclude_outside), bool(antialias) and mode != "nearest"
    for rounding, part in parts.items():
        if part:
            along, new, factors = zip(*part, strict=True)
            x = g.resize(x, new, factors, mode, coordinate_transformation_mode, rounding, along, *options)
    return x


def _depth_to_space(g: Draft, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    if choice("mode", mode, ("dcr", "crd")) == "dcr":
        blocks = g.transpose(g.reshape(x, (n, b, b, c // b**2, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = g.transpose(g.reshape(x, (n, c // b**2, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return g.reshape(blocks, (n, c // b**2, h * b, w * b))


def _space_to_depth(g: Draft, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if choice("mode", mode, ("dcr", "crd")) == "dcr" else (0, 1, 3, 5, 2, 4)
    blocks = g.transpose(g.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return g.reshape(blocks, (n, c * b * b, h // b, w // b))


def _trilu(g: Draft, x: Value, k: Ints | None = None, *, upper: int = 1) -> Value:
    below = np.tri(x.shape[-2], x.shape[-1], (k[0] if k else 0) - bool(upper), dtype=bool)
    return g.where(g.value(~below if upper else below), x, g.literal(0, x.dtype))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Shape": _shape,
    "Size": _size,
    "Identity": lambda g, x: x,
    "Dropout": _dropout,
    "Expand": _expand,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _resize,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Trilu": _trilu,
}
