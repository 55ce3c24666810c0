"""Switch each rule of the search off in turn, on the problems that it was developed on. Needs no GPU.

    python -m bench.search.ablation [--seeds 2] [--output FILE.json] [RULE ...]

All times are replayed, and the host is charged a fixed time for each trial, so that a run repeats exactly.
"""

import argparse
import json
from collections.abc import Sequence
from contextlib import nullcontext
from math import inf
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench.search.composed import Composed
from bench.search.quality import LAYERS, half, runs, summary
from tuner.measure.recording import SHIPPED_RECORDING, Recording, read_recording
from tuner.search import policy
from tuner.search.budget import Budget
from tuner.search.policy import Patience

SECONDS = (0.5, 1.0, 2.0)
NEVER = Patience(0, 1)
WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "openings before other work": {"OPENINGS_SHARE": 0},
    "the overrun for other formulations": {"OWED_RIVALS": 0},
    "lists before moves": {"CONTENDER": 0},
    "lists past the first entries": {"LIST": NEVER},
    "moves": {"MOVES": NEVER},
    "several centres": {"CENTRES": 1},
    "unlisted engines": {"UNLISTED": NEVER},
    "values from the lists": {"FOLLOW_HEURISTICS": 0},
    "listing small engines": {"SMALL_ENGINE": 0},
    "sparing a matmul's unlisted compiles": {"DEEP_EFFORT": 0},
    "several first compiles": {"PROBES": 1},
    "little patience for copies": {"COPIES": policy.MOVES},
    "compiles before the first entries": {"COMPILES_FIRST": False},
    "early openings": {"EARLY_RIVALS": 0},
    "the end to late compiles": {"LAST_COMPILE_S": 0},
    "the last runs": {"LAST_RUNS": 0},
    "the limit on openings": {"OPENINGS_SHARE": inf},
    "the limit on risk": {"LONGEST_RISK_S": inf},
    "the stop at the floor": {"NEAR_FLOOR": (0, 0)},
}


def measured(sets: Sequence[tuple[Recording, list[Composed]]], seeds: int) -> dict[str, dict[str, float]]:
    figures = {}
    for seconds in SECONDS:
        done = [run for each in sets for seed in range(seeds) for run in runs(*each, Budget(seconds), seed)]
        figures[f"{seconds:g} s"] = {
            k: v for k, v in summary(done).items() if k in ("percent_above_best", "seconds")
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("rules", nargs="*", metavar="RULE", help="; ".join(WITHOUT))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.rules) - set(WITHOUT):
        parser.error(f"no rule {min(unknown)!r}; choose from {list(WITHOUT)}")
    layers, shipped = read_recording(LAYERS), read_recording(SHIPPED_RECORDING)
    sets = [(layers, half(layers, held_out=False)), (shipped, [*map(Composed, shipped.problems)])]
    without = {}
    for rule in arguments.rules or WITHOUT:
        with patch.multiple(policy, **WITHOUT[rule]) if WITHOUT[rule] else nullcontext():
            without[rule] = measured(sets, arguments.seeds)
        cells = (
            f"{each['percent_above_best']:5.2f}% in {each['seconds']:.2f} s"
            for each in without[rule].values()
        )
        print(f"REPLAYED without {rule:36}", *cells, sep="   ", flush=True)
    if arguments.output:
        results = {"source": "replayed", "seeds": arguments.seeds, "without": without}
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
