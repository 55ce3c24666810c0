"""Problems with scales and 8-bit tensors, data that uses their range, and how near a result must be."""

import numpy as np
from msgspec.structs import replace

from tests.interpreter import view
from tests.oracle import evaluate
from tests.problems import problem
from tuner.graphs.dtypes import DTYPES, rounded
from tuner.graphs.problem import Step
from tuner.graphs.stages import Ref
from tuner.graphs.tensor import packed

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def scaled(words, dtypes, *steps):
    """`dtypes` are those of a, b and the result. A step with an operand is like "mul:row:float32"."""
    plain, made = problem(words), []
    out, channels = plain.out, 1 if plain.conv else plain.out.rank - 1
    kept = {"one": (), "row": (out.rank - 2,), "channel": (channels,), "all": range(out.rank)}
    for step in steps:
        if isinstance(step, str) and ":" in step:
            kind, axes, dtype = step.split(":")
            shape = [size if axis in kept[axes] else 1 for axis, size in enumerate(out.shape)]
            step = Step(kind, packed(shape, dtype, out.order), 0.375 if kind == "add_scaled" else None)
        made.append(Step(step) if isinstance(step, str) else step)
    a, b, out = (replace(t, dtype=name) for t, name in zip((plain.a, plain.b, out), dtypes, strict=True))
    return replace(plain, a=a, b=b, out=out, epilogue=tuple(made))


def filled_buffers(given, scratch_bytes=(), seed=0):
    """Scales bring the sums to about 100, so that an int8 result both rounds and saturates."""
    rng = np.random.default_rng(seed)
    buffers = [
        np.full(size, 255, np.uint8) for size in (*(t.span_bytes for t in given.tensors), *scratch_bytes)
    ]
    spread = 70 if DTYPES[given.dtype].is_integer else 2
    kinds = ["operand", "operand", *(step.kind for step in given.epilogue if step.operand)]
    for number, (kind, tensor) in enumerate(zip(kinds, given.inputs, strict=True)):
        if kind == "mul":
            size = 100 / (spread**2 * given.sum_length**0.5) if number == kinds.index("mul") else 1
            values = rng.uniform(0.5, 1.5, tensor.shape) * size
        else:
            values = rng.normal(0, spread if kind == "operand" else 30, tensor.shape)
        view(buffers, Ref(number), tensor)[...] = rounded(values, tensor.dtype)
    return buffers


def assert_rounded(given, before, after):
    """Exact sums are equal. Any other result is the rounding of a value within float32's error of it."""
    inputs = [view(before, Ref(n), tensor).astype(np.float64) for n, tensor in enumerate(given.inputs)]
    exact, got = evaluate(given, inputs), view(after, Ref(len(inputs)), given.out).astype(np.float64)
    is_exact = DTYPES[given.dtype].is_integer and not given.epilogue
    slack = 0 if is_exact else 2e-6 * np.abs(exact).max()
    low, high = (rounded(exact + by, given.out.dtype).astype(np.float64) for by in (-slack, slack))
    assert len(np.unique(got)) > min(5, got.size // 4)
    assert ((low <= got) & (got <= high)).all(), np.abs(got - exact).max()
