import copy
import io

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuner.torch
from tests.torch.layers import LAYERS, pair
from tests.torch.models import Residual, assert_same, randomised, step
from tests.torch.oracle_plans import use_oracle
from tuner.torch import optimize, summary, undo
from tuner.torch.eager.modules import POLICIES, Tuned


@pytest.mark.parametrize("directions", [("fprop", "dgrad", "wgrad"), ("dgrad",), ("fprop", "wgrad")])
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_layouts_are_pytorchs(name, directions, monkeypatch):
    log = use_oracle(monkeypatch, directions)
    make, shape = LAYERS[name]
    ours, theirs = pair(lambda: nn.Sequential(make(), nn.ReLU(inplace=True)))
    x = torch.randn(shape)
    for given in (x, x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 else x):
        log.clear()
        got, expected = step(ours, given), step(theirs, given)
        assert_same(got, expected)
        assert sorted(log) == sorted(directions)
        if name != "conv3d":  # on the CPU, PyTorch does not keep that layout
            assert got[0].stride() == expected[0].stride()
    assert {row.direction for row in summary(ours) if row.runs == "tuned plan"} == set(directions)


def test_only_the_needed_gradients_are_computed(monkeypatch):
    log = use_oracle(monkeypatch)
    layer = optimize(nn.Conv2d(2, 2, 1))
    layer(torch.randn(1, 2, 3, 3)).sum().backward()
    with torch.inference_mode():
        layer(torch.randn(1, 2, 3, 3))
    assert log == ["fprop", "wgrad", "fprop"]


def test_double_backward_and_transforms_run_in_pytorch(monkeypatch):
    log = use_oracle(monkeypatch)
    x = torch.randn(2, 2, 4, 4, requires_grad=True)

    def results(model):
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return [
            *torch.autograd.grad(dx.square().sum(), list(model.parameters())),
            torch.autograd.functional.jacobian(model, x, vectorize=True),
            torch.func.vmap(model)(x[None]),
            torch.func.jvp(model, (x,), (x,))[1],
            *step(model, x, lambda given: checkpoint(model, given, use_reentrant=False)),
        ]

    assert_same(*map(results, pair(lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.Tanh(), nn.Linear(2, 2)))))
    assert log


def test_a_layer_that_is_slower_with_its_host_time_takes_its_plans_only_in_a_graph(monkeypatch):
    log = use_oracle(monkeypatch, layer=((90, 300), (100, 200)))
    layer, x = optimize(nn.Conv2d(2, 2, 1)), torch.randn(1, 2, 3, 3)
    step(layer, x)
    assert not log
    assert {(row.runs, row.plan_host_us, row.pytorch_host_us) for row in summary(layer)} == {
        ("PyTorch", 300, 200)
    }
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    step(layer, x)
    assert log == ["fprop", "dgrad", "wgrad"]


def test_kernels_that_only_a_graph_leaves_to_pytorch_are_warmed_up(monkeypatch):
    log = use_oracle(monkeypatch, plan=(105, 10), pytorch=(100, 60))
    calls, run = [], tuner.torch.ops.LayerOp.in_pytorch
    monkeypatch.setattr(
        tuner.torch.ops.LayerOp,
        "in_pytorch",
        lambda op, inputs: calls.append(op.direction) or run(op, inputs),
    )
    layer, x = optimize(nn.Linear(2, 2)), torch.randn(3, 2)
    for _ in range(2):
        step(layer, x)
    assert calls == ["fprop", "dgrad", "wgrad"] and log == 2 * calls
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    step(layer, x)
    assert log == 2 * calls


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape", "reason"),
    [
        (lambda: nn.Conv2d(2, 2, 3), (1, 2, 4, 4), "on cpu"),
        (lambda: nn.Conv2d(2, 2, 3).double(), (1, 2, 4, 4), "float64"),
        (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), (1, 2, 4, 4), "padding mode"),
        (lambda: nn.Conv2d(2, 2, 2, padding="same"), (1, 2, 4, 4), "uneven"),
        (lambda: nn.Conv2d(2, 2, 3), (2, 4, 4), "not a batch"),
        (lambda: nn.Conv2d(2, 2, 3), (0, 2, 4, 4), "empty"),
        (lambda: Doubled(2, 2), (3, 2), "forward of its own"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), (3, 2), "parametrized"),
    ],
)
def test_what_is_not_supported_runs_unchanged_and_says_why(make, shape, reason):
    ours, theirs = pair(make)
    x = torch.randn(shape, dtype=theirs.weight.dtype)
    assert all(map(torch.equal, step(ours, x), step(theirs, x)))
    rows = summary(ours)
    assert all(row.runs == "PyTorch" and reason in row.reason for row in rows)
    assert reason in str(rows)


def test_bad_input_raises_pytorchs_own_error(monkeypatch):
    use_oracle(monkeypatch)
    with pytest.raises(RuntimeError, match="channels"):
        optimize(nn.Conv2d(2, 2, 1))(torch.randn(1, 3, 4, 4))
    with pytest.raises(RuntimeError, match="dtype"):
        optimize(nn.Linear(2, 2))(torch.randn(1, 2).half())
    with pytest.raises(tuner.InputError, match="Module, not a function"):
        optimize(lambda x: x)


def test_the_model_stays_an_ordinary_one(monkeypatch):
    log = use_oracle(monkeypatch)
    model, x, calls = randomised(Residual()).eval(), torch.randn(1, 8, 3, 3), []
    before = (repr(model), list(model.state_dict()), list(map(id, model.parameters())))
    expected = model(x)
    assert optimize(optimize(model)) is model
    assert (repr(model), list(model.state_dict()), list(map(id, model.parameters()))) == before
    with model.conv1.register_forward_hook(lambda *_: calls.append(1)):
        model(x)
    assert calls == [1]

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        log.clear()
        assert_same([other(x)], [expected])
        assert len(log) == 3
        other.conv1.weight.data.zero_()
        assert not torch.allclose(other(x), expected)
    assert_same([torch.fx.symbolic_trace(model)(x), model.double()(x.double()).float()], [expected] * 2)

    log.clear()
    assert torch.equal(undo(model).float()(x), expected)
    assert not log
    assert type(model.conv1) is nn.Conv2d
    assert POLICIES not in vars(model.conv1)


def test_a_layer_parametrized_afterwards_is_routed_and_can_be_undone(monkeypatch):
    log = use_oracle(monkeypatch)
    layer, x = nn.utils.parametrizations.weight_norm(optimize(nn.Linear(3, 2))), torch.randn(4, 3)
    assert_same(step(layer, x), step(undo(layer), x))
    assert len(log) == 3


def test_example_inputs_leave_no_trace():
    model = nn.Sequential(Residual(), nn.Dropout())
    x, state = torch.randn(2, 8, 3, 3), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    optimize(model, x)
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [row.direction for row in summary(model) if row.layer == "0.conv2"] == ["fprop", "dgrad", "wgrad"]


def test_example_inputs_put_back_buffers_however_they_were_changed():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("reassigned", "resized", "table"):
                self.register_buffer(name, torch.zeros(1))
            self.register_buffer("expanded", torch.zeros(1).expand(3))

        def forward(self, x):
            self.reassigned = self.reassigned + 1
            self.resized.resize_(4).fill_(1)
            self.table = torch.ones(len(x))

    model = optimize(Stateful(), torch.ones(2))
    found = {name: buffer.tolist() for name, buffer in model.named_buffers()}
    assert found == {"reassigned": [0], "resized": [0], "table": [1, 1], "expanded": [0, 0, 0]}


def test_a_bias_that_becomes_strided_is_read_rightly(monkeypatch):
    use_oracle(monkeypatch)
    layer, x = optimize(nn.Linear(4, 3)), torch.randn(2, 4)
    for bias in (torch.randn(3), torch.randn(6)[::2]):
        layer.bias = nn.Parameter(bias)
        assert_same([layer(x)], [x @ layer.weight.t() + bias])


def test_inference_mode_outranks_enable_grad(monkeypatch):
    log = use_oracle(monkeypatch)
    ours, theirs = pair(lambda: nn.Linear(4, 3))
    with torch.inference_mode(), torch.enable_grad():
        x = torch.randn(2, 4)
        assert_same([ours(x)], [theirs(x)])
    assert log == ["fprop"]


def test_a_function_mode_sees_the_layer_but_a_default_device_does_not_stop_plans(monkeypatch):
    class Silence(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 0 if func is nn.functional.linear else result

    log = use_oracle(monkeypatch)
    layer, x = optimize(nn.Linear(4, 3)), torch.randn(2, 4)
    with Silence():
        assert not layer(x).any()
    with torch.device("cpu"):
        assert layer(x).any()
    assert log == ["fprop"]


def test_random_sizes_do_not_grow_a_layers_memory():
    layer = optimize(nn.Conv1d(1, 1, 1))
    with torch.no_grad():
        for size in range(1, 100):
            layer(torch.zeros(1, 1, size))
    assert len(vars(layer)[POLICIES]) == vars(layer)[POLICIES].most < 99


def test_directions_left_to_pytorch_first_run_without_its_search(monkeypatch):
    use_oracle(monkeypatch, ["dgrad"])
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    calls, run = [], tuner.torch.ops.LayerOp.in_pytorch

    def watched(op, inputs):
        calls.append((op.direction, torch.backends.cudnn.benchmark))
        return run(op, inputs)

    monkeypatch.setattr(tuner.torch.ops.LayerOp, "in_pytorch", watched)
    layer = optimize(nn.Conv2d(2, 2, 1))
    for _ in range(2):
        step(layer, torch.randn(1, 2, 3, 3))
    first = [("fprop", False), ("fprop", True), ("wgrad", False), ("wgrad", True)]
    assert calls == [*first, ("fprop", True), ("wgrad", True)]


def test_a_list_of_example_inputs_is_one_argument():
    class Many(nn.Module):
        def forward(self, *arguments):
            self.seen = arguments

    images = [torch.ones(1), torch.ones(2)]
    (only,) = optimize(Many(), images).seen
    assert only is images and len(optimize(Many(), tuple(images)).seen) == 2


def test_undo_leaves_layers_sharded(tmp_path):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model, x = optimize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))), torch.randn(3, 4)
    expected = model(x)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for module in (*model, model):
            fully_shard(module, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (1,)))
        undo(model[0])
        assert type(model[0]).__mro__[1:3] == (FSDPModule, nn.Linear) and isinstance(model[1], Tuned)
        assert_same([model(x)], [expected])
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("calls_super", [False, True])
def test_copies_and_undo_keep_what_was_mixed_in_afterwards(calls_super, monkeypatch):
    log = use_oracle(monkeypatch)
    layer, x = optimize(nn.Linear(3, 2)), torch.randn(4, 3)
    expected = -layer(x)

    class Negating:
        def forward(self, x):
            return -super().forward(x)

    class Direct(type(layer)):
        def forward(self, x):
            return -super().forward(x)

    layer.__class__ = Direct if calls_super else type("Mixed", (Negating, type(layer)), {})
    layer = nn.utils.parametrizations.weight_norm(copy.deepcopy(layer))
    log.clear()
    assert_same([undo(layer)(x)], [expected])
    assert_same([nn.utils.parametrize.remove_parametrizations(layer, "weight")(x)], [expected])
    assert not log


def test_a_long_layer_name_pads_no_other_row():
    layers = nn.ModuleDict({name: nn.Linear(1, 1) for name in ("n" * 100_000, *"abcdefgh")})
    assert 100_000 < len(repr(summary(layers))) < 102_000
