"""Compare a total's visits with equal shares, on models drawn from the recorded layers. Needs no GPU.

    python -m bench.search.sharing [--models 4] [--per-problem 0.3 0.6 1] [--output FILE.json]

All times are replayed. A model is a random part of the layers, each with a random count, and its priors are
made without each layer's network. All compilers share the recording's slots. The recorded layers have no
epilogues and no Triton kernels, so `--slower` makes their compiles last longer, as those do.
"""

import argparse
import heapq
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache
from itertools import count, product
from math import inf
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean

from msgspec.structs import replace

from bench.search.composed import Composed, ComposedRunner
from bench.search.priors import left_out
from bench.search.quality import LAYERS
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Formulation, Stage, stage_key
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate
from tuner.measure.backlog import Backlog, Part
from tuner.measure.recording import Recording, read_recording
from tuner.program import SerializedPlan
from tuner.result import TuneResult
from tuner.search import policy
from tuner.search.budget import Budget
from tuner.search.likely import Forecast, forecast
from tuner.search.priors import Priors
from tuner.search.request import Request, run_search
from tuner.search.trial_log import TrialLog
from tuner.tuning.pool import FIRST_CHOICE_S
from tuner.tuning.visits import Standing, Visits

COUNTS = (1, 1, 1, 2, 3, 4, 6, 12)
METHODS = ("equal shares of what is left", "visits")
VISIT_S = 0.05  # beyond the recorded costs, which are of a host that had nothing else to do
WAIT_S = 0.05


class Job(Future):
    due_s = inf


class ReplayedSite(ComposedRunner):
    """The real backlog, over compilers that take their recorded times on the runner's clock."""

    def __init__(
        self,
        recording: Recording,
        layers: Sequence[Composed],
        foresee: Callable[[Composed], tuple[Forecast, Priors]],
        slower: float,
    ) -> None:
        super().__init__(recording, layers)
        self._foresee, self._slots_s = foresee, [0.0] * self.compile_slots
        self._costs_s = {
            (stage, config): slower * layer.compile_s.get((number, config), 0.0)
            for layer in layers
            for stage, number in layer.numbers.items()
            for key, config in layer.compile_s
            if key == number
        }
        self._unfinished: list[tuple[float, int, Job]] = []
        self._numbers, self._started_s = count(), 0.0
        self._own: dict[Part, Job] = {}
        self._room = 0  # until all that is wanted is known
        self.backlog = Backlog(self._start, lambda running: len(self._unfinished) < self._room)

    def compile_ahead(self, items: Sequence[Item], lead_s: float) -> None:
        for item in items:
            self.weigh(item, item.count * floor_us(item.problem, self.platform.device, False))
            likely = self._foresee(self._problems[item.problem])[0].compiles
            self.backlog.add(item.problem, ((each.worth, each.stage, each.config) for each in likely))
        self._room = self.compile_slots
        self.backlog.feed()
        self._clock_s += lead_s

    def search(self, item: Item, request: Request) -> TuneResult:
        priors = self._foresee(self._problems[item.problem])[1]
        result = run_search(self, item, replace(request, priors=priors), "replayed")
        self.backlog.keep(item.problem, self._own)
        return result

    def open(self, problem: Problem, limits: Limits) -> tuple[Formulation, ...]:
        self._clock_s, self._own = self._clock_s + VISIT_S, {}
        return super().open(problem, limits)

    def prepared_for(self, item: Item) -> dict[Candidate, float] | None:
        self._catch_up()
        found = self._foresee(self._problems[item.problem])[0]
        return None if found.awaits_baseline(self.backlog.is_pending) else found.ready(self.backlog.has)

    def weigh(self, item: Item, stake_us: float) -> None:
        self._catch_up()
        self.backlog.weigh(item.problem, stake_us)

    def next_compile_us(self) -> float:
        self._catch_up()
        return self.backlog.next_value

    def wait(self) -> bool:
        self._catch_up()
        self._clock_s += WAIT_S * bool(self._unfinished)
        return bool(self._unfinished)

    def _start(self, stage: Stage, config: EngineConfig) -> Job:
        job = Job()
        job.due_s = max(self._slots_s[0], self._started_s) + self._costs_s.get((stage, config), 0.0)
        heapq.heapreplace(self._slots_s, job.due_s)
        heapq.heappush(self._unfinished, (job.due_s, next(self._numbers), job))
        return job

    def _catch_up(self) -> None:
        while self._unfinished and self._unfinished[0][0] <= self._clock_s:
            self._started_s, _, job = heapq.heappop(self._unfinished)
            job.set_result(SerializedPlan(b""))
            self.backlog.feed()
        self._started_s = self._clock_s

    def _compiled_at_s(self, candidate: Candidate, now_s: float) -> float:
        self._catch_up()
        table, at_s = self._problem.tables[candidate.formulation], -inf
        for stage, config, compiled in zip(table.stages, candidate.configs, table.compiled, strict=True):
            if config.engine in compiled:
                if (part := (stage_key(stage), config)) not in self._own:
                    self._own[part] = self.backlog.claim(part) or self._start(*part)
                at_s = max(at_s, self._own[part].due_s)
        return at_s


def tuned(
    site: ReplayedSite, items: list[Item], request: Request, total_s: float, method: str
) -> list[TuneResult]:
    deadline_s = site.now_s() + total_s
    if method == "visits":
        visits = Visits(site, site.platform.device, request, deadline_s)
        return list(visits.outcomes(list(map(Standing, items))))
    results = []
    for done, item in enumerate(items):
        budget = Budget(max((deadline_s - site.now_s()) / (len(items) - done), FIRST_CHOICE_S))
        prepared = tuple(site.prepared_for(item) or ())[: policy.PREPARED]
        results.append(site.search(item, replace(request, budget=budget, prepared=prepared)))
        site.backlog.drop(item.problem)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--models", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--problems", type=int, default=24)
    parser.add_argument("--per-problem", type=float, nargs="+", default=[0.3, 0.6, 1.0], metavar="SECONDS")
    parser.add_argument("--slower", type=float, nargs="+", default=[1.0, 4.0], metavar="FACTOR")
    parser.add_argument(
        "--lead", type=float, nargs="+", default=[0.0, 20.0], help="the compilers', in seconds"
    )
    parser.add_argument("--method", nargs="+", default=METHODS)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    recording = read_recording(LAYERS)
    layers = list(map(Composed, recording.problems))
    priors_of = left_out(recording.platform, layers)

    @cache
    def foresee(layer: Composed) -> tuple[Forecast, Priors]:
        item, limits = layer.recorded.item, layer.recorded.limits
        log = TrialLog(ComposedRunner(recording, [layer]), item.problem, limits)
        return forecast(log, (), priors := priors_of(item)), priors

    def figures(seed: int, each_s: float, slower: float, lead_s: float, method: str) -> tuple[float, float]:
        """The model's time over the best that the recording offers, and the seconds spent over the total."""
        random = Random(seed)
        drawn = random.sample(layers, arguments.problems)
        best_us = {
            replace(each.recorded.item, count=random.choice(COUNTS)): each.optimum_us for each in drawn
        }
        site, total_s = ReplayedSite(recording, drawn, foresee, slower), each_s * len(drawn)
        items = sorted(
            best_us, key=lambda item: -item.count * floor_us(item.problem, site.platform.device, False)
        )
        site.compile_ahead(items, lead_s)
        results = tuned(site, items, Request(drawn[0].recorded.limits, Budget(2.0), seed), total_s, method)
        time_us = sum(result.count * result.time_us for result in results)
        return time_us / sum(item.count * us for item, us in best_us.items()), (
            site.now_s() - lead_s
        ) / total_s

    seeds = range(arguments.first_seed, arguments.first_seed + arguments.models)
    results: dict[str, object] = {"source": "replayed", "seeds": list(seeds), "problems": arguments.problems}
    for case in product(arguments.per_problem, arguments.slower, arguments.lead, arguments.method):
        ratios, spent = zip(*(figures(seed, *case) for seed in seeds), strict=True)
        results[name := "{:g} s a problem, compiles x{:g}, a lead of {:g} s, {}".format(*case)] = {
            "percent_above_best": round(100 * (geometric_mean(ratios) - 1), 1),
            "mean_share_of_total_spent": round(fmean(spent), 2),
            "most_share_of_total_spent": round(max(spent), 2),
        }
        print(f"REPLAYED {name}: {list(results[name].values())}", flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
