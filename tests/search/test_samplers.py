"""optuna's own samplers, and others' samplers, in place of the default one."""

import importlib.util

import optuna
import pytest
from optuna.samplers import BruteForceSampler, GridSampler, PartialFixedSampler, RandomSampler, TPESampler

import tuner
from bench.search.quality import LAYERS
from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PROBLEM, SPACE, SyntheticRunner, config, given
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.recording import SHIPPED_RECORDING, read_recording
from tuner.measure.replay import NOT_RECORDED
from tuner.search import policy, samplers
from tuner.search.budget import Budget
from tuner.search.search import search
from tuner.search.trial_log import TrialLog

ENQUEUED = [Candidate("as_given", (entry,)) for entry in SPACE.heuristics if entry.engine != 9]
GRAPHS = [tuner.Graph.from_problem(item.problem) for item in read_recording(SHIPPED_RECORDING).items]
needs_gp = pytest.mark.skipif(not all(map(importlib.util.find_spec, ("scipy", "torch"))), reason="no GP")
each_sampler = pytest.mark.parametrize("name", ["tpe", "random", "nsga2", pytest.param("gp", marks=needs_gp)])


def searched(sampler, budget, within=None, limits=None, **options):
    runner = SyntheticRunner(**options)
    log = TrialLog(runner, PROBLEM, limits or Limits())
    return search(log, budget, within=within, sampler=samplers.sampler_for(sampler, 0)), runner


@each_sampler
def test_a_sampler_spends_its_trials_on_new_candidates_after_the_enqueued_ones(name):
    finalists, runner = searched(name, Budget(trials=25), others={"fast": 0.5})
    assert runner.ran[:3] == ENQUEUED
    assert len(set(runner.ran)) == len(runner.ran) == len(finalists.study.trials) == 25
    assert len(runner.screened) > 25
    assert finalists.winner.candidate.formulation == "fast"
    assert finalists.baseline.candidate == FIRST_CHOICE
    assert runner.blocked_s == 0


@pytest.mark.parametrize("name", ["tpe", "random", "nsga2"])
def test_limits_deny_rules_and_checks_hold(name):
    limits = Limits(max_workspace_bytes=9000, max_shared_memory_bytes=150_000, deterministic=True)
    wrong = {given(9, KERNEL_CFG=number, SPLIT_K_SLC=-1): Outcome.WRONG for number in range(12)}
    finalists, runner = searched(name, Budget(trials=18), limits=limits, faults=wrong)
    configs = [candidate.configs[0] for candidate in runner.ran]
    assert {each.engine for each in configs} == {0, 4, 6, 9}
    assert {each.get("SPLIT_K_SLC") for each in configs} == {None, -1}
    assert max(each.get("SPLIT_K") or 0 for each in configs) <= 8
    assert finalists.winner.candidate.configs[0].engine == 6


def test_the_sampler_alone_picks_and_one_that_only_repeats_itself_ends():
    knobs = {f"fast.2.4.{knob}": value for knob, value in OPTIMUM.configs[0].knobs}
    with pytest.warns(optuna.exceptions.ExperimentalWarning):
        fixed = PartialFixedSampler(
            {"formulation": "fast", "fast.0.0.VECTOR": 2, "fast.2.engine": 4} | knobs, RandomSampler()
        )
    finalists, runner = searched(fixed, Budget(trials=100), others={"fast": 0.5})
    assert runner.ran == [*ENQUEUED, Candidate("fast", (*[config(0, VECTOR=2)] * 2, *OPTIMUM.configs))]
    assert finalists.study.sampler is fixed


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "make", [BruteForceSampler, lambda: GridSampler({"as_given.0.6.TILE_SIZE": range(8)})]
)
def test_a_sampler_that_runs_out_of_points_ends_the_search(make):
    _, runner = searched(make(), Budget(trials=100), within=SPACE.pin(6))
    assert sorted(runner.ran[1:]) == [given(6, TILE_SIZE=size) for size in range(8)]


def test_a_model_learns_from_the_times_and_the_screen():
    (learnt, modelled), (_, uniform) = (
        searched(n, Budget(trials=40), SPACE.pin(4)) for n in ("tpe", "random")
    )
    assert len(modelled.screened) < len(uniform.screened) / 2
    assert learnt.winner.time_us < 57


def test_one_sampler_serves_several_graphs_and_repeats():
    sampler = TPESampler(seed=0, n_startup_trials=3)
    first, _, again = (
        tuner.tune(GRAPHS[n], trials=14, sampler=sampler, replay=SHIPPED_RECORDING) for n in (5, 0, 5)
    )
    assert first.trials == again.trials != tuner.tune(GRAPHS[5], trials=14, replay=SHIPPED_RECORDING).trials


@pytest.mark.parametrize("sampler", ["TPE", "", TPESampler, 3, ["tpe"]])
def test_what_is_not_a_sampler_is_refused_before_any_gpu_is_needed(sampler):
    with pytest.raises(tuner.InputError, match="sampler must be one of default, tpe, random, gp, nsga2, or"):
        tuner.tune(GRAPHS[0], sampler=sampler)


def test_a_missing_dependency_is_named(monkeypatch):
    monkeypatch.setattr(samplers, "find_spec", lambda name: name != "scipy")
    with pytest.raises(tuner.InputError, match="pip install scipy,"):
        tuner.tune(GRAPHS[0], sampler="gp")


def test_a_replay_ends_once_a_sampler_has_drawn_enough_that_was_not_recorded(monkeypatch):
    monkeypatch.setattr(policy, "FRUITLESS_DRAWS", 40)
    recording = read_recording(LAYERS)
    graph = tuner.Graph.from_problem(recording.items[0].problem)
    result = tuner.tune(graph, trials=1000, sampler="random", replay=LAYERS)
    assert 0 < sum(trial.reason == NOT_RECORDED for trial in result.trials) <= 40
