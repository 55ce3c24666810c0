"""Random GPU tensors, and comparison with PyTorch in float64."""

import pytest

torch = pytest.importorskip("torch")

TOLERANCES = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2, torch.float32: 2e-5}


def randn(*shape, dtype=torch.float16, channels_last=False):
    tensor = torch.randn(shape, device="cuda").to(dtype)
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


def assert_matches(result, expected):
    assert result.shape == expected.shape
    assert (result.double() - expected).norm() <= TOLERANCES[result.dtype] * expected.norm()


def conv(x, w, bias=None, **geometry):
    function = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    return function(x.double(), w.double(), None if bias is None else bias.double(), **geometry)
