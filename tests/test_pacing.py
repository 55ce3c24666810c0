import random

import pytest

from tuner import memo
from tuner.tuning.pacing import Pace, Payoff


@pytest.mark.parametrize(("ranks", "burst_s"), [(1, 0.0), (8, 0.0), (1, 0.5)])
def test_work_keeps_to_its_share_of_every_stretch_even_after_a_long_rest(ranks, burst_s):
    pace, generator, now_s, spent_s = Pace(0.05, burst_s), random.Random(0), 1e6, 0.0
    pace.spend(0.0, 0.1, ranks)
    for _ in range(50_000):
        if now_s >= pace.opens_s:
            pace.spend(now_s, cost_s := generator.uniform(0, 0.2), ranks)
            now_s, spent_s = now_s + cost_s, spent_s + cost_s
            assert spent_s <= (now_s - 1e6) * 0.05 / ranks + burst_s + 0.2
        now_s += 0.01
    assert spent_s > 0.95 * (now_s - 1e6) * 0.05 / ranks


def test_small_layers_and_useless_searches_need_more_calls():
    payoff = Payoff()
    first = payoff.calls_to_repay(100, 0.5)
    assert payoff.calls_to_repay(10, 0.5) == pytest.approx(10 * first, rel=0.01)
    assert payoff.calls_to_repay(1e9, 0.5) > 1
    for _ in range(100):
        payoff.learn(100, 120)
    assert payoff.calls_to_repay(100, 0.5) == pytest.approx(10 * first, rel=0.01)
    for _ in range(100):
        payoff.learn(100, 10)
    assert payoff.calls_to_repay(100, 0.5) < first


def test_a_key_in_use_outlives_any_number_that_pass_once():
    table = memo.Recent(20)
    table.keep("used", 1)
    for number in range(1000):
        table.keep(number, 2)
        assert number % 5 or table.get("used") == 1
    assert not any(map(table.get, range(980)))
