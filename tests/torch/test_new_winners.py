"""A new winner reaches the one-shot functions, optimized layers and the backend's operators."""

import gc
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tuner
from tests.cache.samples import PLATFORM, entry, running
from tests.runtime.simulated import filled
from tests.torch.models import assert_same
from tests.torch.oracle_plans import comparison
from tuner.cache import Cache, Key, open_cache
from tuner.cache.bundle import import_bundle, write_bundle
from tuner.execution.executable import Executable
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig
from tuner.runtime.captures import tidy
from tuner.torch import decisions, optimize, summary
from tuner.torch.comparisons import Cost, LayerComparison
from tuner.torch.compile.operators import fprop
from tuner.torch.launches import LaunchSequence
from tuner.torch.ops import LINEAR
from tuner.tuning import live

LAYER_WINS = LayerComparison(Cost(10, 10), Cost(100, 10))


def graph(size, dtype):
    """The problem of each of `paths`."""
    g = tuner.Graph()
    x, w = g.input("x", (size, size), dtype), g.input("w", (size, size), dtype, strides=(1, size))
    g.output("y", g.matmul(x, w))
    return g


def paths(layer, x, out):
    w = layer.weight
    return {
        "function": lambda: tuner.matmul(x, w.t(), out=out),
        "layer": lambda: layer(x),
        "operator": lambda: fprop(x, w, None, None, None, None, 0.0, *LINEAR),
    }


def won_by(engine, problem=None):
    return running(entry(problem or graph(4, "float32").problem()), configs=(EngineConfig.of(engine, {}),))


class Logged:
    """An executable that notes its engine whenever it is launched."""

    ordinal = workspace_bytes = constant_bytes = 0

    def __init__(self, found, log):
        self.engine, self.log = found.program.configs[0].engine, log

    def launch(self, *_):
        self.log.append(self.engine)


@pytest.fixture
def simulated(machine, monkeypatch, private_cache):
    """Calls by path, the engines that they launched, and the executables that were built."""
    log, built, decide = [], [], decisions.decide

    def find(problem, settings, ordinal):
        found = open_cache(settings).get(Key(problem, PLATFORM, settings.limits))
        built.append(executable := Logged(found, log))
        return found, executable

    def run(self, inputs):
        self._steps.launch([0] * 3, 0, 0, 0)
        return [*inputs, torch.empty(4, 4)]

    for module in ("runtime.oneshot", "torch.decisions"):
        monkeypatch.setattr(f"tuner.{module}.find", find)
    for module in ("eager.modules", "compile.kernels"):
        monkeypatch.setattr(
            f"tuner.torch.{module}.decide", lambda op, *_, **__: decide(op, torch.device("cuda", 0), False)
        )
    monkeypatch.setattr("tuner.torch.eager.policies.compare_layer", lambda *_: LAYER_WINS)
    monkeypatch.setattr(decisions, "live_platform", lambda ordinal: PLATFORM)
    monkeypatch.setattr(decisions, "measured_once", lambda *_: comparison())
    monkeypatch.setattr(LaunchSequence, "run", run)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    Cache(private_cache).put(won_by(1))
    layer = optimize(nn.Linear(4, 4, bias=False).requires_grad_(False))
    x, w, out = filled(1), filled(2).t(), filled(0)
    calls = paths(layer, torch.ones(4, 4), None) | {"function": lambda: tuner.matmul(x, w, out=out)}
    yield calls, log, built, layer
    tuner.configure()  # the plans go while the simulated driver is still there


def by_tuning(winner, folder, monkeypatch):
    result = winner.result_for(Item("", winner.key.problem))
    monkeypatch.setattr(live, "ordinal_of", lambda device: 0)
    monkeypatch.setattr(live, "measure", lambda *_: (result, winner))
    tuner.tune(graph(4, "float32"))


def by_importing(winner, folder, monkeypatch):
    write_bundle(folder / "bundle.zip", [winner])
    list(import_bundle(folder / "bundle.zip", open_cache(tuner.settings.current()), trust=True, replace=True))


def by_configuring(winner, folder, monkeypatch):
    Cache(folder).write(winner, for_here=False)
    tuner.configure(cache=folder)


@pytest.mark.parametrize("change", [by_tuning, by_importing, by_configuring])
@pytest.mark.parametrize("path", ["function", "layer", "operator"])
def test_the_next_call_runs_the_new_winner(path, change, simulated, tmp_path, monkeypatch):
    calls, log, built, _ = simulated
    calls[path](), calls[path]()
    change(won_by(2), tmp_path, monkeypatch)
    calls[path](), calls[path]()
    assert log == [1, 1, 2, 2] and len(built) == 2


def test_another_problems_winner_disturbs_nothing(simulated, private_cache):
    calls, log, built, _ = simulated
    for _ in range(2):
        for call in calls.values():
            call()
        Cache(private_cache).put(won_by(2, graph(8, "float32").problem()))
    assert log == [1] * 6 and len(built) == 2  # the layer and the operator share theirs


def test_a_summary_shows_what_last_ran_and_the_old_plan_goes_at_the_next_call(simulated, private_cache):
    _, _, built, layer = simulated
    layer(torch.ones(4, 4))
    before, old = summary(layer), weakref.ref(built.pop())
    Cache(private_cache).put(won_by(2))
    assert summary(layer) == before
    layer(torch.ones(4, 4))
    assert [row.plan for row in summary(layer)] == [str(won_by(2).winner.candidate)] and old() is None


def test_a_bound_plan_keeps_the_workspace_that_it_shared(simulated, machine, private_cache, monkeypatch):
    calls, *_ = simulated
    monkeypatch.setattr(Logged, "workspace_bytes", machine.workspace_bytes)
    monkeypatch.setattr("tuner.runtime.oneshot._allocator", machine)
    bound = machine.plan().bind(filled(1), filled(2), y=filled(0))
    calls["function"](), bound()
    (workspace,) = machine.buffers
    Cache(private_cache).put(won_by(2))
    gc.collect()
    assert list(machine.buffers) == [workspace] and bound().eq(2).all()
    del bound
    gc.collect()
    assert not machine.buffers


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_tuning_replaces_untuned_plans_and_leaves_a_captured_graph_whole(monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "0")  # so that every launch is seen
    monkeypatch.setattr(decisions, "measured_once", lambda *_: comparison())
    monkeypatch.setattr("tuner.torch.eager.policies.compare_layer", lambda *_: LAYER_WINS)
    launched, launch = [], Executable.launch

    def logged(self, *arguments):
        launched.append(weakref.ref(self))
        launch(self, *arguments)

    monkeypatch.setattr(Executable, "launch", logged)
    tuner.configure(on_miss="heuristic")
    layer = optimize(nn.Linear(64, 64, bias=False).cuda().half().requires_grad_(False))
    x = torch.randn(64, 64).cuda().half()
    calls = paths(layer, x, torch.empty_like(x)).values()
    for call in calls:
        call()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        results = [call() for call in calls]
    old = launched[-3:]

    tuner.tune(graph(64, "float16"), 0.1)
    launched.clear()
    assert_same([call() for call in calls], [x @ layer.weight.t()] * 3, 1e-2)
    assert len(launched) == 3 and not {each() for each in launched} & {each() for each in old}
    assert [row.runs for row in summary(layer)] == ["tuned plan"]

    gc.collect()
    tidy()
    torch.cuda.empty_cache()
    assert all(each() for each in old)
    x.normal_()
    captured.replay()
    assert_same(results, [x @ layer.weight.t()] * 3, 1e-2)
