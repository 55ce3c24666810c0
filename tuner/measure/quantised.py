"""What the inputs of a problem with 8-bit operands or an 8-bit result are filled with.

Sizes matter here as they do not for floats. A result that is all zeros, or all saturated, proves nothing.
So the operands, and each scale that is an input, get the size that brings the result into its range.
"""

from math import log2, sqrt
from typing import NamedTuple

from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, Dtype
from tuner.graphs.problem import ACTIVATIONS, Problem, Step
from tuner.measure.data import Data, GuardedBuffer, Integers, Uniform, summed_axes, uniform

# Standard deviations.
_RESULT = 40.0  # of an 8-bit result: a few in a thousand saturate int8
_SATURATING = 2.0  # times the result's largest value
_FLOAT_RESULTS = 2.0**-4, 2.0**6
_SMALL_SUM = 256.0  # of small integers, which the shortest accumulator adds exactly
_ADDEND = 0.5  # of what it is added to
# The inputs that an activation bends. Beyond them the first kind is flat, and the second straight.
_FLAT_BEYOND = {"relu6": 3.0, "hardsigmoid": 2.0, "sigmoid": 2.0, "tanh": 1.0}
_STRAIGHT_BEYOND = {"gelu": 2.0, "gelu_tanh": 2.0, "silu": 2.0, "hardswish": 2.0, "round": _RESULT}
_PIECEWISE_LINEAR = ("add", "add_scaled", "mul", "scale", "relu", "leaky_relu", "relu6", "clamp", "round")


class Recipe(NamedTuple):
    fills: tuple[Uniform | Integers, ...]  # one for each input
    size: float  # of the sums
    part_size: float  # of the largest part of a sum, where those are exact in float32; else 0


def hard_for_quantised(problem: Problem) -> list[Data]:
    row, out = DTYPES[problem.dtype], DTYPES[problem.out.dtype]
    can_lose_nan = out.is_8_bit or any(step.kind in ACTIVATIONS for step in problem.epilogue)
    wanted = {
        Data.CANCELLING: True,
        Data.INTEGERS: True,
        Data.TOP: row.is_8_bit,
        Data.BOTTOM: row.is_float8,
        Data.SATURATING: out.is_8_bit,
        Data.NAN: can_lose_nan and not row.is_integer,
    }
    return [data for data, applies in wanted.items() if applies]


def fill_quantised(problem: Problem, buffers: list[GuardedBuffer], seed: int, data: Data) -> None:
    inputs = zip(buffers, problem.inputs, recipe(problem, data).fills, strict=True)
    for position, (buffer, tensor, fill) in enumerate(inputs):
        fill.write(buffer.pointer, tensor, seed * len(buffers) + position)
    if data is Data.NAN:
        buffers[0].poison()


def recipe(problem: Problem, data: Data) -> Recipe:
    operands = _operands(problem, data)
    fills, size = list(operands.fills), operands.size
    for position, step in enumerate(problem.epilogue, 1):
        if step.operand and step.kind == "mul":
            gain = _wanted(problem, position, 1.0, data) / size if _is_free(step) else _gain(step)
            fills.append(_factor(DTYPES[step.operand.dtype], step.operand.elements, gain, data))
            size *= gain
        elif step.operand:
            fills.append(_addend(DTYPES[step.operand.dtype], _ADDEND * size / abs(step.value or 1), data))
        else:
            size = min(size * _gain(step), _flat_beyond(step) or size * _gain(step))
    return operands._replace(fills=tuple(fills))


def is_exact(problem: Problem, data: Data) -> bool:
    """Whether float32 computes every step without rounding, in any order. Then even ties have one answer."""
    if data is not Data.INTEGERS or not DTYPES[problem.dtype].is_integer:
        return False
    (_, _, *fills), size, _ = recipe(problem, data)
    grain, most = 1.0, 16 * size  # each value is a multiple of the one, and no larger than the other
    for step in problem.epilogue:
        numbers = [abs(number) for number in step.numbers if 0 < abs(number) < float("inf")]
        own_grain, own_most = min(map(_lowest_bit, numbers), default=1.0), max(numbers, default=1.0)
        if step.operand:
            fill = fills.pop(0)
            assert isinstance(fill, Integers)
            own_grain, own_most = own_grain * fill.step, own_most * fill.step * fill.choices
        if step.kind in ("mul", "scale"):
            grain, most = grain * own_grain, most * own_most
        elif step.kind == "leaky_relu":
            grain, most = grain * min(own_grain, 1), most * max(own_most, 1)
        elif step.kind != "relu":
            grain, most = min(grain, own_grain), most + own_most
        if step.kind not in _PIECEWISE_LINEAR or most > 2**24 * grain or not 2**-100 < grain < 2**100:
            return False
    return True


def _operands(problem: Problem, data: Data) -> Recipe:
    rows, root = (DTYPES[problem.a.dtype], DTYPES[problem.b.dtype]), sqrt(problem.sum_length)
    is_integer = rows[0].is_integer
    if data is Data.CANCELLING or (data is Data.INTEGERS and not is_integer):
        return _in_integers(problem, data)
    if data is Data.TOP and is_integer:  # the longest sums that there are, and -128
        least = Integers(2, int(rows[0].least))
        return Recipe((least, least), problem.sum_length * rows[0].least ** 2, 0.0)
    if data in (Data.TOP, Data.BOTTOM):
        sizes = [row.largest / sqrt(3) if data is Data.TOP else 8 * row.smallest for row in rows]
    else:
        if is_integer:
            least_size, usual, most = root**-0.5, *[-rows[0].least / sqrt(3)] * 2
        else:
            least_size, usual, most = (2.0**-4, 4.0, 2.0**8) if rows[0].is_8_bit else (2.0**-7, 1.0, 2.0**7)
        natural = _SMALL_SUM if data is Data.INTEGERS else usual**2 * root
        sizes = [_clipped(sqrt(_wanted(problem, 0, natural, data) / root), least_size, most)] * 2
    return Recipe(tuple(map(uniform, rows, sizes)), sizes[0] * sizes[1] * root, 0.0)


def _in_integers(problem: Problem, data: Data) -> Recipe:
    """Sums that need no rounding, so that one wrong product shows.

    To cancel, the first half of a sum is positive and the second takes it back. A few hundred terms are then
    exact in an FP8 tensor core, a long sum only in float32, and int8's only in int32.
    """
    is_integer, length = DTYPES[problem.dtype].is_integer, problem.sum_length
    if data is Data.INTEGERS:
        most = round(_clipped(sqrt(3 * _SMALL_SUM / sqrt(length)) - 0.5, 1, 7))
        a = b = Integers(2 * most + 1, -most)
    else:
        a, b = (Integers(16, 112), Integers(127, 1)) if is_integer else (Integers(6, 2), Integers(7, 1))
        b = b._replace(mirrored_along=summed_axes(problem))
    size = sqrt(length * a.variance * (b.variance + b.mean**2))
    if length == 1:  # nothing cancels
        size += a.mean * b.mean
    part_size = 4 * size + length * a.mean * b.mean / 2
    wanted = sqrt(_wanted(problem, 0, size, data) / size)
    step = 1.0 if is_integer else _power_of_2(_clipped(wanted, 2.0**-6, 2.0**5))
    return Recipe((a._replace(step=step), b._replace(step=step)), size * step**2, part_size * step**2)


def _wanted(problem: Problem, start: int, natural: float, data: Data) -> float:
    """The size that suits the steps from `start` on, up to the next scale that can be chosen freely."""
    gain, limits, likings = 1.0, list[float](), list[float]()
    for step in problem.epilogue[start:]:
        if _is_free(step):
            return min(limits or likings[:1] or [natural])
        if flat := _flat_beyond(step):
            limits.append(flat / gain)
        elif step.kind in _STRAIGHT_BEYOND:
            likings.append(_STRAIGHT_BEYOND[step.kind] / gain)
        elif step.operand and step.kind != "mul" and DTYPES[step.operand.dtype].is_8_bit:
            likings.append(_RESULT * abs(step.value or 1) / _ADDEND / gain)
        gain *= _gain(step)
    out = DTYPES[problem.out.dtype]
    if data is Data.SATURATING:
        return _SATURATING * out.largest / gain
    if out.is_8_bit:
        return min([*limits, _RESULT / gain])
    in_range = natural if out.is_integer else _clipped(natural * gain, *_FLOAT_RESULTS) / gain
    return min(limits or likings[:1] or [in_range if problem.epilogue or out.has_narrow_range else natural])


def _is_free(step: Step) -> bool:
    return step.kind == "mul" and step.operand is not None and step.operand.dtype in FLOAT_DTYPES


def _gain(step: Step) -> float:
    """Of a step that is not free."""
    return _clipped(abs(step.value or 1), 2.0**-60, 2.0**60) if step.kind == "scale" else 1.0


def _flat_beyond(step: Step) -> float | None:
    if step.bounds and None not in step.bounds:
        return max(map(abs, step.numbers)) / 3
    return _FLAT_BEYOND.get(step.kind)


def _factor(row: Dtype, elements: int, size: float, data: Data) -> Uniform | Integers:
    """Only where there are many may some be zero or negative."""
    size = _clipped(size, max(2 * row.smallest, 2.0**-100), min(row.largest / 4, 2.0**100))
    if data is Data.INTEGERS or row.is_integer:
        choices, least = (4, -1) if elements >= 8 else (1, 1)
        return Integers(choices, least, _power_of_2(size))
    return Uniform(size / 5, size)


def _addend(row: Dtype, size: float, data: Data) -> Uniform | Integers:
    size = _clipped(size, 2.0**-100, min(row.largest / 2, 2.0**100))
    if data is Data.INTEGERS:
        return Integers(9, -4, max(_power_of_2(size / 3), 2 * row.smallest))
    return uniform(row, max(size, row.smallest))


def _clipped(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


def _power_of_2(value: float) -> float:
    return 2.0 ** round(log2(value))


def _lowest_bit(number: float) -> float:
    top, bottom = number.as_integer_ratio()
    return (top & -top) / bottom
