"""Linear interpolation between replaced layers, as Inductor compiles it for the CPU and for a GPU."""

import re

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import tuner
from tests.torch.models import assert_same, step
from tests.torch.oracle_plans import take_everything
from tests.torch.rewrites import rewritten
from tuner.torch.compile import resizing

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
ASKED = {
    1: [{"size": 11}, {"scale_factor": 2, "align_corners": True}],
    2: [
        {"scale_factor": 4.0},
        {"scale_factor": (1.7, 0.6)},
        {"scale_factor": 1.7, "recompute_scale_factor": True},
        {"size": (1, 13), "align_corners": True},
        {"scale_factor": 1.1},
        {"size": (5, 9)},
    ],
    3: [{"size": (7, 3, 10)}],
}
MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request, monkeypatch):
    if request.param == "cpu":
        take_everything(monkeypatch)
    else:
        tuner.configure(on_miss="heuristic")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture
def resizes(monkeypatch):
    """Counts those that are put into a graph."""
    made, real = [], resizing._resize
    monkeypatch.setattr(resizing, "_resize", lambda *given: made.append(real(*given)) or made[-1])
    return lambda: len(list(filter(None, made)))


class Resizes(nn.Module):
    def __init__(self, axes):
        super().__init__()
        self.axes, kind = axes, getattr(nn, f"Conv{axes}d")
        self.first, self.last = kind(8, 16, 1), kind(16, 8, 1)

    def forward(self, x):
        x = self.first(x)
        return [self.last(functional.interpolate(x, mode=MODES[self.axes], **o)) for o in ASKED[self.axes]]


@pytest.mark.parametrize("axes", ASKED)
@torch.no_grad()
def test_every_way_to_ask_gives_pytorchs_values_and_strides(axes, device, resizes):
    model, x = Resizes(axes).to(device), torch.randn(2, 8, *[5] * axes, device=device)
    got, wanted = torch.compile(model, backend="cudnn_tuner")(x), model(x)
    assert_same(got, wanted, 1e-4)
    assert [each.stride() for each in got] == [each.stride() for each in wanted]
    assert resizes() == len(ASKED[axes])


class Head(nn.Module):
    def __init__(self, channels=16, **options):
        super().__init__()
        self.options = {"mode": "bilinear"} | options
        self.lateral = nn.ModuleList(nn.Conv2d(8, channels, 1, stride) for stride in (1, 2, 4))
        self.fuse = nn.Conv2d(3 * channels, 8, 1)

    def parts(self, x):
        fine, *coarse = (each(x) for each in self.lateral)
        return [fine, *(functional.interpolate(each, (8, 12), **self.options) for each in coarse)]

    def forward(self, x):
        return self.fuse(torch.cat(self.parts(x), 1))


@torch.no_grad()
def test_parts_are_written_into_their_concatenation(device):
    model, x = Head().to(device), torch.randn(2, 8, 8, 12, device=device)
    got, (code,) = run_and_get_code(torch.compile(model, backend="cudnn_tuner"), x)
    assert_same([got], [model(x)], 1e-4)
    large = re.findall(r"empty_strided_\w+\(\(2, (?:8, 12, (\d+)|(\d+), 8, 12)\)", code)
    assert sorted(int(a or b) for a, b in large if int(a or b) > 8) == [16, 48]  # `fine`, and the whole


class Seen(Head):
    def forward(self, x):
        fine, middle, coarse = self.parts(x)
        middle += fine
        whole = torch.cat([fine, middle, coarse], -3)
        return self.fuse(whole), whole.flatten(1), middle


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_results_that_are_changed_or_returned_are_as_in_pytorch(layout, device):
    model, x = Seen().to(device), torch.randn(2, 8, 8, 12, device=device).contiguous(memory_format=layout)
    got, wanted = torch.compile(model, backend="cudnn_tuner")(x), model(x)
    assert_same(got, wanted, 1e-4)
    assert [each.stride() for each in got] == [each.stride() for each in wanted]


@torch.no_grad()
def test_a_result_can_be_detached_in_place(monkeypatch):
    take_everything(monkeypatch)
    model, x = Head().to(memory_format=torch.channels_last), torch.randn(2, 8, 8, 12)

    def detaching(x):
        fine, middle, coarse = model.parts(x)
        return model.fuse(torch.cat([fine, middle.detach_(), coarse], 1).detach_())

    assert_same([torch.compile(detaching, backend="cudnn_tuner")(x)], [detaching(x)])


@torch.no_grad()
def test_under_autocast(device, resizes):
    model, x = Head().to(device), torch.randn(2, 8, 8, 12, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_same([torch.compile(model, backend="cudnn_tuner")(x)], [model(x)], 3e-2)
    assert resizes() == 2


@pytest.mark.parametrize(
    ("options", "count"), [({}, 2), ({"channels": 8}, 0), ({"antialias": True}, 0), ({"mode": "bicubic"}, 0)]
)
@torch.no_grad()
def test_what_is_taken_and_the_operator_without_inductor(options, count, monkeypatch, resizes):
    take_everything(monkeypatch)
    model, x = (
        each.to(memory_format=torch.channels_last) for each in (Head(**options), torch.randn(2, 8, 8, 12))
    )
    assert_same([rewritten(model)[0](x)], [model(x)])
    assert resizes() == count


def test_gradients_keep_pytorchs_operator(monkeypatch, resizes):
    take_everything(monkeypatch)
    model, x = Head().to(memory_format=torch.channels_last), torch.randn(2, 8, 8, 12)
    assert_same(step(model, x, rewritten(model)[0]), step(model, x))
    assert not resizes()
