"""Gathers of each kind that formulations use, and how to check a run of one."""

from itertools import product

import numpy as np
from msgspec.structs import replace

from tests.interpreter import run_gather, view
from tests.problems import step_named
from tuner.graphs.problem import ACTIVATIONS, Step
from tuner.graphs.stages import Axis, Coordinate, Gather, Ref
from tuner.graphs.tensor import Tensor, packed
from tuner.knob_spaces.engines import EngineConfig

NHWC = (0, 2, 3, 1)
HALF = "float16"


def at(*terms, offset=0):
    """A coordinate from variables, each a number or a (number, factor)."""
    return Coordinate(tuple(term if isinstance(term, tuple) else (term, 1) for term in terms), offset)


def gather(source, target, axes, coordinates, sums=(), epilogue=()):
    refs = tuple(Ref(n) for n in range(2 + sum(step.operand is not None for step in epilogue)))
    axes = tuple(axis if isinstance(axis, Axis) else Axis((axis,)) for axis in axes)
    return Gather(source, target, axes, tuple(coordinates), refs, sums, tuple(epilogue))


def copy(source, target, epilogue=()):
    """Also pads and crops, where the shapes differ."""
    return gather(source, target, target.shape, map(at, range(source.rank)), (), epilogue)


def resize(rows, columns, new_columns, dtype=HALF):
    return copy(packed((rows, columns), dtype), packed((rows, new_columns), dtype))


def relayout(shape, before, after, dtype=HALF, epilogue=()):
    return copy(packed(shape, dtype, before), packed(shape, dtype, after), epilogue)


def bias_residual(shape, order, activation, dtype=HALF):
    bias = packed((1, shape[1], 1, 1), dtype)
    return (Step("add", bias), Step("add", packed(shape, dtype, order)), Step(activation))


def in_place(shape, order, activation, dtype=HALF):
    stage = relayout(shape, order, order, dtype, bias_residual(shape, order, activation, dtype))
    return replace(stage, refs=(Ref(0), Ref(1), Ref(2), Ref(0)))


def patches(n, h, w, c, r, s, stride, pad):
    p, q = (h + 2 * pad - r) // stride + 1, (w + 2 * pad - s) // stride + 1
    target = packed((n, p, q, -(-r * s * c // 8) * 8), HALF)
    where = (at(0), at((1, stride), 3, offset=-pad), at((2, stride), 4, offset=-pad), at(5))
    return gather(packed((n, h, w, c), HALF), target, (n, p, q, Axis((r, s, c))), where)


def depth_to_space(n, h, w, c, block, pad):
    p, q = -(-(h + pad) // block), -(-(w + pad) // block)
    axes = (n, Axis((p, block), pad), Axis((q, block), pad), c)
    source = packed((n, p, q, block, block, c), HALF)
    return gather(source, packed((n, h, w, c), HALF), axes, map(at, (0, 1, 3, 2, 4, 5)))


def col2im(n, h, w, c, r, stride, pad):
    p, q = (h + 2 * pad - r) // stride + 1, (w + 2 * pad - r) // stride + 1
    row = -(-r * r * c // 8) * 8
    source = Tensor((n, p, q, r, r, c), (p * q * row, q * row, row, r * c, c, 1), HALF)
    axes = (n, *(Axis((-(-(size + pad) // stride), stride), pad) for size in (h, w)), c)
    where = (at(0), at(1, (6, -1)), at(3, (7, -1)), at(2, (6, stride)), at(4, (7, stride)), at(5))
    return gather(source, packed((n, h, w, c), HALF), axes, where, (-(-r // stride),) * 2)


def partials(parts, elements, dtype=HALF):
    source = packed((parts, elements), "float32")
    return gather(source, packed((elements,), dtype), (elements,), (at(1), at(0)), (parts,))


def flipped_filter(k, c, r):
    where = (at(1), at(0), at((2, -1), offset=r - 1), at((3, -1), offset=r - 1))
    return gather(packed((k, c, r, r), HALF, NHWC), packed((c, k, r, r), HALF, NHWC), (c, k, r, r), where)


def activation(kind):
    steps = (Step("scale", value=3), step_named(kind))
    return relayout((203,), None, None, "float32", steps)


CASES = {
    "epilogue_nhwc": in_place((2, 24, 5, 7), NHWC, "relu"),
    "epilogue_odd_nchw": in_place((3, 5, 7, 7), None, "gelu", "bfloat16"),
    "to_nhwc": relayout((2, 72, 10, 12), None, NHWC),
    "to_odd_nchw": relayout((2, 40, 7, 7), NHWC, None, HALF, bias_residual((2, 40, 7, 7), None, "silu")),
    "transpose_float32": relayout((67, 132), (1, 0), None, "float32"),
    "to_padded_nhwc": copy(packed((2, 3, 9, 8), HALF), packed((2, 8, 9, 8), HALF, NHWC)),
    "pad_3_to_4": resize(301, 3, 4),
    "pad_255": resize(9, 255, 256, "bfloat16"),
    "crop_255": resize(9, 256, 255),
    "crop_to_3": resize(304, 8, 3),
    "gaps": copy(packed((5, 3, 12), "float32"), Tensor((5, 3, 12), (64, 16, 1), HALF)),
    "misaligned": replace(resize(7, 16, 16), refs=(Ref(0, 2), Ref(1, 4))),
    "patches_16x16": patches(1, 32, 48, 3, 16, 16, 16, 0),
    "patches_7x7": patches(2, 17, 19, 3, 7, 7, 2, 3),
    "patches_5x20": patches(1, 13, 38, 1, 5, 20, 2, 0),
    "patches_3x3": patches(6, 13, 11, 3, 3, 3, 1, 1),
    "space_to_depth": patches(2, 10, 14, 3, 2, 2, 2, 2),
    "depth_to_space": depth_to_space(2, 9, 11, 3, 2, 1),
    "col2im": col2im(2, 13, 15, 3, 7, 2, 3),
    "shift_and_add": col2im(2, 9, 11, 1, 3, 1, 1),
    "two_partials": partials(2, 1003, "bfloat16"),
    "many_partials": partials(250, 108),
    "flipped_filter": flipped_filter(10, 6, 3),
    "one_element": resize(1, 1, 1),
}
ACTIVATION_CASES = {kind: activation(kind) for kind in ACTIVATIONS}
ACTIVATION_CASES["at_most"] = relayout((203,), None, None, "float32", [Step("clamp", bounds=(None, 0.5))])


def configs_of(space):
    return [
        EngineConfig.of(
            engine.id, {knob.name: value for knob, value in zip(engine.knobs, values, strict=True)}
        )
        for engine in space.engines
        for values in product(*(knob.values for knob in engine.knobs))
    ]


def tensors_of(stage):
    return (stage.source, *(step.operand for step in stage.epilogue if step.operand), stage.target)


def moves_bits(stage):
    return stage.source.dtype == stage.target.dtype and not stage.sums and not stage.epilogue


def random_buffers(stage):
    """Buffers with no room to spare. A plain copy gets any bits, signalling NaNs among them."""
    rng = np.random.default_rng(0)
    sizes = [0] * (max(ref.buffer for ref in stage.refs) + 1)
    for ref, tensor in zip(stage.refs, tensors_of(stage), strict=True):
        sizes[ref.buffer] = max(sizes[ref.buffer], ref.offset_bytes + tensor.span_bytes)
    buffers = [rng.integers(0, 256, size, np.uint8) for size in sizes]
    if not moves_bits(stage):
        for ref, tensor in zip(stage.refs[:-1], tensors_of(stage), strict=False):
            view(buffers, ref, tensor)[...] = rng.standard_normal(tensor.shape, np.float32)
    return buffers


def assert_gathered(stage, before, after):
    """The target is as the interpreter has it, to rounding, and no other byte has changed."""
    expected, after = [buffer.copy() for buffer in before], [buffer.copy() for buffer in after]
    run_gather(stage, expected)
    if not moves_bits(stage):
        got, wanted = (view(buffers, stage.refs[-1], stage.target) for buffers in (after, expected))
        last_place = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5}[stage.target.dtype]
        slack = 2e-6 * np.prod(stage.sums) * (1 + len(stage.epilogue))
        np.testing.assert_allclose(got.astype(np.float64), wanted.astype(np.float64), last_place, slack)
        got[...] = wanted[...] = 0
    for got, wanted in zip(after, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
