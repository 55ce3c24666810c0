"""A search like any other, which also gives the programs that the winner is compared with."""

from tuner.cache import Key, open_cache
from tuner.graphs.stages import AS_GIVEN
from tuner.graphs.workload import Item
from tuner.program import Program
from tuner.result import TuneResult, time_of
from tuner.search.budget import Budget
from tuner.search.priors import priors_for
from tuner.search.request import Request, run_search
from tuner.settings import Settings
from tuner.tuning import live
from tuner.tuning.hints import hints_for


def tune_for_comparison(item: Item, settings: Settings) -> tuple[TuneResult, dict[str, Program]]:
    """Search once, cached or not, store the winner, and give three programs.

    "tuned" is the winner, "knobs_only" the fastest of the graph as given, and "heuristic" the baseline.
    Where cuDNN has no engine for the graph as given, the baseline stands in for "knobs_only".
    """
    cache = open_cache(settings)
    hints = hints_for(cache, Key(item.problem, live.platform_of(0), settings.limits))
    request = Request(
        settings.limits, Budget(settings.budget_s), hints=hints, priors=priors_for(live.platform_of(0))
    )
    with live.gpu_runner(0) as runner:
        result = run_search(runner, item, request, "searched")
        plain = (t for t in result.trials if t.candidate.formulation == AS_GIVEN and t.time_us)
        knobs_only = min(plain, key=time_of, default=result.baseline)
        sides = {"tuned": result.winner, "knobs_only": knobs_only, "heuristic": result.baseline}
        programs = {name: runner.program(trial.candidate) for name, trial in sides.items()}
    live.store(cache, live.entry_of(result, programs["tuned"]))
    return result, programs
