from string import ascii_lowercase

from msgspec.structs import replace

from tests.search.synthetic import OPTIMUM, PLATFORM, PROBLEM, SPACE, SyntheticRunner, config, given
from tuner.graphs.stages import AS_GIVEN, CudnnStage
from tuner.knob_spaces.engines import Engine, Knob
from tuner.knob_spaces.floor import stage_floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate
from tuner.search.budget import Budget
from tuner.search.experience import Experience
from tuner.search.search import search
from tuner.search.trial_log import TrialLog


def searched(seconds=2.0, hints=(), experience=None, trials=float("inf"), **options):
    runner = SyntheticRunner(**options)
    log = TrialLog(runner, PROBLEM, Limits())
    return search(log, Budget(seconds, trials), hints=hints, experience=experience), runner


def compiled_by_cudnn(runner):
    return [chosen for compiler, chosen in runner.compiled_at_s if compiler == "cudnn"]


def test_formulations_open_by_floor_and_never_above_the_best_time():
    copied = {"heavy": 10**9, "middling": 10**6, "light": 64}
    _, runner = searched(others=dict.fromkeys(copied, 3), copied=copied)
    assert runner.opened == [AS_GIVEN, "light", "middling"]


def test_sizes_of_one_idea_do_not_crowd_out_another():
    copied = {"split2": 64, "split4": 65, "split8": 66, "other": 10**5}
    _, runner = searched(others=dict.fromkeys(copied, 3), copied=copied)
    assert runner.opened[1:3] == ["split2", "other"]


def test_the_winner_among_twenty_is_found_and_tuned_while_losers_get_little():
    others = dict.fromkeys(ascii_lowercase[:19], 5) | {"winner": 0.2}
    verdict, runner = searched(others=others, copied={"winner": 1000})
    assert verdict.winner.candidate.formulation == "winner"
    assert verdict.winner.candidate.configs[-1] == OPTIMUM.configs[0]
    assert max(sum(c.formulation == name for c in runner.ran) for name in ascii_lowercase) <= 3
    assert runner.clock_s <= 2.0
    assert runner.blocked_s == 0


def test_openings_past_their_share_wait_for_the_search_of_what_is_open():
    _, runner = searched(0.8, others={a + b: 5 for a in "abcd" for b in ascii_lowercase}, compile_s=0.01)
    assert len(runner.opened) < 25
    assert OPTIMUM in runner.ran


def test_the_first_ten_precompiled_entries_may_double_the_seconds_and_no_more():
    entries = [config(4, TILE_SIZE=2, STAGES=3, SPLIT_K=split) for split in range(1, 15)]
    space = replace(SPACE, heuristics=(entries[0], SPACE.heuristics[2], *entries[1:]))
    _, runner = searched(0.04, space=space)
    assert runner.ran == [Candidate(AS_GIVEN, (entry,)) for entry in entries[:10]]
    assert len(searched(0.02, space=space)[1].ran) < 5


def test_our_kernels_do_not_wait_for_the_slots_of_cudnn():
    entries = tuple(config(9, KERNEL_CFG=number, SPLIT_K_SLC=-1) for number in range(8))
    space = replace(SPACE, heuristics=SPACE.heuristics[:1] + entries)
    verdict, runner = searched(space=space, others={"fast": 0.3}, plan_compile_s=30)
    assert len(compiled_by_cudnn(runner)) == runner.compile_slots
    assert verdict.winner.candidate.formulation == "fast"


def test_a_search_stops_at_the_floor_but_not_far_below_it():
    floor_us = stage_floor_us(CudnnStage(PROBLEM, ()), PLATFORM.device)
    above, at, below = (searched(space=SPACE.pin(1), slowdown=f * floor_us / 100)[1] for f in (2, 1.01, 0.5))
    assert len(at.ran) <= 2 < len(above.ran) == len(below.ran) == 8


def test_a_hint_is_tried_early_and_its_dangerous_split_never():
    hints = [given(9, KERNEL_CFG=0, SPLIT_K_SLC=52), given(77), given(6, OTHER_KNOB=1), OPTIMUM]
    _, runner = searched(hints=hints)
    assert runner.ran.index(OPTIMUM) < 5
    assert given(9, KERNEL_CFG=0, SPLIT_K_SLC=-1) in runner.ran
    assert {candidate.configs[0].get("SPLIT_K_SLC") for candidate in runner.screened} == {None, -1}


def test_a_hinted_formulation_opens_first():
    hint = Candidate("last", (config(0), config(0), *OPTIMUM.configs))
    _, runner = searched(hints=[hint], others={"first": 1, "last": 1}, copied={"last": 10**5})
    assert runner.opened[1] == "last"


def test_an_engine_that_compiled_too_slowly_is_spared_the_next_search():
    experience = Experience()
    experience.warm.add("in_process")
    searched(4.0, experience=experience, plan_compile_s=30)
    assert compiled_by_cudnn(searched(experience=experience)[1]) == []
    assert compiled_by_cudnn(searched()[1])


def test_a_compiled_config_that_won_goes_first_in_the_next_search():
    engine = Engine(9, (Knob("KERNEL_CFG", 0, 40, 1),), ("TENSOR_CORE",), ("RUNTIME_COMPILATION",))
    space = replace(SPACE, engines=(SPACE.engines[1], engine), heuristics=SPACE.heuristics[:1], fallbacks=())
    experience = Experience()
    first, _ = searched(float("inf"), experience=experience, trials=300, space=space)
    assert first.winner.candidate == given(9, KERNEL_CFG=0)
    assert compiled_by_cudnn(searched(experience=experience, space=space)[1])[0] == config(9, KERNEL_CFG=0)
