"""Rules that cut a problem into parts."""

from collections.abc import Iterator
from math import gcd, prod

from tuner.graphs.formulations.rounding import may_add_parts
from tuner.graphs.formulations.sketch import Indices, Place, Sketch, aligned, ceil_div
from tuner.graphs.problem import Problem
from tuner.graphs.stages import ALIGNMENT_BYTES, Formulation

_MOST_BYTES = 2**31 - 1
_TILE = 128
_WAVE = 128  # about as many tiles as a large GPU works on at once
_SHORTEST_PART = 256


def split_k(problem: Problem) -> Iterator[Formulation]:
    """A long sum with a small result, as a batch of shorter ones in float32, which are then added."""
    if problem.conv or problem.out.shape[:-2] != (1,) or not may_add_parts(problem):
        return
    (_, m, n), k = problem.out.shape, problem.sum_length
    tiles = ceil_div(m, _TILE) * ceil_div(n, _TILE)
    lengths = (_part_length(problem, waves * _WAVE // tiles) for waves in (1, 2))
    for length in dict.fromkeys(filter(None, lengths)):
        sketch = Sketch(problem)
        parts, rest = divmod(k, length)
        # Rows are padded, so that every part starts aligned.
        partials = sketch.scratch((parts + bool(rest), m, aligned(n, "float32")), dtype="float32").sliced(
            2, 0, n
        )
        a = sketch.a.sliced(2, 0, parts * length).divided(2, parts, length).view([2], [1], [3])
        b = sketch.b.sliced(1, 0, parts * length).divided(1, parts, length).view([1], [2], [3])
        sketch.contract("matmul", a, b, partials.sliced(0, 0, parts))
        if rest:
            a, b = sketch.a.sliced(2, k - rest, rest), sketch.b.sliced(1, k - rest, rest)
            sketch.contract("matmul", a, b, partials.sliced(0, parts, 1))
        _add_up(sketch, partials.divided(0, partials.shape[0], 1))
        yield sketch.formulation(f"split_k{partials.shape[0]}")


def _part_length(problem: Problem, parts: int) -> int | None:
    """An aligned length that gives about `parts` parts; one that leaves no remainder if there is one."""
    k = problem.sum_length
    parts = min(parts, k // _SHORTEST_PART)
    if parts < 2:
        return None
    exact = (k // count for count in range(parts, max(1, parts * 2 // 3), -1) if k % count == 0)
    lengths = (length for length in exact if aligned(length, problem.dtype) == length)
    return next(lengths, aligned(k // parts, problem.dtype))


def split_batch(problem: Problem, most_bytes: int = _MOST_BYTES) -> Iterator[Formulation]:
    """Parts whose tensors stay below 2^31 bytes. Past that, engines have been wrong or 60 times slower."""
    sketch = Sketch(problem)
    # The batch, or else the rows of a lone matrix.
    axis = problem.out.rank - 2 if not problem.conv and prod(problem.out.shape[:-2]) == 1 else 0
    size = problem.y.shape[0] if problem.conv else problem.out.shape[axis]
    is_wgrad = problem.op == "conv_wgrad"
    cut = [sketch.a, sketch.b] if is_wgrad else [sketch.a, sketch.out, *sketch.epilogue.places]
    cuts_b = is_wgrad or (not problem.conv and axis == 0)
    cut = [place for place in (*cut, *[sketch.b] * cuts_b) if place.shape[axis] > 1]
    if not cut or max(place.tensor.span_bytes for place in cut) <= most_bytes:
        return
    steps_bytes = [place.tensor.strides[axis] * place.tensor.item_bytes for place in cut]
    unit = ALIGNMENT_BYTES // gcd(ALIGNMENT_BYTES, *steps_bytes)
    most = max(unit, most_bytes // max(steps_bytes) // unit * unit)
    length = ceil_div(ceil_div(size, ceil_div(size, most)), unit) * unit
    if length >= size:
        return

    def part(place: Place, start: int) -> Place:
        return place.sliced(axis, start, min(length, size - start)) if place.shape[axis] > 1 else place

    starts = range(0, size, length)
    if is_wgrad:
        order = problem.out.order
        rows = sketch.scratch((len(starts), aligned(problem.out.elements, problem.dtype)), dtype="float32")
        partials = rows.unfolded(1, *(problem.out.shape[a] for a in order))
        partials = partials.permuted(0, *(1 + order.index(a) for a in range(len(order))))
    for number, start in enumerate(starts):
        a, b = part(sketch.a, start), part(sketch.b, start) if cuts_b else sketch.b
        if is_wgrad:
            out = partials.sliced(0, number, 1).view(*([a] for a in range(1, len(order) + 1)))
            sketch.contract(problem.op, a, b, out, problem.conv)
        else:
            epilogue = sketch.epilogue.on([part(place, start) for place in sketch.epilogue.places])
            sketch.contract(problem.op, a, b, part(sketch.out, start), problem.conv, epilogue)
    if is_wgrad:
        _add_up(sketch, partials)
    yield sketch.formulation("split_batch")


def _add_up(sketch: Sketch, partials: Place) -> None:
    """Write the sum over the first axis of `partials` to the output."""
    at = Indices()
    element = [at.axis(size) for size in sketch.out.shape]
    sketch.gather(sketch.out, at, partials, [at.sum(partials.shape[0]), *element], sketch.epilogue)
