"""Where to look next inside one engine: round a good config, or afresh."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from random import Random

from tuner.knob_spaces.deny import held_knobs
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.ladders import configs_of, is_amount

Counts = Counter[tuple[str, int]]

_STEPS = (1, 2, 3, 4, 6, 9, 14)  # in rungs, away from an amount's present value
_TWO_KNOB_DRAWS = 160
_CROSSINGS = 8
_SMALL_ENGINE = 64
_FOLLOW_HEURISTICS = 0.8


def one_knob_changes(
    engine: Engine, centre: EngineConfig, popularity: Counts, rng: Random
) -> Iterator[EngineConfig]:
    """The knobs take turns, each with its most promising value first."""
    changes = [
        [(knob.name, value) for value in _other_values(knob, centre.get(knob.name), popularity, rng)]
        for knob in rng.sample(engine.knobs, len(engine.knobs))
    ]
    for turn in zip_longest(*changes):
        yield from (centre.changed(*change) for change in turn if change)


def crossings(centre: EngineConfig, others: Sequence[EngineConfig]) -> Iterator[EngineConfig]:
    """Other good kernels, dividing the work as `centre` does.

    Few combinations of the knobs that name a kernel exist, so one change seldom reaches another kernel.
    """
    amounts = {name: value for name, value in centre.knobs if is_amount(name)}
    crossed = (EngineConfig.of(centre.engine, dict(other.knobs) | amounts) for other in others)
    yield from list(dict.fromkeys(crossed))[:_CROSSINGS]


def two_knob_changes(
    engine: Engine, centre: EngineConfig, popularity: Counts, rng: Random
) -> Iterator[EngineConfig]:
    others = {k.name: _other_values(k, centre.get(k.name), popularity, rng) for k in engine.knobs}
    names = [name for name, values in others.items() if values]
    for _ in range(_TWO_KNOB_DRAWS if len(names) > 1 else 0):
        knobs = dict(centre.knobs)
        for name in rng.sample(names, 2):
            knobs[name] = others[name][int(rng.random() ** 2 * len(others[name]))]
        yield EngineConfig.of(engine.id, knobs)


def fresh_draws(engine: Engine, popularity: Counts, rng: Random) -> Iterator[EngineConfig]:
    """Configs for an engine with no good one yet; without end, unless the engine is small.

    Only about one uniform draw in a hundred builds, so values are mostly borrowed from the heuristic
    entries of the other engines.
    """
    if engine.size <= _SMALL_ENGINE:
        configs = list(configs_of(engine))
        yield from rng.sample(configs, len(configs))
        return
    likely = {knob.name: _likely_values(knob, popularity) for knob in engine.knobs}
    while True:
        knobs = {
            knob.name: rng.choice(likely[knob.name] if rng.random() < _FOLLOW_HEURISTICS else knob.values)
            for knob in engine.knobs
        }
        yield EngineConfig.of(engine.id, knobs)


def projected(engine: Engine, config: EngineConfig) -> EngineConfig:
    """`config`, with each knob that a user has restricted moved to its nearest permitted value."""
    knobs = dict(config.knobs)
    for knob in engine.knobs:
        if knob.values:
            knobs[knob.name] = knob.values[_nearest(knob.values, knobs.get(knob.name, 0))]
    return EngineConfig.of(engine.id, knobs)


def adapted(engine: Engine, config: EngineConfig) -> EngineConfig | None:
    """Another problem's config, on the values that this reduced engine offers.

    A knob that the deny rules hold comes out as this problem's heuristics set it, or is left out. None if
    the id belongs to another engine here, as it may in another version of cuDNN.
    """
    offered = {knob.name: knob.values for knob in engine.knobs}
    if not {name for name, _ in config.knobs} <= offered.keys() | held_knobs(engine).keys():
        return None
    known = [(name, value) for name, value in config.knobs if name in offered]
    return EngineConfig.of(engine.id, {n: offered[n][_nearest(offered[n], value)] for n, value in known})


def _other_values(knob: Knob, present: int | None, popularity: Counts, rng: Random) -> list[int]:
    values: Iterable[int]
    if is_amount(knob.name):
        at = _nearest(knob.values, present or 0)
        positions = [at, *(at + sign * step for step in _STEPS for sign in rng.sample((1, -1), 2))]
        values = [knob.values[position] for position in positions if 0 <= position < len(knob.values)]
        values += [value for value in knob.values if popularity[knob.name, value]]
    else:
        values = sorted(rng.sample(knob.values, len(knob.values)), key=lambda v: not popularity[knob.name, v])
    return [value for value in dict.fromkeys(values) if value != present]


def _likely_values(knob: Knob, popularity: Counts) -> Sequence[int]:
    listed = [value for value in knob.values if popularity[knob.name, value]]
    return listed or (knob.values[:4] if is_amount(knob.name) else knob.values)


def _nearest(values: Sequence[int], target: int) -> int:
    return min(range(len(values)), key=lambda position: abs(values[position] - target))
