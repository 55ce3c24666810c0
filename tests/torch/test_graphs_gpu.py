"""The backend's timing, freezing and layouts with real plans."""

import copy
import subprocess
import sys
import time

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config

import tuner
from tests.torch.models import assert_same, randomised, step
from tuner.torch import summary
from tuner.torch.comparisons import Comparison
from tuner.torch.compile import verdicts
from tuner.torch.compile.estimates import Estimate
from tuner.tuning import pacing

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU"),
    pytest.mark.filterwarnings("error:a graph is left to Inductor"),
    pytest.mark.filterwarnings("error:.*new shapes"),
]


@pytest.fixture(autouse=True)
def plans_win(monkeypatch):
    """All is measured, and then the plans are taken whatever their times."""
    monkeypatch.setattr(Comparison, "may_serve", lambda *_, **__: True)
    monkeypatch.setattr(Comparison, "gain_us", lambda *_: 100.0)
    monkeypatch.setattr(verdicts, "is_faster", lambda pairs: True)
    tuner.configure(budget=0.05)
    counters.clear()
    with config.patch(compile_threads=1):  # starting a pool would take longer than the few kernels do
        yield
    torch.compiler.reset()


@pytest.mark.parametrize("mode", ["reduce-overhead", None])
def test_a_timed_training_step_leaves_no_trace(mode, monkeypatch):
    tuner.configure(on_miss="heuristic")  # the graph is timed all the same, with no wait for five searches
    monkeypatch.setattr(Estimate, "untuned", False)
    monkeypatch.setattr(Estimate, "wins", property(lambda estimate: bool(estimate.decisions[0].alone)))
    theirs = nn.Sequential(nn.Conv3d(8, 8, 3, bias=False), nn.BatchNorm3d(8)).cuda().half()
    ours, x = copy.deepcopy(theirs), torch.randn(2, 8, 6, 6, 6).cuda().half()
    compiled, state = torch.compile(ours, backend="cudnn_tuner", mode=mode), torch.cuda.get_rng_state()
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same([*step(ours, x, compiled), *ours.buffers()], [*step(theirs, x), *theirs.buffers()], 2e-2)
    assert torch.equal(state, torch.cuda.get_rng_state()) and not counters["inductor"]["cudagraph_skips"]
    (graph,) = summary(ours).graphs
    assert graph.replaced == 2 and ("as a CUDA graph" in graph.conditions) == bool(mode)
    assert min(graph.before_us, graph.after_us) > 0


def test_a_trial_that_serves_is_recorded_only_once_the_program_runs_it():
    from torch._inductor.cudagraph_trees import get_manager

    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU()).cuda().half()
    compiled = torch.compile(model, backend="cudnn_tuner", mode="reduce-overhead")
    with torch.no_grad():
        for x in torch.randn(4, 4, 8, 12, 12).cuda().half():
            model[0].weight.mul_(1.5)
            assert_same([compiled(x)], [model(x)], 1e-2)
    (graph,) = summary(model).graphs
    assert graph.replaced == 1 and "as a CUDA graph" in graph.conditions
    manager = get_manager(0, create_if_none_exists=False)
    assert len(manager.ids_to_funcs) == 1 and list(manager.get_roots())


def test_frozen_weights_under_cuda_graphs_in_inference_mode():
    layers = (nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU())  # a stem's plans repack its weight
    model, x = (
        randomised(nn.Sequential(*layers)).eval().cuda().half(),
        torch.randn(4, 3, 32, 32).cuda().half(),
    )
    with torch.inference_mode(), config.patch(freezing=True):
        compiled, x = torch.compile(model, backend="cudnn_tuner", mode="reduce-overhead"), x.clone()
        for _ in range(4):
            assert_same([compiled(x.normal_())], [model(x)], 1e-2)
    assert [row.runs for row in summary(model)] == ["tuned plan"]
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("mode", ["reduce-overhead", None])
def test_a_dynamic_graph_takes_plans_for_a_shape_once_it_recurs(mode, monkeypatch):
    monkeypatch.setattr(pacing, "PAUSES_SHARE", 0.8)
    monkeypatch.setattr(pacing, "_HOST_US", 1e3)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU()).cuda().half()
    compiled = torch.compile(model, backend="cudnn_tuner", mode=mode, dynamic=True)
    first, later = (torch.randn(4, 8, size, size + 3).cuda().half() for size in (12, 20))
    until_s = time.monotonic() + 180
    with torch.no_grad():
        compiled(first), compiled(later)
        assert [row.runs for row in summary(model)] == ["tuned plan"]
        while len(summary(model)) < 2:
            assert time.monotonic() < until_s
            assert_same([compiled(later)], [model(later)], 1e-2)
        for x in (first, later) * 3:
            assert_same([compiled(x)], [model(x)], 1e-2)
    assert [row.runs for row in summary(model)] == ["tuned plan"] * 2


CAPTURES = """
import pytest, torch
from tuner.torch.compile.timing import paired_times
from tuner.torch.compile.trials import unseen

x, programs = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
with torch.inference_mode(), torch.cuda.graph(programs):
    torch.rand_like(x)
state = torch.cuda.get_rng_state()

def race(work):
    with unseen(x.device, True, [x.device]):
        work()
        return paired_times([work, work], None, x.device, True)

assert race(lambda: torch.rand_like(x))
with pytest.raises(RuntimeError, match="captur"):
    race(lambda: x.sum().item())
assert torch.equal(state, torch.cuda.get_rng_state())
assert torch.rand_like(x).max() < 1
torch.empty(1 << 27, dtype=torch.uint8, device="cuda")
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() < 1 << 27
"""


def test_captures_leave_the_generator_and_the_allocator_whole_even_if_they_fail():
    done = subprocess.run([sys.executable, "-c", CAPTURES], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
