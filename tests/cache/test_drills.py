"""The drills of bench.drills, made small."""

import pytest

from bench.drills.cache import crowd, scale
from bench.drills.runs import interrupts, kills, trouble


def test_a_crowd_tears_nothing_and_loses_nothing(tmp_path):
    found = crowd(tmp_path, processes=4, rounds=200)
    assert found["passed"], found
    assert (found["writes"], found["reads"]) == (400, 600)


def test_a_killed_run_keeps_what_it_reported_and_leaves_nothing_behind(tmp_path):
    found = kills(tmp_path, count=4)
    assert found["passed"], found
    assert found["with_a_worker"] > 0
    assert found["finished"] > 0


def test_ctrl_c_keeps_what_was_finished(tmp_path):
    found = interrupts(tmp_path, count=1)
    assert found["passed"], found
    assert found["finished"] > 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("full_disk", "No space left on device"),
        ("read_only", "Read-only file system"),
        ("missing", ""),
        ("truncated", "cut short"),
        ("bit_flipped", "checksum does not match"),
    ],
)
def test_a_troubled_cache_does_not_stop_the_result(tmp_path, name, cause):
    found = trouble(tmp_path / name, name)
    if found is None:
        pytest.skip("this system allows no private mount")
    assert found["passed"], found
    assert cause in found["message"]


def test_a_larger_cache_answers_and_lists_rightly(tmp_path):
    found = scale(tmp_path, few=5, many=1100)
    assert found["passed"], found
