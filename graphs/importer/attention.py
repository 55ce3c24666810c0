"""Attention that was written out: a product, scales and masks, a softmax and another product."""

from contextlib import suppress
from functools import reduce
from math import isfinite, prod

import numpy as np

from tuner.graphs import nodes
from tuner.graphs.core import Value
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Draft
from tuner.graphs.model.views import reshaped_operand
from tuner.graphs.tensor import Shape

# Scores that are replaced by this or less get no weight, unless all of their row are.
_MASKING = -1e4
# Adding this leaves nothing of a score, as replacing it does.
_ABSORBING = -1e30
# A larger factor could take the queries beyond float16 where the scores stay within it. Swin V2's reach 100.
_MAX_TEMPERATURE = 128
_MAX_STEPS = 10


def attention(g: Draft, value: Value) -> Value | None:
    if g.function(value) != "matmul" or value.dtype not in FLOAT_DTYPES or len(value.shape) < 3:
        return None
    weights, v = g.operands(value)
    rows = weights.shape[-2:]
    softmax = _unguarded(g, _bare(g, weights))
    scores = g.operands(softmax)
    if not scores or g.node(softmax) != nodes.Softmax((scores[0].source,), len(softmax.shape) - 1):
        return None
    found = _scores(g, scores[0], 1.0, _MAX_STEPS)
    if found is None:
        return None
    product, scale, masks = found
    (q, q_scale), (turned, k_scale) = (_unscaled(g, each) for each in g.operands(product))
    k, more = _unscaled(g, _swapped(g, turned))
    leading = {each.shape[:-2] for each in (q, k, product)}, {each.shape[:-2] for each in (v, weights)}
    if max(map(len, leading)) > 1 or {product.shape[-2:], softmax.shape[-2:]} != {rows}:
        return None
    if any(g.function(each) == "dequantize" for each in (q, turned, v)):
        return None  # the file asks for products in 8 bits
    # Some models fold heads or windows into the batch for the products, and unfold them for a mask.
    shape = max((shape for _, shape in masks), key=len, default=product.shape)
    is_full = any(each.shape == own and not _is_constant(g, each) for each, own in masks)
    if is_full and any(own != shape for _, own in masks):
        return None  # summing such masks in float32 moves more bytes than the scores do
    mask = reduce(g.add, (_reshaped(g, *each, shape) for each in masks)) if masks else None
    if len(shape) > 4:
        mask, shape = _in_four_axes(g, mask, shape)
    q, k, v = (g.reshape(g.cast(each, v.dtype), (*shape[:-2], *each.shape[-2:])) for each in (q, k, v))
    causal = mask is not None and _is_causal(g.array_of(mask), rows)
    result = g.attention(q, k, v, None if causal else mask, causal, scale * q_scale * k_scale * more)
    return g.reshape(result, value.shape)


def _in_four_axes(g: Draft, mask: Value | None, shape: Shape) -> tuple[Value | None, Shape]:
    """Windows join the batch, or the heads if the mask would else be repeated for each item."""
    merged = (prod(shape[:-3]), *shape[-3:])
    with suppress(InputError):
        return mask and _reshaped(g, mask, shape, merged), merged
    assert mask
    merged = (shape[0], prod(shape[1:-2]), *shape[-2:])
    own = (1,) * (len(shape) - len(mask.shape)) + mask.shape
    return _reshaped(g, g.expand(mask, (own[0], *shape[1:-2], *own[-2:])), shape, merged), merged


def _reshaped(g: Draft, mask: Value, old: Shape, new: Shape) -> Value:
    """What broadcasts to scores of a new shape as `mask` does to those of the old."""
    shape = reshaped_operand(mask.shape, old, new)
    if shape is None:
        raise InputError(f"the mask {mask.shape} of scores {old} does not broadcast once they are {new}")
    return mask if old == new else g.reshape(mask, shape)


def _scores(
    g: Draft, value: Value, scale: float, steps: int
) -> tuple[Value, float, list[tuple[Value, Shape]]] | None:
    """The product, its factor, and each mask that is added with the shape that it is added to."""
    value, factor = _unscaled(g, _bare(g, value))
    value, scale = _bare(g, value), scale * factor
    function, operands = g.function(value), g.operands(value)
    if function == "matmul":
        return value, scale, []
    if function == "mul" and g.function(operands[0]) == "matmul":
        (q, turned), factors = g.operands(operands[0]), g.array_of(operands[1])
        if factors is not None and factors.shape[-1:] == (1,) and (abs(factors) <= _MAX_TEMPERATURE).all():
            return g.matmul(g.mul(q, operands[1]), turned), scale, []  # a temperature for each head
    if not steps or function not in ("add", "where") or scale <= 0:
        return None
    for scores, other in (operands[-2:], operands[:-3:-1]):
        found = _scores(g, scores, scale, steps - 1) if scores.shape == value.shape else None
        if found is None:
            continue
        mask = _unexpanded(g, other)
        if function == "where":
            fill = g.number(mask)
            if fill is None or fill > _MASKING:
                return None
            ends = (0.0, min(fill, _ABSORBING))
            condition = _unexpanded(g, operands[0])
            ends = ends if scores is operands[1] else ends[::-1]
            known = g.array_of(condition)
            if known is None:
                mask = g.where(condition, *ends)
            else:
                mask = g.value(np.where(known, ends[0], ends[1]).astype(np.float32))
        if found[2] or scale != 1:  # the sum of two masks must not overflow
            mask = g.scale(g.cast(mask, "float32"), scale)
        return *found[:2], [(mask, value.shape), *found[2]]
    return None


def _bare(g: Draft, value: Value) -> Value:
    """Less casts between floats, reshapes of the leading axes, and a floor that only keeps -inf away."""
    while operands := g.operands(value):
        function, x = g.function(value), operands[0]
        floor = g.number(operands[-1]) if function == "maximum" else None
        is_floor = floor is not None and floor <= -DTYPES[value.dtype].largest
        keeps_rows = x.dtype in FLOAT_DTYPES and x.shape[-2:] == value.shape[-2:]
        if not keeps_rows or not (is_floor or function in ("cast", "reshape")):
            break
        value = x
    return value


def _unguarded(g: Draft, value: Value) -> Value:
    """Less `where(isnan(x), 0, x)`, as attention gives 0 for a row that is all masked."""
    if g.function(value) == "where":
        condition, zero, x = g.operands(value)
        if g.function(condition) == "isnan" and g.operands(condition) == [x] and g.number(zero) == 0:
            return _bare(g, x)
    return value


def _unscaled(g: Draft, value: Value) -> tuple[Value, float]:
    factor = 1.0
    while operands := g.operands(value):
        node, divisor = g.node(value), g.number(operands[-1])
        if isinstance(node, nodes.Unary) and node.function == "scale" and node.value:
            factor *= node.value
        elif (
            g.function(value) == "div" and divisor and isfinite(divisor) and operands[0].shape == value.shape
        ):
            factor /= divisor
        else:
            break
        value = operands[0]
    return value, factor


def _swapped(g: Draft, value: Value) -> Value:
    """With its last two axes exchanged. PyTorch folds the leading axes around that."""
    if g.function(value) == "reshape" and (x := g.operands(value)[0]).shape[-2:] == value.shape[-2:]:
        return g.reshape(_swapped(g, x), (*value.shape[:-2], *value.shape[:-3:-1]))
    rank = len(value.shape)
    return g.transpose(value, (*range(rank - 2), rank - 1, rank - 2))


def _is_constant(g: Draft, mask: Value) -> bool:
    while g.function(mask) in ("cast", "scale"):
        (mask,) = g.operands(mask)
    return g.array_of(mask) is not None


def _unexpanded(g: Draft, value: Value) -> Value:
    return g.operands(value)[0] if g.function(value) == "expand" else value


def _is_causal(mask: np.ndarray | None, rows: tuple[int, ...]) -> bool:
    if mask is None or mask.shape[-2:] != rows:
        return False
    seen, values = np.tri(rows[0], rows[1], dtype=bool), mask.astype(np.float64)
    return bool(np.where(seen, values == 0, values <= _MASKING).all())
