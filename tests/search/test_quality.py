import runpy
from pathlib import Path

from tests.search.synthetic import record
from tuner.search.budget import Budget

BENCH = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "search_quality.py"))


def test_the_benchmark_holds_every_method_to_one_cost_and_to_the_recorded_optimum():
    recording = record()

    def run(name, trials):
        return BENCH["run"](
            recording, recording.problems[0], BENCH["METHODS"][name], Budget(trials=trials), 0
        )

    assert [run(name, 3).trials for name in BENCH["METHODS"]] == [3, 3, 3]
    assert run("heuristic list", 1).ratio == 2.0
    assert run("random", 10_000).ratio == 1.0 < run("heuristic list", 10_000).ratio
