"""What a convolution can do itself, in place of the operation before it."""

from functools import partial, reduce
from operator import add

import numpy as np
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.functions import kind_of
from tuner.graphs.model.flow import Flow, operands_of
from tuner.graphs.problem import Conv
from tuner.graphs.tensor import Shape

_MOST_FACTOR = 4


def absorbing(flow: Flow, node: nodes.ConvFprop) -> nodes.Product:
    """The same result, from the image before its zero padding and its nearest upsampling."""
    (x, w), conv = operands_of(node), node.conv
    if (unpadded := _unpadded(flow, x)) is not None:
        x, pad = unpadded
        before, after = map(add, conv.pre_padding, pad.before[2:]), map(add, conv.post_padding, pad.after[2:])
        conv = replace(conv, pre_padding=tuple(before), post_padding=tuple(after))
        node = replace(node, operands=(x, w), conv=conv)
    factors, taps = _upsampling(flow, x), flow.shape(w)[2:]
    margins = [
        tuple(size - 1 - amount for size, amount in zip(taps, padding, strict=True))
        for padding in (conv.pre_padding, conv.post_padding)
    ]
    plain = {*conv.stride, *conv.dilation, conv.groups} == {1} and min(margins[0] + margins[1]) >= 0
    floats = kind_of(flow.dtype(w)) == "float" and flow.function(w) != "dequantize"
    if not (factors and plain and floats and flow.constant[w] and max(taps) > 1):
        return node
    # Neighbouring taps meet the same element, so their sums are the filter of a transposed convolution on
    # the small image. For 3x3 taps after doubling, that is 4 products for each 9.
    shape = node.infer([flow.tensors[x], flow.tensors[w]]).shape
    operands = flow.operands(x)[0], _summed_taps(flow, w, factors)
    return nodes.ConvDgrad(
        operands, Conv(margins[0], margins[1], factors, conv.dilation), shape, node.out_dtype
    )


def _unpadded(flow: Flow, x: int) -> tuple[int, nodes.Pad] | None:
    """Zeros stay zeros when they are quantised and dequantised, so the padding may lie before that."""
    node = flow.nodes[x]
    if isinstance(node, nodes.Pad):
        zeros = node.mode == "constant" and node.fill == 0 and not any(node.before[:2] + node.after[:2])
        return (flow.operands(x)[0], node) if zeros else None
    if flow.function(x) in ("quantize", "dequantize"):
        inner, scale = flow.operands(x)
        if flow.is_positive(scale) and flow.function(inner) != "dequantize":
            found = _unpadded(flow, inner)
            return found and (flow.add(replace(node, operands=(found[0], scale))), found[1])
    return None


def _upsampling(flow: Flow, x: int) -> Shape | None:
    """How often it repeats each element along each spatial axis, if that is all that it does."""
    node = flow.nodes[x]
    if not isinstance(node, nodes.Resize) or node.mode != "nearest":
        return None
    small = flow.shape(flow.operands(x)[0])
    factors = [1] * len(small)
    for axis, (indices, _) in zip(node.axes, node.taps(small), strict=True):
        factors[axis] = repeats(indices, small[axis])
    fit = factors[:2] == [1, 1] and min(factors) > 0 and 1 < max(factors) <= _MOST_FACTOR
    return tuple(factors[2:]) if fit else None


def repeats(indices: np.ndarray, size: int) -> int:
    """How many times in a row a resize's indices name each of `size` elements; 0 if they do otherwise."""
    factor = len(indices) // size
    return factor if np.array_equal(indices, np.repeat(np.arange(size), factor)[:, None]) else 0


def _summed_taps(flow: Flow, w: int, factors: Shape) -> int:
    shape, dtype = flow.shape(w), flow.dtype(w)
    starts, steps = (0, 0, *(size - 1 for size in shape[2:])), (1, 1, *[-1] * len(factors))
    w = flow.add(nodes.Slice((w,), starts, steps, shape))
    for axis, factor in enumerate(factors, 2):
        amounts = [tuple(n * (each == axis) for each in range(len(shape))) for n in range(factor)]
        shifted = [flow.add(nodes.Pad((w,), *pair)) for pair in zip(amounts, amounts[::-1], strict=True)]
        w = reduce(partial(flow.apply, "add"), shifted)
    return flow.fitted(flow.transpose(w, (1, 0, *range(2, len(shape)))), dtype)
