"""What a search's trials say: which knobs mattered, and why candidates were rejected."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from msgspec import Struct

from tuner.graphs.stages import AS_GIVEN
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.result import time_of

_FIGURE = re.compile(r"\d[\d.,e+-]*")


class KnobEffect(Struct, frozen=True):
    """`ratio` is the slowest time over the fastest among trials that differ in this knob alone.

    It is the median over `comparisons` such sets. A search tries good values far more often than others,
    so averages over all trials would credit a knob with the work of those that moved with it.
    """

    engines: str
    knob: str
    ratio: float
    comparisons: int


class Rejection(Struct, frozen=True):
    """`reasons` has an example of each kind with how many were like it, the commonest first."""

    outcome: Outcome
    count: int
    reasons: list[tuple[str, int]]


def engines_text(candidate: Candidate) -> str:
    """A candidate without its knobs, such as "engine 62" or "channels_last 1|62|1"."""
    engines = "|".join(str(config.engine) for config in candidate.configs)
    return f"{'engine' if candidate.formulation == AS_GIVEN else candidate.formulation} {engines}"


def timed(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.outcome is Outcome.TIMED]


def by_engines(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    """The timed trials of each choice of formulation and engines. Both come fastest first."""
    groups = defaultdict(list)
    for trial in sorted(timed(trials), key=time_of):
        groups[engines_text(trial.candidate)].append(trial)
    return dict(groups)


def knob_effects(engines: str, trials: Sequence[Trial]) -> list[KnobEffect]:
    """For the timed trials of one choice of engines. The largest effect is first."""
    times_us: dict[str, dict[frozenset[tuple[str, int]], list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for trial in trials:
        configs = trial.candidate.configs
        knobs = frozenset(
            (name if len(configs) == 1 else f"stage {stage} {name}", value)
            for stage, config in enumerate(configs, start=1)
            for name, value in config.knobs
        )
        for name, value in knobs:
            times_us[name][knobs - {(name, value)}].append(time_of(trial))
    effects = []
    for name, sets in times_us.items():
        if ratios := [max(times) / min(times) for times in sets.values() if len(times) > 1]:
            effects.append(KnobEffect(engines, name, median(ratios), len(ratios)))
    return sorted(effects, key=lambda effect: (-effect.ratio, effect.knob))


def rejections(trials: Sequence[Trial], outcomes: dict[str, int]) -> list[Rejection]:
    """Counts come from `outcomes`, as the cache counts unsupported trials without keeping them."""
    kinds: dict[Outcome, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if trial.reason:
            kinds[trial.outcome][_FIGURE.sub("#", trial.reason)].append(trial.reason)
    found = []
    for outcome in Outcome:
        if outcome is not Outcome.TIMED and (count := outcomes.get(outcome.value)):
            alike = sorted(kinds[outcome].values(), key=len, reverse=True)
            found.append(Rejection(outcome, count, [(reasons[0], len(reasons)) for reasons in alike]))
    return sorted(found, key=lambda rejection: -rejection.count)
