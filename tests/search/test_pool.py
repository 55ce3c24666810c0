import pytest
from msgspec.structs import replace

from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PLATFORM, PROBLEM, SPACE, SyntheticRunner, config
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


def test_a_first_choice_that_has_to_compile_sets_the_budget_once_it_is_timed():
    compiled = config(9, KERNEL_CFG=3, SPLIT_K_SLC=-1)
    asked, runner = [], SyntheticRunner(replace(SPACE, heuristics=(compiled, *SPACE.heuristics[:2])))
    request = Request(
        Limits(), Budget(2.0), allot_s=lambda time_us: asked.append(time_us) or (3.0 if time_us else 0.001)
    )
    result = run_search(runner, Item("layer", PROBLEM), request, "searched")
    assert asked[0] is None and len(asked) == 2 and asked[1] <= result.baseline.time_us
    assert result.winner.candidate == OPTIMUM


def under_a_total(times_over_floor, overhead_s):
    """The shares of 40 problems in 25 s, and the time that they take."""
    items, clock_s, seconds = [Item(str(number), PROBLEM) for number in range(40)], [0.0], []
    pool = BudgetPool(items, 2.0, PLATFORM.device, Limits(), 25.0, lambda: clock_s[0])
    for number, item in enumerate(items):
        seconds.append(pool.allot_s(item, pool.floor_us(item) * times_over_floor.get(number, 2)))
        clock_s[0] += max(seconds[-1], overhead_s)
        pool.settle(item, max(seconds[-1], overhead_s))
    return seconds, clock_s[0]


def test_an_outlier_is_searched_even_when_first_choices_have_used_up_the_total():
    seconds, _ = under_a_total({35: 30}, overhead_s=1.0)
    assert seconds[35] >= 1.2 and max(seconds[25:35] + seconds[36:]) < 0.01


@pytest.mark.parametrize("outliers", [(), (39,), range(0, 40, 3), range(30, 40)])
def test_outliers_keep_within_the_total(outliers):
    seconds, elapsed_s = under_a_total(dict.fromkeys(outliers, 30), overhead_s=0.1)
    assert 22 < elapsed_s <= 25
    assert all(seconds[number] >= 1.2 for number in list(outliers)[:1])


def test_prepared_candidates_go_before_the_heuristic_entries():
    runner, request = SyntheticRunner(), Request(Limits(), Budget(0.06), prepared=(OPTIMUM,))
    runner.ready([OPTIMUM], 60)
    result = run_search(runner, Item("layer", PROBLEM), request, "searched")
    assert runner.ran[:2] == [FIRST_CHOICE, OPTIMUM] and result.winner.candidate == OPTIMUM


def looks(total_s, far_above_floor=()):
    """Which of 100 prepared problems get more than their first choice, and the time that they take."""
    items, clock_s, found = [Item(str(number), PROBLEM) for number in range(100)], [0.0], []
    pool = BudgetPool(items, 2.0, PLATFORM.device, Limits(), total_s, lambda: clock_s[0])
    for number, item in enumerate(items):
        clock_s[0] += 0.02
        time_us = pool.floor_us(item) * (5 if number in far_above_floor else 2)
        seconds = pool.allot_s(item, time_us, prepared=True)
        found += [number] * (seconds > 0.05)
        clock_s[0] += seconds + 0.03 if seconds > 0.05 else 0.01
        pool.settle(item, seconds)
    return found, clock_s[0]


def test_every_prepared_problem_gets_a_look_before_any_gets_more():
    found, elapsed_s = looks(20)
    assert len(found) == 100 and elapsed_s <= 20


def test_too_few_looks_go_to_the_larger_stakes():
    found, elapsed_s = looks(8, far_above_floor=range(5, 100, 10))
    assert set(range(5, 100, 10)) <= set(found) and len(found) < 70 and elapsed_s <= 8
