"""The problem of one ONNX Conv, ConvTranspose, Gemm or MatMul node, from its operands' shapes."""

from math import prod
from typing import Any

from msgspec.structs import replace

from tuner.graphs.errors import InputError
from tuner.graphs.importer.operators.layers import gemm_rows, geometry
from tuner.graphs.operations import with_epilogue
from tuner.graphs.problem import Problem, Step
from tuner.graphs.readers import shapes
from tuner.graphs.tensor import Shape, packed

Attributes = dict[str, Any]


def number(attributes: Attributes, name: str, default: float) -> float:
    value = attributes.get(name, default)
    if not isinstance(value, int | float):
        raise InputError(f"{name} must be a number")
    # It is stored in 32 bits, where 0.1 is not quite the 0.1 that was meant.
    return float(f"{value:.7g}")


def conv(operands: list[Shape], attributes: Attributes, dtype: str, layout: str, transposed: bool) -> Problem:
    x, w, *bias = operands
    axes = len(x) - 2
    if not 1 <= axes <= 3 or len(w) != len(x):
        raise InputError(f"the input {x} and the weight {w} must both have 3, 4 or 5 axes")

    taps = w[2:]
    window, extra = geometry(x, taps, attributes, transposed)
    groups = window.groups
    channels, out_channels = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    if channels != x[1] or attributes.get("kernel_shape", list(taps)) != list(taps):
        raise InputError(f"the weight {w} does not fit the input {x}, group={groups} and kernel_shape")
    problem = shapes.convolution(
        x, out_channels, taps, window, dtype, (layout, layout, layout), extra if transposed else None
    )
    return with_epilogue(problem, packed(bias[0], dtype)) if bias else problem


def gemm(operands: list[Shape], attributes: Attributes, dtype: str) -> Problem:
    a, b, *c = operands
    trans_a, trans_b = bool(attributes.get("transA")), bool(attributes.get("transB"))
    if len(a) > 2 == len(b) and not trans_a:
        rows = prod(gemm_rows(a, b[trans_b]))
        a, c = (rows, prod(a) // rows), [(prod(each[:-1]), *each[-1:]) for each in c]
    if len(a) != 2 or len(b) != 2:
        raise InputError(f"A {a} and B {b} must both have 2 axes")
    problem = shapes.product(a[::-1] if trans_a else a, b[::-1] if trans_b else b, dtype, (trans_a, trans_b))
    if (alpha := number(attributes, "alpha", 1)) != 1:
        problem = replace(problem, epilogue=(Step("scale", value=alpha),))
    # Any other beta can be multiplied into C beforehand, so it makes the same problem as 1.
    has_addend = c and number(attributes, "beta", 1) != 0
    return with_epilogue(problem, residual=packed(c[0], dtype)) if has_addend else problem


def matmul(operands: list[Shape], dtype: str) -> Problem:
    a, b = operands[:2]
    if not a or not b:
        raise InputError("a MatMul's operands need at least one axis")
    a, b = a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
    if prod(b[:-2]) == 1:
        # Frameworks run a batch that shares one matrix as a single tall product.
        return shapes.product((prod(a[:-1]), a[-1]), b[-2:], dtype)
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if a[:-2] == b[:-2]:
        a, b = (prod(a[:-2]), *a[-2:]), (prod(b[:-2]), *b[-2:])
    return shapes.without_unit_batch(shapes.product(a, b, dtype))
