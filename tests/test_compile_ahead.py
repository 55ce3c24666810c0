"""Compiling for a model's problems before their searches, with real processes and compilers."""

import threading
import time

import pytest

from tests import deviceless
from tests.problems import problem
from tests.programs import run
from tuner.cache import Cache
from tuner.graphs.stages import stage_key
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome, Trial
from tuner.measure import gpu_runner
from tuner.measure.compiling import CompilePool
from tuner.measure.worker import _running
from tuner.providers.registry import Providers
from tuner.search.baseline import listed_candidates
from tuner.search.budget import Budget
from tuner.search.request import Request
from tuner.search.trial_log import TrialLog
from tuner.settings import resolve
from tuner.tuning import ahead, live, models, workloads

DEPTHWISE = "conv n=8 c=64 h=14 w=14 k=64 kernel=3 pad=1 groups=64"


def until(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def is_compiling_ahead():
    return any(thread.name == "cudnn-tuner-ahead" for thread in threading.enumerate())


@pytest.fixture(autouse=True)
def own_threads(monkeypatch):
    monkeypatch.setattr(ahead, "_by_ordinal", {})
    yield
    models.stop_compiling_ahead(0)
    until(lambda: not is_compiling_ahead())


def test_a_later_search_finds_its_opening_compiled_and_stopping_frees_everything(monkeypatch):
    deviceless.install(monkeypatch.setattr)
    layer, before = problem(DEPTHWISE), set(_running)
    models.compile_ahead({layer: 1}, resolve(), 0)
    backlog = gpu_runner.shared_backlog(0)
    until(lambda: backlog.held_bytes)
    with gpu_runner.shared_runner(0) as runner:
        try:
            log = TrialLog(runner, layer, Limits(2**30))
            opening = next(listed_candidates(log, "depthwise"))
            until(lambda: not backlog.running or len(backlog._bytes) > 3)
            assert runner.ready([opening]) == [opening]
            plain = Request(Limits(), Budget())
            informed = ahead.informed(0, layer, plain)
            assert opening in informed.prepared and runner.ready(informed.prepared) == [*informed.prepared]
            (stage, *_), (space, *_) = log.formulations["depthwise"].stages, log.spaces("depthwise")
            assert dict(informed.spaces)[stage_key(stage)] == space
            models.stop_compiling_ahead(0)
            assert ahead.informed(0, layer, plain) is plain
            until(lambda: not is_compiling_ahead() and not backlog.running)
            assert backlog.held_bytes == 0
        finally:
            runner.stop()
    assert not [each for each in set(_running) - before if each.alive]


def test_later_visits_time_what_was_compiled_ahead_and_compile_nothing_twice(monkeypatch, private_cache):
    deviceless.install(monkeypatch.setattr, "Pretending")
    layers = [problem(DEPTHWISE.replace("n=8", f"n={n}")) for n in (8, 9)]
    compiled, compile_one = [], CompilePool._in_a_slot

    def in_a_slot(pool, job, idle):
        compiled.append((stage_key(job.stage), job.config))
        return compile_one(pool, job, idle)

    def clock():
        """Stands still until both problems have timed our kernel, and then ends the total."""
        return 1e3 * (len(winners) == len(layers))

    def search_on(ordinal, item, request, tape, real=live.search_on):
        budgets.append(request.budget)
        result, program = real(ordinal, item, request, tape)
        winners.update([item.problem] * (program.formulation.name == "depthwise"))
        return result, program

    winners, budgets = set(), []
    monkeypatch.setattr(CompilePool, "_in_a_slot", in_a_slot)
    monkeypatch.setattr(live, "search_on", search_on)
    monkeypatch.setattr(workloads, "_clock", clock)
    try:
        assert models.tune_missing(dict.fromkeys(layers, 1), resolve(total_budget=0.9), 0) == []
    finally:
        with gpu_runner.shared_runner(0) as runner:
            runner.stop()
    assert [each.winner.candidate.formulation for each in Cache(private_cache).entries()] == ["depthwise"] * 2
    assert len(budgets) > 2 and all(each.brief for each in budgets)
    assert len(compiled) == len(set(compiled)) and runner.backlog.held_bytes == 0


def test_a_search_that_goes_on_has_its_finalists_compiled_first_and_the_untried_next():
    forecaster, layer = deviceless.Forecaster(Providers.for_profile("h100").platform, 0), problem(DEPTHWISE)
    first = forecaster.forecast(layer, Limits(), ())
    baseline, *others = (candidate for candidate, *_ in first.candidates)
    best, slow = [each for each in others if each.formulation == "depthwise"][:2]
    earlier = tuple(
        Trial(c, Outcome.TIMED, time_us=us) for c, us in ((baseline, 9.0), (best, 2.0), (slow, 5.0))
    )
    needed, whole = (
        {candidate for candidate, *_ in forecaster.forecast(layer, Limits(), (), each, earlier).candidates}
        for each in (False, True)
    )
    assert needed == {baseline, best} < whole and slow not in whole


def test_a_program_may_end_in_the_midst_of_it():
    result = run(f"""
        import time
        from tests import deviceless
        from tests.problems import problem
        from tuner.measure import gpu_runner
        from tuner.settings import resolve
        from tuner.tuning import models

        deviceless.install()
        layers = [problem({DEPTHWISE!r}.replace("n=8", f"n={{n}}")) for n in range(1, 999)]
        models.compile_ahead(dict.fromkeys(layers, 1), resolve(), 0)
        backlog = gpu_runner.shared_backlog(0)
        while not backlog.running:
            time.sleep(0.001)
        print("ending")
    """)
    assert (result.stdout, result.stderr) == ("ending\n", "")


def test_a_gpu_that_cannot_be_used_is_left_for_the_search_to_report(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    models.compile_ahead({problem(DEPTHWISE): 1}, resolve(), 99)
    assert not is_compiling_ahead()


@pytest.mark.parametrize("on_miss", ["error", "heuristic"])
def test_nothing_starts_where_no_search_will(on_miss, monkeypatch):
    deviceless.install(monkeypatch.setattr)
    models.compile_ahead({problem(DEPTHWISE): 1}, resolve(on_miss=on_miss), 0)
    assert not is_compiling_ahead()


@pytest.mark.gpu
def test_a_model_is_compiled_for_ahead_and_then_tuned(private_cache):
    fused = "conv n=8 c=64 h=28 w=28 k=64 kernel=3 pad=1 bias=1 activation=gelu"
    counts, settings = {problem(DEPTHWISE): 1, problem(fused): 2}, resolve(total_budget=1.0)
    models.compile_ahead(counts, settings, 0)
    backlog = gpu_runner.shared_backlog(0)
    until(lambda: any(stage.traits.needs_device for stage, _ in list(backlog._bytes)))
    until(lambda: not backlog.running)
    assert models.tune_missing(counts, settings, 0) == []
    assert {each.key.problem for each in Cache(private_cache).entries()} == set(counts)
    assert backlog.held_bytes == 0
