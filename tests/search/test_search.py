import optuna
import pytest
from hypothesis import given as for_all
from hypothesis import settings, strategies
from msgspec.structs import replace

from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PROBLEM, SPACE, SyntheticRunner, config, given
from tuner.errors import InputError, NoCandidateError
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.search.baseline import first_that_verifies
from tuner.search.budget import Budget
from tuner.search.finals import decide, exhaustive_search, run_config
from tuner.search.search import search
from tuner.search.trial_log import TrialLog

SECOND_CHOICE = given(4, TILE_SIZE=2, STAGES=3, SPLIT_K=8)
COMPILED_FIRST = replace(SPACE, heuristics=(SPACE.heuristics[2], SPACE.heuristics[0]))
USUAL = Budget(2.0)


def searched(budget=USUAL, seed=0, within=None, limits=None, **options):
    runner = SyntheticRunner(**options)
    log = TrialLog(runner, PROBLEM, limits or Limits())
    return search(log, budget, seed, within), log, runner


@pytest.mark.parametrize("seed", range(5))
def test_finds_an_optimum_that_no_list_holds(seed):
    verdict, _, runner = searched(seed=seed)
    assert verdict.winner.candidate == OPTIMUM
    assert verdict.baseline.candidate == FIRST_CHOICE
    assert {given(c.engine, **dict(c.knobs)) for c in SPACE.heuristics} <= set(runner.ran)


def test_reports_the_figures_of_final_rounds_that_include_the_baseline():
    verdict, _, runner = searched()
    assert verdict.winner.spread_us == verdict.baseline.spread_us == 0.25
    assert FIRST_CHOICE in runner.final_rounds[-1]
    assert 2 < len(runner.final_rounds[-1]) <= 6


@pytest.mark.parametrize(
    ("times_us", "colds_us", "expected"),
    [
        ((3.6, 3.8, 4.0), (12.3, 9.3, 9.0), 1),
        ((3.6, 3.8, 4.0), (9.9, 9.3, 9.0), 0),  # cold times are rough
        ((3.6, 3.9, 4.0), (12.3, 9.3, 9.0), 0),  # too much is lost warm
        ((3.6, 3.8, 3.7), (12.3, 9.3, 12.3), 0),  # slower than the baseline
        ((3.6, 3.8, 3.7), (12.3, 9.3, 9.3), 2),
        ((3.6, 3.8, 4.0), (None, 9.3, 9.0), 0),
    ],
)
def test_a_close_rival_wins_if_it_is_much_faster_cold(times_us, colds_us, expected, monkeypatch):
    entrants = (OPTIMUM, SECOND_CHOICE, FIRST_CHOICE)
    figures = dict(zip(entrants, zip(times_us, colds_us, strict=True), strict=True))
    log = TrialLog(runner := SyntheticRunner(), PROBLEM, Limits())
    for candidate, (time_us, _) in figures.items():
        log.trials[candidate] = Trial(candidate, Outcome.TIMED, time_us=time_us)
    fresh = [replace(log.trials[each], cold_us=figures[each][1]) for each in entrants]
    monkeypatch.setattr(runner, "finals", lambda candidates, seed: fresh)
    assert decide(log, 0, lambda candidate: True).winner.candidate == entrants[expected]


def test_tries_engines_that_the_heuristics_leave_out_and_fallbacks_late():
    space = replace(SPACE, heuristics=SPACE.heuristics[:1])
    verdict, _, runner = searched(space=space)
    assert verdict.winner.candidate.configs[0].engine == 4
    assert runner.ran.index(given(0)) > 20


def test_a_long_running_problem_does_not_risk_the_fallbacks():
    assert given(0) not in searched(slowdown=1000)[2].ran


def test_fallbacks_serve_when_nothing_else_does():
    space = replace(SPACE.pin(0), heuristics=())
    assert searched(space=space, slowdown=1000)[0].winner.candidate == given(0)


@pytest.mark.parametrize("seconds", [0.15, 0.3, 0.5])
def test_the_time_budget_covers_the_final_rounds(seconds):
    _, log, runner = searched(Budget(seconds))
    assert seconds / 2 < log.elapsed_s <= seconds + 0.01
    assert runner.blocked_s == 0


@pytest.mark.parametrize("trials", [1, 2, 17])
def test_a_trial_budget_counts_runs(trials):
    verdict, _, runner = searched(Budget(trials=trials))
    assert len(runner.ran) == len(verdict.study.trials) == trials


def test_stops_when_there_is_nothing_left_to_gain():
    assert searched(Budget(600.0))[1].elapsed_s < 10


def test_a_seed_repeats_and_another_differs():
    assert searched(seed=3)[2].ran == searched(seed=3)[2].ran != searched(seed=4)[2].ran


def test_a_slow_compile_is_not_waited_for_past_the_budget():
    _, log, runner = searched(Budget(1.0), compile_s=30)
    assert log.elapsed_s <= 1.0
    assert runner.most_in_flight > 0


def test_others_are_timed_while_the_baseline_compiles_past_the_budget():
    verdict, log, runner = searched(Budget(1.0), space=COMPILED_FIRST, compile_s=3)
    assert verdict.baseline.candidate.configs == COMPILED_FIRST.heuristics[:1]
    assert runner.ran[0] == FIRST_CHOICE
    assert 3 < log.elapsed_s < 3.5


def test_tunes_every_stage_of_a_faster_formulation_and_neglects_a_slow_one():
    verdict, log, runner = searched(Budget(4.0), others={"slow": 6, "fast": 0.4})
    kernel = config(0, VECTOR=3)
    assert verdict.winner.candidate == Candidate("fast", (kernel, kernel, *OPTIMUM.configs))
    assert verdict.baseline.candidate == FIRST_CHOICE
    assert 0 < sum(candidate.formulation == "slow" for candidate in runner.ran) <= 3
    assert runner.blocked_s == 0
    assert runner.most_in_flight <= 2 * runner.compile_slots  # cuDNN's, and those of our kernels
    as_given = next(trial for trial in log.timed() if trial.candidate.formulation == "as_given")
    assert as_given.candidate in runner.final_rounds[-1]
    assert as_given.time_us < verdict.baseline.time_us


@pytest.mark.parametrize(("compile_s", "winner"), [(1.2, "faster"), (9.0, "as_given")])
def test_the_budget_is_at_most_doubled_to_time_a_promising_formulation(compile_s, winner):
    runner = SyntheticRunner(others={"faster": 0.1}, compile_s=compile_s, plan_compile_s=0.01)
    verdict = search(TrialLog(runner, PROBLEM, Limits()), Budget(1.0), 0)
    assert verdict.winner.candidate.formulation == winner
    assert runner.clock_s < 2.2


def test_other_formulations_serve_a_graph_that_cudnn_declines():
    verdict, _, _ = searched(space=KnobSpace(0, ()), others={"copied": 1})
    assert verdict.baseline.candidate.formulation == verdict.winner.candidate.formulation == "copied"
    assert verdict.winner.time_us < verdict.baseline.time_us


def test_a_formulation_whose_first_choice_is_over_a_limit_still_opens():
    first = Candidate("fast", (config(0, VECTOR=0),) * 2 + FIRST_CHOICE.configs)
    verdict, _, _ = searched(others={"fast": 0.3}, faults={first: Outcome.OVER_SHARED_MEMORY})
    assert verdict.winner.candidate.formulation == "fast"


@pytest.mark.parametrize("outcome", [Outcome.WRONG, Outcome.CRASHED, Outcome.TIMED_OUT])
@pytest.mark.parametrize("when", ["faults", "late_faults"])
def test_the_baseline_is_the_first_entry_that_works(outcome, when):
    verdict, log, _ = searched(**{when: {FIRST_CHOICE: outcome}})
    assert verdict.baseline.candidate == SECOND_CHOICE
    assert log.trials[FIRST_CHOICE].outcome is outcome


@pytest.mark.parametrize("outcome", [Outcome.CRASHED, Outcome.TIMED_OUT])
def test_an_engine_that_crashed_or_hung_runs_in_no_formulation_again(outcome):
    _, _, runner = searched(faults={SECOND_CHOICE: outcome}, others={"fast": 0.5})
    assert [candidate for candidate in runner.ran if candidate.configs[-1].engine == 4] == [SECOND_CHOICE]
    assert any(candidate.formulation == "fast" for candidate in runner.ran)


def test_an_engine_that_keeps_failing_the_final_rounds_does_not_draw_them_out():
    ran = searched()[2].ran
    faults = {candidate: Outcome.WRONG for candidate in ran if candidate.configs[0].engine == 4}
    verdict, _, runner = searched(late_faults=faults)
    assert len(faults) > 30
    assert len(runner.final_rounds) == 3
    assert verdict.winner.candidate.configs[0].engine == 9


def test_when_every_finalist_fails_the_next_best_wins():
    finalists = [c for c in searched()[2].final_rounds[0] if c != FIRST_CHOICE]
    verdict, log, runner = searched(late_faults=dict.fromkeys(finalists, Outcome.WRONG))
    assert len(runner.final_rounds) == 2
    assert verdict.winner.candidate not in finalists
    assert verdict.winner.time_us == log.timed()[0].time_us < verdict.baseline.time_us


def test_denied_entries_are_trials_that_never_reach_the_runner():
    verdict, log, runner = searched(limits=Limits(deterministic=True))
    assert log.trials[FIRST_CHOICE].outcome is Outcome.DENIED
    assert verdict.baseline.candidate == SECOND_CHOICE
    assert all(candidate.configs[0].engine != 1 for candidate in runner.screened)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(max_workspace_bytes=0), "needs 256 bytes of workspace"),
        (Limits(max_shared_memory_bytes=1), "needs 4,096 bytes of shared memory"),
    ],
)
def test_when_nothing_fits_the_error_says_what_the_smallest_needs(limits, message):
    with pytest.raises(NoCandidateError, match=message):
        searched(limits=limits)


def test_no_engine_at_all_is_said_plainly():
    with pytest.raises(NoCandidateError, match="no engine"):
        searched(space=KnobSpace(0, ()))


@pytest.mark.parametrize(
    ("within", "winner"),
    [
        (SPACE.pin(6), given(6, TILE_SIZE=0)),
        (SPACE.pin(0), given(0)),
        (SPACE.pin(4, SPLIT_K=700), given(4, TILE_SIZE=6, STAGES=3, SPLIT_K=700)),
        (SPACE.pin(9), given(9, KERNEL_CFG=0, SPLIT_K_SLC=-1)),
    ],
)
def test_a_restricted_search_wins_inside_and_compares_with_the_baseline_outside(within, winner):
    verdict, _, runner = searched(within=within, others={"fast": 0.1})
    assert verdict.winner.candidate == winner
    assert verdict.baseline.candidate == FIRST_CHOICE
    assert all(within.allows(candidate.configs[0]) for candidate in runner.ran[1:])


def test_a_space_of_another_graph_is_refused():
    with pytest.raises(InputError, match="knob_space"):
        searched(within=replace(SPACE, engine_count=81))


def test_a_dangerous_split_is_denied_even_when_asked_for():
    with pytest.raises(NoCandidateError, match="SPLIT_K_SLC=52 is denied"):
        searched(within=SPACE.pin(9, SPLIT_K_SLC=52))
    runner = SyntheticRunner()
    with pytest.raises(NoCandidateError, match="SPLIT_K_SLC=52 is denied"):
        run_config(TrialLog(runner, PROBLEM, Limits()), config(9, SPLIT_K_SLC=52))
    assert runner.ran == []
    assert all(candidate.configs[0].engine != 9 for candidate in runner.screened)


def test_one_config_runs_beside_the_baseline():
    runner = SyntheticRunner()
    verdict = run_config(TrialLog(runner, PROBLEM, Limits()), config(0))
    assert runner.ran == [verdict.winner.candidate, verdict.baseline.candidate] == [given(0), FIRST_CHOICE]


def test_running_through_times_all_that_builds_and_no_dangerous_split():
    runner = SyntheticRunner()
    verdict = exhaustive_search(TrialLog(runner, PROBLEM, Limits()))
    assert verdict.winner.candidate == OPTIMUM
    assert len(set(runner.ran)) == len(runner.ran) > 300
    assert {candidate.configs[0].get("SPLIT_K_SLC") for candidate in runner.screened} == {None, -1}
    assert runner.blocked_s == 0


def test_the_study_holds_knobs_as_parameters_and_logs_nothing(capfd):
    verbosity = optuna.logging.get_verbosity()
    study = searched(faults={FIRST_CHOICE: Outcome.WRONG})[0].study
    assert study.best_params == {
        "formulation": "as_given",
        "as_given.0.engine": 4,
        "as_given.0.4.SPLIT_K": 12,
        "as_given.0.4.STAGES": 3,
        "as_given.0.4.TILE_SIZE": 6,
    }
    assert (study.trials[0].state.name, study.trials[0].user_attrs["outcome"]) == ("FAIL", "wrong")
    assert optuna.logging.get_verbosity() == verbosity
    assert capfd.readouterr() == ("", "")


def test_the_heuristic_choice_is_the_first_that_verifies():
    runner = SyntheticRunner(late_faults={FIRST_CHOICE: Outcome.WRONG})
    assert first_that_verifies(TrialLog(runner, PROBLEM, Limits())).candidate == SECOND_CHOICE
    assert runner.ran == [FIRST_CHOICE, SECOND_CHOICE]


def test_the_heuristic_choice_goes_past_the_lists_if_it_must():
    runner = SyntheticRunner(space=SPACE.narrow(1, 6))
    assert (
        first_that_verifies(TrialLog(runner, PROBLEM, Limits(deterministic=True))).candidate.configs[0].engine
        == 6
    )


@settings(max_examples=40, deadline=None)
@for_all(
    seed=strategies.integers(0, 2**40),
    budget=strategies.sampled_from([Budget(0.001), Budget(0.4), Budget(trials=30), Budget(0.3, 9)]),
    space=strategies.sampled_from([SPACE, COMPILED_FIRST, replace(SPACE, heuristics=(), fallbacks=())]),
    others=strategies.sampled_from([{}, {"a": 0.5, "b": 1.1}]),
    limits=strategies.builds(
        Limits,
        strategies.sampled_from([None, 4000]),
        strategies.sampled_from([None, 150_000, 5000]),
        strategies.booleans(),
    ),
)
def test_every_search_keeps_its_promises(seed, budget, space, others, limits):
    verdict, _, runner = searched(budget, seed, limits=limits, space=space, others=others)
    assert verdict.winner.time_us <= verdict.baseline.time_us
    assert len(set(runner.ran)) == len(runner.ran)
    assert len(set(runner.screened)) == len(runner.screened)
    assert set(runner.ran) <= set(runner.screened)
    assert {candidate.configs[-1].get("SPLIT_K_SLC") for candidate in runner.screened} <= {None, -1}


def test_an_engine_times_out_once_in_all_formulations_and_the_time_counts():
    class Stalling(SyntheticRunner):
        def run(self, candidate, cutoff_us=None):
            trial = super().run(candidate, cutoff_us)
            if candidate.configs[-1].engine != 4:
                return trial
            self.clock_s += 1.5
            return replace(trial, outcome=Outcome.TIMED_OUT, time_us=None, cost_s=1.5)

    log = TrialLog(Stalling(others={"fast": 0.5, "faster": 0.4}), PROBLEM, Limits())
    assert search(log, Budget(4.0)).winner.candidate.formulation == "faster"
    assert sum(trial.outcome is Outcome.TIMED_OUT for trial in log.trials.values()) == 1
    assert 1.5 < log.elapsed_s <= 4.0
