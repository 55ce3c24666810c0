"""A float32 file in 16 bits, and quantised files."""

import numpy as np
import pytest

from tests.onnx_models import compare, operations, written
from tuner.errors import InputError
from tuner.graphs.importer import import_file
from tuner.graphs.model.schedule import schedule
from tuner.graphs.problem import Problem

NUMBERS = {"one": 1.0, "low": -3.4028235e38, "eps": 1e-12, "large": 300.0, "zero": 0.0, "last": [-1]}
MASKED = "k = Transpose<perm=[0,2,1]>(h) s = MatMul(h, k) i = Sub(one, mask) m = Mul(i, low) t = Add(s, m) "


def problems(imported):
    return [task.work for task in schedule(imported.graph).tasks if isinstance(task.work, Problem)]


def quantised(source, sample, **options):
    """The file as onnxruntime quantises it, calibrated on one input."""
    quantization = pytest.importorskip("onnxruntime.quantization")
    samples, path = iter([{"x": sample.astype("f")}]), source.with_name("quantised.onnx")
    reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
    quantization.quantize_static(source, path, reader, **options)
    return path


@pytest.mark.parametrize(("dtype", "limit"), [("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize(
    "body",
    [
        MASKED + "y = Softmax(t)",
        "g = Mul(h, large) p = Mul(g, g) s = ReduceSum(p, last) r = Sqrt(s) y = Div(g, r)",
        "z = Mul(h, zero) e = Add(z, eps) y = Log(e)",
        "z = Sub(h, h) e = Clip(z, eps) y = Log(e)",
        "e = Clip(h, eps, large) y = Log(e)",
        "e = Mul(h, large) l = LayerNormalization<epsilon=1e-12>(e, b) y = Add(l, b)",
        "c = Greater(h, one) v = Where(c, low, h) y = ReduceMin(v, last)",
    ],
)
def test_what_16_bits_do_not_hold_stays_in_float32(tmp_path, dtype, limit, body):
    signature = "(float[2,5,8] x, float[2,1,5] mask) => (float[?,?,?] y)"
    path = written(tmp_path / "a.onnx", signature, f"h = MatMul(x, w) {body}", w=(8, 8), b=(8,), **NUMBERS)
    imported = import_file(path, dtype=dtype)
    assert {each.dtype for each in problems(imported)} == {dtype}
    compare(path, imported, limit, mask=np.float32([[[1, 1, 1, 0, 0]], [[0, 0, 0, 0, 0]]]))


def test_a_weight_beyond_the_dtype_is_refused_by_name(tmp_path):
    path = written(
        tmp_path / "a.onnx", "(float[2,2] x) => (y)", "y = MatMul(x, w)", w=np.eye(2, dtype="f") * 1e6
    )
    with pytest.raises(InputError, match=r"'w' reaches 1e\+06, which float16 does not hold; use bfloat16"):
        import_file(path, dtype="float16")


@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16", "float32"])
def test_a_float16_file_with_its_norm_in_float32(tmp_path, dtype):
    body = """h = MatMul(x, w) f = Cast<to=1>(h) p = Mul(f, f) v = ReduceMean(p, last) e = Add(v, eps)
    r = Sqrt(e) n = Div(f, r) c = Cast<to=10>(n) s = Mul(c, b) y = MatMul(s, w)"""
    w = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float16)
    path = written(tmp_path / "a.onnx", "(float16[5,8] x) => (float16[5,8] y)", body, w=w, b=w[0], **NUMBERS)
    imported = import_file(path, dtype=dtype)
    assert operations(imported).keys() - {"cast"} == {"matmul", "layer_norm"}
    assert {each.dtype for each in problems(imported)} == {dtype or "float16"}
    compare(path, imported, 3e-2)


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("form", ["symmetric", "zero points", "uint8"])
def test_a_residual_network_as_onnxruntime_quantises_it(tmp_path, form, dtype):
    quantization = pytest.importorskip("onnxruntime.quantization")
    body = """a = Conv<pads=[1,1,1,1]>(x, stem, b) r = Relu(a)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    c = Conv<pads=[1,1,1,1]>(p, w, b2) d = Relu(c) e = Conv(d, w2, b3) s = Add(e, p) t = Relu(s)
    g = GlobalAveragePool(t) f = Flatten(g) y = Gemm<transB=1>(f, head, b4)"""
    weights = {"stem": (16, 3, 3, 3), "w": (16, 16, 3, 3), "w2": (16, 16, 1, 1), "head": (16, 16)}
    weights |= dict.fromkeys(("b", "b2", "b3", "b4"), (16,))
    source = written(tmp_path / "a.onnx", "(float[n,3,8,8] x) => (float[n,16] y)", body, **weights)
    path = quantised(
        source,
        np.random.default_rng(0).uniform(-3, 4, (8, 3, 8, 8)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8 if form == "uint8" else quantization.QuantType.QInt8,
        extra_options={"ActivationSymmetric": form == "symmetric"},
    )
    imported = import_file(path, batch=(1, 4), dtype=dtype)
    compare(path, imported, 2e-2 if dtype else 5e-3, batch=3)
    is_symmetric = form == "symmetric"
    assert [each.dtype for each in problems(imported)] == ["int8" if is_symmetric else dtype or "float32"] * 4
    assert [f"with {form} runs dequantised" in note for note in imported.notes] == [True] * (not is_symmetric)


@pytest.mark.parametrize("fill", [0.0, 1.5, np.float32([0])])
def test_a_pad_whose_fill_the_quantiser_has_quantised(tmp_path, fill):
    body = "a = Conv(x, w) p = Pad(a, pads, fill) y = Conv(p, w)"
    weights = {"w": (4, 4, 3, 3), "pads": [0, 0, 0, 0, 0, 0, 1, 1], "fill": fill}
    source = written(tmp_path / "a.onnx", "(float[2,4,8,8] x) => (float[2,4,5,5] y)", body, **weights)
    sample = np.random.default_rng(0).uniform(-3, 3, (2, 4, 8, 8))
    path = quantised(source, sample, extra_options={"ActivationSymmetric": True})
    compare(path, imported := import_file(path), 5e-3)
    first, second = problems(imported)
    assert first.dtype == second.dtype == "int8" and not imported.notes
    assert second.conv.post_padding == ((0, 0) if fill else (1, 1))
