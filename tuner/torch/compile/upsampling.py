"""Folding nearest upsampling into the convolution that reads it.

Neighbouring taps then meet the same element, so their sums are the filter of a transposed convolution on the
small image. For 3x3 taps after doubling, that is 4 products for each 9.
"""

import operator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from tuner.errors import InputError
from tuner.torch.compile.layouts import converted, order_of
from tuner.torch.compile.nodes import (
    arguments,
    fixed_float,
    hints,
    name_of,
    same_shape,
    standing_for,
    stays_same,
    supersede,
    value_of,
)
from tuner.torch.compile.products import Product, fixed_kernel, is_conv, read_product
from tuner.torch.ops import DTYPES

FOLDED = "cudnn_tuner_folded_upsampling"  # in the `meta` of the transposed convolution
# PyTorch finds an element's source in floating point, which for some larger factors picks a neighbour.
_MOST_FACTOR = 4


def upsampled_convolution(node: Node) -> Product | None:
    with suppress(InputError):
        if is_conv(node) and name_of((product := read_product(node)).x) == "interpolate":
            return product
    return None


def foldable_factors(node: Node, product: Product) -> list[int]:
    """For each spatial axis. Raises InputError with the reason why the upsampling must stay."""
    geometry, upsampling, w = product.geometry, product.x, value_of(product.w)
    given = arguments(upsampling, "input size scale_factor mode", mode="nearest")
    small, large = value_of(given["input"]), value_of(upsampling)
    if small is None or given["mode"] not in ("nearest", "nearest-exact"):
        raise InputError("its mode is not nearest")
    factors = [m // max(1, n) for m, n in zip(hints(large.shape[2:]), hints(small.shape[2:]), strict=True)]
    asked: Any = given["scale_factor"] or factors
    asked = asked if isinstance(asked, list | tuple) else [asked] * len(factors)
    if (
        not 1 < max(factors) <= _MOST_FACTOR
        or list(map(fixed_float, asked)) != factors
        or not same_shape(large.shape[2:], list(map(operator.mul, small.shape[2:], factors)))
    ):
        raise InputError(f"its factors are not fixed whole numbers up to {_MOST_FACTOR}")
    if (
        geometry.transposed
        or large.dim() != w.dim()
        or set(geometry.stride + geometry.dilation) != {1}
        or len(geometry.padding) != len(factors)
        or any(map(operator.ge, geometry.padding, fixed_kernel(w)))
    ):
        raise InputError("the convolution after it is strided, dilated, transposed or padded unusually")
    if w.dtype not in DTYPES:
        raise InputError(f"the convolution after it has weights of {w.dtype}")
    if len(upsampling.users) > 1 or not stays_same([given["input"], upsampling], upsampling, node):
        raise InputError("its result has another use, or its input changes")
    return factors


def fold_upsampling(node: Node) -> None:
    """Any other node is left as it is."""
    if (product := upsampled_convolution(node)) is None:
        return
    try:
        factors = foldable_factors(node, product)
    except InputError:
        return
    geometry, axes = product.geometry, len(factors)
    kernel = fixed_kernel(value_of(product.w))
    with standing_for(node) as add:
        # The sums are in float32. Each is rounded once, as a weight is when a norm is folded into it.
        w = add("flip", add("float", product.w), list(range(2, 2 + axes)))
        for axis, factor in enumerate(factors):
            inner = [0, 0] * (axes - 1 - axis)
            shifted = [add(functional.pad, w, [*inner, n, factor - 1 - n]) for n in range(factor)]
            w = reduce(partial(add, operator.add), shifted)
        w = add("flatten", add("transpose", add("unflatten", w, 0, (geometry.groups, -1)), 1, 2), 0, 1)
        w = add("to", w, value_of(node).dtype)
        padding = [taps - 1 - amount for taps, amount in zip(kernel, geometry.padding, strict=True)]
        x = arguments(product.x, "input")["input"]
        transposed = getattr(torch, f"conv_transpose{axes}d")
        y = add(transposed, x, w, product.bias, factors, padding, 0, geometry.groups)
        y.meta[FOLDED] = True
        y = converted(node.graph, y, order_of(value_of(node)))
    supersede(node, y)
