"""Norms under `optimize` and in the backend, against the same layers in PyTorch."""

import copy
import io
import re

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional

import tuner
from tests.torch.models import Residual, assert_same, randomised, step
from tests.torch.oracle_plans import OracleAveraging, use_oracle, use_timer
from tests.torch.rewrites import rewritten
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults
from tuner.torch import optimize, record, summary, undo
from tuner.torch.compile.norm_operators import norm, norm_backward
from tuner.torch.compile.updates import gather_updates
from tuner.torch.eager.modules import POLICIES
from tuner.torch.eager.norms import norm_rivals
from tuner.torch.measuring import random_filled

IMAGE = (3, 4, 5, 2)
LAYERS = {
    "group": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "group, flat": (lambda: nn.GroupNorm(1, 4, affine=False), (3, 4)),
    "instance": (lambda: nn.InstanceNorm3d(4), (*IMAGE, 2)),
    "instance, tracked": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGE),
    "batch": (lambda: nn.BatchNorm2d(4, momentum=0.3), IMAGE),
    "batch, cumulative": (lambda: nn.BatchNorm1d(4, momentum=None), (5, 4)),
    "batch, untracked": (lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(), (3, 4, 5)),
}


def pair(name):
    make, shape = LAYERS[name]
    layer = make()
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer, copy.deepcopy(layer), shape


def assert_steps_alike(ours, theirs, x, call=None, tolerance=1e-4):
    for _ in range(2):
        x = torch.randn_like(x) + 1
        got, wanted = step(ours, x, call), step(theirs, x)
        assert_same([*got, *ours.buffers()], [*wanted, *theirs.buffers()], tolerance)
        assert got[0].stride() == wanted[0].stride()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_an_optimized_norm_trains_as_pytorchs_does(name, last, monkeypatch):
    log, (ours, theirs, shape) = use_oracle(monkeypatch), pair(name)
    x = torch.empty(shape).movedim(1, -1).contiguous().movedim(-1, 1) if last else torch.empty(shape)
    assert_steps_alike(optimize(ours), theirs, x)
    assert log == ["norm_fprop", "norm_bprop"] * 2
    assert [(row.direction, row.runs) for row in summary(ours)] == [
        (d, "tuned plan") for d in ("fprop", "bprop")
    ]
    with torch.no_grad():
        x.normal_()
        assert_same([ours.eval()(x), *ours.buffers()], [theirs.eval()(x), *theirs.buffers()])
    assert len(log) == 4 + (not list(ours.buffers()))


@pytest.mark.parametrize("name", LAYERS)
def test_what_is_timed_and_what_runs_without_a_plan_compute_the_same(name, monkeypatch):
    use_oracle(monkeypatch)
    ours, _, shape = pair(name)
    step(optimize(ours), torch.randn(shape))
    (policy,) = vars(ours)[POLICIES].values()
    works = norm_rivals({"plan": policy.eager}, torch.device("cpu"))
    assert_same(works["plan"](), works["pytorch"]())
    forward, backward = (decision.op for decision in policy.decisions)
    x, *operands = inputs = random_filled(forward.empty_inputs(torch.device("cpu")))
    y, *statistics = forward.in_pytorch(inputs)
    assert_same([y, *statistics], policy.decisions[0].alone.run(inputs)[len(inputs) :])
    assert_same([y], [forward.rival(inputs)()])
    inputs = [x, torch.randn_like(y), *statistics[:2], *operands]
    assert_same(backward.in_pytorch(inputs), backward.rival(inputs)())


def test_a_norm_takes_plans_in_both_directions_or_in_neither(monkeypatch):
    log, (ours, theirs, shape) = use_oracle(monkeypatch, ["fprop"]), pair("batch")
    assert_steps_alike(optimize(ours), theirs, torch.empty(shape))
    assert not log and {row.runs for row in summary(ours)} == {"PyTorch"}


def test_mixed_dtypes_a_change_in_place_and_a_double_backward(monkeypatch):
    log, (ours, theirs, shape) = use_oracle(monkeypatch), pair("batch")
    assert_steps_alike(optimize(ours), theirs, torch.empty(shape, dtype=torch.bfloat16), tolerance=2e-2)
    x = torch.randn(shape, requires_grad=True)

    def penalty(layer):
        (dx,) = torch.autograd.grad(layer(x).relu_().pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, layer.weight])

    assert_same(penalty(ours), penalty(theirs), 1e-3)
    assert log.count("norm_fprop") == 3


def test_saving_undoing_and_pytorchs_own_errors(monkeypatch):
    log = use_oracle(monkeypatch)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.SyncBatchNorm(4))
    kinds, keys, x = list(map(type, model)), list(model.state_dict()), torch.randn(3, 4, 2)
    optimize(model, x)
    assert model[0].num_batches_tracked == 0 and type(model[2]) is nn.SyncBatchNorm
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same([loaded(x)], [model(x)])
    assert log.count("norm_fprop") == 6 and list(model.state_dict()) == keys
    with pytest.raises(ValueError, match="more than 1 value"):
        model(torch.randn(1, 4))
    assert list(map(type, undo(model))) == kinds


def test_a_recording_holds_the_norms_that_optimize_asks_for(tmp_path):
    layer, _, shape = pair("batch")
    with record(tmp_path / "shapes.json"):
        step(optimize(layer), torch.randn(shape))
    layer(torch.randn(shape, requires_grad=True))
    (policy,) = vars(layer)[POLICIES].values()
    recorded = [item.problem for item in read_workloads([str(tmp_path / "shapes.json")], Defaults())]
    assert recorded == [decision.op.problem() for decision in policy.decisions]


def test_a_cache_without_norms_serves_a_program_that_forbids_misses(monkeypatch):
    def missed(*_):
        raise tuner.CacheMissError("no plan is cached")

    use_oracle(monkeypatch)
    layer, _, shape = pair("group")
    (policy,) = vars(optimize(layer, torch.randn(shape)))[POLICIES].values()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("tuner.torch.decisions._decided", missed)
    decision = tuner.torch.decisions.decide(policy.decisions[0].op, torch.device("cuda", 0), False)
    assert (decision.plan, decision.reason) == (None, "no plan is cached")


class Stepped(nn.Module):
    def __init__(self, layer, steps):
        super().__init__()
        self.layer, self.steps = layer, steps

    def forward(self, x):
        return self.steps(self.layer(x), x)


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize(
    ("name", "steps", "fused", "dynamic"),
    [
        ("group", lambda y, x: functional.silu(y), "+silu", True),
        ("group, flat", lambda y, x: x + y, "+residual", False),
        ("instance", lambda y, x: functional.leaky_relu(y, 0.2, True) + x, "+leaky_relu", False),
        ("instance, tracked", lambda y, x: y.clamp(max=0.5), "+clamp", False),
        ("batch", lambda y, x: y.add_(x).relu_(), "+residual+relu", True),
        ("batch, untracked", lambda y, x: y.relu() * y, "", False),
    ],
)
def test_the_backend_fuses_a_norms_steps(name, steps, fused, dynamic, planned, monkeypatch):
    tuner.memo.forget()
    log, (*layers, shape) = use_oracle(monkeypatch, ["fprop", "bprop"] * planned), pair(name)
    ours, theirs = (Stepped(layer, steps) for layer in layers)
    compiled, found = rewritten(ours, norms=True, dynamic=dynamic)
    assert_steps_alike(ours, theirs, torch.empty(shape), compiled)
    assert [re.sub(r"\w+_norm|\+(weight|bias|statistics)", "", words) for words in found] == [fused]
    assert len(log) == 4 * planned


def test_a_norm_gives_the_dtype_that_the_next_layer_converts_to(monkeypatch):
    use_oracle(monkeypatch)
    model, x, seen = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 2, 1)), torch.randn(IMAGE), []
    compiled, _ = rewritten(model, seen, norms=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(step(model, x, compiled), step(model, x), 3e-2)
    assert (seen[1].dtype, seen[1].y_dtype) == (torch.float32, torch.bfloat16)


def test_opcheck():
    x, residual, dy = (torch.randn(IMAGE, requires_grad=True) for _ in range(3))
    w, options = torch.randn(4, requires_grad=True), ("batch_norm", 0, "silu", 0.0, True)
    torch.library.opcheck(norm, (x, w, None, residual, *options, 1e-5, 3, torch.float32))
    with torch.no_grad():
        given = (x, dy, torch.randn(1, 4), torch.rand(1, 4), w, None, residual)
        torch.library.opcheck(norm_backward, (*(t if t is None else t.detach() for t in given), *options))
    with pytest.raises(ValueError, match="shape"):
        norm(x, w[:3], None, None, *options, 1e-5, 3, torch.float32)


@pytest.mark.parametrize("planned", [True, False])
def test_a_norm_follows_a_1d_convolution_into_channels_last(planned, monkeypatch):
    tuner.memo.forget()
    use_oracle(monkeypatch, ["fprop", "bprop"] * planned)
    model, x, seen = (
        nn.Sequential(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4), nn.GELU()),
        torch.randn(3, 2, 5),
        [],
    )
    got, wanted = step(model, x, rewritten(model, seen, norms=True)[0]), step(model, x)
    assert_same(got, wanted)
    assert seen[0].bias and seen[1].geometry.channels_last and got[0].stride() == wanted[0].stride()


def test_a_training_step_through_inductor_and_its_trials(monkeypatch):
    log, ours = use_oracle(monkeypatch), randomised(Residual())
    use_timer(monkeypatch, lambda op: -10)
    theirs, compiled = copy.deepcopy(ours), torch.compile(ours, backend="cudnn_tuner", fullgraph=True)
    assert_steps_alike(ours, theirs, torch.empty(2, 8, 4, 5), compiled, 1e-3)
    assert log[-15:].count("norm_fprop") == log[-15:].count("norm_bprop") == 3
    assert {row.runs for row in summary(ours)} == {"tuned plan"}
    assert {row.layer for row in summary(ours)} >= {"norm1", "norm2", "norm3"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_running_averages_are_updated_together_unless_they_are_read_later(dtype, monkeypatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.BatchNorm2d(4, momentum=0.1 * n) for n in range(1, 5))

        def forward(self, x):
            first, twice, read, last = self.norms
            seen = read.running_mean[:, None, None]
            x = last(read(twice(twice(first(x)).sin())).cos())
            return x + seen * read.num_batches_tracked

    def gather(graph):
        gather_updates(graph)
        calls = (node for node in graph.nodes if "foreach" in str(node.target))
        gathered.update((node.target.__name__, len(node.args[0])) for node in calls)

    use_oracle(monkeypatch)
    gathered, ours = {}, Net().to(dtype)
    monkeypatch.setattr("tuner.torch.compile.rewriting.gather_updates", gather)
    theirs, tolerance = copy.deepcopy(ours), 1e-4 if dtype is torch.float32 else 0.05
    call, _ = rewritten(ours, norms=True)
    with torch.no_grad():
        for _ in range(2):
            x = torch.randn(IMAGE, dtype=dtype) + 1
            assert_same([call(x), *ours.buffers()], [theirs(x), *theirs.buffers()], tolerance)
    assert gathered == {"_foreach_copy_": 7, "_foreach_add_": 3}


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("change", ["momentum", "cumulative", "misaligned", "uncounted", "narrow"])
def test_a_batch_norms_buffers_follow_pytorchs_through_a_change(change, planned, monkeypatch):
    def changed(layer):
        if change == "misaligned":
            layer.running_var = torch.cat([torch.ones(1), layer.running_var])[1:]
        elif change in ("uncounted", "narrow"):
            layer.num_batches_tracked = layer.num_batches_tracked.int() if change == "narrow" else None
        else:
            layer.momentum = 0.05 if change == "momentum" else None

    log, fused, apply = use_oracle(monkeypatch, ("fprop", "bprop") * planned), [], OracleAveraging.apply
    monkeypatch.setattr(OracleAveraging, "apply", lambda *given: fused.append(apply(*given)))
    ours, theirs, shape = pair("batch")
    assert_steps_alike(optimize(ours), theirs, torch.empty(shape))
    for layer in (ours, theirs):
        changed(layer)
    assert_steps_alike(ours, theirs, torch.empty(shape))
    assert (len(fused), log.count("norm_fprop")) == ((2, 4) if planned else (0, 0))
