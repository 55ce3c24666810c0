"""The floor cuts a search short only on the cards that it was measured on. The times here are made up."""

import pytest
from msgspec.structs import replace

from tests.cards import CARDS
from tests.search.synthetic import OPTIMUM, PLATFORM, SPACE, SyntheticRunner, conv_graph
from tuner.graphs.stages import CudnnStage
from tuner.knob_spaces.floor import peak_flops, stage_floor_us
from tuner.knob_spaces.limits import Limits
from tuner.search.budget import Budget
from tuner.search.search import search
from tuner.search.trial_log import TrialLog

PROBLEM = conv_graph(batch=1024).problem()
on_both_kinds = pytest.mark.parametrize(("card", "cuts"), [("h100", True), ("a100", False)])


def searched(card, **options):
    runner = SyntheticRunner(**options)
    runner.platform = replace(PLATFORM, device=CARDS[card])
    return search(TrialLog(runner, PROBLEM, Limits()), Budget(2.0)), runner


@on_both_kinds
def test_a_time_at_the_floor_ends_the_search(card, cuts):
    space = replace(SPACE.pin(4), heuristics=SPACE.heuristics[1:2])  # its one entry takes 59.3, the best 50
    floor_us = stage_floor_us(CudnnStage(PROBLEM, ()), CARDS[card])
    verdict, _ = searched(card, space=space, slowdown=floor_us / 59.3)
    assert verdict.baseline.time_us == pytest.approx(floor_us, rel=0.01)
    assert verdict.winner.candidate == (verdict.baseline.candidate if cuts else OPTIMUM)


@on_both_kinds
def test_a_formulation_with_a_floor_above_the_best_time_is_skipped(card, cuts):
    verdict, runner = searched(card, others={"heavy": 0.5, "light": 3}, copied={"heavy": 10**9})
    assert runner.opened[1:] == (["light"] if cuts else ["light", "heavy"])
    assert verdict.winner.candidate.formulation == ("as_given" if cuts else "heavy")


@on_both_kinds
def test_an_engine_without_tensor_cores_is_skipped_where_its_arithmetic_would_lose(card, cuts):
    space = replace(SPACE, engines=(SPACE.engine(1), SPACE.engine(6)), heuristics=SPACE.heuristics[:1])
    assert PROBLEM.flops / peak_flops(CARDS[card], "float32") * 1e6 > 60
    verdict, _ = searched(card, space=replace(space, fallbacks=()), slowdown=0.6)
    assert verdict.winner.candidate.configs[0].engine == (1 if cuts else 6)
