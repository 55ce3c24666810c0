"""Shrinking a knob space to the values worth trying."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import prod

from msgspec.structs import replace

from tuner.graphs.errors import InputError
from tuner.knob_spaces.deny import held_knobs
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.space import KnobSpace

_LONGEST_WHOLE_RANGE = 64
_RUNG_RATIO = 1.15
_EVERY_RUNG_UP_TO = 16

# The most combinations that `core` gives an engine, by (runtime-compiled, has heuristic entries).
_CORE_SIZE = {(False, True): 2048, (False, False): 192, (True, True): 64, (True, False): 8}


def is_amount(name: str) -> bool:
    """Whether a knob says how far to divide the work, so that near values behave alike.

    The other knobs name a kernel, and their order means nothing.
    """
    return name.startswith(("SPLIT_", "TILE_CGA_"))


def reduce(space: KnobSpace) -> KnobSpace:
    """Fill in each knob's `values`: a ladder for a huge range, and whatever the heuristics set.

    Values that were already chosen are never widened. The heuristic lists stay as they are.
    """
    engines = (_reduced(engine, space.listed(engine.id)) for engine in space.engines)
    return replace(space, engines=tuple(filter(None, engines)))


def core(space: KnobSpace) -> KnobSpace:
    """The part of the reduced space that is small enough to run through.

    Each engine keeps the values that its own heuristic entries set. Its knobs then take turns to add
    their most likely value, for as long as the combinations stay within a fixed number.
    """
    space = reduce(space)
    popularity = value_counts(space.heuristics + space.fallbacks)
    engines = (_core_of(engine, space.listed(engine.id), popularity) for engine in space.engines)
    return replace(space, engines=tuple(engines))


def check_belongs(space: KnobSpace, whole: KnobSpace) -> None:
    """Raises unless `space` is a restriction of `whole`, reduced or not."""

    def ranges(engine: Engine) -> list[Knob]:
        # A reduced space may lack the knobs that the deny rules hold.
        return [replace(knob, values=()) for knob in engine.knobs if knob.name not in held_knobs(engine)]

    advertised = {engine.id: ranges(engine) for engine in whole.engines}
    for engine in space.engines:
        if space.engine_count != whole.engine_count or advertised.get(engine.id) != ranges(engine):
            raise InputError(
                f"space has an engine {engine.id} that this graph does not have on this device; "
                "start from tuner.knob_space(graph)"
            )


def configs_of(engine: Engine) -> Iterator[EngineConfig]:
    """Every combination of an engine's knob choices."""
    knobs = sorted(engine.knobs, key=lambda knob: knob.name)
    for pairs in product(*([(knob.name, value) for value in knob.choices] for knob in knobs)):
        yield EngineConfig(engine.id, pairs)


def value_counts(configs: Iterable[EngineConfig]) -> Counter[tuple[str, int]]:
    """How often each knob has each value. Engines of one family give a knob's values one meaning."""
    return Counter(pair for config in configs for pair in config.knobs)


def _reduced(engine: Engine, listed: list[EngineConfig]) -> Engine | None:
    held = held_knobs(engine)
    knobs = []
    for knob in engine.knobs:
        known = {value for config in listed if (value := config.get(knob.name)) is not None}
        if knob.values:
            known.intersection_update(knob.values)
        values = known if knob.name in held else known | _ladder(knob, known)
        if values:
            knobs.append(replace(knob, values=tuple(sorted(values))))
        elif knob.values:
            return None  # restricted to values that are all denied
    return replace(engine, knobs=tuple(knobs))


def _ladder(knob: Knob, known: set[int]) -> set[int]:
    choices = knob.choices
    if len(choices) <= _LONGEST_WHOLE_RANGE or knob.name == "KERNEL_CFG":
        return set(choices)
    positions, rung = {*range(_EVERY_RUNG_UP_TO), len(choices) - 1}, float(_EVERY_RUNG_UP_TO)
    while (rung := rung * _RUNG_RATIO) < len(choices):
        positions.add(round(rung) - 1)
    positions.update(2**power - 1 for power in range(len(choices).bit_length()))
    # The best split fills whole waves of blocks, and a heuristic's split is often a step or two from it.
    near = {v for value in known for v in (*range(value - 2, value + 3), value // 2, value * 2)}
    return {choices[position] for position in positions} | {value for value in near if value in choices}


def _core_of(engine: Engine, listed: list[EngineConfig], popularity: Counter[tuple[str, int]]) -> Engine:
    own = value_counts(listed)
    most = _CORE_SIZE[engine.runtime_compiled, bool(listed)]
    ranked = [_by_promise(knob, own, popularity) for knob in engine.knobs]
    taken = [max(1, sum((knob.name, value) in own for value in knob.values)) for knob in engine.knobs]
    grew = True
    while grew:
        grew = False
        for position, values in enumerate(ranked):
            count = taken[position]
            if count < len(values) and prod(taken) // count * (count + 1) <= most:
                taken[position] += 1
                grew = True
    knobs = (
        replace(knob, values=tuple(sorted(values[:count])))
        for knob, values, count in zip(engine.knobs, ranked, taken, strict=True)
    )
    return replace(engine, knobs=tuple(knobs))


def _by_promise(
    knob: Knob, own: Counter[tuple[str, int]], popularity: Counter[tuple[str, int]]
) -> Sequence[int]:
    def rank(value: int) -> tuple[bool, int, bool, int]:
        pair = (knob.name, value)
        off_power_of_two = is_amount(knob.name) and value.bit_count() != 1
        return (pair not in own, -popularity[pair], off_power_of_two, value)

    return sorted(knob.values, key=rank)
