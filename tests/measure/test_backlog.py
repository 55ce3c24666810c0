"""The order, the bounds and the end of compiles that are made ahead."""

from concurrent.futures import Future

import pytest

from tests.search.synthetic import PROBLEM, copy_then
from tuner.graphs.stages import stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.measure import backlog as module
from tuner.measure.backlog import Backlog
from tuner.program import SerializedPlan

STAGE = copy_then(PROBLEM, "copied").stages[1]


class Compilers:
    """One slot, whose compile ends when the test says."""

    def __init__(self):
        self.jobs = {}
        self.backlog = Backlog(self.start, lambda running: running < 1)

    def start(self, stage, config):
        self.jobs[config.engine] = Future()
        return self.jobs[config.engine]

    def add(self, owner, values):
        self.backlog.add(owner, [(value, STAGE, EngineConfig(engine)) for engine, value in values.items()])

    def end(self, result=None):
        (job,) = self.backlog.running
        job.set_result(result or SerializedPlan(b"x" * 100))

    def claim(self, engine):
        return self.backlog.claim((stage_key(STAGE), EngineConfig(engine)))


@pytest.fixture
def compilers():
    return Compilers()


def test_the_most_valuable_start_first_and_what_two_want_is_compiled_once(compilers):
    compilers.add("a", {1: 9.0, 2: 2.0, 3: 3.0})
    compilers.add("b", {1: 9.0, 2: 2.0, 4: 3.5})
    first = compilers.jobs[1]
    for _ in range(4):
        compilers.end()
    assert list(compilers.jobs) == [1, 2, 4, 3]
    assert compilers.claim(1) is first
    assert not compilers.backlog.running


def test_a_result_is_kept_until_its_last_owner_is_dropped(compilers):
    compilers.add("a", {1: 1.0})
    compilers.add("b", {1: 1.0})
    compilers.end()
    compilers.backlog.drop("a")
    assert compilers.claim(1).done()
    compilers.backlog.drop("b")
    assert (compilers.claim(1), compilers.backlog.held_bytes) == (None, 0)


def test_what_a_search_has_claimed_or_no_longer_needs_is_not_started(compilers):
    compilers.add("a", {1: 3.0, 2: 2.0})
    compilers.add("b", {3: 1.0, 4: 0.5})
    assert compilers.claim(3) is None
    compilers.backlog.drop("a")
    compilers.end()
    assert list(compilers.jobs) == [1, 4]
    assert compilers.backlog.held_bytes == 0


def test_a_failure_is_left_for_the_search_to_meet(compilers):
    compilers.add("a", {1: 1.0})
    compilers.end("compiling failed: ended by SIGKILL")
    assert compilers.claim(1) is None


def test_it_pauses_while_it_holds_too_much(compilers, monkeypatch):
    monkeypatch.setattr(module, "_MOST_BYTES", 100)
    compilers.add("a", {1: 2.0})
    compilers.add("b", {2: 1.0})
    compilers.end()
    assert list(compilers.jobs) == [1]
    compilers.backlog.drop("a")
    assert list(compilers.jobs) == [1, 2]


def test_cancelling_keeps_only_what_is_finished(compilers):
    compilers.add("a", {1: 3.0, 2: 2.0, 3: 1.0})
    compilers.end()
    compilers.backlog.cancel()
    assert [bool(compilers.claim(engine)) for engine in (1, 2, 3)] == [True, False, False]
    assert not compilers.backlog.running


def test_a_new_stake_reorders_what_waits(compilers):
    compilers.add("a", {1: 9.0, 2: 2.0})
    compilers.add("b", {3: 1.0})
    assert compilers.backlog.next_value == 2
    compilers.backlog.weigh("b", 50.0)
    assert compilers.backlog.next_value == 50
    compilers.end()
    assert list(compilers.jobs) == [1, 3]


@pytest.mark.parametrize("has_a_stake", [False, True])
def test_a_searchs_own_compiles_are_kept_for_its_next_visit(compilers, has_a_stake):
    backlog, own = compilers.backlog, Future()
    if has_a_stake:
        backlog.weigh("a", 1.0)
    backlog.keep("a", {(stage_key(STAGE), EngineConfig(7)): own})
    assert backlog.is_pending(STAGE, EngineConfig(7)) == has_a_stake
    own.set_result(SerializedPlan(b"x"))
    assert backlog.has(STAGE, EngineConfig(7)) == has_a_stake
    backlog.drop("a")
    assert (backlog.held_bytes, backlog.is_wanted) == (0, False)
