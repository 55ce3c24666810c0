import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.graphs.readers.sources import labels, read, read_and_warnings
from tuner.graphs.errors import InputError

onnx = pytest.importorskip("onnx")
parser = pytest.importorskip("onnx.parser")


def model(inputs, body, functions="", opset=20):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>'
    parsed = parser.parse_model(f"{header} g ({inputs}) => (out) {{ {body} }} {functions}")
    return parsed.SerializeToString()


IMAGE = "float16[2,4,8,9] x, float16[6,4,3,3] w, float16[6] b, float16[6,1,1] c"
ATTENTION = model(
    "float[batch,tokens,12] x",
    """shape = Shape(x)
    divisors = Constant<value_ints = [1, 1, 3]>()
    heads = Constant<value_ints = [3]>()
    smaller = Div(shape, divisors)
    split = Concat<axis = 0>(smaller, heads)
    y = Reshape(x, split)
    q = Transpose<perm = [0, 3, 1, 2]>(y)
    k = Transpose<perm = [0, 3, 2, 1]>(y)
    out = MatMul(q, k)""",
)


@pytest.mark.parametrize(
    ("inputs", "body", "label"),
    [
        (
            IMAGE,
            "y = Conv<pads=[0,1,2,1]>(x, w, b) out = Relu(y)",
            "conv 2x4x8x9 k6 3x3 p0:2x1 fp16 nhwc +bias +relu",
        ),
        (
            IMAGE,
            'y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w) '
            "z = Add(c, y) s = Sigmoid(z) out = Mul(z, s)",
            "conv 2x4x8x9 k6 3x3 s2 p1:0x1 fp16 nhwc +bias +silu",
        ),
        (
            IMAGE,
            "y = Conv(x, w) z = BatchNormalization(y, b, b, b, b) out = LeakyRelu<alpha=0.1>(z)",
            "conv 2x4x8x9 k6 3x3 fp16 nhwc +bias +leaky_relu",
        ),
        *(
            (IMAGE, f"y = Conv(x, w) {rest}", f"conv 2x4x8x9 k6 3x3 fp16 nhwc{step}")
            for rest, step in [
                ("out = HardSwish(y)", " +hardswish"),
                ("g = HardSigmoid<alpha=0.1666667>(y) out = Mul(y, g)", " +hardswish"),
                ("out = HardSigmoid<alpha=0.1666667>(y)", " +hardsigmoid"),
                ("out = HardSigmoid(y)", ""),
                (
                    "l = Constant<value = float {0}>() h = Constant<value = float {6}>() out = Clip(y, l, h)",
                    " +relu6",
                ),
                ("l = Constant<value = float {-1}>() out = Clip(y, l)", " +clamp"),
                ("out = Clip(y, b)", ""),
            ]
        ),
        (IMAGE, "y = Conv(x, w) z = Relu(y) out = Add(y, z)", "conv 2x4x8x9 k6 3x3 fp16 nhwc"),
        (
            "float[2,4,8] x, float[4,3,3] w",
            "out = ConvTranspose<group=2, strides=[2], output_shape=[16]>(x, w)",
            "dgrad 2x6x16 k4 3 s2 p1:0 g2 fp32 nwc",
        ),
        (
            "float[2,4] a, float[3,4] b, float[3] c",
            "y = Gemm<transB=1, alpha=0.5>(a, b, c) out = Gelu(y)",
            "matmul m2 n3 k4 nt fp32 +scale +bias +gelu",
        ),
        (
            "float[5,2,4] a, float[4,3] b, float[3] c",
            """y = MatMul(a, b) z = Add(y, c) root = Constant<value = float {1.4142135}>()
            one = Constant<value = float {1}>() half = Constant<value = float {0.5}>()
            d = Div(z, root) e = Erf(d) f = Add(e, one) g = Mul(z, f) out = Mul(g, half)""",
            "matmul m10 n3 k4 nn fp32 +bias +gelu",
        ),
        ("float[4] a, float[5,4,3] b", "out = MatMul(a, b)", "matmul b5 m1 n3 k4 nn fp32 broadcast"),
    ],
)
def test_nodes_with_what_follows_them(saved, inputs, body, label):
    assert labels(saved(model(inputs, body))) == [label]


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("padding", ['auto_pad="SAME_UPPER"', 'auto_pad="VALID"', "pads=[2,0,1,1]"])
def test_outputs_have_the_shapes_that_onnx_infers(saved, op, padding):
    data = model(
        "float[2,4,8,9] x, float[4,4,3,4] w", f"out = {op}<{padding}, strides=[2,3], dilations=[2,1]>(x, w)"
    )
    inferred = onnx.shape_inference.infer_shapes(data).graph.output[0].type.tensor_type.shape
    assert read(saved(data))[0].problem.out.shape == tuple(dim.dim_value for dim in inferred.dim)


def test_symbolic_sizes_reach_through_shape_arithmetic(saved):
    path = saved(ATTENTION)
    assert labels(path, batch=2, dims=("tokens=7",)) == ["matmul b6 m7 n7 k4 nn fp32"]
    with pytest.raises(InputError, match=r"node 8: .*give --dim tokens=VALUE$"):
        read(path, batch=2)


@pytest.mark.parametrize("opset", [9, 10, 11, 12, 13, 18])
def test_shape_arithmetic_in_every_opset(saved, opset):
    unsqueeze = "Unsqueeze<axes=[0]>(size)" if opset < 13 else "Unsqueeze(size, first)"
    sliced = "Slice<starts=[0], ends=[1]>(shape)" if opset < 10 else "Slice(shape, first, one)"
    body = f"""shape = Shape(x) at = Constant<value = int64 {{1}}>() one = Constant<value = int64[1] {{1}}>()
    first = Constant<value = int64[1] {{0}}>() tail = Constant<value = int64[2] {{-1, 4}}>()
    size = Gather(shape, at) tokens = {unsqueeze} batch = {sliced}
    target = Concat<axis=0>(batch, tokens, tail) y = Reshape(x, target) out = MatMul(y, w)"""
    path = saved(model("float[batch,7,12] x, float[4,5] w", body, opset=opset))
    assert labels(path, batch=2) == ["matmul m42 n5 k4 nn fp32"]


def test_a_model_that_loses_most_of_its_products_is_refused(saved):
    body = "y = MatMul(x, x) u = own.Norm(y) r = Relu(u) v = MatMul(r, x) out = MatMul(v, x)"
    with pytest.raises(InputError, match=r"2 of its 3 .* starting at the own.Norm that makes 'u'; export"):
        read(saved(model("float[4,4] x", body)))


@pytest.mark.parametrize(("a", "rows"), [("2,5,6", 10), ("2,6,1,1", 2), ("2,3,2", 2)])
def test_a_gemm_of_more_axes_and_what_follows_it(saved, a, rows):
    inputs = f"float[{a}] a, float[3,6] b, float[3] c, float[3,7] d"
    assert labels(saved(model(inputs, "y = Gemm<transB=1>(a, b, c) out = MatMul(y, d)"))) == [
        f"matmul m{rows} n3 k6 nt fp32 +bias",
        f"matmul m{rows} n7 k3 nn fp32",
    ]


def test_external_weights_need_not_be_present(tmp_path):
    parsed = onnx.load_from_string(model("float[1,64] a", "out = MatMul(a, w)"))
    parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 32), np.float32), "w"))
    onnx.save(parsed, tmp_path / "net.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    items, warnings = read_and_warnings(tmp_path / "net.onnx", batch=8)
    assert items[0].problem.b.shape == (64, 32)
    assert "--batch changes nothing" in warnings


def test_functions_are_read_and_other_nodes_counted(saved):
    square = '<domain: "own", opset_import: ["": 20]> Square (a) => (b) { b = MatMul(a, a) }'
    body = "y = own.Square(x) z = own.Square(y) e = MatMul(d, d) "
    body += "u = own.Other(z) v = MatMul(u, u) out = Softmax(z)"
    items, warnings = read_and_warnings(saved(model("float[4,4] x, double[4,4] d", body, square)))
    assert [item.count for item in items] == [2]
    assert "1 node: unsupported dtype (1 float64" in warnings
    assert "1 node: shapes that ONNX cannot infer" in warnings
    assert "INCOMPLETE: 1 of its 4 convolutions and matmuls have unknown shapes" in warnings
    assert "2 nodes: no convolution or matmul (1 own.Other, 1 Softmax" in warnings


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ATTENTION[:40], "not a valid ONNX model"),
        (model(IMAGE, "out = Conv<group=2>(x, w)"), "node 0: the weight .* does not fit"),
        (model(IMAGE, "out = Conv<strides=[0,1]>(x, w)"), "node 0: .*strides must be at least 1"),
        (model(IMAGE, "out = own.F(x)", '<domain: "own"> F (a) => (b) { b = own.F(a) }'), "32 levels"),
    ],
    ids=["cut", "groups", "stride", "recursion"],
)
def test_bad_models(saved, data, message):
    with pytest.raises(InputError, match=message):
        read(saved(data))


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from(
        [
            ATTENTION,
            model(IMAGE, "y = Conv<pads=[0,1,2,1], strides=[1,2]>(x, w, b) z = Add(y, c) out = Relu(z)"),
        ]
    ),
    st.dictionaries(st.integers(1, 500), st.integers(0, 255), min_size=1, max_size=2),
)
def test_any_damage_gives_problems_or_an_input_error(saved, data, changes):
    damaged = bytearray(data)
    for place, byte in changes.items():
        damaged[place % len(data)] = byte
    path = saved(bytes(damaged))
    try:
        assert all(labels(path, batch=2, dims=("tokens=7",)))
    except InputError as error:
        assert str(error).startswith(str(path))
