"""Measure short searches against long ones on a GPU, on layers of networks that the priors never saw.

    python -m bench.search.short_live OUT.json WORKLOAD ... [--seconds 120] [--recordings FILE ...]

Each layer's priors are made from the recordings without its network, and there are no hints. The winners
of its searches are then timed together, in the same final rounds.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean
from typing import Any

from bench.search.priors import RECORDINGS, layers_in, left_out
from bench.search.short import LONG_S
from bench.search.survey import time_limit
from tuner.errors import TunerError, UnavailableError
from tuner.graphs.describe import describe
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults, Item
from tuner.knob_spaces.limits import Limits
from tuner.measure.runner import Runner
from tuner.search.budget import Budget
from tuner.search.likely import Forecast, Likely, forecast
from tuner.search.priors import Priors, priors_for
from tuner.search.request import Request, run_search
from tuner.search.trial_log import TrialLog
from tuner.tuning import live

# Whether each is short, has priors and is compiled for ahead. The first finds no compiler's cache warm.
SEARCHES = {
    "short": (True, True, False),
    "short, compiled ahead": (True, True, True),
    "short, compiled ahead, no priors": (True, False, True),
    "long": (False, True, False),
}
WARM_UP = "conv n=2 c=24 h=20 w=20 k=24 kernel=3 pad=1"  # starts every kind of compiler


def compared(
    runner: Runner, item: Item, priors: Priors | None, short_s: float, prepare: Callable[[list[Likely]], None]
) -> dict[str, Any]:
    results, searches = {}, {}
    for name, (short, informed, ahead) in SEARCHES.items():
        known, start_s = priors if informed else None, runner.now_s()
        found = (
            forecast(TrialLog(runner, item.problem, Limits()), (), known) if ahead else Forecast([], [], [])
        )
        prepare(found.compiles)
        ahead_s, budget = runner.now_s() - start_s, Budget(short_s if short else LONG_S)
        request = Request(Limits(), budget, priors=known, prepared=found.prepared(lambda *_: True))
        results[name] = result = run_search(runner, item, request, "searched")
        searches[name] = {
            "formulation": result.winner.candidate.formulation,
            "seconds": round(result.elapsed_s, 3),
            "seconds_ahead": round(ahead_s, 3),
        }
    winners = list(dict.fromkeys(each.winner.candidate for each in results.values()))
    finals = dict(zip(winners, runner.finals(winners, 0), strict=True))
    for name, result in results.items():
        searches[name]["time_us"] = finals[result.winner.candidate].time_us
    sound = all(trial.time_us and not trial.noisy for trial in finals.values())
    return {"name": item.name, "problem": describe(item.problem), "sound": sound, "searches": searches}


def summary(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    sound = [row["searches"] for row in rows if row["sound"]]
    return {
        name: {
            "percent_above_long": round(
                100 * (geometric_mean(s[name]["time_us"] / s["long"]["time_us"] for s in sound) - 1), 1
            ),
            "seconds": round(fmean(each[name]["seconds"] for each in sound), 2),
            "layers": len(sound),
        }
        for name in (SEARCHES if sound else ())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD", help="with layers named NETWORK/NUMBER")
    parser.add_argument("--seconds", type=float, default=120.0, help="for everything")
    parser.add_argument("--short", type=float, default=0.3, metavar="SECONDS")
    parser.add_argument("--recordings", nargs="+", type=Path, default=RECORDINGS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    end_s, items = time_limit(arguments.seconds), read_workloads(arguments.workloads, Defaults())
    sources = [left_out(*each) for each in layers_in(arguments.recordings)]
    rows: list[dict[str, Any]] = []
    with live.gpu_runner(0) as runner:

        def prepare(likely: list[Likely]) -> None:
            runner.backlog.drop(__name__)
            runner.backlog.add(__name__, ((each.worth, each.stage, each.config) for each in likely))
            while running := runner.backlog.running:
                wait(running)

        run_search(
            runner, read_workloads([WARM_UP], Defaults())[0], Request(Limits(), Budget(LONG_S)), "searched"
        )
        card = f"{runner.platform.device.name}, cuDNN {runner.platform.libraries.cudnn}"
        for item in Random(arguments.seed).sample(items, len(items)):
            if time.monotonic() > end_s - LONG_S:
                break
            priors = priors_for(runner.platform, [source(item) for source in sources])
            try:
                rows.append(compared(runner, item, priors, arguments.short, prepare))
            except UnavailableError:
                raise
            except TunerError as error:
                rows.append({"name": item.name, "sound": False, "error": str(error)})
            print(rows[-1], flush=True)
            results = {
                "source": "measured",
                "card": card,
                "short_s": arguments.short,
                "summary": summary(rows),
                "layers": rows,
            }
            arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    print(summary(rows))


if __name__ == "__main__":
    main()
