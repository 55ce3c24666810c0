"""Scales, result dtypes and 8-bit arrays in the one-shot functions, with a simulated driver and NumPy."""

import numpy as np
import pytest

import tuner
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import numpy_dtype
from tuner.runtime import oneshot, scales
from tuner.runtime.arrays import torch_library
from tuner.runtime.dlpack import AsBytes, exportable

torch = pytest.importorskip("torch")
from tests.runtime.simulated import OnGpu, find_on_host  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def searched(machine, monkeypatch):
    """The labels of the problems that were looked up."""
    labels, library = [], torch_library()

    def empty(shape, strides, dtype, ordinal):
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype)).as_subclass(OnGpu)

    monkeypatch.setattr(
        oneshot, "find", lambda *given: labels.append(describe(given[0])) or find_on_host(*given)
    )
    monkeypatch.setattr(oneshot, "_allocator", machine)
    monkeypatch.setattr(library, "empty", empty)
    monkeypatch.setattr(library, "maker", lambda t, ordinal: lambda: empty(t.shape, t.strides, t.dtype, 0))
    torch.manual_seed(0)
    yield labels
    tuner.set_allocator(None)  # forgets the launchers, which hold the simulated driver
    oneshot._executables.clear()
    scales._kept.cache_clear()


def random(*shape, dtype=torch.float32):
    values = torch.randint(-128, 128, shape) if dtype is torch.int8 else torch.randn(shape)
    return values.to(dtype).as_subclass(OnGpu)


def test_a_new_value_of_a_scale_is_no_new_problem(searched):
    x, w, bias = random(2, 4, 6, 6, dtype=torch.int8), random(8, 4, 3, 3, dtype=torch.int8), random(8)
    sums = F.conv2d(x.double(), w.double(), padding=1)
    for scale, out_scale in ((2**-9, 2), (2**-7, np.float32(0.5)), (2**-9, torch.ones(1).as_subclass(OnGpu))):
        y = tuner.conv(
            x, w, bias, padding=1, activation="relu", scale=scale, out_scale=out_scale, out_dtype="int8"
        )
        expected = ((sums * scale + bias.view(8, 1, 1)).relu() * float(out_scale)).round().clamp(max=127)
        assert y.dtype is torch.int8 and y.max() == 127 and torch.equal(y.double(), expected)
    assert len(searched) == 1


def test_the_scales_of_rows_and_columns_are_those_of_pytorch(searched):
    a, b = random(16, 32, dtype=torch.float8_e4m3fn), random(16, 32, dtype=torch.float8_e5m2).t()
    rows, columns, bias = random(16, 1), random(1, 16), random(16, dtype=torch.bfloat16)
    expected = (a.double() @ b.double() * rows * columns + bias).bfloat16()
    for scale in ((rows, columns), (rows, columns[0]), rows * columns) * 2:
        torch.testing.assert_close(tuner.matmul(a, b, bias, scale=scale, out_dtype=torch.bfloat16), expected)


def test_calls_whose_arrays_look_alike_are_kept_apart(searched):
    a, b, vector = random(3, 4), random(4, 5), random(5)
    for _ in range(2):
        torch.testing.assert_close(
            tuner.matmul(a, b, scale=vector, activation="relu"), (a @ b * vector).relu()
        )
        torch.testing.assert_close(
            tuner.matmul(a, b, out_scale=vector, activation="relu"), (a @ b).relu() * vector
        )
        torch.testing.assert_close(
            tuner.matmul(a, b, vector, "relu", out_dtype="fp32"), (a @ b + vector).relu()
        )


def test_the_dtype_of_the_result(searched):
    a, b = random(3, 4, dtype=torch.int8), random(4, 5, dtype=torch.int8)
    sums = tuner.matmul(a, b)
    assert sums.dtype is torch.int32 and torch.equal(sums, a.int() @ b.int())
    assert tuner.matmul(a, b, random(5)).dtype is tuner.matmul(a, b, scale=2).dtype is torch.float32
    out = random(3, 5, dtype=torch.float16)
    assert tuner.matmul(a, b, scale=0.25, out=out) is out and torch.equal(out, (sums / 4).half())
    x, w = random(1, 2, 5, dtype=torch.bfloat16), random(2, 3, 2, dtype=torch.bfloat16)
    y = tuner.conv_transpose(x, w, stride=2, scale=3, out_dtype=np.float32)
    torch.testing.assert_close(y, 3 * F.conv_transpose1d(x.float(), w.float(), stride=2))


def test_vectors_and_empty_arrays(searched):
    a, b, scale = random(4, dtype=torch.int8), random(4, 5, dtype=torch.int8), random(5)
    torch.testing.assert_close(tuner.matmul(a, b, scale=(0.5, scale)), a.float() @ b.float() * 0.5 * scale)
    torch.testing.assert_close(tuner.matmul(a, a, scale=2), a.float() @ a.float() * 2)
    assert tuner.matmul(b[:0].t().t(), b.t(), scale=2, out_dtype="int8").shape == (0, 4)
    nothing = tuner.matmul(b[:, :0], b[:0], scale, scale=2)
    torch.testing.assert_close(nothing, scale.expand(4, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": float("nan")}, "scale must be finite"),
        ({"out_scale": 1e39}, "out_scale must be finite"),
        ({"scale": [1.0, 2.0]}, "must be a number or an array"),
        ({"scale": lambda: random(3)}, r"scale has shape \(3,\), but needs \(5,\)"),
        ({"out_dtype": "float64"}, "'float64' is not supported"),
        ({"out_dtype": "int32", "scale": 2}, "exact sum of int8 products"),
        (
            {"out_dtype": "int8", "out": lambda: random(3, 5)},
            "out has dtype float32, but the result has int8",
        ),
    ],
)
def test_bad_arguments(searched, options, message):
    options = {name: value() if callable(value) else value for name, value in options.items()}
    with pytest.raises(tuner.InputError, match=message):
        tuner.matmul(random(3, 4, dtype=torch.int8), random(4, 5, dtype=torch.int8), **options)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "int32", "int64", "uint8", "bool"])
def test_dlpack_through_a_library_that_lacks_the_codes_of_fp8(dtype):
    """NumPy stands for CuPy."""
    given = torch.tensor([[0, 1, 1], [1, 0, 3]]).to(getattr(torch, dtype)).t()
    adopted = np.from_dlpack(export := AsBytes(given)).view(numpy_dtype(export.dtype or dtype))
    assert (export.dtype == dtype) == dtype.startswith("float8")
    assert adopted.astype(float).tolist() == given.double().tolist()
    back = torch.from_dlpack(exportable(adopted))
    assert (back.dtype, back.data_ptr(), back.stride()) == (given.dtype, given.data_ptr(), given.stride())
