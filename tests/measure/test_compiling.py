"""Searches whose processes do not start or die. The processes are real, and a recording does the timing."""

import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

import tuner
from tests.problems import problem
from tuner import settings
from tuner.cache import Cache, missed_items
from tuner.graphs.formulations import formulations
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure import compiling, gpu_runner
from tuner.measure.recording import SHIPPED_RECORDING, read_recording
from tuner.measure.replay import ReplayRunner
from tuner.measure.worker import Worker
from tuner.program import CompiledKernel, Program
from tuner.providers.registry import Providers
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


def test_processes_that_need_no_device_start_ahead_and_take_the_first_jobs(monkeypatch):
    workers = []
    monkeypatch.setenv("COMPILER_STARTS", "1")
    monkeypatch.setattr(compiling, "Worker", lambda *_: workers.append(Worker(COMPILER)) or workers[-1])
    monkeypatch.setattr(compiling, "_STARTED_AHEAD", 1)
    pool = compiling.CompilePool(0, RECORDING.platform, 0)
    pool.slots = 3
    stages = [s for each in formulations(problem("matmul m=64 n=63 k=64")) for s in each.stages]
    triton = next(stage for stage in stages if stage.traits.provider == "triton")
    try:
        pool.start_ahead(stages)
        deadline_s = time.monotonic() + 60
        while not (started := [each.pid for each in workers if each.alive]):
            assert time.monotonic() < deadline_s
            time.sleep(0.005)
        assert pool.submit(triton, EngineConfig(SOUND)).result(120) == "CUDNN_STATUS_NOT_SUPPORTED"
        assert len(workers) == pool.slots
        assert [each.pid for each in workers if each.alive] == started
    finally:
        pool.stop()


def test_compilers_leave_the_device_unless_a_later_search_needs_them(monkeypatch):
    workers = []
    monkeypatch.setenv("COMPILER_STARTS", "1")
    monkeypatch.setattr(compiling, "Worker", lambda *_: workers.append(Worker(COMPILER)) or workers[-1])
    pool = compiling.CompilePool(0, RECORDING.platform, 0)
    stages = [s for each in formulations(problem("matmul m=64 n=63 k=64")) for s in each.stages]
    cudnn, triton = (next(s for s in stages if s.traits.provider == name) for name in ("cudnn", "triton"))
    try:
        pool.backlog.add("later", [(1.0, cudnn, EngineConfig(SOUND))])
        answers = [pool.submit(stage, EngineConfig(SOUND)).result(120) for stage in (cudnn, triton)]
        pool.leave_the_device(0)
        pool.backlog.drop("later")
        pool.forget()
        pool.leave_the_device(1)
        assert [each.alive for each in workers] == [True, True]
        pool.leave_the_device(0)
        assert [each.alive for each in workers] == [False, True]
        assert pool.submit(cudnn, EngineConfig(SOUND)).result(120) == answers[0]
    finally:
        pool.stop()


def test_the_runner_asks_each_provider_where_its_traits_say(monkeypatch):
    providers = Providers.for_profile("h100")
    monkeypatch.setattr(gpu_runner, "live_platform", lambda ordinal: providers.platform)
    monkeypatch.setattr(gpu_runner, "Turns", lambda ordinal: SimpleNamespace(waited_s=0, take=nullcontext))
    runner = gpu_runner.GpuRunner(0, "tests.measure.services:Deviceless")
    layer = problem("conv n=8 c=64 h=28 w=28 k=64 r=3 s=3 pad=1 bias=1 activation=gelu")
    try:
        unfused = next(f for f in runner.open(layer, Limits(2**30)) if f.name == "unfused")
        cudnn, ours = spaces = runner.spaces("unfused")
        assert spaces == tuple(map(providers.space, unfused.stages))
        first = next(each for each in cudnn.heuristics if not cudnn.engine(each.engine).runtime_compiled)
        candidate, absurd = Candidate("unfused", (first, ours.heuristics[0])), EngineConfig(9999)
        assert runner.screen(candidate) is None
        for configs in ((absurd, ours.heuristics[0]), (first, absurd)):
            assert runner.screen(Candidate("unfused", configs)).outcome is Outcome.UNSUPPORTED
        assert runner.ready([candidate], 60) == [candidate]
        assert [type(each) for each in runner.program(candidate).binaries] == [type(None), CompiledKernel]
    finally:
        runner.stop()


AT_EXIT = """
import atexit, time
jobs = []

@atexit.register  # first, so it runs last
def late():
    print(jobs[0].done())
    compiling.Compiler.compile = None
    print(type(pool.submit(stage, configs[1]).result(100)).__name__)

from tests.problems import problem
from tuner.graphs.formulations import formulations
from tuner.measure import compiling
from tuner.providers.registry import Providers

providers, compile = Providers.for_profile("h100"), compiling.Compiler.compile
layer = problem("conv n=8 c=64 h=28 w=28 k=64 r=3 s=3 pad=1 groups=64")
stages = [stage for each in formulations(layer) for stage in each.stages]
stage = next(each for each in stages if each.traits.title == "Our depthwise kernel")
configs, began = providers.space(stage).heuristics, []
compiling.Compiler.compile = lambda *given: began.append(1) or time.sleep(0.5) or compile(*given)
pool = compiling.CompilePool(0, providers.platform, 0)
jobs.append(pool.submit(stage, configs[0]))
while not began:
    time.sleep(0.005)
"""


def test_no_compile_is_left_running_in_a_thread_at_exit():
    root = Path(__file__).parents[2]
    ended = subprocess.run(
        [sys.executable, "-c", AT_EXIT], cwd=root, capture_output=True, text=True, timeout=200
    )
    assert (ended.returncode, ended.stdout.split()) == (0, ["True", "CompiledKernel"]), ended.stderr
