import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional

from tests.torch.models import Encoder, Inverted, Residual, assert_same, randomised, step
from tests.torch.oracle_plans import use_oracle
from tests.torch.rewrites import rewritten
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults
from tuner.torch import optimize, record, summary
from tuner.torch.compile.choosing import Setting, replace_patterns


@pytest.mark.parametrize(
    ("make", "channels_last", "dynamic", "expected"),
    [
        (Residual, True, False, ["conv+norm+bias+relu", "conv+norm+bias+residual+relu", "conv+norm+bias"]),
        (Residual, False, True, ["conv+norm+bias+relu", "conv+norm+bias+residual+relu", "conv+norm+bias"]),
        (Inverted, True, False, ["conv", "matmul+bias+gelu", "matmul+bias+mul+residual"]),
        (Inverted, False, False, ["conv", "matmul+bias+gelu", "matmul+bias+mul+residual"]),
        (Encoder, False, False, ["matmul+bias", "matmul+bias+residual", "matmul+bias+residual"]),
    ],
)
def test_inference_patterns(make, channels_last, dynamic, expected, monkeypatch):
    log, model = use_oracle(monkeypatch), randomised(make()).eval()
    x = torch.randn(2, 5, 16) if make is Encoder else torch.randn(2, 8, 4, 5)
    if channels_last:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    compiled, found = rewritten(model, dynamic=dynamic)
    with torch.no_grad():
        got, wanted = compiled(x), model(x)
        assert_same([got], [wanted])
        if make is not Encoder:  # whose layout in eager code is not the traced one
            assert got.stride() == wanted.stride()
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data.mul_(2)  # not even the version counter shows this
        x = torch.cat([x, x]) if dynamic else x
        assert_same([compiled(x)], [model(x)], 1e-3)
    assert found == expected
    assert len(log) == 6


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Residual, ["conv+bias", "conv", "conv"]),
        (Inverted, ["conv", "matmul+bias", "matmul+bias"]),
        (Encoder, ["matmul+bias", "matmul+bias+residual", "matmul+bias+residual"]),
    ],
)
def test_training_patterns(make, expected, monkeypatch):
    log, model = use_oracle(monkeypatch), randomised(make())
    x = torch.randn(2, 5, 16) if make is Encoder else torch.randn(2, 8, 4, 5)
    compiled, found = rewritten(model)
    assert_same(step(model, x, compiled), step(model, x), 1e-3)
    assert found == expected
    assert log.count("dgrad") == log.count("wgrad") == 3


def test_a_symbolic_epsilon_is_guarded():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(2, 3)
    compiled, found = rewritten(model, dynamic=True)
    with torch.no_grad():
        for model[1].eps in (1e-5, 3.0):
            assert_same([compiled(x)], [model(x)])
    assert found == ["matmul+norm+bias"] * 2


def test_autocast_and_a_transposed_convolution_with_a_norm():
    layers = (nn.ConvTranspose1d(3, 4, 2, 2), nn.BatchNorm1d(4), nn.LeakyReLU(0.3, True), nn.Linear(6, 2))
    model, x = randomised(nn.Sequential(*layers, nn.GELU("tanh"))).eval(), torch.randn(2, 3, 3)
    compiled, found = rewritten(model)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_same([compiled(x)], [model(x)], 2e-2)
    assert found == ["dgrad+norm+bias+leaky_relu", "matmul+bias+gelu_tanh"]


def input_changed_before_the_add(x, w, other):
    y = functional.linear(x, w)
    x[0].mul_(2)
    return y + other


def input_changed_by_a_flag(x, w, other):
    y = functional.linear(x, w)
    functional.leaky_relu(x, 0.1, True)
    return y + other


def residual_changed_before_the_activation(x, w, other):
    y = functional.linear(x, w) + other
    other.zero_()
    return y.relu()


def added_into_the_residual(x, w, other):
    other += functional.linear(x, w)
    return other.relu()


def product_used_twice(x, w, other):
    y = functional.linear(x, w)
    return y.relu(), y


def scaled_or_broadcast_adds(x, w, other):
    return torch.add(functional.linear(x, w), other, alpha=2), functional.linear(x, w) + other[:1]


def two_products_added(x, w, other):
    return functional.linear(x, w) + functional.linear(other, w)


def statistics_changed_first(x, w, other):
    mean = other[0].add_(1)
    return functional.batch_norm(functional.linear(x, w), mean, w[0].abs()).relu()


def weight_changed_first(x, w, other):
    w.mul_(2)
    return functional.batch_norm(functional.linear(x, w), ONES, ONES).relu()


def result_changed_before_the_next_layer(x, w, other):
    y = other + functional.linear(x, w).t().t().relu()
    z = functional.conv2d(x.view(1, 2, 2, 4), w.view(4, 2, 2, 1)).relu()
    z[:, 0] = 5
    return y, functional.conv2d(z, w.view(4, 4, 1, 1)).view(-1)


ONES = torch.ones(4)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (input_changed_before_the_add, ["matmul"]),
        (input_changed_by_a_flag, ["matmul"]),
        (residual_changed_before_the_activation, ["matmul+residual"]),
        (added_into_the_residual, ["matmul"]),
        (product_used_twice, ["matmul"]),
        (scaled_or_broadcast_adds, ["matmul", "matmul"]),
        (two_products_added, ["matmul", "matmul+residual"]),
        (statistics_changed_first, ["matmul"]),
        (weight_changed_first, ["matmul"]),
        (result_changed_before_the_next_layer, ["matmul", "conv+relu", "conv"]),
    ],
)
def test_no_step_is_fused_across_a_change(function, expected):
    tensors = [torch.randn(4, 4) for _ in range(3)]
    copies = [tensor.clone() for tensor in tensors]
    compiled, found = rewritten(function)
    torch.testing.assert_close([compiled(*tensors), tensors], [function(*copies), copies])
    assert found == expected


def test_through_inductor_with_a_recording(tmp_path):
    model, x = randomised(Residual()).eval(), torch.randn(2, 8, 4, 5)
    model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    compiled = torch.compile(optimize(model), backend="cudnn_tuner", options={"size-asserts": True})
    with torch.no_grad():
        with record(tmp_path / "shapes.json"):
            got = [compiled(x), compiled(x)]
        assert_same([*got, compiled(x)], [model(x)] * 3)
    items = read_workloads([str(tmp_path / "shapes.json")], Defaults())
    assert sorted((len(item.problem.epilogue), item.count) for item in items) == [(1, 2), (2, 2), (3, 2)]


def tangent(model, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        return forward_ad.unpack_dual(model(dual) + dual).tangent


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        tangent,
        lambda model, x: func.jvp(model, (x,), (x,))[1],
        lambda model, x: func.vmap(lambda x: model(x))(x[None]),
        lambda model, x: func.grad(lambda x: model(x).square().sum())(x),
    ],
    ids=["dual", "jvp", "vmap", "grad"],
)
def test_transforms_inside_a_compiled_function(transform, gradients, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Linear(4, 4)), torch.randn(2, 2, 3, 4)

    def backend(module, inputs):
        replace_patterns(module, inputs, Setting(None, {}, False, False))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    compiled = torch.compile(transform, backend=backend, fullgraph=True)
    with torch.set_grad_enabled(gradients):
        with record(tmp_path / "shapes.json"):  # which replaces every pattern, on the CPU too
            got = compiled(model, x)
        assert_same([got], [transform(model, x)])


def test_cpu_layers_are_left_to_inductor_which_gets_the_options():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled = torch.compile(layer, backend="cudnn_tuner", mode="reduce-overhead")
    with torch.no_grad():
        assert_same([compiled(x)], [layer(x)])
        (row,) = summary(compiled)
        assert (row.runs, row.problem) == ("PyTorch", "matmul m2 n4 k4 nt fp32 +bias")
        assert "on cpu" in row.reason
        with pytest.raises(Exception, match="no_such_option"):
            torch.compile(layer, backend="cudnn_tuner", options={"no_such_option": 1})(x)


def test_the_entry_point_loads_without_an_import_and_nothing_else_imports_pytorch(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["cudnn_tuner"]
    info = tmp_path / "probe-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: probe\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ncudnn_tuner = {target}\n")
    script = f"""
import sys, tuner
tuner.conv, tuner.load
assert "torch" not in sys.modules
sys.path.append({str(tmp_path)!r})
import torch
torch.compile(torch.nn.Linear(1, 1), backend="cudnn_tuner")
assert "tuner.torch" in sys.modules and "optuna" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_inductors_compiler_threads_leave_replays_on():
    script = """
import threading, torch
from torch._inductor.async_compile import AsyncCompile
from tuner.runtime.threads import runs_alone

with torch._inductor.config.patch(compile_threads=2):
    AsyncCompile.submit(int).result()
print(sum(not thread.daemon for thread in threading.enumerate()), runs_alone())
threading.Thread(target=threading.main_thread().join).start()
print(runs_alone())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["2", "True", "False"], done.stderr
