"""The spellings of a product that the backend takes, and what it folds into one."""

import math

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional

from tests.torch.models import Encoder, assert_same, randomised, step
from tests.torch.oracle_plans import use_oracle
from tests.torch.rewrites import rewritten
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults
from tuner.torch import record
from tuner.torch.compile import kernels


def results(function, tensors):
    y = function(*tensors)
    weights = torch.linspace(-1, 1, y.numel()).view(y.shape)
    return [y, *torch.autograd.grad((y * weights).sum(), tensors, materialize_grads=True)]


def check(function, shapes, monkeypatch, **options):
    """Against eager code, with plans and with PyTorch inside our operators. Gives the patterns' steps."""
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    compiled, found = rewritten(function, **options)
    wanted = results(function, tensors)
    for directions in (("fprop", "dgrad", "wgrad"), ()):
        kernels._calls.clear()
        log = use_oracle(monkeypatch, directions)
        got = results(compiled, tensors)
        assert_same(got, wanted)
        assert set(log) == set(directions if found else ())
    assert got[0].squeeze().stride() == wanted[0].squeeze().stride()
    return found


def conv1d_of_gpt2(x, w, bias):
    return torch.addmm(bias, x.view(-1, x.size(-1)), w).view((*x.size()[:-1], w.size(1)))


def attention(q, k):
    return ((q @ k.mT) / 2).softmax(-1) @ k


MATMULS = {
    "@": (lambda a, b: a @ b, [(2, 3, 4), (4, 5)], ["matmul"]),
    "@ .T, bias": (lambda a, b, c: (a @ b.T + c).relu(), [(3, 4), (5, 4), (5,)], ["matmul+bias+relu"]),
    "bias absorbed": (lambda a, b, c: (a @ b + c).softmax(1), [(3, 4), (4, 5), (5,)], ["matmul"]),
    "vector @": (lambda a, b: a @ b, [(4,), (4, 5)], ["matmul"]),
    "@ vector": (lambda a, b: a @ b, [(3, 4), (4,)], []),
    "mm": (lambda a, b: a.mm(mat2=b.t()), [(3, 4), (5, 4)], ["matmul"]),
    "left by columns": (lambda a, b: a.t() @ b, [(4, 3), (4, 5)], []),
    "linear, turned": (lambda a, b: functional.linear(a, b.t()), [(3, 4), (4, 5)], ["matmul"]),
    "addmm": (torch.addmm, [(5,), (3, 4), (4, 5)], ["matmul+bias"]),
    "addmm, matrix": (torch.addmm, [(3, 5), (3, 4), (4, 5)], ["matmul+residual"]),
    "addmm, column": (torch.addmm, [(3, 1), (3, 4), (4, 3)], []),
    "addmm, alpha": (lambda *t: torch.addmm(*t, alpha=2), [(5,), (3, 4), (4, 5)], []),
    "Conv1D": (lambda x, *t: conv1d_of_gpt2(x, *t) + x, [(2, 3, 4), (4, 4), (4,)], ["matmul+bias+residual"]),
    "bmm": (torch.bmm, [(2, 3, 4), (2, 4, 5)], ["matmul"]),
    "two batch axes": (lambda a, b: a @ b.permute(0, 2, 3, 1), [(2, 3, 4, 5), (2, 6, 3, 5)], ["matmul"]),
    "gram": (lambda a: a @ a.transpose(1, 2), [(2, 3, 4)], ["matmul"]),
    "broadcast": (torch.matmul, [(3, 4), (2, 4, 5)], []),
    "baddbmm": (torch.baddbmm, [(2, 3, 5), (2, 3, 4), (2, 4, 5)], ["matmul+residual"]),
    "baddbmm, bias": (torch.baddbmm, [(5,), (2, 3, 4), (2, 4, 5)], ["matmul+bias"]),
    "beta 0": (lambda *t: torch.baddbmm(*t, beta=0), [(1,), (2, 3, 4), (2, 4, 5)], ["matmul"]),
    "attention": (attention, [(2, 3, 4), (2, 5, 4)], []),
}


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(name, monkeypatch):
    function, shapes, expected = MATMULS[name]
    assert check(lambda *tensors: function(*tensors), shapes, monkeypatch) == expected


@pytest.mark.parametrize(
    ("equation", "shapes", "matches", "dynamic"),
    [
        ("bik,jk->bij", [(2, 3, 4), (5, 4)], True, False),
        ("...k, kj", [(2, 3, 4), (4, 5)], True, False),
        ("bthd,hdc->btc", [(2, 3, 4, 5), (4, 5, 6)], True, True),
        ("btc,chd->bhtd", [(2, 3, 6), (6, 4, 5)], True, True),
        ("bxyc,bqc->bqxy", [(2, 3, 4, 5), (2, 6, 5)], True, True),
        ("bk,bjk->bj", [(2, 4), (2, 3, 4)], True, False),
        ("ij,jk->i", [(2, 3), (3, 4)], False, False),
        ("ii,ij->j", [(3, 3), (3, 4)], False, False),
        ("i,j->ij", [(3,), (4,)], False, False),
        ("bij,bjk->bik", [(1, 2, 3), (2, 3, 4)], False, False),
    ],
)
def test_einsum(equation, shapes, matches, dynamic, monkeypatch):
    found = check(lambda a, b: torch.einsum(equation, a, b), shapes, monkeypatch, dynamic=dynamic)
    assert found == ["matmul"] * matches


def padded(amounts, **options):
    return lambda x, w: functional.conv2d(functional.pad(x, amounts, **options), w, None, 2, (1, 0))


def upsampled(padding=1, groups=1, **options):
    def layer(x, w):
        convolve = getattr(functional, f"conv{x.dim() - 2}d")
        return convolve(functional.interpolate(x, **options), w, w.flatten(1)[:, 0], 1, padding, 1, groups)

    return layer


def changed_after_padding(x, w):
    x = x + 1
    wide = functional.pad(x, (1, 1))
    x.mul_(2)
    return functional.conv2d(wide, w)


IMAGE = [(2, 4, 5, 6), (3, 4, 3, 2)]
CONVOLUTIONS = {
    "same, uneven": (lambda x, w: functional.conv2d(x, w, padding="same"), IMAGE, "conv", (1, 0, 1, 1)),
    "valid": (lambda x, w: functional.conv2d(x, weight=w, padding="valid"), IMAGE, "conv", (0, 0)),
    "convolution": (
        lambda x, w: torch.convolution(x, w, None, [2], [1], [1], True, [1], 1),
        [(2, 3, 5), (3, 4, 3)],
        "dgrad",
        (1,),
    ),
    "pad": (padded((0, 1, 2, 0)), IMAGE, "conv", (3, 0, 1, 1)),
    "pad, one axis": (padded((2, 2)), IMAGE, "conv", (1, 2)),
    "pad with ones": (padded((1, 1), value=1.0), IMAGE, "conv", (1, 0)),
    "reflect": (padded((1, 1, 1, 1), mode="reflect"), IMAGE, "conv", (1, 0)),
    "crop": (padded((-1, 1)), IMAGE, "conv", (1, 0)),
    "pad channels": (padded((0, 0, 0, 0, 1, 0)), [(2, 3, 5, 6), IMAGE[1]], "conv", (1, 0)),
    "changed": (changed_after_padding, IMAGE, "conv", (0, 0)),
    "doubled": (upsampled(scale_factor=2.0), IMAGE, "dgrad+bias", (1, 0)),
    "sized, grouped": (upsampled(0, 2, size=(15, 6)), [IMAGE[0], (6, 2, 3, 3)], "dgrad+bias", (2, 2)),
    "1-D": (upsampled(scale_factor=4, mode="nearest-exact"), [(2, 3, 5), (2, 3, 5)], "dgrad+bias", (3,)),
    "nearly doubled": (upsampled(scale_factor=2.1), IMAGE, "conv+bias", (1, 1)),
    "bilinear": (upsampled(scale_factor=2, mode="bilinear"), IMAGE, "conv+bias", (1, 1)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, monkeypatch):
    function, shapes, steps, padding = CONVOLUTIONS[name]
    seen = []
    assert check(function, shapes, monkeypatch, seen=seen) == [steps]
    assert seen[0].geometry.padding == padding


@pytest.mark.parametrize(
    ("layer", "first"),
    [
        (upsampled(scale_factor=2), "dgrad+bias"),
        (lambda x, w: functional.conv2d(x, w, padding="same"), "conv"),
    ],
    ids=["upsampled", "same"],
)
def test_a_filter_whose_size_changes_does_not_keep_an_earlier_padding(layer, first):
    (compiled, found), x = rewritten(layer), torch.randn(2, 4, 11, 12)
    for taps in (3, 5, 7):  # the second makes its size a symbol
        w = torch.randn(3, 4, taps, taps)
        assert_same([compiled(x, w)], [layer(x, w)])
    assert found[0] == first


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_summed_taps_add_no_more_error_than_one_rounding(weights, monkeypatch):
    log = use_oracle(monkeypatch)  # on some CPUs, PyTorch's transposed convolution sums in bfloat16
    layer, x, w = upsampled(scale_factor=2), torch.randn(2, 16, 9, 9), torch.randn(8, 16, 3, 3)
    x, w = x.bfloat16(), w.bfloat16().to(weights)
    (compiled, found), exact = rewritten(layer), layer(x.float(), w.float())
    with torch.autocast("cpu", torch.bfloat16, weights is torch.float32):
        ours, theirs = ((each(x, w).float() - exact).norm() for each in (compiled, layer))
    assert found == ["dgrad+bias"] and log == ["fprop"] and ours < 1.5 * theirs


@pytest.mark.parametrize(
    ("dtype", "norm_first", "fused"),
    [
        (torch.bfloat16, True, [False] * 3),
        (torch.float32, True, [True] * 3),
        (torch.bfloat16, False, [True] * 3),
    ],
)
def test_a_stream_of_16_bit_sums_is_not_rounded_at_every_layer(dtype, norm_first, fused):
    def blocks(x, w):
        for _ in range(3):
            normed = functional.layer_norm(x, [8])
            x = (x if norm_first else normed) + functional.dropout(
                functional.linear(normed, w), training=False
            )
        return functional.layer_norm(x, [8])

    (compiled, found), x, w = rewritten(blocks), torch.randn(2, 4, 8).to(dtype), torch.randn(8, 8).to(dtype)
    assert_same([compiled(x, w)], [blocks(x, w)], 5e-2)
    assert ["+residual" in each for each in found] == fused


def written_out_rms_norm(x):
    wide = x.to(torch.float32)
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize(("norm", "fused"), [(written_out_rms_norm, False), (lambda x: x, True)])
def test_a_running_sum_is_fused_only_where_it_is_stored_anyway(norm, fused):
    def blocks(x, w):
        for _ in range(3):
            x = x + functional.linear(norm(x), w)
        return norm(x)

    (compiled, found), x, w = rewritten(blocks), torch.randn(2, 4, 8).bfloat16(), torch.randn(8, 8).bfloat16()
    assert_same([compiled(x, w)], [blocks(x, w)], 5e-2)
    assert found == ["matmul" + "+residual" * fused] * 3


def test_a_convolution_fuses_a_16_bit_sum_that_goes_on():
    def blocks(x, w):
        for _ in range(3):
            x = x + functional.conv1d(x.relu(), w)
        return x

    (compiled, found), x, w = (
        rewritten(blocks),
        torch.randn(2, 4, 8).bfloat16(),
        torch.randn(4, 4, 1).bfloat16(),
    )
    assert_same([compiled(x, w)], [blocks(x, w)], 5e-2)
    assert found == ["conv+residual"] * 3


def test_upsampling_in_float64_stays_exact():
    layer, x, w = upsampled(scale_factor=2), *(torch.randn(each, dtype=torch.float64) for each in IMAGE)
    assert_same([rewritten(layer)[0](x, w)], [layer(x, w)], 1e-12)


def test_a_norm_is_folded_before_a_squeeze_and_excitation():
    layers = randomised(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.SiLU())).eval()

    def block(x):
        y = layers(x)
        return y * y.mean((2, 3), keepdim=True)

    (compiled, found), x = rewritten(block), torch.randn(IMAGE[0])
    with torch.no_grad():
        assert_same([compiled(x)], [block(x)])
    assert found == ["conv+norm+bias+silu"]


@pytest.mark.parametrize(
    ("activation", "steps"),
    [
        (nn.ReLU6(inplace=True), "+relu6"),
        (functional.relu6, "+relu6"),
        (nn.Hardswish(inplace=True), "+hardswish"),
        (nn.Hardsigmoid(), "+hardsigmoid"),
        (nn.Hardtanh(), "+clamp"),
        (lambda y: y.clamp_(max=0.5), "+clamp"),
        (lambda y: torch.clip(y, -math.inf, 2), "+clamp"),
        (lambda y: y.clamp_min(-1), "+clamp"),
        (lambda y: y.clamp(2, 1), ""),
        (lambda y: y.clamp(torch.zeros(())), ""),
    ],
)
def test_piecewise_activations(activation, steps, monkeypatch):
    log, layer, x = use_oracle(monkeypatch), nn.Linear(4, 8), 8 * torch.randn(5, 4)
    compiled, found = rewritten(lambda x: activation(layer(x)))
    with torch.no_grad():
        assert_same([compiled(x)], [activation(layer(x))])
    assert (found, log) == ([f"matmul+bias{steps}"], ["fprop"])


class Block(nn.Module):
    """A transformer's, with each way to write a product."""

    def __init__(self, look=lambda y: y.view(y.size(0), -1, 2, 2).transpose(1, 2)):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.up, self.bias, self.down = (nn.Parameter(torch.randn(shape)) for shape in ((4, 6), (6,), (4, 6)))
        self.look = look

    def forward(self, x):
        heads = [self.look(layer(x)) for layer in (self.q, self.k, self.v)]
        y = functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
        y = conv1d_of_gpt2(y, self.up, self.bias)
        y = 0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))
        return torch.einsum("bti,oi->bto", y, self.down) + x


@pytest.mark.parametrize(
    ("block", "length", "projections"),
    [(Block, 8, 1), (Block, 3, 3), (lambda: Block(lambda y: y.view(2, 1, 2, -1)), 8, 3)],
    ids=["long", "short", "rows joined"],
)
def test_projections_are_merged_where_that_moves_less_memory(block, length, projections, monkeypatch):
    use_oracle(monkeypatch)
    model, x = block(), torch.randn(2, length, 4)
    compiled, found = rewritten(model)
    with torch.no_grad():
        assert_same([compiled(x)], [model(x)])
    assert found[projections:] == ["matmul+bias+gelu_tanh", "matmul+residual"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(2, 3, 3, 2), nn.Upsample(scale_factor=2))
        self.image, self.block = nn.Sequential(*layers, nn.Conv2d(3, 4, 3, padding=1)), Block()

    def forward(self, x):
        y = self.block(self.image(x).flatten(2).mT.contiguous())
        return y @ y.mT


@pytest.mark.parametrize(("trains", "runs"), [(False, 6), (True, 24)])
def test_through_inductor_and_a_recording_holds_what_is_then_asked_for(trains, runs, monkeypatch, tmp_path):
    model, x = Mixed(), torch.randn(2, 2, 4, 4)
    compiled = torch.compile(model, backend="cudnn_tuner", fullgraph=True)

    def run(call):
        with torch.set_grad_enabled(trains):
            return step(model, x, call) if trains else [call(x)]

    with record(tmp_path / "shapes.json"):
        recorded = run(compiled)
    log, asked, decide = use_oracle(monkeypatch), set(), kernels.decide
    monkeypatch.setattr(kernels, "decide", lambda op, *rest: asked.add(op.problem()) or decide(op, *rest))
    assert_same([*recorded, *run(compiled)], run(model) * 2, 1e-3)
    assert len(log) == runs
    assert {item.problem for item in read_workloads([str(tmp_path / "shapes.json")], Defaults())} == asked


@pytest.mark.parametrize("narrow", ["input", "weights"])
@torch.no_grad()
def test_under_autocast_to_float32(narrow):
    def layers(x, w, a, b):
        return upsampled(scale_factor=2)(x, w), functional.linear(x, a).sin(), functional.linear(x, b).sin()

    x, *weights = map(torch.randn, [*IMAGE, (2, 6), (3, 6)])
    tensors = [x.bfloat16(), *weights] if narrow == "input" else [x, *(each.bfloat16() for each in weights)]
    compiled, found = rewritten(layers)
    with torch.autocast("cpu"):
        torch.set_autocast_dtype("cpu", torch.float32)  # as `torch.autocast` lets only CUDA have it
        assert_same(compiled(*tensors), layers(*tensors))
    assert found == ["dgrad+bias", "matmul"]


@pytest.mark.parametrize(("make", "shape"), [(Mixed, (2, 2, 4, 4)), (Encoder, (2, 3, 16))])
def test_on_the_meta_device(make, shape):
    model, x = make().to("meta"), torch.empty(shape, device="meta")
    assert torch.compile(model, backend="cudnn_tuner")(x).shape == model(x).shape
