"""Choosing the layers to replace from times of the whole graph."""

from collections import deque
from collections.abc import Callable, Sequence
from statistics import median, quantiles
from typing import NamedTuple

from msgspec import Struct

_LEAST_GAIN = 0.01  # a smaller one is a tie
_LEAST_WON = 0.75  # the share of the pairs of samples that a winner must take
_WIDEST_SPREAD = 0.1  # of the middle half of a race's ratios
MOST_FURTHER_COMPILES = 4


class Choice(Struct, frozen=True):
    """A way to compile a graph. With no layers it is Inductor's own."""

    layers: tuple[int, ...] = ()  # by their places among the graph's patterns
    own_layout: bool = False  # the model's, in place of channels-last


class Verdict(Struct, frozen=True):
    plan: Choice  # it comes first, since `cache prune` knows our files by it
    before_us: float
    after_us: float
    whole_us: float  # with every layer replaced that wins by itself
    captured: bool = False  # whether these are times of CUDA graphs
    own_winners: str = ""  # with the model's own layout, a digest of its plans
    expires_s: float | None = None  # since the epoch, if noise may have decided it


class Layer(NamedTuple):
    kind: str
    gain_us: float  # by itself, or 0


Pairs = Sequence[tuple[float, float]]


def is_faster(pairs: Pairs) -> bool:
    """Whether the second of each pair of times is less than the first, beyond noise."""
    won = sum(second < first for first, second in pairs)
    return won >= _LEAST_WON * len(pairs) and _ratio(pairs) < 1 - _LEAST_GAIN


def is_in_doubt(pairs: Pairs) -> bool:
    """Whether the pairs disagree widely on the winner, as they do when other work takes turns on the GPU."""
    low, _, high = quantiles(second / first for first, second in pairs)
    return low < 1 < high and high - low > _WIDEST_SPREAD


def search(
    layers: Sequence[Layer], race: Callable[[Choice, Choice], Pairs], two_layouts: bool = False
) -> Verdict:
    """`race` times the best choice so far and a new one in turn, which takes a compile.

    The model's own layout has problems of its own to tune, so it is tried only if channels-last does not win.
    """
    plain, whole = Choice(), Choice(tuple(range(len(layers))))
    pairs = race(plain, whole)
    before_us = median(first for first, _ in pairs)
    whole_us = before_us * _ratio(pairs)
    if is_faster(pairs):
        return Verdict(whole, before_us, whole_us, whole_us)
    if two_layouts and is_faster(pairs := race(plain, own := Choice(whole.layers, own_layout=True))):
        return Verdict(own, before_us, before_us * _ratio(pairs), whole_us)

    def gain_us(numbers: Sequence[int]) -> float:
        return sum(layers[number].gain_us for number in numbers)

    best, best_us, compiles = plain, before_us, int(two_layouts)
    regions = deque(_split(whole.layers, layers))
    while regions and compiles < MOST_FURTHER_COMPILES:
        region = regions.popleft()
        if gain_us(region) < _LEAST_GAIN * before_us:
            continue
        choice = Choice(tuple(sorted({*best.layers, *region})))
        if gain_us(choice.layers) < gain_us(whole.layers):  # or else it is the whole again
            compiles += 1
            if is_faster(pairs := race(best, choice)):
                best, best_us = choice, best_us * _ratio(pairs)
                continue
        regions += _split(region, layers)
    return Verdict(best, before_us, best_us, whole_us)


def _ratio(pairs: Pairs) -> float:
    return median(second / first for first, second in pairs)


def _split(region: Sequence[int], layers: Sequence[Layer]) -> list[Sequence[int]]:
    """By kind, since layers of a kind tend to lose together, and then into halves. The best comes first."""
    kinds = sorted({layers[number].kind for number in region})
    gaining = [place for place, number in enumerate(region) if layers[number].gain_us]
    parts: list[Sequence[int]] = []
    if len(kinds) > 1:
        parts = [[number for number in region if layers[number].kind == kind] for kind in kinds]
    elif len(gaining) > 1:
        middle = gaining[len(gaining) // 2]
        parts = [region[:middle], region[middle:]]
    return sorted(parts, key=lambda part: -sum(layers[number].gain_us for number in part))
