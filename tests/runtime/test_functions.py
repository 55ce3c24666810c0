"""Each operation, rank, dtype and layout against PyTorch in float64."""

import pytest

import tuner
from tests.runtime.reference import assert_matches, conv, randn, torch

pytestmark = pytest.mark.gpu

F = torch.nn.functional
DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
LAYOUTS = pytest.mark.parametrize("last", [True, False], ids=["channels_last", "channels_first"])
SIZES = {1: (37,), 2: (13, 10), 3: (6, 7, 5)}
ACTIVATIONS = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "clamp:-0.5:1": lambda x: x.clamp(-0.5, 1),
}


def check_all_directions(x, w, last, padding=0, **geometry):
    exact_x, exact_w = x.double().requires_grad_(), w.double().requires_grad_()
    pairs = padding if isinstance(padding, tuple) else [(padding, padding)] * (x.ndim - 2)
    y = conv(F.pad(exact_x, [side for pair in reversed(pairs) for side in pair]), exact_w, **geometry)
    dy = randn(*y.shape, dtype=x.dtype, channels_last=last)
    dx, dw = torch.autograd.grad(y, (exact_x, exact_w), dy.double())
    result = tuner.conv(x, w, padding=padding, **geometry)
    assert result.dtype == x.dtype and result.movedim(1, -1 if last else 1).is_contiguous()
    assert_matches(result, y.detach())
    assert_matches(tuner.conv_dgrad(dy, w, x.shape, padding=padding, **geometry), dx)
    assert_matches(tuner.conv_wgrad(x, dy, w.shape, padding=padding, **geometry), dw)


@LAYOUTS
@DTYPES
@pytest.mark.parametrize("rank", SIZES)
def test_convolutions(rank, dtype, last):
    x = randn(3, 16, *SIZES[rank], dtype=dtype, channels_last=last)
    w = randn(24, 16, *[3] * rank, dtype=dtype, channels_last=last)
    check_all_directions(x, w, last, stride=2, padding=1)

    y, bias = randn(3, 24, *SIZES[rank], dtype=dtype, channels_last=last), randn(16, dtype=dtype)
    geometry = {"stride": 2, "padding": 1, "output_padding": 1}
    expected = getattr(F, f"conv_transpose{rank}d")(y.double(), w.double(), bias.double(), **geometry)
    assert_matches(tuner.conv_transpose(y, w, bias, **geometry), expected)


@LAYOUTS
@pytest.mark.parametrize(
    ("channels", "w", "geometry"),
    [
        (3, (5, 3, 3, 2), {"dilation": (2, 3), "padding": 2}),
        (12, (18, 4, 3, 3), {"groups": 3}),
        (16, (16, 1, 5, 5), {"groups": 16, "padding": 2}),
        (8, (8, 8, 4, 3), {"padding": ((0, 3), (2, 1)), "stride": (1, 2)}),
        (8, (16, 8, 1, 1), {"padding": 3, "stride": 2}),
    ],
    ids=["dilated", "grouped", "depthwise", "asymmetric", "padding_beyond_the_filter"],
)
def test_geometries(channels, w, geometry, last):
    check_all_directions(
        randn(2, channels, 13, 10, channels_last=last), randn(*w, channels_last=last), last, **geometry
    )


def test_same_padding():
    x, w = randn(2, 8, 9, 9), randn(8, 8, 4, 4)
    assert_matches(tuner.conv(x, w, padding="same"), conv(F.pad(x, (1, 2, 1, 2)), w))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogues(activation):
    x, w = randn(2, 16, 9, 9, channels_last=True), randn(32, 16, 3, 3, channels_last=True) / 12
    bias, residual = randn(32), randn(2, 32, 9, 9, channels_last=True)
    expected = ACTIVATIONS[activation](conv(x, w, bias, padding=1) + residual)
    assert_matches(tuner.conv(x, w, bias, padding=1, activation=activation, residual=residual), expected)

    a, b, residual = randn(40, 64), randn(64, 32) / 8, randn(40, 32)
    expected = ACTIVATIONS[activation](a.double() @ b.double() + bias + residual)
    assert_matches(tuner.matmul(a, b, bias, activation, residual), expected)


@DTYPES
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((33, 17), (17, 9)),
        ((4, 16, 32), (32, 24)),
        ((2, 1, 8, 16), (3, 16, 8)),
        ((16,), (3, 16, 8)),
        ((7,), (7,)),
    ],
    ids=str,
)
def test_matmul_shapes(a, b, dtype):
    a, b = randn(*a, dtype=dtype).abs(), randn(*b, dtype=dtype).abs()
    assert_matches(tuner.matmul(a, b), a.double() @ b.double())


@DTYPES
def test_transposed_and_strided_matmul_operands(dtype):
    a, b = randn(64, 48, dtype=dtype), randn(80, 64, dtype=dtype)
    for left, right in ((a.T, b.T), (b[:, :32], a[::2, ::3])):
        assert_matches(tuner.matmul(left, right), left.double() @ right.double())


def test_tf32_is_used_only_when_allowed():
    x, w = (
        randn(*shape, dtype=torch.float32, channels_last=True)
        for shape in ((16, 128, 28, 28), (128, 128, 3, 3))
    )
    expected = conv(x, w)
    assert_matches(tuner.conv(x, w), expected)
    tuner.configure(allow_tf32=True)
    assert 1e-4 < (tuner.conv(x, w) - expected).norm() / expected.norm() < 2e-3
