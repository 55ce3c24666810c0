from msgspec.structs import replace

from tests.cache.samples import trial
from tuner.cache.checking import EntryCheck, judged
from tuner.knob_spaces.trials import Outcome

INTACT = EntryCheck("path", "intact", tuned_us=10.0)


def test_a_rerun_is_judged_by_its_result_and_then_its_time():
    reruns = (trial(7), trial(8), trial(0, Outcome.WRONG))  # 17 us, 18 us and none
    assert [judged(INTACT, each, 1.5).status for each in reruns] == ["verified", "slow", "failed"]


def test_a_slow_rerun_says_if_other_work_was_on_the_gpu():
    assert "other work" in judged(INTACT, replace(trial(20), noisy=True), 1.5).reason
    assert "other work" not in judged(INTACT, trial(20), 1.5).reason
