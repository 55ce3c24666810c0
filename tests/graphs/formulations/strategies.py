"""Small random problems."""

from hypothesis import strategies as st
from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, OPERAND_DTYPES
from tuner.graphs.problem import Conv, Problem, Step
from tuner.graphs.tensor import Tensor, channels_first, channels_last, packed, packed_strides

CHANNELS = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16])
EPILOGUES = [(), (), ("bias",), ("bias", "add", "relu"), ("scale", "mul", "relu"), ("add", "scale")]


@st.composite
def tensors(draw, shape, usual_order, dtype):
    """Mostly packed in the usual order; sometimes in another, and sometimes with gaps."""
    if draw(st.integers(0, 5)):
        return packed(shape, dtype, usual_order)
    roomy = [size + draw(st.integers(0, 1)) for size in shape]
    return Tensor(tuple(shape), packed_strides(roomy, draw(st.permutations(usual_order))), dtype)


@st.composite
def epilogues(draw, out, order):
    steps = []
    for kind in draw(st.sampled_from(EPILOGUES)):
        if kind == "bias":
            steps.append(
                Step("add", packed([n if a == order[-1] else 1 for a, n in enumerate(out.shape)], out.dtype))
            )
        elif kind in ("add", "mul"):
            shape = [size if kind == "add" or draw(st.booleans()) else 1 for size in out.shape]
            steps.append(Step(kind, draw(tensors(shape, order, out.dtype))))
        else:
            steps.append(Step(kind, value=2 if kind == "scale" else None))
    return tuple(steps)


@st.composite
def convolutions(draw, dtype="float16", only_forward=False):
    axes = draw(st.sampled_from([1, 2, 2, 2, 3]))
    groups = draw(st.sampled_from([1, 1, 1, 1, 2, 8]))
    c, k = (1, 1) if groups == 8 else (draw(CHANNELS), draw(CHANNELS))
    pointwise, unpadded, dense = (draw(st.integers(0, 3)) == 0 for _ in range(3))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    taps, dilation = each(1, 1 if pointwise else 4), each(1, 1 if draw(st.integers(0, 3)) else 2)
    before = each(0, 0 if unpadded else 3)
    after = before if unpadded or draw(st.booleans()) else each(0, 3)
    conv = Conv(before, after, each(1, 1 if dense else 3), dilation, groups)
    least = (
        max(1, (t - 1) * d + 1 - b - a) for t, d, b, a in zip(taps, dilation, before, after, strict=True)
    )
    x = (draw(st.integers(1, 3)), c * groups, *(size + draw(st.integers(0, 6)) for size in least))
    w = (k * groups, c, *taps)
    order = draw(st.sampled_from([channels_last, channels_last, channels_first]))(axes + 2)
    x, w, y = (draw(tensors(shape, order, dtype)) for shape in (x, w, conv.output_shape(x, w)))
    directions = [("conv_fprop", x, w, y), ("conv_dgrad", y, w, x), ("conv_wgrad", x, y, w)]
    op, a, b, out = draw(st.sampled_from(directions[:1] if only_forward else directions))
    return Problem(op, a, b, out, conv, draw(epilogues(out, order)), draw(st.sampled_from([(), (1,)])))


@st.composite
def matmuls(draw, dtype="float16"):
    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    m, n = (draw(st.sampled_from([1, 3, 8, 17, 32, 131])) for _ in range(2))
    k = draw(st.sampled_from([1, 3, 8, 17, 32, 1024, 1100]))
    left, right = ([size if draw(st.booleans()) else 1 for size in batch] for _ in range(2))
    order = channels_first(len(batch) + 2)
    orders = st.sampled_from([order, (*order[:-2], order[-1], order[-2])])
    a, b = (draw(tensors(shape, draw(orders), dtype)) for shape in ((*left, m, k), (*right, k, n)))
    out = draw(tensors((*map(max, left, right), m, n), order, dtype))
    return Problem("matmul", a, b, out, None, draw(epilogues(out, order)), draw(st.sampled_from([(), (1,)])))


MIXED_EPILOGUES = [
    (),
    ("scale",),
    ("mul:channel", "add:channel", "relu"),
    ("mul:any", "mul:channel", "add_scaled:all", "relu", "mul:one"),
    ("add:channel", "scale", "clamp", "round", "mul:one", "add:all"),
]


@st.composite
def mixed_problems(draw):
    """Operands of any dtype, mostly of 8 bits, with a result and an epilogue of others."""
    eight = [name for name, row in OPERAND_DTYPES.items() if row.is_8_bit]
    a = draw(st.sampled_from(["int8", "int8", *eight, *OPERAND_DTYPES]))
    b = draw(st.sampled_from(eight[1:])) if DTYPES[a].is_float8 else a
    plain = draw(convolutions(only_forward=a in eight) | matmuls())
    order, steps = plain.layout, []
    for word in draw(st.sampled_from(MIXED_EPILOGUES)):
        kind, _, axes = word.partition(":")
        if axes:
            channels = 1 if plain.conv else order[-1]
            kept = {"one": (), "channel": (channels,), "all": order}.get(
                axes, (draw(st.sampled_from(order)),)
            )
            shape = [size if axis in kept else 1 for axis, size in enumerate(plain.out.shape)]
            dtypes = ["float32", *FLOAT_DTYPES] if kind == "mul" else ["float32", "int32", *OPERAND_DTYPES]
            operand = draw(tensors(shape, order, draw(st.sampled_from(dtypes))))
            steps.append(Step(kind, operand, 0.5 if kind == "add_scaled" else None))
        elif kind != "round" or a == "int8":
            bounds = (-128, 127) if kind == "clamp" else None
            steps.append(Step(kind, value=0.125 if kind == "scale" else None, bounds=bounds))
    out = draw(st.sampled_from([*["int32"] * 3 * (a == "int8" and not steps), *eight, *OPERAND_DTYPES]))
    a, b, out = (
        replace(t, dtype=name) for t, name in zip(plain.tensors[:2] + plain.outputs, (a, b, out), strict=True)
    )
    return replace(plain, a=a, b=b, out=out, epilogue=tuple(steps))
