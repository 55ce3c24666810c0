"""Make the priors that are shipped from recorded searches. Needs no GPU.

    python -m bench.search.priors [RECORDING.json.gz ...] [--output FILE.json.gz]

Any recording will do: those of `survey`, of `record` and of `cudnn-tuner tune --record`. By default they are
the ones in this folder.
"""

import argparse
import gzip
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import log
from pathlib import Path
from statistics import fmean

import msgspec

from bench.search.composed import Composed, Table
from tuner.graphs.stages import Stage, stage_key
from tuner.graphs.workload import Item
from tuner.knob_spaces.platform import Device, Libraries, Platform
from tuner.measure.recording import read_recording
from tuner.memory_plan import memory_plan
from tuner.search.features import Point, problem_family, problem_point, stage_family, stage_point
from tuner.search.formulation_queue import formulation_floor_us
from tuner.search.priors import SHIPPED_PRIORS, Priors, SeenProblem, SeenStage, kind_of

RECORDINGS = sorted(Path(__file__).parent.glob("*.json.gz"))
MOST_BYTES = 2_000_000
KEPT_CONFIGS = 32  # of each stage
LEAST_GAIN = 0.01  # less is timing noise


def network_of(item: Item) -> str:
    """Layers are named NETWORK/NUMBER. One that is not stands alone."""
    return item.name.partition("/")[0]


def made(platform: Platform, layers: Iterable[Composed]) -> Priors:
    problems, stages = defaultdict(list), defaultdict(list)
    for layer in layers:
        if len(lags := _lags(layer, platform.device)) > 1:
            problem = layer.recorded.item.problem
            problems[problem_family(problem)].append(SeenProblem(_rounded(problem_point(problem)), lags))
        for stage, seen in dict(_stages(layer)).items():
            stages[stage_family(stage)].append(seen)
    tables = ({family: tuple(seen) for family, seen in sorted(each.items())} for each in (problems, stages))
    return Priors(platform.device.architecture, platform.libraries, *tables)


def left_out(platform: Platform, layers: Sequence[Composed]) -> Callable[[Item], Priors]:
    """For a layer, the priors that were made without its network, and without its like in another."""
    lessons = [(each.recorded.item, made(platform, [each])) for each in layers]

    def priors(item: Item) -> Priors:
        others = (
            p
            for other, p in lessons
            if network_of(other) != network_of(item) and other.problem != item.problem
        )
        return _joined(platform, others)

    return priors


def _joined(platform: Platform, parts: Iterable[Priors]) -> Priors:
    whole = Priors(platform.device.architecture, platform.libraries, {}, {})
    for part in parts:
        for table, added in ((whole.problems, part.problems), (whole.stages, part.stages)):
            table.update({family: table.get(family, ()) + seen for family, seen in added.items()})
    return whole


def _lags(layer: Composed, device: Device) -> dict[str, float]:
    recorded, by_kind = layer.recorded, defaultdict(list)
    for formulation in (each.formulation for each in recorded.formulations[1:]):
        if (table := layer.tables[formulation.name]).swept:
            once = memory_plan(recorded.item.problem, formulation).once
            floor_us = formulation_floor_us(formulation, once, device, recorded.limits)
            by_kind[kind_of(formulation.name)].append(log(_best_us(table) / floor_us))
    mean = fmean([lag for lags in by_kind.values() for lag in lags] or [0.0])
    return {kind: round(fmean(lags) - mean, 3) for kind, lags in by_kind.items()}


def _stages(layer: Composed) -> Iterator[tuple[Stage, SeenStage]]:
    """A stage that several formulations share comes last with the fastest of them."""
    timed = [
        each.formulation for each in layer.recorded.formulations if layer.tables[each.formulation.name].swept
    ]
    for formulation in sorted(timed, key=lambda each: -_best_us(layer.tables[each.name])):
        table, once = (
            layer.tables[formulation.name],
            memory_plan(layer.recorded.item.problem, formulation).once,
        )
        for stage, key, untimed in zip(formulation.stages, table.keys, once, strict=True):
            added_us = {c: s.added_us for (k, c), s in table.swept.items() if k == key and s.trial.time_us}
            if untimed or len(added_us) < 2:
                continue
            opening_us = _best_us(table) - min(added_us.values())  # with the other stages at their best
            gains = (
                (config, round(log(opening_us / (opening_us + us)), 3)) for config, us in added_us.items()
            )
            best = sorted((pair for pair in gains if pair[1] >= LEAST_GAIN), key=lambda pair: -pair[1])
            yield stage_key(stage), SeenStage(_rounded(stage_point(stage)), tuple(best[:KEPT_CONFIGS]))


def _best_us(table: Table) -> float:
    """Noise adds up in a composed time, so it is not believed far below what was measured."""
    return max(table.optimum_us, 0.9 * min(trial.time_us for trial in table.whole.values() if trial.time_us))


def _rounded(point: Point) -> Point:
    return tuple(round(each, 2) for each in point)


def layers_in(paths: Iterable[Path]) -> list[tuple[Platform, list[Composed]]]:
    """Recordings of one architecture and one set of libraries are pooled."""
    pooled: dict[tuple[int, Libraries], tuple[Platform, list[Composed]]] = {}
    for recording in map(read_recording, paths):
        key = recording.platform.device.architecture, recording.platform.libraries
        timed = (each for each in recording.problems if any(trial.time_us for trial in each.trials))
        pooled.setdefault(key, (recording.platform, []))[1].extend(map(Composed, timed))
    return list(pooled.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("recordings", nargs="*", type=Path, default=RECORDINGS)
    parser.add_argument("--output", type=Path, default=SHIPPED_PRIORS)
    arguments = parser.parse_args()
    priors = [made(*each) for each in layers_in(arguments.recordings)]
    packed = gzip.compress(msgspec.json.encode(priors), mtime=0)
    if len(packed) > MOST_BYTES:
        parser.error(f"the priors take {len(packed):,} bytes, over {MOST_BYTES:,}; give fewer recordings")
    arguments.output.write_bytes(packed)
    for each in priors:
        counts = (sum(map(len, table.values())) for table in (each.problems, each.stages))
        print(
            f"sm_{each.architecture}, cuDNN {each.libraries.cudnn}:", "{} problems, {} stages".format(*counts)
        )
    print(f"{arguments.output}: {len(packed):,} bytes")


if __name__ == "__main__":
    main()
