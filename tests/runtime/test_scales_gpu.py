"""8-bit one-shot calls and compiled graphs on a GPU, against PyTorch."""

import numpy as np
import pytest

import tuner
from tests.runtime.reference import assert_matches, conv, randn, torch
from tuner.graphs.dtypes import numpy_dtype

pytestmark = pytest.mark.gpu

E4M3 = torch.float8_e4m3fn


def integers(*shape):
    return (40 * randn(*shape, channels_last=len(shape) > 2)).clamp(-128, 127).to(torch.int8)


@pytest.fixture
def fp8():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    return randn(48, 256).to(E4M3), randn(64, 256).to(E4M3).t()


def test_int8_sums_are_exact_and_requantised_to_nearest_even():
    x, w = integers(2, 32, 9, 9), integers(48, 32, 3, 3)
    sums = conv(x, w, padding=1).round()
    assert torch.equal(tuner.conv(x, w, padding=1), sums.int())
    for scale in (2**-8, 2**-7):  # exact in float32, so that ties stay ties
        y = tuner.conv(x, w, padding=1, scale=scale, out_dtype=torch.int8)
        assert torch.equal(y, (sums * scale).round().clamp(-128, 127).char())
        tuner.configure(on_miss="error")


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(("channels", "filters"), [(32, 48), (21, 3)])
def test_untuned_int8_convolutions_are_right(layout, channels, filters):
    """Nothing verifies these plans, and cuDNN builds some that it gets wrong."""
    tuner.configure(on_miss="heuristic")
    x, w = (integers(n, channels, side, side).to(memory_format=layout) for n, side in ((2, 9), (filters, 3)))
    sums = conv(x, w, padding=1).round()
    assert torch.equal(tuner.conv(x, w, padding=1), sums.int())
    assert torch.equal(tuner.conv(x, w, padding=1, out_dtype=torch.float32), sums.float())
    y = tuner.conv(x, w, padding=1, scale=2**-8, out_dtype=torch.int8)
    assert torch.equal(y, (sums * 2**-8).round().clamp(-128, 127).char())


@pytest.mark.parametrize("on_miss", ["heuristic", "tune"])
def test_int8_sums_of_a_layer_with_two_filters_for_each_channel(on_miss):
    tuner.configure(on_miss=on_miss, budget=0.2)
    x, w = integers(2, 6, 9, 9), integers(12, 1, 3, 3)
    assert torch.equal(tuner.conv(x, w, groups=6), conv(x, w, groups=6).round().int())


@pytest.mark.parametrize("turned", ["", "a", "b", "ab"])
@pytest.mark.parametrize("sizes", [(32, 64, 48), (24, 203, 57)])
def test_untuned_int8_matmuls_are_right(turned, sizes):
    tuner.configure(on_miss="heuristic")
    a, b = (
        integers(columns, rows).t() if name in turned else integers(rows, columns)
        for name, (rows, columns) in (("a", sizes[:2]), ("b", sizes[1:]))
    )
    sums = a.double() @ b.double()
    assert torch.equal(tuner.matmul(a, b), sums.int())
    assert torch.equal(tuner.matmul(a, b, scale=0.5), (sums / 2).float())


def test_a_captured_call_keeps_the_number_that_it_was_given():
    a, b = integers(32, 64), integers(48, 64).t()
    expected, graph = tuner.matmul(a, b, scale=0.5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tuner.matmul(a, b, scale=0.25)
    tuner.matmul(a, b, scale=3.0)
    graph.replay()
    assert torch.equal(2 * y, expected) and torch.equal(expected.double(), a.double() @ b.double() / 2)


def test_fp8_in_pytorch_in_cupy_and_through_dlpack(fp8):
    import cupy

    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    (a, b), rows, columns = fp8, torch.rand(48, 1, device="cuda"), torch.rand(1, 64, device="cuda")
    expected = a.double() @ b.double() * rows * columns
    assert_matches(tuner.matmul(a, b, scale=(rows, columns), out_dtype=torch.float16), expected)
    own = cupy.from_dlpack(a.view(torch.uint8)).view(numpy_dtype("float8_e4m3fn"))
    y = tuner.matmul(own, Foreign(b), scale=(rows, columns), out_dtype=np.float16)
    assert_matches(torch.from_dlpack(y), expected)


def test_the_compile_backend_compares_its_plans_with_pytorchs_calls(fp8):
    import tuner.torch
    from tuner.torch.backend import backend

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.b, self.w = (torch.nn.Parameter(each, False) for each in (fp8[1], integers(64, 256).t()))

        def forward(self, a, x, scale):
            y = torch._scaled_mm(a, self.b, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)
            return y, (torch._int_mm(x, self.w) * scale).relu().bfloat16()

    model, inputs = Layers(), (fp8[0], integers(48, 256), torch.tensor(0.5, device="cuda"))
    tuner.configure(on_miss="tune")
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    for got, expected in zip(compiled(*inputs), model(*inputs), strict=True):
        assert_matches(got, expected.double())
    assert [bool(row.plan) for row in tuner.torch.summary(compiled)] == [True, True]
