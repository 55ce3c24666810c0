import gzip

import msgspec
import pytest
from msgspec.structs import replace

from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PROBLEM, conv_graph, given, record
from tuner.errors import InputError
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.measure.recording import check_writable, read_recording, write_recording
from tuner.measure.replay import NOT_RECORDED, ReplayRunner
from tuner.search.budget import Budget
from tuner.search.request import Request, run_search
from tuner.search.search import search
from tuner.search.trial_log import TrialLog

UNSUPPORTED = given(4, TILE_SIZE=1, STAGES=3, SPLIT_K=8)


@pytest.fixture(scope="module")
def exhaustive():
    return record()


def opened(recording, **limits):
    runner = ReplayRunner(recording)
    runner.open(PROBLEM, Limits(**limits))
    return runner


def replayed(recording, seed=0, **limits):
    log = TrialLog(ReplayRunner(recording), PROBLEM, Limits(**limits))
    return search(log, Budget(2.0), seed), log


def test_a_recording_round_trips(tmp_path, exhaustive):
    write_recording(tmp_path / "r.json.gz", exhaustive)
    assert read_recording(tmp_path / "r.json.gz") == exhaustive
    assert [path.name for path in tmp_path.iterdir()] == ["r.json.gz"]


def test_an_exhaustive_recording_implies_its_unsupported_configs(exhaustive):
    assert exhaustive.problems[0].rejections == ()
    runner = opened(exhaustive)
    assert runner.screen(UNSUPPORTED).outcome is Outcome.UNSUPPORTED
    assert runner.screen(UNSUPPORTED).reason != NOT_RECORDED
    assert runner.screen(given(4, TILE_SIZE=2, STAGES=3, SPLIT_K=1999)).reason == NOT_RECORDED


def test_a_search_stays_on_an_exhaustive_recording_and_repeats_exactly(exhaustive):
    (verdict, log), (_, again) = replayed(exhaustive, 5), replayed(exhaustive, 5)
    assert verdict.winner.candidate == OPTIMUM
    assert all(trial.reason != NOT_RECORDED for trial in log.trials.values())
    assert list(log.trials.values()) == list(again.trials.values())
    assert log.elapsed_s == again.elapsed_s > log.runs * 0.005


@pytest.mark.parametrize("seed", range(4))
def test_a_recorded_search_replays_to_the_same_winner_with_any_seed(seed):
    found = []
    recording = record(lambda log: found.append(search(log, Budget(2.0), seed)), others={"fast": 0.5})
    request = Request(Limits(), Budget(2.0), seed=1)
    result = run_search(ReplayRunner(recording), recording.items[0], request, "replayed")
    assert result.winner.candidate == found[0].winner.candidate
    assert len(result.study.trials) == len(recording.problems[0].trials)


def test_a_partial_recording_names_what_it_lacks():
    runner = opened(record(lambda log: search(log, Budget(trials=2))))
    assert runner.screen(FIRST_CHOICE) is None
    assert runner.screen(OPTIMUM).reason == runner.screen(UNSUPPORTED).reason == NOT_RECORDED


def test_tighter_limits_are_honoured(exhaustive):
    assert replayed(exhaustive, max_workspace_bytes=8500)[0].winner.candidate.configs[0].get("SPLIT_K") == 8
    assert replayed(exhaustive, max_shared_memory_bytes=100_000)[0].winner.candidate.configs[0].engine == 9


@pytest.mark.parametrize(
    ("limits", "candidate"),
    [
        (Limits(max_workspace_bytes=300), OPTIMUM),
        (Limits(max_shared_memory_bytes=5000), OPTIMUM),
        (Limits(deterministic=True), FIRST_CHOICE),
    ],
)
def test_what_only_looser_limits_admit_is_not_recorded(limits, candidate):
    assert opened(record(limits=limits)).run(candidate).reason == NOT_RECORDED


def test_compiling_takes_its_recorded_time(exhaustive):
    runner, compiled = opened(exhaustive), given(9, KERNEL_CFG=3, SPLIT_K_SLC=-1)
    start_s = runner.now_s()
    assert runner.ready([compiled], 0.05) == []
    assert runner.ready([compiled], 10) == [compiled]
    assert runner.now_s() - start_s == pytest.approx(0.2, abs=0.02)


def test_a_failure_in_the_recorded_finals_is_replayed():
    assert replayed(record(late_faults={OPTIMUM: Outcome.WRONG}))[1].trials[OPTIMUM].outcome is Outcome.WRONG


def test_an_unknown_problem_is_told_what_the_recording_holds(exhaustive):
    with pytest.raises(InputError, match=r"does not hold conv 3x32.*it holds conv 8x32"):
        ReplayRunner(exhaustive).open(conv_graph(batch=3).problem(), Limits())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda recording: b"plain text", "is not a recording"),
        (lambda recording: gzip.compress(b"[]"), "is not a recording"),
        (lambda recording: gzip.compress(msgspec.json.encode(recording))[:200], "is not a recording"),
        (lambda recording: gzip.compress(msgspec.json.encode(replace(recording, version=2))), "version 2"),
    ],
)
def test_a_file_that_cannot_be_used_is_bad_input(tmp_path, exhaustive, spoil, message):
    (tmp_path / "r").write_bytes(spoil(exhaustive))
    with pytest.raises(InputError, match=message):
        read_recording(tmp_path / "r")


def test_missing_paths_are_bad_input(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_recording(tmp_path / "absent")
    with pytest.raises(InputError, match="cannot be written"):
        check_writable(tmp_path / "absent" / "r.json.gz")
