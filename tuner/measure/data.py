"""Random inputs on the device, in buffers that show a stray read or write."""

from enum import Enum
from math import ceil, log2, prod, sqrt
from typing import NamedTuple

from tuner.graphs.dtypes import DTYPES, Dtype
from tuner.graphs.problem import ACTIVATIONS, Problem
from tuner.graphs.tensor import Tensor
from tuner.measure.launch import (
    MAX_RANK,
    allocate,
    blocks_for,
    dtype_code,
    launch,
    pack,
    pack_layout,
    set_bytes,
)

GUARD_BYTES = 64 * 1024
POISON = 0xFF  # repeated, it is NaN in every float and -1 in an integer; as in verify.cu

# Large enough that a lost addend shows, and small enough not to hide the contraction's errors.
_ADDEND_SCALE = 0.5
_TOP_FACTOR = 0.125  # a factor that brings most of the overflowing products back

# Cancelling data is one of _NOISES integers round _MEAN, which bfloat16 holds exactly. Part of a sum is
# then about CANCELLATION times the whole, and kept near _EXACT_PARTS: far above what float16 holds
# exactly, and far below what float32 does.
_MEAN, _NOISES, _EXACT_PARTS = 96, 7, 2**18
CANCELLATION = 48


class Data(Enum):
    """What the inputs are filled with, as it is named in a fault."""

    USUAL = "usual data"
    CANCELLING = "data with a large mean that cancels"
    TOP = "data at the top of the range"
    BOTTOM = "data at the bottom of the range"
    NAN = "NaN"
    INTEGERS = "small integers"
    SATURATING = "data whose results saturate"


SummedAxes = dict[int, tuple[int, int]]  # for each, how long a run one sum covers, and in what steps
_ALONE, _LESS_PARTNER, _MIRRORED = range(3)  # as in verify.cu


class Uniform(NamedTuple):
    scale: float
    centre: float = 0.0

    def write(self, pointer: int, tensor: Tensor, seed: int) -> None:
        fill_random(pointer, tensor, seed, self.scale, self.centre)


class Integers(NamedTuple):
    """`step` times one of `choices` integers from `least` on. The second half of a mirror is negated."""

    choices: int
    least: int
    step: float = 1.0
    mirrored_along: SummedAxes | None = None

    @property
    def mean(self) -> float:
        return self.least + (self.choices - 1) / 2

    @property
    def variance(self) -> float:
        return (self.choices**2 - 1) / 12

    def write(self, pointer: int, tensor: Tensor, seed: int) -> None:
        _fill_integers(
            pointer, tensor, seed, self.choices, self.least, self.step, self.mirrored_along or {}, _MIRRORED
        )


def uniform(row: Dtype, size: float) -> Uniform:
    """With a standard deviation of `size` once stored. Small integers are then mostly zeros."""
    if row.is_integer and size**2 < 2 / 3:
        return Uniform(0.5 / (1 - max(size**2, 2**-9)) / sqrt(3))
    return Uniform(size)


def hard_for_product(problem: Problem) -> list[Data]:
    """Only an activation can lose a NaN."""
    activates = any(step.kind in ACTIVATIONS for step in problem.epilogue)
    return [Data.CANCELLING, Data.TOP, Data.BOTTOM, *[Data.NAN] * activates]


class GuardedBuffer:
    """`size_bytes` at a 256-byte aligned `pointer`, between two guards. All of it starts as poison."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._memory = allocate(guarded_bytes(size_bytes))
        self.pointer: int = self._memory.ptr + GUARD_BYTES
        self.poison()

    def poison(self, size_bytes: int | None = None) -> None:
        """Poison the buffer and its guards, or as much as a buffer of only `size_bytes` would have."""
        size_bytes = self.size_bytes if size_bytes is None else size_bytes
        set_bytes(self.pointer - GUARD_BYTES, POISON, guarded_bytes(size_bytes))


def guarded_bytes(size_bytes: int) -> int:
    """What a `GuardedBuffer` allocates: a whole number of 8-byte words, so that it can be hashed."""
    return -(-size_bytes // 8) * 8 + 2 * GUARD_BYTES


def fill_random(pointer: int, tensor: Tensor, seed: int, scale: float, centre: float = 0.0) -> None:
    """Write uniform values of mean `centre` and standard deviation `scale`, leaving any gaps alone."""
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    job = pack(pointer, dtype_code(tensor.dtype), prod(shape), seed % 2**63, scale * sqrt(3), float(centre))
    launch("fill_random", blocks_for(prod(shape)), job + pack_layout(shape, tensor.strides, tensor.order))


def fill_product(problem: Problem, buffers: list[GuardedBuffer], seed: int, data: Data) -> None:
    """Fill a buffer for each input so that the products come to about `product_size`."""
    size = product_size(problem, data)
    # Both operands take half of the shrinking, which keeps float16 clear of its subnormals.
    scales = [sqrt(size) * problem.sum_length**-0.25] * 2
    for step in problem.epilogue:
        if step.operand:
            row = DTYPES[step.operand.dtype]
            addend = min(_ADDEND_SCALE * size / abs(step.value or 1), row.largest / 4)
            factor = _TOP_FACTOR if data is Data.TOP else 1.0
            scales.append(uniform(row, factor if step.kind == "mul" else addend).scale)
    for position, (buffer, tensor, scale) in enumerate(zip(buffers, problem.inputs, scales, strict=True)):
        fill_random(buffer.pointer, tensor, seed * len(buffers) + position, scale)
    if data is Data.CANCELLING and can_cancel(problem):
        _fill_cancelling(problem, buffers[0].pointer, buffers[1].pointer, seed)
    elif data is Data.NAN:
        buffers[0].poison()


def product_size(problem: Problem, data: Data) -> float:
    """The standard deviation of the contraction's result; to within a factor of 2 where it cancels."""
    if data not in (Data.TOP, Data.BOTTOM):
        return 1.0
    gains = [1.0]
    for step in problem.epilogue:
        if step.kind == "scale" and step.value:
            gains.append(gains[-1] * abs(step.value))
    dtype = min(DTYPES[problem.dtype], DTYPES[problem.out.dtype], key=lambda row: row.largest)
    if not dtype.has_narrow_range:
        # Room is left for long sums, and for the scales to stay within float32.
        return max(2.0**112 / max(gains), 1.0) if data is Data.TOP else min(2.0**-96 / min(gains), 1.0)
    if data is Data.BOTTOM:
        return dtype.smallest / dtype.roundoff / 4  # among the subnormals
    # Where a scale follows, a third of the products overflow the dtype and must not be rounded to it.
    top = 2.0 ** ceil(log2(dtype.largest))
    return top if any(step.kind in ("scale", "mul") for step in problem.epilogue) else top / 16


def can_cancel(problem: Problem) -> bool:
    """Not where the terms of a sum may share an element of `b`, as two partners then could."""
    b, summed = problem.b, summed_axes(problem)
    shape = tuple(size if b.strides[axis] or axis in summed else 1 for axis, size in enumerate(b.shape))
    return not Tensor(shape, b.strides, b.dtype).overlaps


def _fill_cancelling(problem: Problem, a: int, b: int, seed: int) -> None:
    """Integers, so that float32 adds them exactly in any order: an honest engine rounds only its result.

    Each term of a sum has a partner of the opposite weight, as far from it as can be. So the mean of `a`
    cancels in the whole sum, and in no part that an engine might round by itself.
    """
    root = sqrt(problem.sum_length)
    choices = min(max(round(_EXACT_PARTS / (_MEAN * root) * sqrt(6)), 2), 256)
    size = sqrt((_NOISES**2 - 1) / 12) * sqrt((choices**2 - 1) / 6) * root
    a_step = 0.25
    _fill_integers(a, problem.a, 2 * seed, _NOISES, _MEAN - _NOISES // 2, a_step, {})
    _fill_integers(
        b, problem.b, 2 * seed + 1, choices, 0, 2.0 ** -round(log2(size * a_step)), summed_axes(problem)
    )


def summed_axes(problem: Problem) -> SummedAxes:
    """The axes of `b` that one sum runs along."""
    shape, conv = problem.b.shape, problem.conv
    if conv is None:
        return {len(shape) - 2: (shape[-2], 1)}
    is_dgrad = problem.op == "conv_dgrad"
    axes = {axis: (shape[axis], step if is_dgrad else 1) for axis, step in enumerate(conv.stride, 2)}
    if problem.op == "conv_fprop":
        return axes | {1: (shape[1], 1)}
    return axes | {0: (shape[0] // conv.groups if is_dgrad else shape[0], 1)}


def _fill_integers(
    pointer: int,
    tensor: Tensor,
    seed: int,
    choices: int,
    least: int,
    step: float,
    paired_along: SummedAxes,
    pairing: int = _LESS_PARTNER,
) -> None:
    axes = [
        (tensor.shape[axis], tensor.strides[axis], *paired_along.get(axis, (1, 1)))
        for axis in reversed(tensor.order)
        if tensor.shape[axis] > 1 and tensor.strides[axis]
    ]
    count = prod(axis[0] for axis in axes)
    if not any(length > period for _, _, length, period in axes):  # every weight would be zero
        pairing = _ALONE
    job = pack(
        pointer,
        dtype_code(tensor.dtype),
        count,
        seed % 2**63,
        choices,
        least,
        pairing,
        float(step),
        len(axes),
    )
    job += pack(*(number for axis in axes for number in axis), *[0] * (4 * (MAX_RANK - len(axes))))
    launch("fill_integers", blocks_for(count), job)
