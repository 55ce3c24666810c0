"""Ordering a contraction's digits so that neighbouring threads touch neighbouring memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product as combinations
from math import gcd
from typing import NamedTuple

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import Affine, ceil_div
from tuner.graphs.problem import Problem
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.providers.triton.contraction import Access, Bound, Contraction, Digits, Dimension, contraction_of

WARP = 32
DIVIDING_CYCLES = 0.2  # of a multiprocessor, to find the digits and test the bounds of one element

_LEAST_ASYNC_BYTES = 4
_SECTOR_BYTES = 32
_CYCLES_PER_SECTOR = 0.5
_CYCLES_PER_INSTRUCTION = (
    2.5  # of a warp's load or store, with its address and its pass through shared memory
)
_USUAL_TILE = 128


class Walk(NamedTuple):
    """How a tile of a tensor is moved: threads run along one dimension, with `width` elements each."""

    cycles: float  # of a multiprocessor, for each element
    along: Dimension
    width: int
    contiguous_bytes: int  # along that dimension
    is_asynchronous: bool  # whether `cp.async` can load it. Triton pipelines no other load
    divides: bool = False  # whether a thread needs other digits for each element that it moves


class Arrangement(NamedTuple):
    product: Contraction
    a: Walk
    b: Walk
    out: Walk
    # Above 1, so many neighbouring columns lie between two rows in memory, and are stored as rows.
    interleaved: int


@lru_cache(maxsize=64)
def arranged(problem: Problem) -> Arrangement:
    """Each dimension follows one of the two tensors that have it, whichever moves the data faster."""
    logical = contraction_of(problem)
    a, b, *_, out = logical.accesses
    m, n, k = logical.length("m"), logical.length("n"), logical.length("k")
    moved = (m * k * ceil_div(n, _USUAL_TILE), n * k * ceil_div(m, _USUAL_TILE), m * n)

    def orders(dimension: Dimension, *accesses: Access) -> list[Digits]:
        return list(dict.fromkeys(_ordered(logical, dimension, access) for access in accesses))

    def cycles(each: Arrangement) -> float:
        return sum(count * walk.cycles for count, walk in zip(moved, (each.a, each.b, each.out), strict=True))

    arrangements = []
    for rows, columns, terms in combinations(orders("m", a, out), orders("n", out, b), orders("k", a, b)):
        ordered = replace(logical, digits={**logical.digits, "m": rows, "n": columns, "k": terms})
        arrangements.append(_arrangement(_merged(ordered)))
    return min(arrangements, key=cycles)


def runs(product: Contraction, forms: Sequence[Affine], digits: Digits) -> dict[int, int]:
    """Joins the neighbouring digits that all of `forms` treat as one, such as the pixels of a 1x1 layer.

    It gives the innermost digit of each run with the run's extent, outermost run first.
    """
    extents: dict[int, int] = {}
    for digit in reversed(digits):
        inner = next(reversed(extents), None)
        if (
            inner is not None
            and digit not in product.tap_counts
            and all(form.terms.get(digit, 0) == form.terms.get(inner, 0) * extents[inner] for form in forms)
        ):
            extents[inner] *= product.extents[digit]
        else:
            extents[digit] = product.extents[digit]
    return dict(reversed(extents.items()))


def vector_width(product: Contraction, access: Access, digits: Digits) -> int:
    """How many elements along `digits` are contiguous, aligned, and all inside the bounds or all outside."""
    if not digits or access.stride(digits[-1]) != 1 or digits[-1] in product.tap_counts:
        return 1
    extents, inner = runs(product, access.forms, digits), digits[-1]
    width = gcd(ALIGNMENT_BYTES // DTYPES[access.dtype].item_bytes, extents[inner])
    joined = {inner, *(digit for digit in digits if digit not in extents)}
    for form, size in ((access.address, 0), *access.bounds):
        if factor := form.terms.get(inner):
            others = (value for variable, value in form.terms.items() if variable not in joined)
            width = gcd(width, form.offset, size, *others) if factor == 1 else 1
    return width


def _ordered(product: Contraction, dimension: Dimension, access: Access) -> Digits:
    # Taps whose count varies stay outermost, where they are the same for a whole tile.
    def place(digit: int) -> tuple[bool, int]:
        return digit not in product.tap_counts, -abs(access.stride(digit))

    return tuple(sorted(product.digits[dimension], key=place))


def _merged(product: Contraction) -> Contraction:
    """With one digit for each run that all tensors share."""
    forms = [form for access in product.accesses for form in access.forms]
    extents, digits, gone = list(product.extents), dict(product.digits), set[int]()
    for dimension in ("batch", "m", "n", "k"):
        kept = runs(product, forms, digits[dimension])
        gone.update(digit for digit in digits[dimension] if digit not in kept)
        digits[dimension] = tuple(kept)
        extents = [kept.get(variable, extent) for variable, extent in enumerate(extents)]

    def pruned(form: Affine) -> Affine:
        return Affine(
            {n: factor for n, factor in form.terms.items() if factor and n not in gone}, form.offset
        )

    accesses = [
        each._replace(
            address=pruned(each.address),
            bounds=tuple(Bound(pruned(form), size) for form, size in each.bounds),
        )
        for each in product.accesses
    ]
    return replace(product, extents=extents, digits=digits, accesses=accesses)


def _arrangement(product: Contraction) -> Arrangement:
    a, b, *_, out = product.accesses

    def best(access: Access, one: Dimension, other: Dimension) -> Walk:
        walks = []
        for along, across in ((one, other), (other, one)):
            walk = _walk(product, access, along, product.digits[along])
            is_compound = len(runs(product, access.forms, product.digits[across])) > 1
            walks.append(walk._replace(divides=is_compound and walk.width == 1))

        def cycles(walk: Walk) -> float:
            # The digits of the shorter dimension, such as a small window's, can be found ahead of time.
            is_shorter = product.length(walk.along) < max(product.length(one), product.length(other))
            return walk.cycles + DIVIDING_CYCLES * (walk.divides and is_shorter)

        return min(walks, key=cycles)

    stored, interleaved = best(out, "n", "m"), 1
    rows, columns = product.digits["m"], product.digits["n"]
    if rows and len(columns) > 1 and out.stride(columns[-1]) == 1:
        count = product.extents[columns[-1]]
        if count in (2, 4, 8) and out.stride(rows[-1]) == count:
            stored, interleaved = _walk(product, out, "m", (*rows, columns[-1])), count
    return Arrangement(product, best(a, "k", "m"), best(b, "k", "n"), stored, interleaved)


def _walk(product: Contraction, access: Access, along: Dimension, digits: Digits) -> Walk:
    """Costs what one warp does at the start of the dimension."""
    width, item_bytes = vector_width(product, access, digits), DTYPES[access.dtype].item_bytes
    threads = min(WARP, product.size(digits) // width)
    sectors = set()
    for thread in range(threads):
        address, rest = 0, thread * width
        for digit in reversed(digits):
            rest, value = divmod(rest, product.extents[digit])
            address += value * access.stride(digit)
        sectors.add(address * item_bytes // _SECTOR_BYTES)
    cycles = _CYCLES_PER_INSTRUCTION / WARP + _CYCLES_PER_SECTOR * len(sectors) / threads
    is_contiguous = digits and access.stride(digits[-1]) == 1
    run = runs(product, [access.address], digits)[digits[-1]] if is_contiguous else 1
    return Walk(cycles / width, along, width, run * item_bytes, width * item_bytes >= _LEAST_ASYNC_BYTES)
