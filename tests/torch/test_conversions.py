"""Under autocast, the weights of many layers are converted together, and so are their gradients."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional

from tests.torch.models import assert_same
from tests.torch.oracle_plans import take_everything
from tuner.torch.compile import rewriting


class Net(nn.Module):
    def __init__(self, way="plain"):
        super().__init__()
        self.convs, self.way = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)), way
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        first, second, third = self.convs
        with torch.set_grad_enabled(self.way != "no_grad"):
            y = first(x).sin()
        if self.way == "changed":
            with torch.no_grad():
                third.weight.mul_(2)
        y = second(y.detach() if self.way == "detached" else y).sin()
        if self.way == "shared":
            y = functional.conv2d(y, second.weight, padding=1).sin()
        return self.head(third(y).sin())


@pytest.fixture
def together(monkeypatch):
    """Gets the names of the weights and biases that the last rewrite converted together."""
    names, convert = set(), rewriting.convert_together

    def noted(*given):
        found = convert(*given)
        names.clear()
        names.update(node.name for node in found)
        return found

    take_everything(monkeypatch)
    monkeypatch.setattr(rewriting, "convert_together", noted)
    return names


def assert_trains_alike(theirs, outer_gradients=True):
    ours, x, results = copy.deepcopy(theirs), torch.randn(2, 4, 5, 5), []
    for model, call in ((ours, torch.compile(ours, backend="cudnn_tuner", fullgraph=True)), (theirs, theirs)):
        with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(outer_gradients):
            y = call(x)
        wanted = [each for each in model.parameters() if each.requires_grad]
        results.append([y, *torch.autograd.grad(y.float().square().sum(), wanted, allow_unused=True)])
    got, expected = ([each for each in side if each is not None] for side in results)
    assert [each is None for each in results[0]] == [each is None for each in results[1]]
    assert [each.stride() for each in got] == [each.stride() for each in expected]
    assert_same(got, expected, 0.03)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_keep_their_values_dtypes_and_strides(layout, together):
    assert_trains_alike(Net().to(memory_format=layout))
    assert len(together) == 8


@pytest.mark.parametrize(("way", "count"), [("detached", 8), ("no_grad", 8), ("changed", 7), ("shared", 7)])
def test_a_weight_that_is_used_in_another_way(way, count, together):
    assert_trains_alike(Net(way))
    assert len(together) == count


def test_frozen_and_large_weights_are_kept_apart(together, monkeypatch):
    monkeypatch.setattr("tuner.torch.compile.conversions._MOST_ELEMENTS", 10)
    model = Net()
    model.convs[0].requires_grad_(False)
    assert_trains_alike(model)
    assert len(together) == 4 and not any("convs_modules_0" in name for name in together)


def test_a_graph_that_turns_gradients_on_keeps_them(together):
    class Inner(Net):
        def forward(self, x):
            with torch.enable_grad():
                return self.head(self.convs[2](self.convs[1](self.convs[0](x).sin()).sin()).sin())

    assert_trains_alike(Inner(), outer_gradients=False)
    assert not together


def test_pytorch_can_still_cache_the_graph(together):
    counters.clear()
    assert_trains_alike(Net())
    assert together and not counters["aot_autograd"]["autograd_cache_bypass"]
