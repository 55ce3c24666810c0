"""The random inputs and the reference kernels, against the oracle."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.measure.devices import ON_GPU, convolution, device, matmul, read, read_bytes  # noqa: F401
from tests.oracle import evaluate
from tests.problems import step_named
from tuner.graphs.errors import InputError
from tuner.graphs.problem import ACTIVATIONS, Conv, Problem, Step
from tuner.graphs.tensor import Tensor, channels_last, packed, packed_strides
from tuner.knob_spaces.limits import Limits
from tuner.measure.data import GUARD_BYTES, Data, GuardedBuffer, fill_random
from tuner.measure.kinds import random_inputs
from tuner.measure.launch import download
from tuner.measure.reference import ProductReference

pytestmark = pytest.mark.usefixtures("device")

OPS = ["conv_fprop", "conv_dgrad", "conv_wgrad"]


def computed(problem):
    """Random inputs, and the reference's values for them."""
    inputs, out = random_inputs(problem, 1), problem.out
    reference = ProductReference(problem)
    (expected,) = reference.compute([buffer.pointer for buffer in inputs], Data.USUAL, Limits())
    values = download(expected.values, out.elements, np.float64)
    strides = [8 * stride for stride in packed_strides(out.shape, out.order)]
    return inputs, np.ndarray(out.shape, np.float64, values, strides=strides)


def assert_right(problem):
    inputs, found = computed(problem)
    arrays = [read(buffer.pointer, tensor) for buffer, tensor in zip(inputs, problem.inputs, strict=True)]
    expected = evaluate(problem, arrays)
    assert np.any(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-11, equal_nan=False)


def spread(tensor):
    """The same order of axes, with gaps along each."""
    strides = packed_strides([size + 1 for size in tensor.shape], tensor.order)
    return replace(tensor, strides=tuple(2 * stride for stride in strides))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("x", "w", "conv", "dtype", "last"),
    [
        ((2, 4, 70), (6, 2, 3), Conv((2,), (0,), (2,), (3,), 2), "float32", False),
        ((3, 9, 9, 7), (66, 9, 3, 3), Conv((1, 0), (1, 2), (1, 1), (1, 1)), "float16", True),
        ((2, 3, 5, 5), (6, 1, 7, 7), Conv((3, 3), (3, 3), (1, 1), (1, 1), 3), "bfloat16", True),
        ((2, 2, 9, 10), (3, 2, 2, 1), Conv((0, 0), (0, 0), (4, 3), (1, 1)), "float16", False),
        (
            (2, 4, 5, 6, 7),
            (4, 2, 2, 3, 2),
            Conv((1, 2, 0), (0, 1, 3), (2, 1, 3), (1, 2, 2), 2),
            "float32",
            True,
        ),
        ((1, 1, 1), (1, 1, 1), Conv((0,), (0,), (1,), (1,)), "float32", False),
    ],
)
def test_convolutions(op, x, w, conv, dtype, last):
    assert_right(convolution(op, x, w, conv, dtype, channels_last(len(x)) if last else None))


@pytest.mark.parametrize("op", OPS)
def test_convolutions_with_gaps_and_an_epilogue(op):
    dense = convolution(op, (2, 4, 6, 5), (6, 2, 3, 2), Conv((1, 1), (2, 0), (2, 1), (1, 2), 2), "float16")
    bias = packed((1, dense.out.shape[1], 1, 1), "float32")
    residual = spread(packed(dense.out.shape, "float16", channels_last(4)))
    steps = (Step("add", bias), Step("add", residual), Step("relu"))
    assert_right(Problem(op, *map(spread, dense.tensors), dense.conv, steps))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (65, 130, 17), (3, 2, 1500), (64, 64, 256)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_matmuls(m, n, k, order):
    a, b, out = (
        packed((m, k), "bfloat16", order),
        packed((k, n), "bfloat16", order),
        packed((m, n), "float32"),
    )
    assert_right(Problem("matmul", a, b, out))


def test_long_tasks_and_more_tasks_than_blocks(monkeypatch):
    monkeypatch.setattr("tuner.measure.reference._ENOUGH_TASKS", 8)
    monkeypatch.setattr("tuner.measure.reference._MAX_BLOCKS", 3)
    assert_right(matmul(70, 66, 1100))


def test_six_broadcast_batch_axes():
    a, b = packed((2, 1, 2, 1, 2, 2, 3, 4), "float16"), packed((1, 2, 1, 2, 2, 1, 4, 2), "float16")
    assert_right(Problem("matmul", spread(a), b, spread(packed((2,) * 6 + (3, 2), "float16"))))


def test_seven_batch_axes_are_refused():
    tensor = packed((2,) * 9, "float16")
    with pytest.raises(InputError, match="6 batch axes, not 7"):
        computed(Problem("matmul", tensor, tensor, tensor))


def test_operands_that_share_elements():
    a, b = Tensor((5, 40), (1, 1), "float32"), Tensor((40, 3), (1, 0), "float32")
    assert_right(Problem("matmul", a, b, packed((5, 3), "float32")))


@pytest.mark.parametrize("scale", [-2, 1000])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_epilogues(kind, scale):
    activation = step_named(kind)
    gain, bias = packed((9, 1), "bfloat16"), packed((1, 7), "float16")
    steps = (Step("mul", gain), Step("scale", value=scale), Step("add", bias), activation)
    assert_right(matmul(9, 7, 5, epilogue=steps))


@pytest.mark.parametrize("device", [ON_GPU], indirect=True)
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (16, 512, 500_000)])
def test_the_far_corner_of_a_large_matmul(m, n, k):
    problem = matmul(m, n, k)
    (a, b), found = computed(problem)
    expected = read(a.pointer, problem.a, np.s_[-2:]) @ read(b.pointer, problem.b, np.s_[:, -2:])
    np.testing.assert_allclose(found[-2:, -2:], expected, atol=1e-10, equal_nan=False)


@pytest.mark.parametrize("device", [ON_GPU], indirect=True)
@pytest.mark.parametrize("op", OPS)
def test_the_last_channel_of_a_large_depthwise_convolution(op):
    def layer(channels):
        conv = Conv((15, 15), (15, 15), (1, 1), (1, 1), channels)
        return convolution(
            op, (32, channels, 28, 28), (channels, 1, 31, 31), conv, "float16", channels_last(4)
        )

    problem = layer(256)
    (a, b), found = computed(problem)
    in_a, in_b, in_out = (np.s_[-1:] if tensor is problem.w else np.s_[:, -1:] for tensor in problem.tensors)
    expected = evaluate(layer(1), [read(a.pointer, problem.a, in_a), read(b.pointer, problem.b, in_b)])
    np.testing.assert_allclose(found[in_out], expected, atol=1e-10, equal_nan=False)


@pytest.mark.parametrize("k", [1, 2000])
def test_results_have_about_unit_variance(k):
    _, found = computed(matmul(48, 48, k))
    assert 0.7 < found.std() < 1.4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_random_values(dtype):
    tensor = Tensor((100, 100), (101, 1), dtype)

    def drawn(seed):
        buffer = GuardedBuffer(tensor.span_bytes)
        assert buffer.pointer % 256 == 0
        fill_random(buffer.pointer, tensor, seed, 3.0)
        assert np.isnan(read(buffer.pointer + 100 * tensor.item_bytes, Tensor((99,), (101,), dtype))).all()
        for guard in (buffer.pointer - GUARD_BYTES, buffer.pointer + tensor.span_bytes):
            assert (read_bytes(guard, GUARD_BYTES) == 0xFF).all()
        lowest_bits = read_bytes(buffer.pointer, tensor.span_bytes)[:: tensor.item_bytes] & 1
        assert 0.45 < lowest_bits.mean() < 0.55
        return read(buffer.pointer, tensor).ravel()

    values = drawn(5)
    assert abs(values.mean()) < 0.12
    assert values.std() == pytest.approx(3, rel=0.03)
    assert np.array_equal(values, drawn(5))
    assert abs(np.corrcoef(values, drawn(6))[0, 1]) < 0.04
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.04
