"""The rules that a draft applies to each new value, and those of them for views, casts and norms."""

from collections.abc import Iterator
from itertools import product
from math import frexp, isfinite

import numpy as np
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.core import Value
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.importer.activations import activation
from tuner.graphs.importer.attention import attention
from tuner.graphs.importer.draft import Draft, Rule
from tuner.graphs.tensor import Shape

_Norm = nodes.LayerNorm | nodes.GroupNorm


def simpler(g: Draft, value: Value) -> Value | None:
    """One spelling for what has several, so that the other rules need to know only that."""
    node, function, operands = g.node(value), g.function(value), g.operands(value)
    if not operands:
        return None
    x, inner = operands[0], g.node(operands[0])
    if isinstance(node, nodes.Reshape | nodes.Expand | nodes.Pad) or function == "cast":
        if (x.shape, x.dtype) == (value.shape, value.dtype):
            return x
        if isinstance(node, nodes.Reshape) and isinstance(inner, nodes.Reshape):
            return g.reshape(g.operands(x)[0], value.shape)
    if isinstance(node, nodes.Slice) and x.shape == value.shape and set(node.steps) <= {1}:
        return x
    if isinstance(node, nodes.Transpose):
        if isinstance(inner, nodes.Transpose):
            return g.transpose(g.operands(x)[0], [inner.axes[axis] for axis in node.axes])
        return x if list(node.axes) == sorted(node.axes) else None
    if function == "cast" and isinstance(inner, _Norm | nodes.Softmax):
        # These compute in float32 anyway.
        widened = g.operands(x)[0]
        if g.function(widened) == "cast" and widened.tensor.item_bytes > value.tensor.item_bytes:
            return g._append(replace(inner, operands=(g.operands(widened)[0].source, *inner.operands[1:])))
    if value.dtype not in FLOAT_DTYPES:
        return None
    number = g.number(operands[-1])
    if function == "mul" and number is not None and isfinite(number):
        return g.scale(x, number)
    if function == "div" and number and abs(frexp(number)[0]) == 0.5:  # a power of two, so nothing is rounded
        return g.scale(x, 1 / number)
    if isinstance(node, nodes.Unary) and function == "scale" and node.value == 1:
        return x
    if function == "pow" and number in (2, 0.5, -0.5):
        return g.mul(x, x) if number == 2 else g.apply("sqrt" if number > 0 else "rsqrt", x)
    if function == "div" and g.number(x) == 1:
        return g.apply("reciprocal", operands[1])
    if function == "reciprocal" and g.function(x) == "sqrt":
        return g.apply("rsqrt", *g.operands(x))
    return None


def rejoined(g: Draft, value: Value) -> Value | None:
    """Neighbouring parts of a split are joined as one part, which its producer may then write in place."""
    node, parts = g.node(value), g.operands(value)
    if not isinstance(node, nodes.Concat):
        return None
    joined = parts[:1]
    for part in parts[1:]:
        (x, first), (other, second) = (_part(g, each, node.axis) for each in (joined[-1], part))
        if x is other and first.step == second.step == 1 and first.stop == second.start:
            joined[-1] = g.slice(x, node.axis, first.start, second.stop)
        else:
            joined.append(part)
    if len(joined) == len(parts):
        return None
    return g.concat(joined, node.axis) if joined[1:] else joined[0]


def rotated(g: Draft, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """A rotary embedding as one kernel, which flips each pair. `cos` and `sin` broadcast to the pairs."""
    pairs = _paired(g, x, interleaved)
    signs = g.literal([-1.0, 1.0] if interleaved else [[-1.0], [1.0]], x.dtype)
    turned = g.mul(g.flip(pairs, -len(signs.shape)), signs)
    return g.reshape(g.add(g.mul(pairs, cos), g.mul(turned, sin)), x.shape)


def _paired(g: Draft, x: Value, interleaved: bool) -> Value:
    return g.reshape(x, (*x.shape[:-1], *((-1, 2) if interleaved else (2, -1))))


def rotary(g: Draft, value: Value) -> Value | None:
    """`x * cos + concat(-second, first) * sin`, of the halves of x or of its even and odd elements."""
    for kept, moved in _pairs(g, value, "add"):
        for (x, cos), (turned, sin) in product(_pairs(g, kept, "mul"), _pairs(g, moved, "mul")):
            interleaved = g.function(turned) == "reshape"
            joined = g.operands(turned)[0] if interleaved else turned
            node, parts = g.node(joined), g.operands(joined)
            if not isinstance(node, nodes.Concat) or (len(parts), node.axis) != (2, len(joined.shape) - 1):
                continue
            if interleaved:
                if joined.shape[-1] != 2 or {g.function(each) for each in parts} != {"reshape"}:
                    continue
                parts = [g.operands(each)[0] for each in parts]
            if g.function(parts[0]) != "neg" or turned.shape != x.shape or not x.shape:
                continue
            whole, half = range(x.shape[-1]), x.shape[-1] // 2
            halves = (whole[1::2], whole[::2]) if interleaved else (whole[half:], whole[:half])
            found = [_part(g, each, -1) for each in (*g.operands(parts[0]), parts[1]) if each.shape]
            if found == [(x, each) for each in halves] and cos.shape[-1:] == sin.shape[-1:] == (2 * half,):
                return rotated(g, x, _paired(g, cos, interleaved), _paired(g, sin, interleaved), interleaved)
    return None


def _part(g: Draft, value: Value, axis: int) -> tuple[Value, range]:
    """What a value is cut from along this axis alone, and its indices there."""
    node, size = g.node(value), value.shape[axis]
    if isinstance(node, nodes.Slice):
        (x,), start, step = g.operands(value), node.starts[axis], node.steps[axis]
        if min(node.steps) > 0 and not np.delete(np.subtract(x.shape, value.shape), axis).any():
            return x, range(start, start + size * step, step)
    return value, range(size)


def quick_gelu(g: Draft, value: Value) -> Value | None:
    """`x * sigmoid(a * x)`, as steps that a product's epilogue takes."""
    for x, gate in _pairs(g, value, "mul"):
        if g.function(gate) == "sigmoid":
            (scaled,) = g.operands(gate)
            factor = getattr(g.node(scaled), "value", None)
            if g.function(scaled) == "scale" and g.operands(scaled) == [x] and factor:
                return g.scale(g.silu(scaled), 1 / factor)
    return None


def normalised(g: Draft, x: Value, axes: Shape, eps: float, rms: bool = False) -> Value:
    """A norm with no weight or bias, over any axes."""
    rank = len(x.shape)
    if not rms and 3 < rank <= 5 and axes == tuple(range(2, rank)):
        return g.instance_norm(x, eps=eps)
    order = [*(axis for axis in range(rank) if axis not in axes), *axes]
    norm = nodes.LayerNorm((g.transpose(x, order).source,), rank - len(axes), eps, rms, False, False)
    return g.transpose(g._append(norm), np.argsort(order).tolist())


def norm(g: Draft, value: Value) -> Value | None:
    """`x / sqrt(mean(x * x) + eps)`, which is a layer norm if x is `y - mean(y)`."""
    found = [(x, _deviation(g, other, "rsqrt")) for x, other in _pairs(g, value, "mul")]
    if g.function(value) == "div":
        found = [(g.operands(value)[0], _deviation(g, g.operands(value)[1], "sqrt"))]
    for x, deviation in found:
        if deviation and _unwidened(g, deviation[0]) is _unwidened(g, x):
            x, axes, eps = deviation
            whole = _centred(g, x, axes)
            return normalised(g, whole or x, axes, eps, rms=whole is None)
    return None


def keras_norm(g: Draft, value: Value) -> Value | None:
    """`x * a + (bias - mean(x) * a)`, where `a` is the weight over the deviation."""
    for scaled, shift in _pairs(g, value, "add"):
        if g.function(shift) != "sub":
            continue
        bias, moved = g.operands(shift)
        for x, a in _pairs(g, scaled, "mul"):
            for root, weight in [(a, None), *_pairs(g, a, "mul")]:
                deviation = _deviation(g, root, "rsqrt")
                if not deviation or _centred(g, deviation[0], deviation[1]) is not x:
                    continue
                if (g.operands(deviation[0])[1], a) in _pairs(g, moved, "mul"):
                    result = normalised(g, x, *deviation[1:])
                    return g.add(g.mul(result, weight) if weight else result, bias)
    return None


def group_norm(g: Draft, value: Value) -> Value | None:
    """A norm of each row of [N, groups, the rest], reshaped to [N, C, ...]."""
    if g.function(value) != "reshape" or not 3 <= len(value.shape) <= 5:
        return None
    (rows,) = g.operands(value)
    node = g.node(rows)
    if not isinstance(node, _Norm) or len(node.operands) > 1 or rows.shape[0] != value.shape[0]:
        return None
    (x,) = g.operands(rows)
    if isinstance(node, nodes.LayerNorm):
        is_undone = g.function(x) == "reshape" and g.operands(x)[0].shape == value.shape
        if node.rms or node.axis != 2 or not is_undone:
            return None
    groups = getattr(node, "groups", rows.shape[1])
    return g.group_norm(g.reshape(x, value.shape), groups, eps=node.eps)


def affine(g: Draft, value: Value) -> Value | None:
    """A norm's weight or bias."""
    function, operands = g.function(value), g.operands(value)
    if function not in ("mul", "add") or (given := g.array_of(operands[1])) is None:
        return None
    x, array = operands[0], given.reshape((1,) * (len(value.shape) - given.ndim) + given.shape)
    turn = g.node(x)
    if isinstance(turn, nodes.Transpose) and x.shape == value.shape:
        x, array = g.operands(x)[0], array.transpose(np.argsort(turn.axes))
    node = g.node(x)
    if not isinstance(node, _Norm) or node.has_bias or (function == "mul" and node.has_weight):
        return None
    own = range(node.axis, array.ndim) if isinstance(node, nodes.LayerNorm) else range(1, 2)
    if array.shape != tuple(size if axis in own else 1 for axis, size in enumerate(x.shape)):
        return None
    if function == "add" and getattr(node, "rms", False):
        return None
    parameter = g.weight(array.reshape([x.shape[axis] for axis in own]), like=given)
    flag = {"has_weight" if function == "mul" else "has_bias": True}
    result = g._append(replace(node, operands=(*node.operands, parameter.source), **flag))
    return g.transpose(result, turn.axes) if isinstance(turn, nodes.Transpose) else result


def _pairs(g: Draft, value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a sum or product, in both orders."""
    if g.function(value) == function:
        a, b = g.operands(value)
        yield from ((a, b), (b, a))


def _deviation(g: Draft, value: Value, root: str) -> tuple[Value, Shape, float] | None:
    """x, the axes and eps, if the value is that root of `mean(x * x) + eps`."""
    if g.function(value) == root:
        for mean, other in _pairs(g, g.operands(value)[0], "add"):
            node, eps = g.node(mean), g.number(other)
            if isinstance(node, nodes.Reduce) and node.function == "mean" and eps is not None:
                for a, b in _pairs(g, g.operands(mean)[0], "mul"):
                    if a is b:
                        return a, node.axes, eps
    return None


def _centred(g: Draft, value: Value, axes: Shape) -> Value | None:
    """x, if the value is `x - mean(x)`."""
    if g.function(value) == "sub":
        x, mean = g.operands(value)
        if g.node(mean) == nodes.Reduce((x.source,), "mean", axes):
            return x
    return None


def _unwidened(g: Draft, value: Value) -> Value:
    if g.function(value) == "cast" and (x := g.operands(value)[0]).dtype in FLOAT_DTYPES:
        return x if x.tensor.item_bytes < value.tensor.item_bytes else value
    return value


RULES: tuple[Rule, ...] = (
    simpler,
    rejoined,
    rotary,
    activation,
    quick_gelu,
    norm,
    keras_norm,
    group_norm,
    affine,
    attention,
)
