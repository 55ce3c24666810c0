"""Searches whose processes do not start or die. The processes are real, and a recording does the timing."""

from contextlib import contextmanager

import pytest

import tuner
from tuner import settings
from tuner.cache import Cache, missed_items
from tuner.graphs.formulations import formulations
from tuner.knob_spaces.engines import EngineConfig
from tuner.measure import compiling, gpu_runner
from tuner.measure.recording import SHIPPED_RECORDING, read_recording
from tuner.measure.replay import ReplayRunner
from tuner.measure.worker import Worker
from tuner.program import Program
from tuner.tuning import live, searches

RECORDING = read_recording(SHIPPED_RECORDING)
ITEM = RECORDING.items[0]
COMPILER = "tests.measure.compilers:Compiler"
SOUND, FATAL = 0, 1  # engines


class Compiling(ReplayRunner):
    """Asks a real pool for `engines` in each search."""

    def __init__(self):
        super().__init__(RECORDING)
        self.pool, self.engines, self.stops = compiling.CompilePool(0, RECORDING.platform, 0), (), 0

    def open(self, problem, limits):
        self.pool.forget()
        for engine in self.engines:
            self.pool.submit(formulations(problem)[0].stages[0], EngineConfig.of(engine, {})).result(120)
        self.offered = {each.name: each for each in super().open(problem, limits)}
        return tuple(self.offered.values())

    def program(self, candidate):
        return Program(
            self.offered[candidate.formulation], candidate.configs, (None,) * len(candidate.configs)
        )

    def stop(self):
        self.stops += 1


@pytest.fixture
def recorded_gpu(monkeypatch):
    monkeypatch.setattr(live, "ordinal_of", lambda device: 0)
    monkeypatch.setattr(live, "platform_of", lambda ordinal: RECORDING.platform)


@pytest.fixture
def runner(recorded_gpu, monkeypatch):
    monkeypatch.setattr(compiling, "Worker", lambda *_: Worker(COMPILER))
    runner = Compiling()
    monkeypatch.setattr(gpu_runner, "shared_runner", contextmanager(lambda ordinal: (yield runner)))
    yield runner
    runner.pool.forget()
    runner.pool.stop()


def tune():
    (result,) = searches.tune_all([ITEM], settings.current(), trials=3)
    return result


def exclusive(monkeypatch):
    monkeypatch.setattr("tuner.cuda.driver.compute_mode", lambda ordinal: "EXCLUSIVE_PROCESS")


@pytest.mark.parametrize(("starts", "cause"), [(False, "did not start.*UNAVAILABLE"), (True, "SIGKILL")])
def test_a_search_without_compilers_is_made_again(starts, cause, runner, monkeypatch, private_cache):
    cache, runner.engines = Cache(private_cache), (FATAL,)
    monkeypatch.setenv("COMPILER_STARTS", "1" * starts)
    with pytest.warns(RuntimeWarning, match=f"tune --missed.*{cause}"):
        partial = tune()
    assert [entry.winner.candidate for entry in cache.entries()] == [partial.winner.candidate]
    assert [item.problem for item, _ in missed_items(cache, RECORDING.platform)] == [ITEM.problem]

    # The entry says so itself, as it must in a bundle, which takes no notes.
    cache.put(next(cache.entries()))
    monkeypatch.setenv("COMPILER_STARTS", "1")
    runner.engines = (SOUND,)
    assert [tune().source, tune().source] == ["searched", "cached"]
    assert missed_items(cache, RECORDING.platform) == []


@pytest.mark.parametrize("engines", [(), (FATAL, SOUND)])
def test_a_search_is_full_if_one_compiler_worked_or_none_was_needed(engines, runner, monkeypatch):
    monkeypatch.setenv("COMPILER_STARTS", "1")
    runner.engines = engines
    assert [tune().source, tune().source, runner.stops] == ["searched", "cached", 0]


def test_on_an_exclusive_gpu_the_mode_is_named_and_the_worker_makes_way(runner, monkeypatch):
    exclusive(monkeypatch)
    runner.engines = (SOUND,)
    with pytest.warns(RuntimeWarning, match="EXCLUSIVE_PROCESS"):
        tune()
    assert runner.stops == 1


def test_a_worker_that_is_kept_off_an_exclusive_gpu_is_explained(recorded_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpu_runner, "live_platform", live.platform_of)
    monkeypatch.setattr(gpu_runner, "_shared", {})
    assert isinstance(tune().error, tuner.WorkerError)
    exclusive(monkeypatch)
    with pytest.raises(tuner.UnavailableError, match=r"EXCLUSIVE_PROCESS.*nvidia-smi -c DEFAULT"):
        tune()
