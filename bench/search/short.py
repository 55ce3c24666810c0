"""Compare short searches with long ones, on layers of networks that the priors never saw. Needs no GPU.

    python -m bench.search.short [--seconds 0.3] [--output FILE.json] [CASE ...]

All times are replayed, and the host is charged a fixed time for each trial, so that a run repeats exactly.
`short_live` measures the same on a GPU.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, geometric_mean

from msgspec.structs import replace

from bench.search.composed import Composed
from bench.search.priors import KEPT_CONFIGS, left_out, made
from bench.search.quality import LAYERS, runs
from tuner.graphs.workload import Item
from tuner.knob_spaces.platform import Platform
from tuner.measure.recording import SHIPPED_RECORDING, Recording, read_recording
from tuner.search.budget import Budget
from tuner.search.features import stage_family, stage_point
from tuner.search.priors import Priors, SeenStage, priors_for

LONG_S = 4.0
Source = Callable[[Item], Priors | None]


def misleading(platform: Platform, layers: Sequence[Composed]) -> Priors:
    """Knows these very layers, and recommends their worst formulations and their slowest configs."""
    honest, stages = made(platform, layers), {}
    for layer in layers:
        for formulation in (each.formulation for each in layer.recorded.formulations):
            table = layer.tables[formulation.name]
            for stage, key in zip(formulation.stages, table.keys, strict=True):
                added_us = {c: swept.added_us for (k, c), swept in table.swept.items() if k == key}
                worst = sorted(added_us, key=added_us.__getitem__, reverse=True)[:KEPT_CONFIGS]
                seen = SeenStage(stage_point(stage), tuple((config, 1.0) for config in worst))
                stages.setdefault(stage_family(stage), []).append(seen)
    problems = {
        family: tuple(replace(each, lags={kind: -lag for kind, lag in each.lags.items()}) for each in seen)
        for family, seen in honest.problems.items()
    }
    return replace(honest, problems=problems, stages={family: tuple(seen) for family, seen in stages.items()})


def sources(recording: Recording) -> dict[str, Source]:
    """Priors from `recording`, as each case would have them."""
    platform, layers = recording.platform, [*map(Composed, recording.problems)]
    honest, wrong = left_out(platform, layers), cache(lambda: misleading(platform, layers))
    other_cudnn = replace(platform, libraries=replace(platform.libraries, cudnn="99.0.0"))
    return {
        "no priors": lambda item: None,
        "priors": honest,
        "priors of another cuDNN": lambda item: priors_for(other_cudnn, [honest(item)]),
        "misleading priors": lambda item: wrong(),
    }


def figures(recording: Recording, priors: Source, seconds: float, ahead: bool = False) -> tuple[float, float]:
    """The winners' times over the best that the recording offers, and the mean seconds of a search."""
    layers = [*map(Composed, recording.problems)]
    done = list(runs(recording, layers, Budget(seconds), 0, priors=priors, ahead=ahead))
    return geometric_mean(each.ratio for each in done), fmean(each.elapsed_s for each in done)


def main() -> None:
    layers = read_recording(LAYERS)
    cases = sources(layers)
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="; ".join(cases))
    parser.add_argument("--seconds", type=float, default=0.3)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"no case {min(unknown)!r}; choose from {list(cases)}")
    short_s, results = arguments.seconds, {"source": "replayed", "long_s": LONG_S}
    searches = {
        f"{short_s:g} s": (short_s, False),
        f"{short_s:g} s, compiled ahead": (short_s, True),
        "2 s": (2, False),
    }
    for recording in (layers, read_recording(SHIPPED_RECORDING)):  # the second is of another card
        long, _ = figures(recording, cases["priors"], LONG_S)
        card = results[recording.platform.device.name] = {"layers": len(recording.problems)}
        for case in arguments.cases or cases:
            card[case] = {}
            for name, (seconds, ahead) in searches.items():
                ratio, spent_s = figures(recording, cases[case], seconds, ahead)
                card[case][name] = {
                    "percent_above_long": round(100 * (ratio / long - 1), 1),
                    "seconds": round(spent_s, 2),
                }
            print(f"REPLAYED {recording.platform.device.name}, {case}: {card[case]}", flush=True)
            if arguments.output:
                arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
