"""What Inductor makes of a rewritten graph, on the CPU."""

import copy
import re
import subprocess
import sys

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.torch.models import Residual, assert_same, randomised, step
from tests.torch.oracle_plans import take_everything, use_oracle, use_timer
from tuner import memo
from tuner.torch import summary
from tuner.torch.compile import direct
from tuner.torch.compile.estimates import wanted_op
from tuner.torch.compile.matching import find_patterns
from tuner.torch.compile.rewriting import Replacement, rewrite
from tuner.torch.ops import LINEAR, LayerOp


def generated(work):
    """Its result, and the lines of Python that call kernels."""
    result, sources = run_and_get_code(work)
    lines = "\n".join(sources).splitlines()
    return result, "\n".join(
        line for line in lines if re.match(r" +(\w+ = )?(extern_|cpp_|torch\.ops)", line)
    )


def test_plans_are_called_directly_and_other_directions_are_inductors(monkeypatch):
    log = take_everything(monkeypatch, directions=("fprop", "wgrad"))
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Linear(3, 2)), torch.randn(2, 3, 5, 5)
    got, calls = generated(lambda: step(model, x, torch.compile(model, backend="cudnn_tuner")))
    assert_same(got, step(model, x))
    assert sorted(log) == ["fprop", "fprop", "wgrad", "wgrad"]
    assert len(re.findall(r"cudnn_tuner_into\(.*out=buf", calls)) == 4 and "ops.cudnn_tuner" not in calls
    assert "convolution_backward" in calls and "extern_kernels.mm" in calls


def test_with_symbolic_sizes_each_shape_runs_its_own_way(monkeypatch):
    log, model = take_everything(monkeypatch), nn.Sequential(nn.Conv2d(3, 4, 3))
    compiled = torch.compile(model, backend="cudnn_tuner", dynamic=True)
    x, other = torch.randn(2, 3, 5, 6), torch.randn(7, 3, 8, 9)
    assert_same(step(model, x, compiled), step(model, x))
    use_oracle(monkeypatch, directions=())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(step(model, other, compiled), step(model, other))
    assert sorted(log) == ["dgrad", "fprop", "wgrad"]


def test_freezing_folds_and_repacks_once_and_a_new_winner_is_safe(monkeypatch):
    log, model, x = take_everything(monkeypatch), randomised(Residual(16)).eval(), torch.randn(2, 16, 4, 5)
    model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    with torch.no_grad(), config.patch(freezing=True):
        compiled = torch.compile(model, backend="cudnn_tuner")
        _, calls = generated(lambda: compiled(x))
        assert [line.split("(")[0].strip() for line in calls.splitlines()] == [
            "extern_kernels.cudnn_tuner_into"
        ] * 3
        log.clear()
        assert_same([compiled(x)], [model(x)])
        assert log == ["fprop"] * 3
        log = use_oracle(monkeypatch, winner="another")
        memo.forget()
        assert_same([compiled(x)], [model(x)])
        assert log == ["repack", "fprop"] * 3


@pytest.mark.parametrize("training", [False, True])
def test_many_norms_are_folded_or_updated_in_parts(training, monkeypatch):
    take_everything(monkeypatch)
    monkeypatch.setattr("tuner.torch.compile.updates._MOST_IN_A_KERNEL", 2)
    layers = (
        each for n in range(2, 7) for each in (nn.Conv2d(n, n + 1, 1), nn.BatchNorm2d(n + 1), nn.Tanh())
    )
    theirs, x = randomised(nn.Sequential(*layers)).train(training), torch.randn(4, 2, 3, 3)
    ours = copy.deepcopy(theirs)
    with torch.no_grad():
        got, wanted = torch.compile(ours, backend="cudnn_tuner")(x), theirs(x)
    assert_same([got, *ours.buffers()], [wanted, *theirs.buffers()], 1e-4)


def test_a_winner_that_was_away_at_the_freezing_never_reads_the_empty_block(monkeypatch):
    monkeypatch.setattr(direct, "_unfilled", set())
    op = LayerOp("fprop", LINEAR, (2, 3), (4, 3), torch.float32, constants=(1,))
    site, x, w = direct.site_of(op, "first"), torch.randn(2, 3), torch.randn(4, 3)
    use_oracle(monkeypatch, winner="another")
    block = direct.repack([w], site, w.nbytes)
    use_oracle(monkeypatch, winner="first")
    assert_same([direct.frozen_fprop([x, w], block, site)], [x @ w.T])


SCRIPT = """
import pytest, torch
from torch._dynamo.utils import counters
from tests.torch.oracle_plans import use_oracle, use_timer

patch = pytest.MonkeyPatch()
log, races = use_oracle(patch), use_timer(patch, lambda op: -100)
layer, x = torch.nn.Linear(3, 4, bias=False), torch.randn(2, 3)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(layer, backend="cudnn_tuner")(x), layer(x))
print(len(races), len(log), counters["aot_autograd"]["total"], counters["inductor"]["fxgraph_cache_miss"])
"""


def test_a_later_process_times_nothing_and_loads_one_graph():
    runs = [subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True) for _ in range(2)]
    assert runs[0].stdout.startswith("1 ") and runs[1].stdout.split() == ["0", "1", "1", "0"], runs


class UNet(nn.Module):
    def __init__(self, axes):
        super().__init__()
        conv, self.pool = getattr(nn, f"Conv{axes}d"), getattr(nn, f"AvgPool{axes}d")(2)
        self.first, self.low, self.last = conv(2, 4, 3, padding=1), conv(4, 4, 3, padding=1), conv(8, 3, 1)
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x):
        skip = functional.leaky_relu(self.norm(self.first(x)), inplace=True)
        up = functional.interpolate(self.low(self.pool(skip)).tanh(), scale_factor=2)
        return self.last(torch.cat([skip, up], 1))


def conversions(function, *inputs, carried=False):
    """The results, and the shapes of the tensors that the rewritten graph copies into another layout."""
    shapes = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten.clone.default and result.stride() != args[0].stride():
                shapes.append(sorted(result.shape))
            return result

    def backend(module, _):
        patterns = find_patterns(module.graph)
        left = [patterns.pop(1).nodes[0]] if carried else []
        rewrite(
            module.graph, patterns, {each: Replacement(wanted_op(each, False)) for each in patterns}, left
        )
        module.recompile()
        return lambda *given: watched(module, given)

    def watched(module, given):
        with Watcher():
            return module(*given)

    return torch.compile(function, backend=backend, fullgraph=True)(*inputs), shapes


@pytest.mark.parametrize(("axes", "carried"), [(1, False), (2, False), (2, True), (3, False), (3, True)])
def test_data_is_converted_where_a_run_begins_and_ends(axes, carried):
    conv = getattr(nn, f"Conv{axes}d")
    # On one thread, PyTorch's 1x1x1 convolution keeps its input's layout only from a batch of 16.
    a, b, c, x = conv(2, 5, 1), conv(5, 5, 1), conv(5, 3, 1), torch.randn(17, 2, *[4] * axes)

    def model(x):
        y = a(x).sigmoid_()
        return c(functional.silu(b(y)) * y).tanh()

    got, shapes = conversions(model, x, carried=carried)
    assert_same([got], [model(x)])
    assert got.is_contiguous() and shapes == [sorted(x.shape), sorted(got.shape)]


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_training_step_keeps_pytorchs_values_and_strides(axes, monkeypatch):
    take_everything(monkeypatch)
    model, x = UNet(axes), torch.randn(2, 2, *[4] * axes)
    got, expected = step(model, x, torch.compile(model, backend="cudnn_tuner")), step(model, x)
    assert_same(got, expected, 1e-3)
    assert all(each.is_contiguous() for each in got)


def viewed_and_changed(y):
    flat = y.view(2, -1)
    y.relu_()
    flat[0] = 3
    return (y * 2,)


def reshaped_and_changed(y):
    y.reshape(-1).mul_(2)
    return (y + 1,)


@pytest.mark.parametrize(
    "after",
    [
        viewed_and_changed,
        reshaped_and_changed,
        lambda y: (y, y[0], y.mean(2), y.transpose(1, 2).exp()),
        lambda y: (y.tanh().as_strided((3, 3), (2, 1)), functional.group_norm(y, 2).view(-1)),
        lambda y: (*y.chunk(2, 1), *functional.max_pool2d(y, 2, return_indices=True)),
    ],
)
def test_no_step_can_tell_that_the_layout_changed(after):
    conv, x = nn.Conv2d(3, 4, 1), torch.randn(2, 3, 5, 6)

    with torch.no_grad():
        got, expected = conversions(lambda x: after(conv(x).abs()), x)[0], after(conv(x).abs())
    assert_same(got, expected)
    assert [each.stride() for each in got] == [each.stride() for each in expected]


def test_the_models_own_layout_is_tried_if_channels_last_loses(monkeypatch):
    use_oracle(monkeypatch)
    races = use_timer(monkeypatch, lambda op: 100 if op.geometry.channels_last else -100)
    model, x = nn.Conv1d(3, 4, 3, bias=False), torch.randn(2, 3, 5)
    with torch.no_grad():
        for _ in range(2):
            torch.compiler.reset()
            assert_same([torch.compile(model, backend="cudnn_tuner")(x)], [model(x)])
    assert races == [(1000, 1100), (1000, 900)] and summary(model).graphs[0].after_us == 900


def test_plans_get_packed_tensors_where_inductor_pads_strides(monkeypatch):
    """It does so by itself only on a GPU. The oracle refuses any other strides."""
    layers = (nn.Linear(67, 69, bias=False), nn.Softplus(), nn.Linear(69, 3, bias=False))
    log, model, x = take_everything(monkeypatch), nn.Sequential(*layers), torch.randn(5, 67)
    with config.patch(disable_padding_cpu=False, padding_stride_threshold=8):
        assert_same(step(model, x, torch.compile(model, backend="cudnn_tuner")), step(model, x))
    assert set(log) == {"fprop", "dgrad", "wgrad"}
