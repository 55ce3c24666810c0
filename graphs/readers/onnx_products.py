"""The problem of one ONNX Conv, ConvTranspose, Gemm or MatMul node, from its operands' shapes."""

from math import prod
from typing import Any

from msgspec.structs import replace

from tuner.graphs.arguments import choice, integer, integers
from tuner.graphs.errors import InputError
from tuner.graphs.operations import same_padding, with_epilogue
from tuner.graphs.problem import Conv, Problem, Step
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

    def listed(name: str, default: int, length: int = axes) -> Shape:
        values = integers(name, attributes.get(name, [default] * length), least=default)
        if len(values) != length:
            raise InputError(f"{name} must have {length} entries, not {len(values)}")
        return values

    groups, taps = integer("group", attributes.get("group", 1), least=1), w[2:]
    channels, out_channels = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    if channels != x[1] or attributes.get("kernel_shape", list(taps)) != list(taps):
        raise InputError(f"the weight {w} does not fit the input {x}, group={groups} and kernel_shape")
    stride, dilation, pads = listed("strides", 1), listed("dilations", 1), listed("pads", 0, 2 * axes)
    mode = choice(
        "auto_pad", attributes.get("auto_pad") or "notset", ("notset", "valid", "same_upper", "same_lower")
    )
    extra = listed("output_padding", 0) if transposed else None
    totals = [0] * axes if mode == "valid" else None
    if extra is not None and (mode.startswith("same") or "output_shape" in attributes):
        wanted = [size * step for size, step in zip(x[2:], stride, strict=True)]
        if "output_shape" in attributes:
            wanted = list(integers("output_shape", attributes["output_shape"], least=1)[-axes:])
        totals, extra = _transposed_padding(x[2:], taps, stride, dilation, extra, wanted)
    elif mode.startswith("same"):
        totals = list(map(same_padding, x[2:], taps, stride, dilation))
    if totals is not None:
        less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        pads = less + more if mode == "same_upper" else more + less
    geometry = Conv(pads[:axes], pads[axes:], stride, dilation, groups)
    problem = shapes.convolution(x, out_channels, taps, geometry, dtype, (layout, layout, layout), extra)
    return with_epilogue(problem, packed(bias[0], dtype)) if bias else problem


def _transposed_padding(
    sizes: Shape, taps: Shape, stride: Shape, dilation: Shape, extra: Shape, wanted: list[int]
) -> tuple[list[int], Shape]:
    """The total padding and the output padding that give the `wanted` output."""
    if len(wanted) != len(sizes):
        raise InputError(f"output_shape must have {len(sizes)} entries, not {len(wanted)}")
    axes = zip(sizes, taps, stride, dilation, extra, wanted, strict=True)
    totals = [(size - 1) * s + (t - 1) * d + 1 + more - out for size, t, s, d, more, out in axes]
    grown = (more - min(total, 0) for more, total in zip(extra, totals, strict=True))
    return [max(total, 0) for total in totals], tuple(grown)


def gemm_rows(a: Shape, k: int) -> Shape:
    """The axes that make A's rows. Some exporters leave a batch in A, and old ones an image unflattened."""
    return a[:1] if a[-1] != k == prod(a[1:]) else a[:-1]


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
