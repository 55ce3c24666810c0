"""The oracle that other tests trust agrees with PyTorch."""

import numpy as np
import pytest

from tests.oracle import evaluate
from tuner.graphs.problem import Conv, Problem, Step
from tuner.graphs.tensor import packed

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def tensors(*arrays):
    return [packed(array.shape, "float32") for array in arrays]


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_and_their_gradients(rank, groups):
    conv = Conv((2, 0, 1)[:rank], (1, 3, 0)[:rank], (2, 1, 3)[:rank], (1, 2, 2)[:rank], groups)
    x_shape, w_shape = (2, 4, *(9, 6, 7)[:rank]), (8, 4 // groups, *(3, 2, 2)[:rank])
    x, w, dy = drawn(x_shape, w_shape, conv.output_shape(x_shape, w_shape))
    pads = [
        pad for axis in reversed(range(rank)) for pad in (conv.pre_padding[axis], conv.post_padding[axis])
    ]
    convolve = getattr(functional, f"conv{rank}d")
    padded = functional.pad(x.requires_grad_(), pads)
    y = convolve(padded, w.requires_grad_(), None, conv.stride, 0, conv.dilation, groups)
    dx, dw = torch.autograd.grad(y, (x, w), dy)
    for op, a, b, out in (("conv_fprop", x, w, y), ("conv_dgrad", dy, w, dx), ("conv_wgrad", x, dy, dw)):
        result = evaluate(Problem(op, *tensors(a, b, out), conv), [a.detach(), b.detach()])
        np.testing.assert_allclose(result, out.detach(), atol=1e-12)


@pytest.mark.parametrize(
    ("step", "function"),
    [
        (Step("relu"), torch.relu),
        (Step("leaky_relu", value=0.2), lambda v: functional.leaky_relu(v, 0.2)),
        (Step("gelu"), functional.gelu),
        (Step("gelu_tanh"), lambda v: functional.gelu(v, approximate="tanh")),
        (Step("silu"), functional.silu),
        (Step("sigmoid"), torch.sigmoid),
        (Step("tanh"), torch.tanh),
        (Step("relu6"), functional.relu6),
        (Step("hardswish"), functional.hardswish),
        (Step("hardsigmoid"), functional.hardsigmoid),
        (Step("clamp", bounds=(-1, 0.5)), lambda v: v.clamp(-1, 0.5)),
        (Step("clamp", bounds=(None, 0.5)), lambda v: v.clamp(max=0.5)),
        (Step("scale", value=-3), lambda v: v * -3),
    ],
)
def test_broadcast_matmul_with_an_epilogue(step, function):
    a, b, bias, gain = drawn((2, 1, 3, 4), (1, 3, 4, 5), (1, 1, 1, 5), (2, 1, 3, 1))
    expected = function((a @ b + bias) * gain)
    steps = (Step("add", *tensors(bias)), Step("mul", *tensors(gain)), step)
    problem = Problem("matmul", *tensors(a, b, expected), epilogue=steps)
    np.testing.assert_allclose(evaluate(problem, [a, b, bias, gain]), expected, atol=1e-12)
