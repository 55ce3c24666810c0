import pytest

from tests.search.synthetic import FIRST_CHOICE, PLATFORM, PROBLEM, SyntheticRunner
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.search.budget import Budget
from tuner.search.request import Request, run_search
from tuner.tuning.pool import BudgetPool


def allotted(counts, budget_s=2.0, used=1.0):
    items = [Item(str(number), PROBLEM, count) for number, count in enumerate(counts)]
    pool, seconds = BudgetPool(items, budget_s, PLATFORM.device, Limits()), []
    for item in items:
        seconds.append(pool.allot_s(item, 4.0))
        pool.settle(item, seconds[-1] * used)
    return seconds


@pytest.mark.parametrize("counts", [(1, 50, 1, 8), (50, 8, 1, 1), (1, 1, 8, 50)])
def test_the_costliest_gets_the_most_and_all_get_the_minimum(counts):
    seconds = allotted(counts)
    assert [count for _, count in sorted(zip(seconds, counts, strict=True))] == sorted(counts)
    assert min(seconds) >= 1.2
    assert sum(seconds) == pytest.approx(8.0)


def test_time_saved_is_passed_on_and_an_overrun_spares_the_minimum():
    assert allotted([1, 1], used=0.25) == pytest.approx([2.0, 3.5])
    assert allotted([1, 1], used=5) == pytest.approx([2.0, 1.2])


def test_one_problem_or_a_small_budget_is_not_shared():
    assert allotted([7]) == pytest.approx([2.0])
    assert allotted([1, 100], budget_s=0.5) == pytest.approx([0.5, 0.5])


def test_the_first_choice_is_timed_once_and_sets_the_budget():
    asked, runner = [], SyntheticRunner()
    request = Request(Limits(), Budget(2.0), allot_s=lambda time_us: asked.append(time_us) or 0.2)
    result = run_search(runner, Item("layer", PROBLEM), request, "searched")
    assert asked == [100.0]
    assert runner.ran.count(FIRST_CHOICE) == 1
    assert len(result.study.trials) == len(runner.ran)
    assert result.elapsed_s < 0.22
