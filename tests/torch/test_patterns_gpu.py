"""Norms and the backend's wider matching on real plans. Untuned ones always run, and start no search."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional

import tuner
from tests.torch.models import assert_same, step
from tuner.torch import optimize, summary

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def norms():
    layers = (
        nn.BatchNorm2d(16, momentum=None),
        nn.Tanh(),
        nn.InstanceNorm2d(16, affine=True, track_running_stats=True),
        nn.Tanh(),
        nn.GroupNorm(4, 16),
    )
    return nn.Sequential(*layers).cuda()


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_eager_norms_under_autocast(layout):
    tuner.configure(on_miss="heuristic")
    theirs = norms()
    ours = optimize(copy.deepcopy(theirs))
    for _ in range(2):
        x = torch.randn(4, 16, 8, 8).to("cuda", torch.float16, memory_format=layout)
        got, wanted = (step(each, x, torch.autocast("cuda")(each.forward)) for each in (ours, theirs))
        assert_same([*got, *ours.buffers()], [*wanted, *theirs.buffers()], 2e-2)
        assert got[0].stride() == wanted[0].stride()
    assert [row.runs for row in summary(ours)] == ["untuned plan"] * 6


def test_a_batch_norms_buffers_advance_in_launches_replays_and_a_capture(monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "always")
    tuner.configure(on_miss="heuristic")
    theirs = nn.BatchNorm2d(300, momentum=0.2).cuda()
    ours, x = optimize(copy.deepcopy(theirs)), torch.empty(4, 300, 8, 8, device="cuda")
    for _ in range(12):
        x.normal_(1.0)
        assert_same([*step(ours, x), *ours.buffers()], [*step(theirs, x), *theirs.buffers()], 1e-3)
    assert {row.runs for row in summary(ours)} == {"untuned plan"}
    with torch.no_grad():
        ours(x), theirs(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ours(x)
        for _ in range(2):
            x.normal_(3.0)
            graph.replay()
            assert_same([y, *ours.buffers()], [theirs(x), *theirs.buffers()], 1e-3)


def test_a_tuned_norm_is_compared_in_each_direction_and_as_a_layer():
    tuner.configure(budget=0.05)
    theirs = nn.GroupNorm(4, 32).cuda().half()
    ours, x = optimize(copy.deepcopy(theirs)), torch.randn(2, 32, 128, 128).cuda().half()
    for _ in range(2):  # the first call runs in PyTorch
        assert_same(step(ours, x)[:2], step(theirs, x)[:2], 1e-2)
    assert [row.direction for row in summary(ours) if row.plan_gpu_us] == ["fprop", "bprop"]


class Mixed(nn.Module):
    """Every new form once, with smooth activations, so that rounding flips no gradient."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(8, 16, 3, 2, bias=False), nn.Conv2d(16, 16, 3, padding=1)
        self.batch, self.group = nn.BatchNorm2d(16), nn.GroupNorm(4, 16)
        self.w, self.bias = nn.Parameter(torch.randn(16, 8) / 4), nn.Parameter(torch.randn(8))

    def forward(self, x):
        y = functional.silu(self.batch(self.down(functional.pad(x, (0, 1, 0, 1)))))
        y = self.up(functional.interpolate(y, scale_factor=2.0))
        y = torch.tanh(self.group(y) + y).flatten(2).mT.contiguous()
        y = torch.addmm(self.bias, y.view(-1, 16), self.w).view(2, -1, 8)
        return torch.einsum("bik,bjk->bij", y, y)


def test_a_compiled_training_step_under_cuda_graphs():
    tuner.configure(on_miss="heuristic")
    theirs = Mixed().cuda()
    ours = copy.deepcopy(theirs)
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with exact, torch._inductor.config.patch(compile_threads=1):
        compiled = torch.compile(ours, backend="cudnn_tuner", mode="reduce-overhead")
        for _ in range(4):  # the warm-up, the capture and two replays
            torch.compiler.cudagraph_mark_step_begin()
            x = torch.randn(2, 8, 8, 8, device="cuda")
            assert_same(
                [*step(ours, x, compiled), *ours.buffers()], [*step(theirs, x), *theirs.buffers()], 1e-3
            )
    assert [row.runs for row in summary(ours)] == ["untuned plan"] * 16
    torch.compiler.reset()
