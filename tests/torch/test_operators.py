from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch

from tests.torch.models import assert_same
from tests.torch.oracle_plans import use_oracle
from tuner.torch.activations import ACTIVATIONS
from tuner.torch.compile import kernels
from tuner.torch.compile.operators import dgrad, fprop, wgrad
from tuner.torch.launches import single
from tuner.torch.ops import LINEAR, LayerOp, conv_geometry

CONV = conv_geometry((3, 3), 2, 1, 1, 2)._replace(channels_last=True)
TRANSPOSED = conv_geometry((2,), 2, 0, 1, 1, True, 1)
SHAPES = {CONV: ((2, 4, 4, 3), (2, 2, 3, 3)), TRANSPOSED: ((2, 2, 3), (2, 3, 2)), LINEAR: ((2, 3, 4), (2, 4))}


def operands(geometry, dtype=torch.float32):
    """x, w, bias, scale and residual, none of them channels-last."""
    op = LayerOp("fprop", geometry, *SHAPES[geometry], torch.float32, True, True, True)
    return [torch.randn(tensor.shape, dtype=dtype, requires_grad=True) for tensor in op.tensors()[:-1]]


@pytest.mark.parametrize("geometry", SHAPES)
def test_opcheck(geometry):
    x, w, *_, dy = tensors = operands(geometry)
    torch.library.opcheck(fprop, (*tensors, "gelu", 0.0, *geometry))
    torch.library.opcheck(dgrad, (dy, w, x.shape, *geometry))
    torch.library.opcheck(wgrad, (x, dy, w.shape, *geometry))


@pytest.mark.parametrize("geometry", SHAPES)
def test_first_and_second_derivatives_match_finite_differences(geometry):
    def layer(*tensors):
        return fprop(*tensors, "silu", 0.0, *geometry)

    assert torch.autograd.gradcheck(layer, operands(geometry, torch.float64), fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, operands(geometry, torch.float64), fast_mode=True)


@pytest.mark.parametrize(
    "activation", [None, *sorted({*ACTIVATIONS} - {"clamp"}), "clamp:-0.5:1", "clamp::1"]
)
@pytest.mark.parametrize("geometry", SHAPES)
def test_the_problems_compute_what_pytorch_does(geometry, activation, monkeypatch):
    log, tensors = use_oracle(monkeypatch), operands(geometry)
    op = LayerOp("fprop", geometry, *SHAPES[geometry], torch.float32, True, True, True, activation, 0.2)
    results = fprop(*tensors, activation, 0.2, *geometry), op.in_pytorch(tensors)
    assert_same(*([y, *torch.autograd.grad(y.square().sum(), tensors)] for y in results))
    assert set(log) == {"fprop", "dgrad", "wgrad"}


def test_operands_that_a_plan_would_misread_go_to_pytorch(monkeypatch):
    log = use_oracle(monkeypatch)
    x, w, bias, _, residual = operands(LINEAR)
    assert_same([fprop(x, w, bias, None, residual[0], None, 0.0, *LINEAR)], [x @ w.T + bias + residual[0]])
    with pytest.raises(RuntimeError, match="dtype"):
        fprop(x, w.half(), None, None, None, None, 0.0, *LINEAR)
    assert not log


def test_a_remembered_call_serves_only_operands_like_its_own(monkeypatch):
    log = use_oracle(monkeypatch)
    x, w, bias, scale, residual = (each.detach() for each in operands(LINEAR))
    strided = x.transpose(0, 1).contiguous().transpose(0, 1)
    for given, extra in [(x, residual), (strided, residual), (x, residual[0]), (x, residual.double())] * 2:
        assert_same([fprop(given, w, None, None, extra, None, 0.0, *LINEAR)], [x @ w.T + extra])
    assert len(log) == 4
    assert_same([fprop(x, w, bias, None, None, None, 0.0, *LINEAR)], [x @ w.T + bias])
    assert_same([fprop(x, w, None, scale, None, None, 0.0, *LINEAR)], [x @ w.T * scale])


@pytest.mark.parametrize("lasting", [True, False])
def test_a_call_is_chosen_once_for_each_geometry_and_setting(lasting, monkeypatch):
    use_oracle(monkeypatch)
    asked, decide = [], kernels.decide
    monkeypatch.setattr(
        kernels, "decide", lambda *given: asked.append(1) or decide(*given)._replace(lasting=lasting)
    )
    x, w = torch.randn(1, 2, 7, 7), torch.randn(2, 2, 3, 3)
    calls = [(steps, {}) for steps in ((1, 0, 1), (2, 0, 1), (1, 1, 1), (1, 0, 2))]
    flags = ({"enabled": False}, {"benchmark": True}, {"deterministic": True}, {"allow_tf32": False})
    calls += [((1, 0, 1), each) for each in flags]
    for steps, changed in calls * 2:
        with torch.backends.cudnn.flags(**{"enabled": True} | changed):
            y = fprop(x, w, None, None, None, None, 0.0, *conv_geometry((3, 3), *steps, 1))
        assert_same([y], [torch.conv2d(x, w, None, *steps)])
    assert len(asked) == len(calls) * (1 if lasting else 2)


def test_a_workspace_is_a_tensor_of_each_run():
    launches = []
    plan = SimpleNamespace(
        ordinal=0, workspace_bytes=1001, constant_bytes=0, launch=lambda *given: launches.append(given)
    )
    one = single(LayerOp("wgrad", LINEAR, *SHAPES[LINEAR], torch.float32), plan)
    one._steps.launch(["x", "dy", "workspace", "dw"], 0, 0, "stream")
    assert launches == [(["dy", "x", "dw"], "workspace", 0, "stream")]
    assert (one.made[0].size_bytes, one._steps.workspace_bytes) == (1004, 0)
