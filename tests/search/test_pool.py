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


@pytest.mark.parametrize("overrun", [1.0, 1.2])
def test_searches_in_turn_keep_within_a_total(overrun):
    items, clock_s, seconds = [Item(str(count), PROBLEM, count) for count in (40, 5, 2, 1, 1)], [0.0], []
    pool = BudgetPool(items, 4.0, PLATFORM.device, Limits(), 20.0, lambda: clock_s[0])
    clock_s[0] += 3  # the worker starts
    for item in items:
        seconds.append(pool.allot_s(item, 4.0))
        clock_s[0] += seconds[-1] * overrun
        pool.settle(item, seconds[-1] * overrun)
    assert 18 < clock_s[0] <= 20 and seconds[0] == max(seconds) and min(seconds) > 0.3


def test_prepared_candidates_go_before_the_heuristic_entries():
    runner, request = SyntheticRunner(), Request(Limits(), Budget(0.06), prepared=(OPTIMUM,))
    runner.ready([OPTIMUM], 60)
    result = run_search(runner, Item("layer", PROBLEM), request, "searched")
    assert runner.ran[:2] == [FIRST_CHOICE, OPTIMUM] and result.winner.candidate == OPTIMUM


@pytest.mark.parametrize("brief", [False, True])
def test_a_brief_search_starts_no_compile_and_has_no_overrun(brief):
    runner = SyntheticRunner(others={"copied": 0.5})
    result = run_search(
        runner, Item("layer", PROBLEM), Request(Limits(), Budget(0.3, brief=brief)), "searched"
    )
    assert bool(runner.most_in_flight) != brief
    assert result.winner.time_us < result.baseline.time_us and (not brief or result.elapsed_s <= 0.36)


def test_a_brief_search_compiles_if_nothing_else_works():
    runner = SyntheticRunner(replace(SPACE, heuristics=(), fallbacks=(), engines=SPACE.engines[-1:]))
    result = run_search(
        runner, Item("layer", PROBLEM), Request(Limits(), Budget(0.01, brief=True)), "searched"
    )
    assert result.winner.candidate.configs[0].engine == SPACE.engines[-1].id and runner.most_in_flight
