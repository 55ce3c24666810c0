import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tuner
from tests.torch.models import assert_same, step
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults
from tuner.torch import optimize, record, summary


def network():
    convs = (
        nn.Conv2d(3, 4, 3),
        nn.ConvTranspose2d(4, 4, 2, 2, bias=False),
        nn.Flatten(2),
        nn.Conv1d(4, 2, 3),
    )
    return nn.Sequential(*convs, nn.Linear(34, 5), nn.Tanh())


def recorded(path):
    return read_workloads([str(path)], Defaults())


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_recording_holds_the_problems_that_optimize_asks_for(optimized, memory_format, tmp_path):
    model, x = network(), torch.randn(2, 3, 5, 5).to(memory_format=memory_format)
    expected = step(model, x)
    with record(tmp_path / "shapes.json"):
        for _ in range(3):
            assert_same(step(optimize(model) if optimized else model, x), expected, 0)
    step(optimize(model), x)
    policies = [policy for layer in model for policy in vars(layer).get("_cudnn_tuner_routes", {}).values()]
    asked = {decision.op.problem(): 3 for policy in policies for decision in policy.decisions}
    assert len(asked) == len(summary(model)) == 12
    assert {item.problem: item.count for item in recorded(tmp_path / "shapes.json")} == asked


@pytest.mark.parametrize("loss", [torch.sum, lambda y: y.t().contiguous().square().sum()])
def test_a_strided_gradient_is_recorded_as_the_problems_that_optimize_asks_for(loss, tmp_path):
    layer, x = optimize(nn.Linear(8, 16)), torch.randn(4, 8, requires_grad=True)
    with record(tmp_path / "shapes.json"):
        loss(layer(x)).backward()
    layer(x)
    (policy,) = layer._cudnn_tuner_routes.values()
    asked = {decision.op.problem() for decision in policy.decisions}
    assert {item.problem for item in recorded(tmp_path / "shapes.json")} == asked


def test_inference_mode_autocast_and_other_dtypes(tmp_path):
    model, x = network(), torch.randn(2, 3, 5, 5)
    with record(tmp_path / "shapes.json"), torch.inference_mode():
        with torch.autocast("cpu", torch.bfloat16):
            model(x)
        model.double()(x.double())
    problems = [item.problem for item in recorded(tmp_path / "shapes.json")]
    assert [problem.op for problem in problems] == ["conv_fprop", "conv_dgrad", "conv_fprop", "matmul"]
    assert {problem.dtype for problem in problems} == {"bfloat16"}


def test_bad_paths_are_refused_before_the_run_and_a_failed_run_writes_nothing(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "shapes.json", None):
        with pytest.raises(tuner.InputError, match="file"), record(path):
            pytest.fail("the block ran")
    path = tmp_path / "shapes.json"
    with pytest.raises(tuner.InputError, match="already"), record(path), record(path):
        pass
    assert not path.exists()
    assert not tuner.torch.recording.is_active()
