from collections import Counter
from string import ascii_lowercase

from msgspec.structs import replace

from tests.search.synthetic import (
    KERNEL_SPACE,
    OPTIMUM,
    PLATFORM,
    PROBLEM,
    SPACE,
    SyntheticRunner,
    config,
    given,
)
from tuner.graphs.stages import AS_GIVEN, CudnnStage, Depthwise, Formulation, Ref, Traits
from tuner.knob_spaces.floor import stage_floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.search.budget import Budget
from tuner.search.sampler import _full
from tuner.search.search import search
from tuner.search.trial_log import TrialLog


def searched(seconds=2.0, hints=(), trials=float("inf"), **options):
    runner = SyntheticRunner(**options)
    log = TrialLog(runner, PROBLEM, Limits())
    return search(log, Budget(seconds, trials), hints=hints), runner


def compiled_by_cudnn(runner):
    return [chosen for compiler, chosen in runner.compiled_at_s if compiler == "cudnn"]


def test_formulations_open_by_floor_and_never_above_the_best_time():
    copied = {"heavy": 10**9, "middling": 10**6, "light": 64}
    _, runner = searched(others=dict.fromkeys(copied, 3), copied=copied)
    assert runner.opened == [AS_GIVEN, "light", "middling"]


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


SHORTLIST = tuple(config(0, VECTOR=number) for number in range(4))


class Slow(Depthwise, frozen=True, tag="slow"):
    traits = Traits("slow", "A slow compiler", "in_process")


class WithShortlist(SyntheticRunner):
    def open(self, problem, limits):
        return (
            *super().open(problem, limits),
            Formulation("slow", (Slow(problem, (Ref(0), Ref(1), Ref(2))),)),
        )

    def spaces(self, formulation):
        return (replace(KERNEL_SPACE, heuristics=SHORTLIST),) if formulation == "slow" else (self.space,)

    def _due_s(self, candidate):
        if candidate.formulation != "slow":
            return super()._due_s(candidate)
        return self.compiled_at_s.setdefault(("slow", candidate.configs[0]), self.clock_s + 1.5)

    def _trial(self, candidate, faults, cutoff_us):
        if candidate.formulation != "slow":
            return super()._trial(candidate, faults, cutoff_us)
        return Trial(candidate, Outcome.TIMED, time_us=60.0 - 20 * candidate.configs[0].get("VECTOR"))


def test_a_shortlist_that_compiles_slowly_starts_at_once_and_is_not_crowded_out():
    entries = tuple(config(9, KERNEL_CFG=number, SPLIT_K_SLC=-1) for number in range(8))
    runner = WithShortlist(replace(SPACE, heuristics=SPACE.heuristics + entries), plan_compile_s=30)
    winner = search(TrialLog(runner, PROBLEM, Limits()), Budget(2.0)).winner
    started = [at_s - 1.5 for (compiler, _), at_s in runner.compiled_at_s.items() if compiler == "slow"]
    assert max(started[: runner.compile_slots]) < 0.02
    assert winner.candidate == Candidate("slow", (SHORTLIST[2],))
    assert OPTIMUM in runner.ran
    assert runner.blocked_s == 0


def test_a_provider_does_not_wait_for_the_slots_of_another_that_compiles_in_processes():
    entries = tuple(config(9, KERNEL_CFG=number, SPLIT_K_SLC=-1) for number in range(8))
    runner = WithShortlist(replace(SPACE, heuristics=SPACE.heuristics + entries), plan_compile_s=30)
    search(TrialLog(runner, PROBLEM, Limits()), Budget(2.0))
    started = sorted(at_s - 30 for (compiler, _), at_s in runner.compiled_at_s.items() if compiler == "cudnn")
    assert len(started) == runner.compile_slots
    assert started[-1] < 0.5  # the other provider's take 1.5 s


def test_providers_share_the_slots_beyond_those_that_each_is_sure_of():
    assert _full(Counter(cudnn=9, triton=2), 12) == set()
    assert _full(Counter(cudnn=9, triton=4), 12) == {"cudnn"}
    assert _full(Counter(cudnn=12, triton=6, halo=5), 12) == {"cudnn", "triton"}
    assert _full(Counter(cudnn=2, triton=1), 2) == {"cudnn"}


def test_a_compile_that_ends_just_after_its_draw_frees_its_slot():
    class Prompt(SyntheticRunner):
        def ready(self, candidates, wait_s=0.0):
            answer = super().ready(candidates, wait_s)
            self.clock_s += self.compile_s
            return answer

    def runs(runner):
        search(TrialLog(runner, PROBLEM, Limits()), Budget(trials=60))
        return len(runner.ran)

    assert runs(Prompt(others={"fast": 0.4})) == runs(SyntheticRunner(others={"fast": 0.4})) == 60
