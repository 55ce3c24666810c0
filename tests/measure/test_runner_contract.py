"""What the search relies on, asked of the replay runner and of the GPU's."""

from contextlib import closing, nullcontext
from functools import cache

import pytest

from tests.problems import problem
from tests.search.synthetic import PROBLEM, record
from tuner.graphs.stages import AS_GIVEN
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.replay import ReplayRunner

recording = cache(record)


@pytest.fixture(params=["replay", pytest.param("gpu", marks=pytest.mark.gpu)])
def runner(request):
    if request.param == "gpu":
        from tuner.measure.gpu_runner import shared_runner

        holder = shared_runner(0)
    else:
        holder = nullcontext(ReplayRunner(recording()))
    with holder as held, closing(held):
        yield held


def problem_for(runner):
    """On the GPU, one large enough that some listed config needs a workspace."""
    return (
        PROBLEM
        if isinstance(runner, ReplayRunner)
        else problem("conv n=8 c=128 h=28 w=28 k=128 r=3 s=3 pad=1")
    )


def listed(runner, **limits):
    runner.open(problem_for(runner), Limits(**limits))
    (space,) = runner.spaces(AS_GIVEN)
    return [Candidate(AS_GIVEN, (config,)) for config in space.heuristics]


def test_the_graph_as_given_comes_first_and_each_stage_has_a_space(runner):
    offered = runner.open(problem_for(runner), Limits())
    assert offered[0].name == AS_GIVEN
    assert [stage.problem for stage in offered[0].stages] == [problem_for(runner)]
    assert len({each.name for each in offered}) == len(offered)
    assert all(len(runner.spaces(each.name)) == len(each.stages) for each in offered)
    assert runner.compile_slots >= 1


def test_every_listed_engine_is_described(runner):
    runner.open(problem_for(runner), Limits())
    (space,) = runner.spaces(AS_GIVEN)
    assert space.heuristics
    assert {c.engine for c in space.heuristics + space.fallbacks} <= {engine.id for engine in space.engines}


def test_the_first_choice_is_timed_and_the_clock_advances(runner):
    first = listed(runner)[0]
    assert runner.screen(first) is None
    assert runner.ready([first], 60) == [first]
    start_s = runner.now_s()
    trial = runner.run(first)
    assert (trial.candidate, trial.outcome) == (first, Outcome.TIMED)
    assert trial.time_us > 0 and trial.cost_s > 0 and runner.now_s() > start_s
    assert trial.workspace_bytes >= 0
    assert 0 <= trial.shared_memory_bytes <= runner.platform.device.shared_memory_bytes


def test_a_config_that_does_not_build_is_a_trial_with_a_reason(runner):
    engine = listed(runner)[0].configs[0].engine
    absurd = Candidate(AS_GIVEN, (EngineConfig.of(engine, {"TILE_SIZE": 999}),))
    for trial in (runner.screen(absurd), runner.run(absurd)):
        assert (trial.candidate, trial.outcome, trial.time_us) == (absurd, Outcome.UNSUPPORTED, None)
        assert trial.reason


def test_finals_answer_in_order(runner):
    candidates = listed(runner)[1::-1]
    assert all(runner.run(candidate).outcome is Outcome.TIMED for candidate in candidates)
    trials = runner.finals(candidates, 7)
    assert [trial.candidate for trial in trials] == candidates
    assert all(trial.outcome is Outcome.TIMED and trial.time_us > 0 for trial in trials)


def test_the_screen_holds_the_workspace_to_its_limit(runner):
    heuristics = listed(runner)
    fallbacks = [Candidate(AS_GIVEN, (config,)) for config in runner.spaces(AS_GIVEN)[0].fallbacks]
    trials = map(runner.run, heuristics + fallbacks)
    hungry = next(trial for trial in trials if trial.outcome is Outcome.TIMED and trial.workspace_bytes)
    runner.close()
    listed(runner, max_workspace_bytes=0)
    rejection = runner.screen(hungry.candidate)
    assert rejection.outcome is Outcome.OVER_WORKSPACE
    assert rejection.workspace_bytes > 0


def test_shared_memory_is_held_to_its_limit_exactly(runner):
    first = listed(runner)[0]
    needed = runner.run(first).shared_memory_bytes
    for most, outcome in ((needed, Outcome.TIMED), (needed - 1, Outcome.OVER_SHARED_MEMORY)):
        runner.close()
        listed(runner, max_shared_memory_bytes=most)
        trial = runner.run(first)
        assert (trial.outcome, trial.shared_memory_bytes) == (outcome, needed)
