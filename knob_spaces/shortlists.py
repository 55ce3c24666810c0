"""The knob space of one of our kernels, from the configs that fit and a rough model of their cost."""

from collections.abc import Callable, Iterable, Mapping

from tuner.knob_spaces.engines import Engine, EngineConfig, Knob

GUESSES = 8  # each takes a compile


def engines_of(configs: Iterable[EngineConfig], notes: tuple[str, ...] = ()) -> tuple[Engine, ...]:
    """Each knob offers the values that some config gives it."""
    offered: dict[int, dict[str, set[int]]] = {}
    for config in configs:
        knobs = offered.setdefault(config.engine, {})
        for name, value in config.knobs:
            knobs.setdefault(name, set()).add(value)
    return tuple(
        Engine(number, tuple(knob_of(name, values) for name, values in knobs.items()), notes)
        for number, knobs in sorted(offered.items())
    )


def knob_of(name: str, values: Iterable[int]) -> Knob:
    ordered = tuple(sorted(values))
    return Knob(name, ordered[0], ordered[-1], 1, ordered)


def varied_guesses(
    costs: Mapping[EngineConfig, float], handicap: Callable[[set[str], int], float]
) -> tuple[EngineConfig, ...]:
    """The cheapest few. The model is rough, so a config that is much like an earlier guess is worth less.

    Each guess multiplies the costs of its engine's other configs by their `handicap`, which is given the
    names of the knobs that the two agree on, and the number that they differ in.
    """
    left = dict(costs)
    guesses: list[EngineConfig] = []
    while left and len(guesses) < GUESSES:
        guesses.append(guess := min(left, key=left.__getitem__))
        del left[guess]
        settings = set(guess.knobs)
        for config in left:
            if config.engine == guess.engine:
                same = {name for name, _ in settings.intersection(config.knobs)}
                left[config] *= handicap(same, len(config.knobs) - len(same))
    return tuple(guesses)


def completed(config: EngineConfig, ranked: Iterable[EngineConfig]) -> EngineConfig:
    """A knob that is left out takes its value in the first of `ranked` that has the same engine."""
    default = next((each for each in ranked if each.engine == config.engine), config)
    return EngineConfig.of(config.engine, dict(default.knobs + config.knobs))
