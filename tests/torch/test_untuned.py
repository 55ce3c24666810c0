"""A layer under `on_miss="heuristic"`, with the real cuDNN planning from a device profile."""

import gc
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tuner
from tuner.memo import Memo
from tuner.providers.cudnn.planner import Planner
from tuner.providers.registry import Providers
from tuner.torch import decisions, optimize
from tuner.torch.eager.modules import POLICIES
from tuner.torch.launches import LaunchSequence


def allocate_only(self, inputs):
    return [*inputs, *(torch.empty_strided(t.shape, t.strides, dtype=torch.bfloat16) for t in self.made)]


def test_the_plans_of_old_sizes_are_freed(monkeypatch):
    planner, build, plans = Planner.for_profile("h200"), Planner.build, []

    def watched(*given):
        plans.append(weakref.ref(plan := build(*given)))
        return plan

    def decide(op, device, benchmark):
        return decisions.decide(op, torch.device("cuda", 0), benchmark)

    monkeypatch.setattr(Providers, "for_device", lambda ordinal: Providers.for_profile("h200"))
    monkeypatch.setattr(Planner, "build", watched)
    for module in ("torch.decisions", "tuning.lookup"):
        monkeypatch.setattr(f"tuner.{module}.live_platform", lambda ordinal: planner.platform)
    monkeypatch.setattr("tuner.torch.eager.modules.decide", decide)
    monkeypatch.setattr(decisions, "_decisions", Memo(9))
    monkeypatch.setattr(LaunchSequence, "run", allocate_only)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    tuner.configure(on_miss="heuristic", max_workspace="1GB")
    layer = optimize(nn.Conv2d(16, 16, 3, bias=False).to(torch.bfloat16, memory_format=torch.channels_last))
    vars(layer)[POLICIES].most = 2
    for width in range(8, 18):
        x = torch.zeros(2, 8, width, 16, dtype=torch.bfloat16, requires_grad=True)
        layer(x.permute(0, 3, 1, 2)).sum().backward()
    gc.collect()
    assert [plan() is not None for plan in plans] == [False] * 21 + [True] * 9
