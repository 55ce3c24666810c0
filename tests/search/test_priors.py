"""Priors choose what is tried first, and nothing else. The times here are made up."""

import gzip
from itertools import islice

import msgspec
import pytest
from msgspec.structs import replace

from tests.cards import CARDS
from tests.problems import problem
from tests.search.synthetic import (
    OPTIMUM,
    PLATFORM,
    PROBLEM,
    SPACE,
    SyntheticRunner,
    config,
    copy_then,
    given,
)
from tuner.graphs.formulations import formulations
from tuner.graphs.norm import norm_problem
from tuner.graphs.stages import AS_GIVEN
from tuner.graphs.tensor import packed
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.search import policy
from tuner.search.budget import Budget
from tuner.search.features import problem_family, problem_point, stage_family, stage_point
from tuner.search.likely import forecast
from tuner.search.priors import SHIPPED_PRIORS, Priors, SeenProblem, SeenStage, priors_for
from tuner.search.search import search
from tuner.search.trial_log import TrialLog

COPY, PRODUCT = copy_then(PROBLEM, "").stages
SHIPPED = msgspec.json.decode(gzip.decompress(SHIPPED_PRIORS.read_bytes()), type=list[Priors])


def priors_of(*configs, lags=None):
    """Each config won on a stage of its own, and the first gained most."""
    stages = tuple(SeenStage(stage_point(PRODUCT), ((each, 1 - n / 100),)) for n, each in enumerate(configs))
    problems = {problem_family(PROBLEM): (SeenProblem(problem_point(PROBLEM), lags or {}),)}
    return Priors(90, PLATFORM.libraries, problems, {stage_family(PRODUCT): stages})


def searched(priors, seconds=0.3, limits=None, **options):
    runner = SyntheticRunner(**options)
    log = TrialLog(runner, PROBLEM, limits or Limits())
    return search(log, Budget(seconds), priors=priors).winner, runner, log


def test_a_short_search_finds_what_was_predicted_and_measures_it():
    assert searched(None, 0.1)[0].candidate != OPTIMUM
    winner, runner, _ = searched(priors_of(*OPTIMUM.configs), 0.1)
    assert (winner.candidate, winner.time_us) == (OPTIMUM, 50)
    assert OPTIMUM in runner.final_rounds[-1]


def test_a_prediction_is_screened_denied_and_verified():
    too_big, unrepeatable = given(4, TILE_SIZE=6, STAGES=3, SPLIT_K=64), given(1, TILE_SIZE=5)
    others = config(77), config(9, KERNEL_CFG=0, SPLIT_K_SLC=52), config(4, TILE_SIZE=1, STAGES=3, SPLIT_K=1)
    priors = priors_of(*OPTIMUM.configs, *too_big.configs, *unrepeatable.configs, *others)
    limits = Limits(max_workspace_bytes=20_000, deterministic=True)
    winner, runner, log = searched(priors, 1.0, limits, faults={OPTIMUM: Outcome.WRONG})
    assert winner.candidate != OPTIMUM
    assert [log.trials[each].outcome for each in (OPTIMUM, too_big)] == [
        Outcome.WRONG,
        Outcome.OVER_WORKSPACE,
    ]
    assert not {too_big, unrepeatable} & set(runner.ran)
    assert {candidate.configs[0].get("SPLIT_K_SLC") for candidate in runner.screened} == {None, -1}


def test_an_engine_that_only_the_priors_name_is_not_risked_on_a_long_problem():
    risky = given(6, TILE_SIZE=3)
    assert risky in searched(priors_of(*risky.configs), 0.1, slowdown=0.5)[1].ran
    assert risky not in searched(priors_of(*risky.configs), slowdown=1000)[1].ran


def test_formulations_that_were_never_seen_keep_their_places():
    priors = priors_of(lags={"slow": 1.0, "quick": -1.0})
    floors_us = {"new": 1.0, "slow2": 2.0, "newer": 3.0, "quick8": 4.0, "newest": 5.0}
    assert priors.ranked(PROBLEM, floors_us) == ["new", "quick8", "newer", "slow2", "newest"]


@pytest.mark.parametrize("seconds", [0.3, 0.5])
def test_priors_that_know_only_losers_do_not_keep_a_new_winner_out(seconds):
    losers = [config(4, TILE_SIZE=0, STAGES=2, SPLIT_K=2**n) for n in range(11)]
    options = {"others": {"old": 3, "new": 0.3, "older": 3}, "compile_s": 0.1}
    winner, runner, _ = searched(priors_of(*losers, lags={"old": 1.0, "older": -1.0}), seconds, **options)
    assert runner.opened[:3] == [AS_GIVEN, "older", "new"]
    assert winner.candidate.formulation == "new"
    assert {given(each.engine, **dict(each.knobs)) for each in SPACE.heuristics[:2]} <= set(runner.ran)
    plain = [each.configs[0] for each in runner.ran if each.formulation == AS_GIVEN]
    assert set(losers[: policy.PREDICTED]) <= set(plain)


def test_the_second_prediction_covers_what_the_first_does_not():
    near, far = stage_point(PRODUCT), tuple(each + 0.3 for each in stage_point(PRODUCT))
    seen = SeenStage(near, ((config(1), 0.5), (config(2), 0.49))), SeenStage(far, ((config(3), 0.1),))
    priors = replace(priors_of(), stages={stage_family(PRODUCT): seen})
    assert list(priors.configs(PRODUCT, bool)) == [config(1), config(3)]
    assert list(priors.configs(PRODUCT, config(1).__ne__)) == [config(2), config(3)]


def test_engines_of_another_cudnn_and_all_of_another_architecture_are_left_out():
    def on(**versions):
        return priors_for(replace(PLATFORM, libraries=replace(SHIPPED[0].libraries, **versions)), SHIPPED[:1])

    assert on() == SHIPPED[0] and stage_family(PRODUCT) in on().stages
    assert stage_family(PRODUCT) not in on(cudnn="99.0.0").stages
    assert stage_family(COPY) in on(cudnn="99.0.0").stages
    assert priors_for(replace(PLATFORM, device=CARDS["a100"]), SHIPPED[:1]) is None


@pytest.mark.parametrize(
    "layer",
    [
        problem("conv n=1 c=1 h=1 w=1 k=1 kernel=1"),
        problem("conv n=2 c=6 d=4 h=8 w=8 k=9 kernel=3 groups=3 direction=wgrad dtype=fp32 layout=ncdhw"),
        problem("conv n=2 c=32 w=100 k=32 kernel=7 groups=32 direction=dgrad"),
        problem("matmul m=1 n=1001 k=64 bias=1 activation=gelu"),
        norm_problem(packed((4, 32), "float16"), 4),
    ],
)
def test_the_shipped_priors_answer_for_every_kind_of_stage(layer):
    offered = formulations(layer)
    floors_us = {each.name: 1.0 + number for number, each in enumerate(offered)}
    assert sorted(SHIPPED[0].ranked(layer, floors_us)) == sorted(floors_us)
    for stage in (stage for each in offered for stage in each.stages):
        configs = list(islice(SHIPPED[0].configs(stage, bool), 3))
        assert len(set(configs)) == len(configs)
        assert not configs or stage_family(stage) in SHIPPED[0].stages


def test_only_cudnn_has_other_configs_for_a_fused_layer():
    def families(words):
        offered = formulations(problem(f"conv n=8 c=32 h=56 w=56 k=32 kernel=3 pad=1 {words}"))
        return {stage_family(stage) for each in offered for stage in each.stages}

    new = families("bias=1 activation=relu") - families("")
    assert "cudnn cudnn conv_fprop 2 fused" in new and "triton triton conv_fprop 2" in families("bias=1")
    assert not any(family.startswith(("triton", "halo")) for family in new)


def test_what_is_compiled_ahead_is_what_the_search_asks_for():
    options = {"others": {"light": 0.5, "heavy": 2}, "copied": {"heavy": 10**4}}
    priors = priors_of(config(9, KERNEL_CFG=0, SPLIT_K_SLC=-1))
    likely = forecast(TrialLog(SyntheticRunner(**options), PROBLEM, Limits()), (), priors).compiles
    _, runner, _ = searched(priors, 1.0, **options)
    assert {each.config for each in likely} == {
        config(0, VECTOR=0),
        SPACE.heuristics[2],
        config(9, KERNEL_CFG=0, SPLIT_K_SLC=-1),
    }
    assert {each.config for each in likely} <= {chosen for _, chosen in runner.compiled_at_s}


def test_a_baseline_that_compiles_goes_before_all_else():
    space = replace(SPACE, heuristics=SPACE.heuristics[2:])
    first, *rest = forecast(
        TrialLog(SyntheticRunner(space, {"other": 1}), PROBLEM, Limits()), (), None
    ).compiles
    assert first.config == SPACE.heuristics[2]
    assert first.worth > sum(each.worth for each in rest)
