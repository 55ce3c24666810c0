"""What exporters write out is recognised, what only looks like it is not, and both stay right."""

import numpy as np
import pytest

from tests.onnx_models import compare, operations, written
from tuner.graphs.importer import import_file
from tuner.graphs.model.schedule import schedule

NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "eps": 1e-6}
NUMBERS |= {"root": 1.41421, "inverse": 0.70710678, "a": 0.7978845608, "c": 0.044715, "quick": 1.702}
NUMBERS |= {"ten": 10.0, "low": -3.4028235e38}
CENTRED = """m = ReduceMean<axes=[{0}]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[{0}]>(p)
e = Add(v, eps)"""
HEADS = "q = Reshape(x, heads) k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k)"
ATTEND = "p = Softmax<axis=-1>(t) y = MatMul(p, q)"
CONTRIB = "com.microsoft"


def imported(tmp_path, body, opset=17, inputs="", **weights):
    weights = NUMBERS | {"w": (8,), "b": (8,), "cw": (4, 1, 1), "heads": [0, 4, 6, 8]} | weights
    path = written(tmp_path / "net.onnx", f"(float[n,4,6,8] x {inputs}) => (y)", body, opset, **weights)
    result = import_file(path, batch=(1, 3))
    compare(path, result, 2e-5, batch=2)
    return operations(result)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("gelu", "d = Div(x, root) e = Erf(d) f = Add(e, one) g = Mul(x, f) y = Mul(g, half)"),
        ("gelu", "h = Mul(half, x) d = Mul(x, inverse) e = Erf(d) f = Add(one, e) y = Mul(h, f)"),
        ("gelu", "d = Div(x, root) e = Erf(d) h = Mul(e, half) f = Add(h, half) y = Mul(f, x)"),
        (
            "gelu_tanh",
            "p = Pow(x, three) q = Mul(p, c) r = Add(x, q) s = Mul(r, a) t = Tanh(s) u = Add(t, one) "
            "h = Mul(x, half) y = Mul(h, u)",
        ),
        ("silu", "s = Sigmoid(x) y = Mul(s, x)"),
        ("silu", "m = Neg(x) e = Exp(m) d = Add(e, one) y = Div(x, d)"),
        ("hardswish", "s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)"),
        ("hardswish", "p = Add(x, three) r = Clip(p, zero, six) m = Mul(x, r) y = Div(m, six)"),
        ("relu6", "r = Relu(x) y = Min(r, six)"),
        ("layer_norm", CENTRED.format(-1) + " r = Sqrt(e) n = Div(d, r) s = Mul(n, w) y = Add(s, b)"),
        ("layer_norm", CENTRED.format(1) + " r = Sqrt(e) n = Div(d, r) s = Mul(cw, n) y = Add(s, cw)"),
        (
            "layer_norm",
            CENTRED.format(3) + " r = Sqrt(e) i = Reciprocal(r) k = Mul(i, w) s = Mul(x, k) t = Mul(m, k) "
            "u = Sub(b, t) y = Add(s, u)",
        ),
        (
            "layer_norm",
            "p = Pow(x, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps) r = Sqrt(e) i = Div(one, r) "
            "n = Mul(x, i) y = Mul(w, n)",
        ),
        ("group_norm", CENTRED.format("2,3") + " r = Sqrt(e) n = Div(d, r) y = Mul(n, cw)"),
        (
            "group_norm",
            "r = Reshape(x, groups) i = InstanceNormalization(r, ones, zeros) s = Shape(x) u = Reshape(i, s) "
            "m = Mul(u, cw) y = Add(m, cw)",
        ),
        ("attention", f"{HEADS} t = Div(s, three) {ATTEND}"),
        ("attention", f"{HEADS} d = Div(s, three) t = Add(d, bias) {ATTEND}"),
        ("attention", f"{HEADS} t = Where(past, s, low) {ATTEND}"),
        (
            "attention",
            f"{HEADS} u = Softmax<axis=3>(s) n = IsNaN(u) p = Where(n, zero, u) y = MatMul(p, q)",
        ),
    ],
)
def test_a_written_out_form_is_one_operation(tmp_path, name, body):
    weights = {"groups": [0, 2, -1], "ones": np.ones(2, "f"), "zeros": np.zeros(2, "f"), "bias": (4, 6, 6)}
    assert imported(tmp_path, body, past=np.tri(6, dtype=bool), **weights) == {name: 1}


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(x) m = Mul(s, x) y = Add(m, eps)",
        "s = Sigmoid(x) m = Mul(s, x) y = Min(m, ten)",
        "r = Relu(x) y = Add(r, eps)",
        "d = Div(x, two) e = Erf(d) f = Add(e, one) g = Mul(x, f) y = Mul(g, half)",
        "q = Mul(x, quick) s = Sigmoid(q) y = Mul(x, s)",
        CENTRED.format(-1) + " r = Sqrt(e) y = Div(x, r)",
        CENTRED.format(-1) + " r = Sqrt(e) n = Div(d, r) s = Add(n, b) y = Mul(s, w)",
        f"{HEADS} p = Softmax<axis=2>(s) y = MatMul(p, q)",
        f"{HEADS} t = Where(past, s, one) {ATTEND}",
    ],
)
def test_what_only_resembles_one_keeps_its_own_steps(tmp_path, body):
    assert imported(tmp_path, body, past=np.tri(6, dtype=bool)).total() > 1


WINDOWS = "q = Reshape(x, windows) k = Transpose<perm=[0,1,2,4,3]>(q) s = MatMul(q, k)"


@pytest.mark.parametrize(
    "body",
    [
        f"{WINDOWS} t = Add(s, of_heads) {ATTEND}",
        f"{WINDOWS} t = Add(s, of_windows) {ATTEND}",
        "q = Reshape(x, folded) k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k) d = Add(s, of_heads) "
        f"r = Reshape(d, apart) m = Add(r, of_windows) t = Reshape(m, together) {ATTEND}",
        f"{HEADS} t = Mul(s, cw) {ATTEND}",
    ],
    ids=["windows", "a mask for each window", "shifted windows", "temperatures"],
)
def test_attention_in_windows_or_with_a_scale_for_each_head(tmp_path, body):
    shapes = {"windows": [0, 2, 2, 6, 8], "folded": [-1, 2, 6, 8]}
    shapes |= {"apart": [-1, 2, 2, 6, 6], "together": [-1, 2, 6, 6]}
    found = imported(tmp_path, body, of_heads=(2, 6, 6), of_windows=(2, 1, 6, 6), **shapes)
    assert found["attention"] == 1 and not found["softmax"]


def test_a_temperature_does_not_take_the_queries_beyond_float16(tmp_path):
    body = "k = Mul(keys, small) s = MatMul(q, k) t = Mul(s, factors) " + ATTEND
    factors = np.float32([3e4, 1]).reshape(2, 1, 1)
    signature = "(float[1,2,6,8] q, float[1,2,8,6] keys) => (y)"
    path = written(tmp_path / "net.onnx", signature, body, factors=factors, small=np.float32([1e-4] * 6))
    compare(path, import_file(path, dtype="float16"), 1e-2)


HALVES = "first, second = Split<axis=-1>(x) minus = Neg(second)"
PAIRS = """first = Slice(x, start, end, last, by_two) second = Slice(x, next, end, last, by_two)
m = Neg(second) minus = Unsqueeze(m, last) plus = Unsqueeze(first, last)"""


@pytest.mark.parametrize(
    ("body", "is_rotary"),
    [
        (f"{HALVES} r = Concat<axis=-1>(minus, first)", True),
        (f"{PAIRS} j = Concat<axis=-1>(minus, plus) r = Reshape(j, heads)", True),
        (f"{HALVES} r = Concat<axis=-1>(minus, second)", False),
        (f"{PAIRS} r = Concat<axis=-1>(m, first)", False),
    ],
)
def test_a_rotary_embedding_is_one_kernel(tmp_path, body, is_rotary):
    numbers = {"start": [0], "next": [1], "end": [8], "last": [-1], "by_two": [2]}
    body += " u = Mul(x, cos) v = Mul(r, sin) y = Add(u, v)"
    assert imported(tmp_path, body, cos=(6, 8), sin=(6, 8), **numbers)["concat"] != is_rotary
    assert (len(schedule(import_file(tmp_path / "net.onnx", batch=2).graph).tasks) == 1) == is_rotary


@pytest.mark.parametrize(("parts", "tasks"), [("p, q, t", 2), ("q, p, t", 4)])
def test_a_split_that_is_joined_again_is_written_in_place(tmp_path, parts, tasks):
    body = f"s = Sin(x) p, q = Split<axis=1>(s) t = Tanh(q) y = Concat<axis=1>({parts})"
    imported(tmp_path, body)
    assert len(schedule(import_file(tmp_path / "net.onnx", batch=2).graph).tasks) == tasks


def test_a_split_into_hundreds_of_parts_is_joined_again(tmp_path):
    parts = ", ".join(f"p{number}" for number in range(500))
    body = f"s = Sin(x) {parts} = Split<axis=1, num_outputs=500>(s) y = Concat<axis=1>({parts})"
    path = written(tmp_path / "net.onnx", "(float[2,500] x) => (y)", body)
    compare(path, result := import_file(path))
    assert operations(result) == {"sin": 1}


def test_a_mask_is_scaled_with_the_scores_that_it_was_added_to(tmp_path):
    assert imported(tmp_path, f"{HEADS} d = Add(s, bias) t = Div(d, three) {ATTEND}", bias=(6, 6))[
        "attention"
    ]


@pytest.mark.parametrize(
    "body",
    [
        f'y = {CONTRIB}.FusedConv<activation="Clip", activation_params=[-0.5,1.0],pads=[1,0,1,0]>(x, filter)',
        "f = Flatten<axis=3>(x) "
        f'y = {CONTRIB}.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(f, m, b)',
        f"y = {CONTRIB}.FusedMatMul<alpha=0.5, transB=1>(x, x)",
        f"g = {CONTRIB}.Gelu(x) h = {CONTRIB}.BiasGelu(g, b) "
        f"i = {CONTRIB}.FastGelu(h, b) y = {CONTRIB}.QuickGelu(i)",
        "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.01>(x, w)",
        f"s = Tanh(t) n, u, v, sum = {CONTRIB}.SkipLayerNormalization(t, s, w, b, b) y = Add(n, sum)",
        f"s = Tanh(t) y = {CONTRIB}.SkipSimplifiedLayerNormalization<epsilon=0.01>(t, s, w, b)",
        f"y = {CONTRIB}.Attention<num_heads=2>(t, qkv, qkv_bias, mask)",
        f"y = {CONTRIB}.MultiHeadAttention<num_heads=2, unidirectional=1>(t, t, t, qkv_bias, mask)",
        f"y = {CONTRIB}.RotaryEmbedding(x, start, angles, sines)",
        f"y = {CONTRIB}.RotaryEmbedding<interleaved=1>(x, start, angles, sines)",
        "p = Cast<to=7>(ids) "
        f"y = {CONTRIB}.RotaryEmbedding<num_heads=1, rotary_embedding_dim=4>(t, p, few, few)",
        f"p = Cast<to=7>(ids) y = {CONTRIB}.RotaryEmbedding(t, p, few, few)",
        f"e, lengths = {CONTRIB}.EmbedLayerNormalization(ids, ids, m, places, m, w, b, mask) "
        f"y = {CONTRIB}.Attention<num_heads=4>(e, qkv, qkv_bias, lengths)",
    ],
)
def test_the_fused_operators_of_onnxruntime(tmp_path, body):
    weights = {"filter": (5, 4, 3, 1), "m": (8, 8), "qkv": (8, 24), "qkv_bias": (24,), "places": (30, 8)}
    weights |= {"start": [3], "angles": (30, 4), "sines": (30, 4), "few": (30, 2)}
    inputs = ", int32[n,24] mask, int32[n,24] ids"
    assert imported(tmp_path, f"t = Reshape(x, tokens) {body}", 17, inputs, tokens=[0, 24, 8], **weights)
