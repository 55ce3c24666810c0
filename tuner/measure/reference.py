"""A problem's outputs in float64, from kernels of ours that share nothing with cuDNN."""

from collections.abc import Sequence
from math import prod, sqrt
from typing import NamedTuple, Protocol

import numpy as np

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Shape, packed_strides
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.tolerance import ELEMENT_TOLERANCES, exact_bounds, tolerance
from tuner.measure.data import CANCELLATION, Data, GuardedBuffer, product_size
from tuner.measure.launch import (
    FLOAT64_CODE,
    THREADS,
    blocks_for,
    download,
    dtype_code,
    launch,
    pack,
    pack_layout,
    set_bytes,
)
from tuner.measure.quantised import is_exact, recipe

# As in reference.cu.
_TILE = 64
_MAX_AXES = 6
_SPATIAL = 3
_FIELDS = 3 + _SPATIAL
_IN_A, _IN_B, _IN_C = range(3)
STEP_KINDS: tuple[str, ...] = (
    "add",
    "mul",
    "scale",
    "relu",
    "leaky_relu",
    "clamp",
    "relu6",
    "hardsigmoid",
    "hardswish",
)
STEP_KINDS += ("add_scaled", "round", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")

_ENOUGH_TASKS = 2048  # with fewer tiles than this, blocks share a tile's sum
_MAX_BLOCKS = 2**20
_THIN_SHARE = 1 / 16  # tiles that are emptier than this lose to a thread for each result

# A few values can all be near zero by chance, while their errors are not. So sizes are measured as if there
# were this many more elements of the expected size.
_EXTRA_ELEMENTS = 8


class Expected(NamedTuple):
    """What one output is held to. An element's scale is what its honest error grows with."""

    values: int  # points to float64 without gaps, in the output's order of axes
    scales: int  # points to a float32 for each element; 0 where `unit` is the scale of all
    unit: float
    bound: float  # the error that an element may have, relative to its value plus its scale
    underflow: float  # what it may lose besides
    norm: float  # the denominator of the relative L2 error
    tolerance: float  # the bound on that error, on the usual data
    rounds_once: bool = False  # the bounds are of the value before it is rounded to the output's dtype


class Reference(Protocol):
    buffers: list[GuardedBuffer]  # all that `Expected` points to

    def compute(self, inputs: Sequence[int], data: Data, limits: Limits) -> Sequence[Expected]:
        """One for each of the problem's outputs, from inputs that were filled with `data`."""


class ProductReference:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.buffers = [GuardedBuffer(problem.out.elements * 8)]
        if problem.epilogue:
            self.buffers.append(GuardedBuffer(problem.out.elements * 4))
        self.values = self.buffers[0].pointer
        self.scales = self.buffers[1].pointer if problem.epilogue else 0
        self._totals = GuardedBuffer(16)

    def compute(self, inputs: Sequence[int], data: Data, limits: Limits) -> Sequence[Expected]:
        problem, out = self._problem, self._problem.out
        set_bytes(self.values, 0, out.elements * 8)
        _contract(problem, inputs[0], inputs[1], self.values)
        squares, nonzero = measure(self._totals, self.values, FLOAT64_CODE, out.elements)
        most_error = tolerance(problem, limits.allow_tf32, limits.fast_accumulation)
        if problem.is_quantised:
            _, size, part_size = recipe(problem, data)
        else:
            size, part_size = product_size(problem, data), CANCELLATION * (data is Data.CANCELLING)
        if part_size or DTYPES[problem.dtype].is_integer:
            # Only a sum that cancels outgrows what fast accumulation holds exactly.
            is_short = limits.fast_accumulation and data is Data.CANCELLING
            bound, of_parts = exact_bounds(problem, limits.allow_tf32, is_short)
            unit = part_size * of_parts / bound or 1.0
        else:
            bound = ELEMENT_TOLERANCES * most_error
            unit = sqrt((squares + _EXTRA_ELEMENTS * size**2) / (nonzero + _EXTRA_ELEMENTS))
        typical = unit**2
        if problem.epilogue:
            self._apply_epilogue(inputs[2:], unit, bound)
            scale_squares, nonzero = measure(self._totals, self.scales, dtype_code("float32"), out.elements)
            squares = max(measure(self._totals, self.values, FLOAT64_CODE, out.elements)[0], scale_squares)
            typical = scale_squares / max(nonzero, 1)
        norm = sqrt(squares + _EXTRA_ELEMENTS * typical)
        if problem.is_quantised:
            bound *= not (most_error == 0 or is_exact(problem, data))
            underflow = DTYPES["float32"].smallest * bool(bound)
            return [Expected(self.values, self.scales, unit, bound, underflow, norm, most_error, True)]
        underflow = DTYPES[out.dtype].smallest * (1 + len(problem.epilogue))  # the steps may each round
        return [Expected(self.values, self.scales, unit, bound, underflow, norm, most_error)]

    def _apply_epilogue(self, operands: Sequence[int], unit: float, bound: float) -> None:
        out, pointers = self._problem.out, iter(operands)
        for position, step in enumerate(self._problem.epilogue):
            job = pack(self.values, self.scales, out.elements, 0.0 if position else unit, bound)
            numbers = (*[0.0] * bool(step.operand), *step.numbers, 0.0, 0.0)  # an operand is the first
            job += pack(STEP_KINDS.index(step.kind), *numbers[:2])
            if step.operand:
                job += pack(next(pointers), dtype_code(step.operand.dtype))
                job += pack_layout(out.shape, _broadcast(step.operand.shape, step.operand.strides), out.order)
            else:
                job += pack(0, 0) + pack_layout((), (), ())
            launch("apply_step", blocks_for(out.elements), job)


def measure(totals: GuardedBuffer, pointer: int, code: int, count: int) -> list[float]:
    """The sum of squares, and how many values are not zero. `totals` has room for two doubles."""
    set_bytes(totals.pointer, 0, 16)
    launch("measure", blocks_for(count), pack(totals.pointer, pointer, code, count))
    return download(totals.pointer, 2, np.float64).tolist()


class _Axis(NamedTuple):
    """One loop of a contraction, and how far a turn of it moves in A, B, C and the image."""

    size: int
    steps: Shape


class _Loops(NamedTuple):
    """A problem as `C[group, row, column] += A[group, row, term] * B[group, term, column]`."""

    groups: list[_Axis]
    rows: list[_Axis]
    columns: list[_Axis]
    terms: list[_Axis]
    corner: Shape = (0,) * _FIELDS
    extent: Shape = (1,) * _SPATIAL


def _broadcast(shape: Shape, strides: Shape) -> Shape:
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def _matmul_loops(problem: Problem, c: Shape) -> _Loops:
    a, b = (_broadcast(tensor.shape, tensor.strides) for tensor in (problem.a, problem.b))
    *batch, m, n = problem.out.shape

    def axis(size: int, *offsets: int) -> _Axis:
        return _Axis(size, offsets + (0,) * _SPATIAL)

    return _Loops(
        [axis(size, a[i], b[i], c[i]) for i, size in enumerate(batch)],
        [axis(m, a[-2], 0, c[-2])],
        [axis(n, 0, b[-1], c[-1])],
        [axis(problem.sum_length, a[-1], b[-2], 0)],
    )


def _conv_loops(problem: Problem, c: Shape) -> _Loops:
    """All three directions run the same loops. They differ in which tensor is the result."""
    conv = problem.conv
    assert conv is not None
    roles = {"conv_fprop": "xwy", "conv_dgrad": "ywx", "conv_wgrad": "xyw"}[problem.op]
    strides = dict(zip(roles, (problem.a.strides, problem.b.strides, c), strict=True))
    x, w, y = (strides[role] for role in "xwy")

    def axis(size: int, spatial: int = 0, move: int = 0, **offsets: int) -> _Axis:
        position = (move * (i == spatial) for i in range(_SPATIAL))
        return _Axis(size, (*(offsets.get(role, 0) for role in roles), *position))

    filters, channels = problem.w.shape[0] // conv.groups, problem.w.shape[1]
    groups = [axis(conv.groups, x=channels * x[1], w=filters * w[0], y=filters * y[1])]
    outputs = [axis(filters, w=w[0], y=y[1])]
    pixels = [axis(problem.x.shape[0], x=x[0], y=y[0])]
    taps = [axis(channels, x=x[1], w=w[1])]
    for i, (stride, dilation) in enumerate(zip(conv.stride, conv.dilation, strict=True)):
        pixels.append(axis(problem.y.shape[2 + i], i, stride, x=stride * x[2 + i], y=y[2 + i]))
        taps.append(axis(problem.w.shape[2 + i], i, dilation, x=dilation * x[2 + i], w=w[2 + i]))

    start = -sum(pad * stride for pad, stride in zip(conv.pre_padding, x[2:], strict=True))
    unused = _SPATIAL - len(conv.stride)
    corner = (*(start * (role == "x") for role in roles), *(-pad for pad in conv.pre_padding), *(0,) * unused)
    rows, columns, terms = {
        "conv_fprop": (pixels, outputs, taps),
        "conv_dgrad": (pixels, taps, outputs),
        "conv_wgrad": (taps, outputs, pixels),
    }[problem.op]
    return _Loops(groups, rows, columns, terms, corner, problem.x.shape[2:] + (1,) * unused)


def _count(axes: list[_Axis]) -> int:
    return prod(axis.size for axis in axes)


def _pack_space(axes: list[_Axis], field: int) -> bytes:
    """A `Space` whose neighbouring indices lie close together in the tensor `field`."""
    axes = sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.steps[field])
    if len(axes) > _MAX_AXES:
        raise InputError(f"a matmul may have {_MAX_AXES} batch axes, not {len(axes)}; merge some of them")
    unused = (0,) * ((_MAX_AXES - len(axes)) * (1 + _FIELDS))
    return pack(_count(axes), len(axes), *(n for axis in axes for n in (axis.size, *axis.steps)), *unused)


def _least_step(axes: list[_Axis], field: int) -> float:
    return min((axis.steps[field] for axis in axes if axis.size > 1), default=np.inf)


def _contract(problem: Problem, a: int, b: int, c: int) -> None:
    strides = packed_strides(problem.out.shape, problem.out.order)
    loops = _conv_loops if problem.conv else _matmul_loops
    groups, rows, columns, terms, corner, extent = loops(problem, strides)
    row_tiles, column_tiles = -(-_count(rows) // _TILE), -(-_count(columns) // _TILE)
    tiles, kernel = _count(groups) * row_tiles * column_tiles, "contract"
    results = _count(groups) * _count(rows) * _count(columns)
    if results < tiles * _TILE**2 * _THIN_SHARE:
        tiles, kernel = -(-results // THREADS), "contract_thin"
    chunk = -(-_count(terms) // (max(_ENOUGH_TASKS // tiles, 1) * THREADS)) * THREADS
    tasks = tiles * -(-_count(terms) // chunk)

    job = pack(a, dtype_code(problem.dtype), b, dtype_code(problem.b.dtype), c)
    job += _pack_space(groups, _IN_A) + _pack_space(rows, _IN_A)
    job += _pack_space(columns, _IN_B) + _pack_space(terms, _IN_A)
    job += pack(_IN_C if problem.op == "conv_dgrad" else _IN_A, *corner, *extent)
    job += pack(_least_step(terms, _IN_A) < _least_step(rows, _IN_A))
    job += pack(_least_step(terms, _IN_B) < _least_step(columns, _IN_B))
    job += pack(row_tiles, column_tiles, chunk, tasks)
    job += pack(_count(groups) if _least_step(groups, _IN_A) < _least_step(rows, _IN_A) else 1)
    launch(kernel, min(tasks, _MAX_BLOCKS), job)
