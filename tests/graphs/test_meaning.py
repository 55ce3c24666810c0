"""The builder's operations, evaluated in NumPy, against PyTorch and onnxruntime."""

from itertools import product

import numpy as np
import pytest

from tests.graphs.meaning import evaluate
from tuner.graphs.builder import Graph
from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.functions import FUNCTIONS, QUANTIZED
from tuner.graphs.nodes.resize import Coordinates, Rounding
from tuner.graphs.problem import ACTIVATIONS

torch = pytest.importorskip("torch")
F = torch.nn.functional
INF, NAN = float("inf"), float("nan")


def normal(*shape):
    return np.asarray(np.random.default_rng(shape).normal(size=shape), np.float32)


def run(build, *arrays):
    g, named = Graph(), {f"x{number}": np.asarray(array) for number, array in enumerate(arrays)}
    g.output("y", build(g, *(g.input(name, array.shape, array.dtype) for name, array in named.items())))
    result = evaluate(Graph.from_json(g.to_json()), named)["y"]
    assert result.shape == g.output_tensors["y"].shape
    return result


def check(build, reference, *arrays):
    tensors = [torch.from_numpy(a.astype(np.float64) if a.dtype.kind == "f" else a) for a in arrays]
    result, expected = run(build, *arrays), reference(*tensors).numpy()
    assert (result.shape, result.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(result, expected, 1e-6, 1e-7)


SPECIAL = np.array([0, -0.5, 0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 30, -30, 100, INF, -INF, NAN], np.float32)
IN_PYTORCH = {
    "equal": torch.eq,
    "mod": torch.remainder,
    "floor_div": lambda a, b: torch.floor(a / b) if a.is_floating_point() else a // b,
    "trunc_div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "elu": lambda x, alpha: torch.where(x > 0, x, alpha * F.elu(x)),
    "sign": lambda x: torch.where(x != x, x, x.sign()),
    "softplus": F.softplus,
    "mish": F.mish,
}


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"cast", "where"}))
def test_every_function(name):
    row, reference = FUNCTIONS[name], IN_PYTORCH.get(name) or getattr(torch, name)
    whole = np.array([-7, -2, -1, 1, 2, 3, 9])
    for values in (SPECIAL, whole) if row.takes != "floats" else (SPECIAL,):
        check(lambda g, *v: g.apply(name, *v), reference, *(values[:, None], values)[: row.arity])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(name):
    numbers = {"clamp": (-1, 2), "leaky_relu": (0.3,)}.get(name, ())
    special = {"gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "clamp": torch.clamp}
    reference = special.get(name) or getattr(F, name)
    check(lambda g, x: getattr(g, name)(x, *numbers), lambda x: reference(x, *numbers), SPECIAL[:-3])


def test_integers_wrap_and_nothing_traps():
    ints = np.array([7, -7, 0], np.int32)
    for name in ("floor_div", "trunc_div", "mod", "fmod"):
        assert run(lambda g, x, name=name: g.apply(name, x, 0), ints).tolist() == [0, 0, 0]
    assert run(lambda g, x: g.add(x, 200), np.array([100, 1], np.uint8)).tolist() == [44, 201]
    assert run(lambda g, x: g.add(x, 1), np.array([2**62 + 1])).tolist() == [2**62 + 2]
    assert run(lambda g, x: g.clamp(x, -1, 3), ints).tolist() == [3, -1, 0]


def test_casts_truncate_saturate_and_round():
    x = np.array([1.9, -1.9, 300, -1e30, INF, NAN], np.float32)
    assert run(lambda g, x: g.cast(x, "int8"), x).tolist() == [1, -1, 127, -128, 127, 0]
    assert run(lambda g, x: g.cast(x, "int64"), x).tolist() == [1, -1, 300, -(2**63), 2**63 - 1, 0]
    assert run(lambda g, x: g.cast(x, "bool"), SPECIAL).tolist() == [False] + [True] * 15
    check(lambda g, x: g.cast(x, "bf16"), lambda x: x.bfloat16().double(), normal(50))


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_quantisation_rounds_to_even_and_saturates(dtype):
    x, scales = np.arange(-2000, 2000, dtype=np.float32).reshape(2, -1) / 4, np.float32([0.5, 2**-8])
    kind = getattr(torch, dtype)

    def reference(x, scales):
        ratio, info = x / scales[:, None], (torch.finfo if kind.is_floating_point else torch.iinfo)(kind)
        ratio = ratio if kind.is_floating_point else ratio.round()
        return ratio.clamp(info.min, info.max).to(kind).double() * scales[:, None]

    check(lambda g, x, s: g.dequantize(g.quantize(x, s, dtype, 0), s, axis=0), reference, x, scales)


def test_a_scaled_product_of_8_bit_values():
    a, b = (np.int8(normal(*shape) * 30) for shape in ((5, 64), (64, 3)))
    rows, columns = normal(5, 1) / 64, normal(3)
    exact = a.astype(np.int64) @ b
    assert (run(lambda g, a, b: g.matmul(a, b), a, b) == exact).all()
    result = run(lambda g, a, b, r, c: g.matmul(a, b, (r, c), "int8"), a, b, rows, columns)
    assert (result == np.clip(np.rint(exact * rows.astype(float) * columns), -128, 127)).all()
    mixed = normal(2, 4).astype(numpy_dtype("float8_e4m3fn")), normal(4, 2).astype(numpy_dtype("float8_e5m2"))
    expected = mixed[0].astype(float) @ mixed[1].astype(float) / 2
    np.testing.assert_allclose(run(lambda g, a, b: g.matmul(a, b, 0.5), *mixed), expected)


X = normal(2, 4, 5, 6)
OF_X = [
    (lambda g, x: g.transpose(x, (2, 0, -1, 1)), lambda x: x.permute(2, 0, 3, 1)),
    (lambda g, x: g.slice(x, [1, 3], [1, -99], [2**62, -1], [2, 3]), lambda x: x[:, 1::2, :, :-1:3]),
    (lambda g, x: g.slice(x, 3, -2, 0, -2), lambda x: x[..., [4, 2]]),
    (lambda g, x: g.flip(x, (1, 2)), lambda x: x.flip(1, 2)),
    (lambda g, x: g.concat(g.split(x, [1, 3, 1], 2)[::-1], 2), lambda x: x[:, :, [4, 1, 2, 3, 0]]),
    (lambda g, x: g.split(x, 3, -1)[1], lambda x: x.chunk(3, -1)[1]),
    (lambda g, x: g.expand(g.unsqueeze(x, 1), (-1, 3, -1, 5, 6)), lambda x: x[:, None].tile(3, 1, 1, 1)),
    (lambda g, x: g.tile(x, (2, 1, 3)), lambda x: x.tile(2, 1, 3)),
    (lambda g, x: g.pad(x, [(1, -2), 2], value=-INF), lambda x: F.pad(x, (2, 2, 1, -2), value=-INF)),
    (lambda g, x: g.pad(x, [(1, 3), (2, 0)], "reflect"), lambda x: F.pad(x, (2, 0, 1, 3), "reflect")),
    (lambda g, x: g.pad(x, [(1, 3), (9, 0)], "edge"), lambda x: F.pad(x, (9, 0, 1, 3), "replicate")),
    (lambda g, x: g.pad(x, [(1, 3), (2, 0)], "wrap"), lambda x: F.pad(x, (2, 0, 1, 3), "circular")),
    (lambda g, x: g.where(g.less(x, 0.5), x, 2), lambda x: torch.where(x < 0.5, x, 2)),
    (lambda g, x: g.sum(x), lambda x: x.sum()),
    (lambda g, x: g.sum(g.greater(x, 0), 1), lambda x: (x > 0).sum(1)),
    (lambda g, x: g.mean(x, (-1, 1), True), lambda x: x.mean((1, 3), True)),
    (lambda g, x: g.prod(x, 0), lambda x: x.prod(0)),
    (lambda g, x: g.max(g.sqrt(x), (0,)), lambda x: x.sqrt().amax(0)),
    (lambda g, x: g.min(x, (2, 3)), lambda x: x.amin((2, 3))),
    (lambda g, x: g.argmax(g.floor(x), 2), lambda x: x.floor().argmax(2)),
    (lambda g, x: g.argmin(g.sqrt(x), -1, True), lambda x: x.sqrt().argmin(-1, True)),
    (lambda g, x: g.cumsum(g.greater(x, 0), 2), lambda x: (x > 0).cumsum(2)),
    (lambda g, x: g.cumsum(x, 1, True, True), lambda x: x.sum(1, True) - x.cumsum(1)),
    (lambda g, x: g.softmax(g.mul(x, 512), 1), lambda x: (x * 512).softmax(1)),
    (lambda g, x: g.log_softmax(g.mul(x, 512)), lambda x: (x * 512).log_softmax(-1)),
    (lambda g, x: g.instance_norm(x), F.instance_norm),
    (lambda g, x: g.max_pool(x, 3, 2, 1, ceil_mode=True), lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
    (lambda g, x: g.max_pool(x, 2, 1, 0, 2), lambda x: F.max_pool2d(x, 2, 1, 0, 2)),
    (lambda g, x: g.avg_pool(x, 3, 2, 1, True), lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
    (lambda g, x: g.avg_pool(x, 3, 2, 1, True, False), lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)),
]  # fmt: skip


@pytest.mark.parametrize(("build", "reference"), OF_X, ids=range(len(OF_X)))
def test_operations_of_one_value(build, reference):
    check(build, reference, X)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_wider_than_the_axis(mode):
    x = normal(1, 3)
    assert (run(lambda g, x: g.pad(x, [2, (7, 9)], mode), x) == np.pad(x, [(2, 2), (7, 9)], mode)).all()


def test_norms_with_parameters():
    w, b = normal(5, 6), normal(5, 6) ** 2
    check(lambda g, *v: g.layer_norm(*v, 0.1, 2), lambda x, w, b: F.layer_norm(x, (5, 6), w, b, 0.1), X, w, b)
    check(lambda g, x, b: g.layer_norm(x, bias=b), lambda x, b: F.layer_norm(x, (6,), bias=b), X, b[0])
    check(lambda g, x, w: g.rms_norm(x, w, 0.1), lambda x, w: F.rms_norm(x, (6,), w, 0.1), X, w[0])


def test_indexing():
    ids = np.array([[0, 3, -1], [2, 2, -4]])
    check(lambda g, x, i: g.take(x, i, 1), lambda x, i: x[:, i], X, ids)
    check(lambda g, x, i: g.take(x, i, 1), lambda x, i: x[:, i], X, np.array(2))
    check(Graph.embedding, lambda table, i: F.embedding(i, table), normal(5, 3), abs(ids))
    check(lambda g, x, i: g.take_along(x, i, 1), lambda x, i: x.gather(1, i), normal(3, 5), abs(ids))
    assert run(Graph.take, np.array([5, 6]), np.array([1, 2, -2, -3])).tolist() == [6, 0, 5, 0]


@pytest.mark.parametrize("mask", [None, normal(3, 5) > 0.3, normal(2, 1, 1, 5), np.arange(3)[:, None] > 0])
def test_attention(mask):
    arrays = [normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6), *([] if mask is None else [mask])]
    attend = F.scaled_dot_product_attention
    check(Graph.attention, lambda *t: attend(*t, enable_gqa=True), *arrays)
    flat = [array[:, 0] for array in arrays[:3]]
    check(
        lambda g, *v: g.attention(*v, causal=True, scale=2),
        lambda *t: attend(*t, is_causal=True, scale=2),
        *flat,
    )


LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("target", [{"size": 1}, {"size": 3}, {"size": 11}, {"scale_factor": 1.7}])
def test_resize_as_pytorch(axes, target):
    cases = [
        ({}, {}),
        ({"coordinates": "half_pixel", "rounding": "round_prefer_ceil"}, {"mode": "nearest-exact"}),
        ({"mode": "linear"}, {"mode": LINEAR[axes]}),
        ({"mode": "linear", "coordinates": "align_corners"}, {"mode": LINEAR[axes], "align_corners": True}),
    ]
    if axes == 2:
        smooth = {"antialias": True, "exclude_outside": True}
        cases += [
            ({"mode": "cubic"}, {"mode": "bicubic"}),
            ({"mode": "cubic", "coordinates": "align_corners"}, {"mode": "bicubic", "align_corners": True}),
            ({"mode": "linear", **smooth}, {"mode": "bilinear", "antialias": True}),
            ({"mode": "cubic", "cubic_a": -0.5, **smooth}, {"mode": "bicubic", "antialias": True}),
        ]
    x = normal(1, 2, *(7, 4, 5)[:axes])
    for ours, theirs in cases:
        result = run(lambda g, x, o=ours: g.resize(x, target.get("size"), target.get("scale_factor"), **o), x)
        expected = F.interpolate(torch.from_numpy(x), **target, **theirs)
        np.testing.assert_allclose(result, expected, 0, 1e-5, err_msg=str(ours))


@pytest.mark.parametrize("coordinates", Coordinates.__args__)
def test_resize_as_onnxruntime(coordinates):
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    x = normal(1, 1, 7, 6)
    modes = [("nearest", rounding) for rounding in Rounding.__args__] + [
        ("linear", "floor"),
        ("cubic", "floor"),
    ]
    for (mode, rounding), scales in product(modes, [(2, 0.25), (0.625, 1.75)]):
        options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        ports = [helper.make_tensor_value_info(name, 1, None) for name in "xsy"]
        node = helper.make_node("Resize", ["x", "", "s"], ["y"], **options)
        graph, opsets = helper.make_graph([node], "", ports[:2], ports[2:]), [helper.make_opsetid("", 19)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
        (expected,) = runtime.InferenceSession(model).run(None, {"x": x, "s": np.float32([1, 1, *scales])})
        result = run(lambda g, x, a=(scales, mode, coordinates, rounding): g.resize(x, None, *a), x)
        np.testing.assert_allclose(result, expected, 0, 1e-5, err_msg=f"{options} {scales}")
