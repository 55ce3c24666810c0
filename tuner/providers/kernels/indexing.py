"""A gather reduced to loops, and the integer arithmetic that follows from them.

All that a kernel must know about one term of one element is its *place*: a row of *fields*, each linear
in the digits of the loops. The fields are the offsets into the source, the target and each operand, and
then the coordinates that need a bounds check.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import gcd, prod

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.stages import Coordinate, Gather
from tuner.graphs.tensor import Shape, Tensor

SOURCE, TARGET, FIRST_OPERAND = 0, 1, 2
VECTOR_BYTES = 16


class Digit(Struct, frozen=True):
    """A value in `range(extent)`, and what one step of it adds to each field."""

    extent: int
    factors: Shape


class Loop(Struct, frozen=True):
    """An index in `range(size)`, and what one step of it adds to each field.

    An axis that its split does not divide evenly has `digits`: those of `index + shift`, innermost first.
    """

    size: int
    factors: Shape
    digits: tuple[Digit, ...] = ()
    shift: int = 0

    def split(self, inner: int) -> "tuple[Loop, Loop]":
        """A loop without digits as two, the inner one first."""
        return Loop(inner, self.factors), Loop(self.size // inner, tuple(inner * f for f in self.factors))


class Quotient(Struct, frozen=True):
    """`index // divisor`, and where `size` is set, `(that % size + shift) // digit_divisor`."""

    divisor: int
    size: int = 0
    shift: int = 0
    digit_divisor: int = 1

    @property
    def grain(self) -> int:
        """The value holds still over aligned runs of this many indices."""
        return self.divisor * gcd(self.size, self.shift, self.digit_divisor)


class Form(Struct, frozen=True):
    """One field as a function of the flat index of a nest of loops."""

    terms: dict[Quotient, int]
    offset: int


def field_form(loops: Sequence[Loop], field: int) -> Form:
    """Write each remainder as a difference of quotients. Those between contiguous loops then cancel."""
    terms: Counter[Quotient] = Counter()
    offset, divisor = 0, 1
    for number, loop in enumerate(loops):
        factor = loop.factors[field]
        if loop.digits:
            factor += loop.digits[0].factors[field]
            offset += loop.digits[0].factors[field] * loop.shift
        digit_divisor = 1
        for inner, outer in zip(loop.digits, loop.digits[1:], strict=False):
            digit_divisor *= inner.extent
            quotient = Quotient(divisor, loop.size, loop.shift, digit_divisor)
            terms[quotient] += outer.factors[field] - inner.extent * inner.factors[field]
        terms[Quotient(divisor)] += factor
        divisor *= loop.size
        if number + 1 < len(loops):
            terms[Quotient(divisor)] -= factor * loop.size
    return Form({quotient: factor for quotient, factor in terms.items() if factor}, offset)


def count(loops: Iterable[Loop]) -> int:
    return prod(loop.size for loop in loops)


class Bound(Struct, frozen=True):
    """A term counts only where `field` is in `range(limit)`."""

    field: int
    limit: int


class Nest(Struct, frozen=True):
    """A simplified gather. Loops are listed innermost first, and none has size 1.

    `tensors` and `offsets_bytes` follow the fields. `origin` is the place where every digit is 0. Each of
    `checks` lists conditions that say the same: the kernel tests the first, and any may prove a width.
    """

    tensors: tuple[Tensor, ...]
    offsets_bytes: Shape
    loops: tuple[Loop, ...]
    sums: tuple[Loop, ...]
    origin: Shape
    checks: tuple[tuple[Bound, ...], ...]

    @property
    def fields(self) -> Shape:
        """Those that the kernel computes."""
        return (*range(len(self.tensors)), *(check[0].field for check in self.checks))

    @property
    def needs_64_bits(self) -> bool:
        digits = _digits((*self.loops, *self.sums))
        reaches = (
            abs(self.origin[field]) + sum(abs(d.factors[field]) * (d.extent - 1) for d in digits)
            for field in self.fields
        )
        return max(*reaches, count(self.sums), *(check[0].limit for check in self.checks)) >= 2**31

    def width(self, field: int, along: Sequence[Loop], others: Sequence[Loop], most: int) -> int:
        """How many elements of a tensor one aligned access can move, walking `along`; `most` at most."""
        item_bytes = self.tensors[field].item_bytes
        width = gcd(most, VECTOR_BYTES // item_bytes, self.offsets_bytes[field] // item_bytes)
        width = gcd(width, self._run(field, along, others))
        for conditions in self.checks if field == SOURCE else ():
            width = max(gcd(width, self._steady_run(check, along, others)) for check in conditions)
        return width

    def _run(self, field: int, along: Sequence[Loop], others: Sequence[Loop]) -> int:
        """The field counts up from a multiple of this over aligned runs of this length; 0 for any length."""
        form = field_form(along, field)
        if form.terms.get(Quotient(1)) != 1:
            return 1
        jumps = (gcd(q.grain, factor) for q, factor in form.terms.items() if q != Quotient(1))
        steps = (digit.factors[field] for digit in _digits(others))
        return gcd(self.origin[field] + form.offset, *jumps, *steps)

    def _steady_run(self, check: Bound, along: Sequence[Loop], others: Sequence[Loop]) -> int:
        """The check gives one answer over aligned runs of this length; 0 for any length."""
        terms = field_form(along, check.field).terms
        if Quotient(1) in terms:
            return gcd(self._run(check.field, along, others), check.limit)
        return gcd(*(quotient.grain for quotient in terms))


def simplify(stage: Gather) -> Nest:
    """Order the loops as the target lies in memory, merge them, and drop the checks that cannot fail."""
    tensors = (stage.source, stage.target, *(step.operand for step in stage.epilogue if step.operand))
    refs = (stage.refs[0], stage.refs[-1], *stage.refs[1:-1])
    bounded, joined = _bounded_coordinates(stage)
    coordinates = [_weighted(stage.coordinates, stage.source.strides)]
    coordinates += [Coordinate(())] * (len(tensors) - 1) + [coordinate for coordinate, _ in bounded]

    def factors_of(variable: int) -> Shape:
        return tuple(sum(f for number, f in c.terms if number == variable) for c in coordinates)

    origin = tuple(coordinate.offset for coordinate in coordinates)
    by_axis, variable = [], 0
    for number, (axis, size) in enumerate(zip(stage.axes, stage.target.shape, strict=True)):
        digits = [Digit(extent, factors_of(variable + n)) for n, extent in enumerate(axis.split)]
        variable += len(digits)
        strides = (tensor.strides[number] if tensor.shape[number] > 1 else 0 for tensor in tensors[1:])
        loops, start = _axis_loops(Loop(size, (0, *strides, *[0] * len(bounded))), digits, axis.shift)
        by_axis.append(loops)
        origin = _add(origin, start)
    loops = [loop for number in reversed(stage.target.order) for loop in by_axis[number] if loop.size > 1]
    sums = [Loop(extent, factors_of(variable + n)) for n, extent in enumerate(stage.sums) if extent > 1][::-1]

    def can_fail(check: Bound) -> bool:
        spans = [digit.factors[check.field] * (digit.extent - 1) for digit in _digits((*loops, *sums))]
        low, high = (origin[check.field] + sum(pick(span, 0) for span in spans) for pick in (min, max))
        return low < 0 or high >= check.limit

    every = [Bound(len(tensors) + number, limit) for number, (_, limit) in enumerate(bounded)]
    checks = tuple(
        (every[number], *(every[both] for inner, both in pairs if not can_fail(every[inner])))
        for number, pairs in enumerate(joined)
        if can_fail(every[number])
    )
    kept = [*range(len(tensors)), *(conditions[0].field for conditions in checks)]
    offsets_bytes = tuple(ref.offset_bytes for ref in refs)
    # Merging may spoil a field that is not kept, which can then no longer prove a width.
    merged, merged_sums = _merge(loops, kept), _merge(sums, kept)
    intact = [
        field
        for field in range(len(origin))
        if field_form(merged, field) == field_form(loops, field)
        and field_form(merged_sums, field) == field_form(sums, field)
    ]
    checks = tuple((first, *(c for c in rest if c.field in intact)) for first, *rest in checks)
    return Nest(tensors, offsets_bytes, merged, merged_sums, origin, checks)


def _bounded_coordinates(stage: Gather) -> tuple[list[tuple[Coordinate, int]], list[list[tuple[int, int]]]]:
    """Coordinates with their limits: first those that must hold, then pairs of source axes joined in one.

    The second list has, for each that must hold, the positions of (an inner axis, the two joined).
    """
    bounded = list(zip(stage.coordinates, stage.source.shape, strict=True))
    variable = 0
    for axis in stage.axes:
        weights = tuple((variable + n, prod(axis.split[n + 1 :])) for n in range(len(axis.split)))
        bounded.append((Coordinate(weights), prod(axis.split)))
        variable += len(axis.split)
    joined: list[list[tuple[int, int]]] = [[] for _ in bounded]
    shape, strides = stage.source.shape, stage.source.strides
    for outer in range(stage.source.rank):
        for inner in range(stage.source.rank):
            if shape[inner] > 1 and strides[outer] == shape[inner] * strides[inner] > 0:
                both = _weighted((stage.coordinates[outer], stage.coordinates[inner]), (shape[inner], 1))
                joined[outer].append((inner, len(bounded)))
                bounded.append((both, shape[outer] * shape[inner]))
    return bounded, joined


def _weighted(coordinates: Sequence[Coordinate], weights: Shape) -> Coordinate:
    pairs = list(zip(coordinates, weights, strict=True))
    terms = tuple((number, factor * weight) for c, weight in pairs for number, factor in c.terms)
    return Coordinate(terms, sum(c.offset * weight for c, weight in pairs))


def _axis_loops(loop: Loop, digits: list[Digit], shift: int) -> tuple[list[Loop], Shape]:
    """The loops of one target axis, and what it adds to the origin. `digits` come outermost first.

    The outermost digit is let run past its radix, either way: the axis's own check catches that.
    """
    inner = [digit for digit in reversed(digits[1:]) if digit.extent > 1]
    top = digits[0].factors
    carry, shift = divmod(shift, prod(digit.extent for digit in inner))
    loops = []
    while inner and loop.size % inner[0].extent == 0 and shift % inner[0].extent == 0:
        digit = inner.pop(0)
        low, loop = loop.split(digit.extent)
        loops.append(Loop(low.size, _add(low.factors, digit.factors)))
        shift //= digit.extent
    start = tuple(carry * factor for factor in top)
    if not inner:
        loops.append(Loop(loop.size, _add(loop.factors, top)))
    elif loop.size == 1:
        for digit in inner:
            shift, value = divmod(shift, digit.extent)
            start = _add(start, tuple(value * factor for factor in digit.factors))
    else:
        extent = (loop.size - 1 + shift) // prod(digit.extent for digit in inner) + 1
        loops.append(replace(loop, digits=(*inner, Digit(extent, top)), shift=shift))
    return loops, start


def _merge(loops: Sequence[Loop], fields: Sequence[int]) -> tuple[Loop, ...]:
    merged: list[Loop] = []
    for loop in loops:
        last = merged[-1] if merged and not merged[-1].digits and not loop.digits else None
        if last and all(loop.factors[field] == last.size * last.factors[field] for field in fields):
            merged[-1] = Loop(last.size * loop.size, last.factors)
        else:
            merged.append(loop)
    return tuple(merged)


def _digits(loops: Iterable[Loop]) -> list[Digit]:
    """Everything that varies, each loop's own index included."""
    return [digit for loop in loops for digit in (Digit(loop.size, loop.factors), *loop.digits)]


def _add(left: Shape, right: Shape) -> Shape:
    return tuple(a + b for a, b in zip(left, right, strict=True))
