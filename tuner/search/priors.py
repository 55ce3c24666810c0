"""What won on recorded layers, as a guess at what will win on a new one. `bench.search.priors` makes them.

They only choose what is tried first. Whatever they have never seen keeps its turn.
"""

import gzip
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from math import dist, exp, log
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Stage
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.platform import Libraries, Platform
from tuner.search import policy
from tuner.search.features import Point, problem_family, problem_point, stage_family, stage_point

SHIPPED_PRIORS = Path(__file__).parent.parent / "data" / "priors.json.gz"


class SeenProblem(Struct, frozen=True, array_like=True):
    """By `kind_of` formulation: the log of its best time over its floor, less the mean of the others'."""

    point: Point
    lags: dict[str, float]


class SeenStage(Struct, frozen=True, array_like=True):
    """The configs that beat the one it opened with, and the log of each one's speed-up."""

    point: Point
    gains: tuple[tuple[EngineConfig, float], ...]


_Seen = TypeVar("_Seen", SeenProblem, SeenStage)


class Priors(Struct, frozen=True):
    """Of one architecture and one set of libraries, by family."""

    architecture: int
    libraries: Libraries
    problems: dict[str, tuple[SeenProblem, ...]]
    stages: dict[str, tuple[SeenStage, ...]]

    def ranked(self, problem: AnyProblem, floors_us: Mapping[str, float]) -> list[str]:
        """The formulations of `floors_us`. Those that were seen swap places, by their expected times."""
        sums, weights = defaultdict[str, float](float), defaultdict[str, float](float)
        for weight, seen in _nearest(problem_point(problem), self.problems.get(problem_family(problem), ())):
            for kind, lag in seen.lags.items():
                sums[kind] += weight * lag
                weights[kind] += weight
        expected = {
            name: log(floor_us) + sums[kind] / (weights[kind] + policy.DOUBT)
            for name, floor_us in floors_us.items()
            if (kind := kind_of(name)) in weights
        }
        best_first = iter(sorted(expected, key=expected.__getitem__))
        return [next(best_first) if name in expected else name for name in floors_us]

    def configs(self, stage: Stage, applies: Callable[[EngineConfig], bool]) -> Iterator[EngineConfig]:
        """Each is the one that would have gained most on the nearest stages, beyond those before it."""
        nearest = _nearest(stage_point(stage), self.stages.get(stage_family(stage), ()))
        gains: dict[EngineConfig, dict[int, float]] = defaultdict(dict)
        total = sum(weight for weight, _ in nearest)
        for number, (weight, seen) in enumerate(nearest):
            for config, gain in seen.gains:
                gains[config][number] = gain * weight / total
        had = [0.0] * len(nearest)
        while gains:
            more = {c: sum(max(g - had[n], 0.0) for n, g in each.items()) for c, each in gains.items()}
            for config in sorted(more, key=more.__getitem__, reverse=True):
                if more[config] < policy.LEAST_PREDICTED_GAIN:
                    return
                covered = gains.pop(config)
                if applies(config):
                    had = [max(gain, covered.get(number, 0.0)) for number, gain in enumerate(had)]
                    yield config
                    break


def kind_of(formulation: str) -> str:
    """Its name without the factors that depend on the shape."""
    return re.sub(r"\d+", "", formulation)


def priors_for(platform: Platform, known: Sequence[Priors] | None = None) -> Priors | None:
    """None for another architecture. An engine's number is left out with another release of its library."""

    def strangers(priors: Priors) -> set[str]:
        theirs, ours = (msgspec.structs.asdict(each.libraries) for each in (priors, platform))
        return {name for name in ours if ours[name].split(".")[:2] != theirs[name].split(".")[:2]}

    own = (
        p for p in (_shipped() if known is None else known) if p.architecture == platform.device.architecture
    )
    if not (
        priors := min(own, key=lambda each: ("cudnn" in strangers(each), len(strangers(each))), default=None)
    ):
        return None
    foreign = strangers(priors)
    stages = {family: seen for family, seen in priors.stages.items() if family.split()[0] not in foreign}
    return msgspec.structs.replace(priors, stages=stages)


@cache
def _shipped() -> list[Priors]:
    return msgspec.json.decode(gzip.decompress(SHIPPED_PRIORS.read_bytes()), type=list[Priors])


def _nearest(point: Point, known: Sequence[_Seen]) -> list[tuple[float, _Seen]]:
    """With weights, of which the first is 1."""
    near = sorted(((dist(point, each.point), each) for each in known), key=lambda pair: pair[0])
    return [(exp((near[0][0] - far) / policy.REACH), each) for far, each in near[: policy.NEIGHBOURS]]
