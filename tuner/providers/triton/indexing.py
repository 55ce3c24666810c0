"""Writing the Triton code that turns a tile's position into pointers and masks.

Triton vectorises and pipelines an access only if it can prove it contiguous and aligned, with a mask that
is constant over each vector. So an address is written as a function of the vector's number, plus the place
in the vector. Triton's own analysis sees through that form.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd, prod

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import Affine
from tuner.providers.triton.arrangement import runs, vector_width
from tuner.providers.triton.contraction import Access, Contraction, Digits


@dataclass
class Axis:
    """One side of a tile: `size` consecutive values of the number with these digits, from `tile * size`."""

    name: str
    digits: Digits
    size: int
    tile: str
    lines: list[str]  # where its indices are computed


def unravel(number: str, names: Sequence[str], extents: Sequence[int | str]) -> list[str]:
    """Assignments of the digits of `number`. The outermost is not wrapped, so a mask must cover it."""
    lines = []
    for position in reversed(range(len(names))):
        lines.append(f"{names[position]} = {number}" + (f" % {extents[position]}" if position else ""))
        number = f"{number} // {extents[position]}"
    return lines


def scalars(digits: Iterable[int]) -> list[str]:
    """The names of variables that have one value in the whole tile."""
    return [f"v{digit}" for digit in digits]


def addressed(
    product: Contraction, pointer: str, access: Access, axes: Sequence[Axis], whole: bool = True
) -> tuple[str, str]:
    """Expressions for the pointers of a tile and for its mask, which is "" if none is needed.

    Threads run along the last axis. Unless `whole`, an axis that the tensor lacks is left to broadcast.
    """
    used = {variable for form in access.forms for variable in form.terms}
    width = gcd(vector_width(product, access, axes[-1].digits), axes[-1].size)
    sides = [
        _Side(
            pointer,
            axis,
            runs(product, access.forms, axis.digits),
            width if axis is axes[-1] else 1,
            _spread(position, len(axes)),
        )
        for position, axis in enumerate(axes)
        if whole or used.intersection(axis.digits)
    ]
    in_tile = {digit for axis in axes for digit in axis.digits}

    def parts(form: Affine, cast: str = "") -> tuple[list[str], list[str]]:
        """The terms that the whole tile shares, and those along each side."""
        shared = [_term(f"v{n}{cast}", factor) for n, factor in form.terms.items() if n not in in_tile]
        return shared + [str(form.offset)] * bool(form.offset), [side.sum(form, cast) for side in sides]

    shared, along = parts(access.address, ".to(tl.int64)" * access.needs_64_bits)
    pointers = [pointer, *([f"({' + '.join(shared)})"] if shared else [])]
    pointers += [side.offsets(terms) for side, terms in zip(sides, along, strict=True)]

    tests = [test for side in sides if (test := side.test())]
    for form, size in access.bounds:
        shared, along = parts(form)
        terms = [f"({each}){side.spread}" for side, each in zip(sides, along, strict=True) if each]
        value = " + ".join(shared + terms) if form.terms else f"tl.full((), {form.offset}, tl.int32)"
        least, most = product.reach(form)
        tests += [f"({value} >= 0)"] * (least < 0) + [f"({value} < {size})"] * (most >= size)
    expression = " + ".join(pointers)
    if width == 1 and len(sides) == len(axes) > 1 and axes[-1].size > 1:
        expression = _steered(expression, len(axes), DTYPES[access.dtype].item_bytes)
    return expression, " & ".join(tests)


def _steered(pointers: str, rank: int, item_bytes: int) -> str:
    """Makes threads run along the last axis where single elements are moved.

    Triton takes the axis that it believes most contiguous, and its versions break a tie in opposite ways.
    The claim cannot lead to a vector access, as it comes with an alignment of just one element.
    """
    return f"tl.multiple_of(tl.max_contiguous({pointers}, {[1] * (rank - 1) + [2]}), {[item_bytes] * rank})"


class _Side:
    """An axis as one tensor sees it: in that tensor's runs of digits, and counted in vectors of `width`."""

    def __init__(self, tensor: str, axis: Axis, extents: dict[int, int], width: int, spread: str) -> None:
        self.axis, self.width, self.spread = axis, width, spread
        self.length = prod(extents.values())
        self.number = f"{tensor}_{axis.name}"
        self.names = {digit: f"{self.number}_v{digit}" for digit in extents}
        self.range = f"tl.arange(0, {axis.size})"
        within = self.range + (f" // {width}" if width > 1 else "")
        axis.lines.append(f"{self.number} = {axis.tile} * {axis.size // width} + {within}")
        radices = [extent // self._unit(digit) for digit, extent in extents.items()]
        axis.lines += unravel(self.number, list(self.names.values()), radices)

    def sum(self, form: Affine, cast: str) -> str:
        """What this side adds to `form` at the start of each vector."""
        own = (digit for digit in self.names if digit in form.terms)
        return " + ".join(_term(self.names[n] + cast, form.terms[n] * self._unit(n)) for n in own)

    def offsets(self, starts: str) -> str:
        place = f" + {self.range} % {self.width}" if self.width > 1 else ""
        return f"({starts or f'{self.number} * 0'}{place}){self.spread}"

    def test(self) -> str:
        is_ragged = self.length % self.axis.size
        return f"({self.number} < {self.length // self.width}){self.spread}" if is_ragged else ""

    def _unit(self, digit: int) -> int:
        return self.width if digit == self.axis.digits[-1] else 1


def _term(name: str, factor: int) -> str:
    return name if factor == 1 else f"{name} * {factor}"


def _spread(position: int, rank: int) -> str:
    return f"[{', '.join(':' if each == position else 'None' for each in range(rank))}]" * (rank > 1)
