"""Where to look next inside one engine: round a good config, or afresh."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from random import Random

from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.ladders import configs_of, is_amount
from tuner.knob_spaces.space import KnobSpace
from tuner.search import policy

Counts = Counter[tuple[str, int]]


def around(engine: Engine, centre: EngineConfig, popularity: Counts, rng: Random) -> Iterator[EngineConfig]:
    """Changes of one knob, the knobs taking turns with their most promising values first."""
    changes = [
        [centre.changed(knob.name, v) for v in _other_values(knob, centre.get(knob.name), popularity, rng)]
        for knob in rng.sample(engine.knobs, len(engine.knobs))
    ]
    return (config for turn in zip_longest(*changes) for config in turn if config)


def fresh_draws(engine: Engine, popularity: Counts, rng: Random) -> Iterator[EngineConfig]:
    """Configs for an engine with no good one yet.

    Only about one uniform draw in a hundred builds, so values are mostly borrowed from the heuristic
    entries of the other engines.
    """
    if engine.size <= policy.SMALL_ENGINE:
        configs = list(configs_of(engine))
        yield from rng.sample(configs, len(configs))
        return
    likely = {knob.name: _likely_values(knob, popularity) for knob in engine.knobs}
    for _ in range(policy.FRESH_DRAWS):
        knobs = {
            knob.name: rng.choice(
                likely[knob.name] if rng.random() < policy.FOLLOW_HEURISTICS else knob.values
            )
            for knob in engine.knobs
        }
        yield EngineConfig.of(engine.id, knobs)


def projected(whole: KnobSpace, within: KnobSpace) -> KnobSpace:
    """`within`, with the lists of `whole`, whose restricted knobs move to their nearest permitted values."""
    engines = {engine.id: engine for engine in within.engines}

    def moved(config: EngineConfig) -> EngineConfig:
        restricted = (knob for knob in engines[config.engine].knobs if knob.values)
        values = {k.name: nearest(k.values, config.get(k.name)) for k in restricted}
        return EngineConfig.of(config.engine, dict(config.knobs) | values)

    lists = (
        dict.fromkeys(moved(c) for c in each if c.engine in engines)
        for each in (whole.heuristics, whole.fallbacks)
    )
    return KnobSpace(whole.engine_count, within.engines, *map(tuple, lists))


def _other_values(knob: Knob, present: int | None, popularity: Counts, rng: Random) -> list[int]:
    values: Iterable[int]
    if is_amount(knob.name):
        at = knob.values.index(nearest(knob.values, present))
        positions = [at, *(at + sign * step for step in policy.STEPS for sign in rng.sample((1, -1), 2))]
        values = [knob.values[position] for position in positions if 0 <= position < len(knob.values)]
        values += [value for value in knob.values if popularity[knob.name, value]]
    else:
        values = sorted(rng.sample(knob.values, len(knob.values)), key=lambda v: not popularity[knob.name, v])
    return [value for value in dict.fromkeys(values) if value != present]


def _likely_values(knob: Knob, popularity: Counts) -> Sequence[int]:
    listed = [value for value in knob.values if popularity[knob.name, value]]
    return listed or (knob.values[:4] if is_amount(knob.name) else knob.values)


def nearest(values: Iterable[int | None], target: int | None) -> int:
    """`values` holds at least one number."""
    return min((value for value in values if value is not None), key=lambda value: abs(value - (target or 0)))
