"""What a problem says of 8-bit operands, scales and the result's dtype, and what it refuses."""

import msgspec
import pytest

from tuner.graphs.describe import describe
from tuner.graphs.errors import InputError
from tuner.graphs.norm import norm_problem
from tuner.graphs.operations import conv_problem, conv_transpose_problem, matmul_problem
from tuner.graphs.problem import is_first_release
from tuner.graphs.scaling import scaled_problem
from tuner.graphs.tensor import packed
from tuner.knob_spaces.limits import Limits

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def conv(dtype="int8"):
    return conv_problem(packed((2, 16, 8, 8), dtype), packed((32, 16, 3, 3), dtype), padding=1)


def matmul(a="int8", b=None, k=32):
    return matmul_problem(packed((8, k), a), packed((k, 16), b or a))


def single(*shape):
    return packed(shape, "float32")


def test_a_quantised_layer_is_one_problem():
    problem = scaled_problem(
        conv(),
        scale=single(32),
        bias=single(32),
        residual=packed((2, 32, 8, 8), "int8"),
        residual_scale=0.25,
        activation="relu",
        out_scale=single(),
        out_dtype="int8",
    )
    assert describe(problem) == (
        "conv 2x16x8x8 k32 3x3 p1 int8 nchw +channel_scale +bias +scaled_residual +relu +tensor_scale"
    )


def test_rows_and_columns_have_scales_and_the_two_float8s_mix():
    problem = scaled_problem(matmul(E5M2, E4M3), scale=(single(8, 1), single(16)), out_dtype="bf16")
    assert describe(problem) == "matmul m8 n16 k32 nn e5m2*e4m3>bf16 +row_scale +column_scale"


def test_the_result_holds_the_sums_unless_another_dtype_is_asked_for():
    assert [matmul(dtype).out.dtype for dtype in ("int8", E4M3, "float16")] == ["int32", "float32", "float16"]
    assert scaled_problem(matmul(), scale=2).out.dtype == "float32"
    assert scaled_problem(matmul(), out=packed((8, 16), "float16")).out.dtype == "float16"
    assert scaled_problem(matmul("bfloat16"), out_dtype="float32").out.dtype == "float32"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: matmul("int8", E4M3), "b has dtype float8_e4m3fn, but a has int8"),
        (lambda: matmul("uint8"), "a has dtype uint8; convert it to one of float16"),
        (lambda: matmul("int32"), "a has dtype int32"),
        (lambda: matmul(k=2**17), "can overflow int32; split it into sums of at most 131071"),
        (lambda: scaled_problem(matmul(), scale=2, out_dtype="int32"), "exact sum of int8 products"),
        (lambda: scaled_problem(matmul(E4M3), out_dtype="int32"), "exact sum of int8 products"),
        (lambda: scaled_problem(matmul(), out_dtype="bool"), "dtype 'bool' is not supported"),
        (lambda: scaled_problem(matmul(), bias=packed((16,), "int64")), "has dtype int64"),
        (lambda: scaled_problem(matmul(), scale=single(8)), r"scale has shape \(8,\), but needs \(16,\)"),
        (lambda: scaled_problem(matmul(), scale="2"), "scale must be a number or an array"),
        (lambda: scaled_problem(matmul(), residual_scale=2), "without a residual"),
        (lambda: conv_transpose_problem(*[packed((4, 4, 3), "int8")] * 2), "only forward convolutions"),
        (lambda: norm_problem(packed((2, 4, 3), "int8"), 2), "x has dtype int8"),
    ],
)
def test_what_cannot_be_computed_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_what_the_first_release_cannot_read_is_known():
    plain = matmul("float16")
    assert is_first_release(scaled_problem(plain, scale=single(16), out_dtype="float32"))
    assert not is_first_release(matmul())
    assert not is_first_release(scaled_problem(plain, out_dtype="int8"))
    assert not is_first_release(scaled_problem(plain, residual=plain.out, residual_scale=2))


def test_fast_accumulation_is_in_a_key_only_when_on():
    assert msgspec.json.encode(Limits()) == b"{}"
    assert b"fast_accumulation" in msgspec.json.encode(Limits(fast_accumulation=True))
