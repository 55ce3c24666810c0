"""The real collecting, searching and caching, with a made-up GPU and plans that run on the CPU."""

import warnings

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tuner
from tests.torch.made_up_gpu import GPU, made_up_gpu
from tuner.cache import Cache
from tuner.errors import NoCandidateError, UnavailableError
from tuner.measure.worker import WorkerStartError
from tuner.torch import budgets, decisions, first_calls, optimize, summary
from tuner.torch.budgets import can_search_on
from tuner.torch.compile.choosing import Setting, replace_patterns
from tuner.torch.ops import LINEAR, LayerOp
from tuner.tuning import progress


@pytest.fixture
def gpu(monkeypatch):
    return made_up_gpu(monkeypatch)


def linear(width):
    return LayerOp("fprop", LINEAR, (4, width), (2, width), torch.float32)


def compile_graph(gpu, *widths):
    with first_calls.first_call(is_whole=False):
        budgets.tune_together(budgets.searches_for(map(linear, widths), GPU))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_is_tuned_at_once_with_its_gradients_norms_and_counts(gpu, compiled, private_cache):
    gpu.plan_us = 1000  # so that no graph is timed

    def backend(module, inputs):
        with first_calls.first_call(is_whole=False):
            replace_patterns(module, inputs, Setting(None, {}, False, False))
        return module.forward

    def first_call():
        torch.compiler.reset()
        shared = nn.Conv2d(8, 8, 1, bias=False)
        model = nn.Sequential(shared, nn.Softsign(), shared, nn.Softsign(), nn.GroupNorm(2, 8))
        model.register_forward_hook(lambda *_: None if compiled else runs.append(1))
        x = torch.randn(2, 8, 4, 4, requires_grad=True)
        torch.compile(model, backend=backend)(x) if compiled else optimize(model, x)
        return [row.direction for row in summary(model)]

    runs = []
    cold = first_call()
    assert gpu.totals_s == [pytest.approx(25, abs=0.01)]
    assert sorted(item.count for item in gpu.searched) == [1, 1, 2, 2, 2]
    assert len(list(Cache(private_cache).entries())) == 5
    assert first_call() == cold and set(cold) == {"fprop", "dgrad", "wgrad", "bprop"}
    assert len(gpu.searched) == 5 and len(runs) == (0 if compiled else 2)


def test_graphs_share_a_total_until_a_pause_or_new_settings(gpu):
    tuner.configure(total_budget=3)
    compile_graph(gpu, 1, 2)
    compile_graph(gpu, 3, 4)
    compile_graph(gpu, 5)
    gpu.clock_s += 61
    compile_graph(gpu, 6)
    tuner.configure()
    compile_graph(gpu, 7)
    tuner.configure(total_budget=None, budget=0.1)
    compile_graph(gpu, 8)
    assert gpu.totals_s == [3, 1, 0, 3, 3, None] and len(gpu.searched) == 8


def test_a_later_graph_gets_a_look_once_the_default_total_is_spent(gpu):
    compile_graph(gpu, *range(1, 27))
    compile_graph(gpu, 30, 31)
    assert gpu.totals_s == pytest.approx([25, 0.4], abs=0.01)


@pytest.mark.parametrize("form", ["module", "function", "blocks", "forward"])
def test_a_models_graphs_share_a_total_and_the_next_model_has_its_own(gpu, form):
    def backend(module, inputs):
        compile_graph(gpu, next(widths))
        return module.forward

    class Block(nn.Module):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    widths, models = iter(range(1, 100)), []
    tuner.configure(total_budget=30)
    for size in (2, 3):
        if form == "module":
            model = torch.compile(Block(), backend=backend, dynamic=False)
        elif form == "function":
            model = torch.compile(lambda x: Block.forward(None, x), backend=backend, dynamic=False)
        else:
            model = nn.Sequential(*(torch.compile(Block(), backend=backend, dynamic=False) for _ in "ab"))
        models.append(model.forward if form == "forward" else model)
        models[-1](torch.ones(size))
    models[0](torch.ones(4))
    assert gpu.totals_s == pytest.approx([30, 29, 30, 29, 28, 27], abs=0.01)


def test_each_set_of_limits_gets_its_part(gpu, private_cache):
    with torch.no_grad():
        optimize(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(4, 4)), torch.randn(1, 2, 4))
    assert gpu.totals_s == [12.5, 24]
    assert {each.key.limits.allow_tf32 for each in Cache(private_cache).entries()} == {False, True}


@pytest.mark.parametrize(
    ("error", "tries", "warned"),
    [(NoCandidateError("no"), 2, 0), (WorkerStartError("no"), 1, 1), (UnavailableError("no"), 1, 1)],
)
def test_what_failed_is_left_to_pytorch_and_not_searched_again(gpu, monkeypatch, error, tries, warned):
    gpu.error = error
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with warnings.catch_warnings(record=True, action="always") as caught:
        compile_graph(gpu, 1, 2)
        compile_graph(gpu, 1, 2)
        assert [decisions.decide(linear(n), GPU, False).reason for n in (1, 2)] == ["no"] * 2
    assert (len(gpu.searched), len(caught)) == (tries, warned)


def test_nothing_is_searched_in_a_recording_or_a_capture_or_without_cudnn(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(budgets, "can_search_on", can_search_on)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert budgets.searches_for([linear(1)], GPU)
    with tuner.torch.record(tmp_path / "shapes.json"):
        assert not budgets.searches_for([linear(1)], GPU)
        torch.ones(2, 2) @ torch.ones(2, 2)
    with torch.backends.cudnn.flags(enabled=False):
        assert not budgets.searches_for([linear(1)], GPU)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert not budgets.searches_for([linear(1)], GPU)


def test_a_cold_first_call_is_one_wait_and_a_warm_one_is_none(gpu, monkeypatch):
    lines = []
    progress._end()
    monkeypatch.setattr(progress, "_LONG_S", 0)
    monkeypatch.setattr(progress._Wait, "_show", lambda wait: None)
    monkeypatch.setattr("tuner.status.write_line", lines.append)
    tuner.configure(progress=True)
    for _ in range(2):
        with torch.no_grad():
            optimize(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(4, 4)), torch.randn(1, 2, 4))
    (line,) = lines
    assert "tuned 2 problems" in line


@pytest.mark.parametrize(("is_layer", "kept"), [(False, [2, 0]), (True, [0])])
def test_compilers_make_way_after_a_graph_or_a_model_but_not_between_layers(gpu, monkeypatch, is_layer, kept):
    released = []
    monkeypatch.setattr("tuner.measure.gpu_runner.release_compilers", released.append)
    for _ in ("cold", "warm"):
        with first_calls.first_call(is_whole=False, is_layer=is_layer):
            budgets.tune_together(budgets.searches_for([linear(8)], GPU))
    with first_calls.first_call(is_whole=True):
        pass
    assert released == kept
