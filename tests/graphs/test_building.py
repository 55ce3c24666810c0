"""The builder's rules for dtypes, batches, 8-bit problems, versions and errors."""

import json
from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace

from tests import oracle
from tests.graphs.meaning import evaluate
from tuner.graphs.builder import Graph
from tuner.graphs.dtypes import numpy_dtype, rounded
from tuner.graphs.errors import InputError
from tuner.graphs.operations import conv_problem, matmul_problem
from tuner.graphs.problem import Step
from tuner.graphs.scaling import scaled_problem
from tuner.graphs.tensor import packed


def new(g, dtype, *shape, **options):
    return g.input(f"x{len(g.input_tensors)}", shape, dtype, **options)


def first_operations(g):
    x = g.input("x", (4, 4, 6, 6), "float16", "nhwc", min_batch=1)
    w, v = g.input("w", (4, 4, 3, 3), "float16", constant=True), g.input("v", (4,), "float32", constant=True)
    y = g.gelu(g.add(x, g.batch_norm(g.bias(g.conv(x, w, padding=1), v), v, v, bias=v)))
    y = g.concat([g.max_pool(y, 2), g.avg_pool(g.scale(g.conv_transpose(y, w, padding=1), 2), 2)])
    return g.mul(g.matmul(g.reshape(y, (8, -1)), g.input("m", (36, 4), "float16")), v)


def scaled_residual(g):
    a, b, c = (g.input(name, (4, 4), "float16") for name in "abc")
    return g.add(g.matmul(a, b), g.scale(c, 0.5))


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (first_operations, "fea5d31e8d040062b9d01dd2905b802e6b4a651026fbb274d444dd49f13a112d"),
        (scaled_residual, "ee7aa224b8c1159452a6232f3795ac3e1a36c79d7569cdedd793c818338da22f"),
    ],
)
def test_a_graph_of_the_first_release_keeps_its_key_and_version(build, key):
    g = Graph()
    g.output("y", build(g))
    assert (g.key, json.loads(g.to_json())["version"]) == (key, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.output("y", g.softmax(x)),
        lambda g, x: g.output("y", g.relu6(x)),
        lambda g, x: g.output("y", g.group_norm(x, 2)),
        lambda g, x: g.output("y", g.relu(x), dtype="int8"),
        lambda g, x: g.output("y", g.reshape(new(g, "int32", 4), (2, 2))),
        lambda g, x: g.output("y", g.reshape(new(g, "half", 1), ())),
        lambda g, x: g.output("y", g.matmul(x, new(g, "half", 4, 4), out_dtype="float32")),
        lambda g, x: g.output("y", g.reshape(g.reshape(x, (1, 2, 4)), (2, 4))),
    ],
)
def test_what_the_first_release_cannot_read_is_version_2(build):
    g = Graph()
    build(g, new(g, "half", 2, 4, min_batch=1))
    assert json.loads(g.to_json())["version"] == 2


def test_the_key_holds_a_literals_values():
    def key(number):
        g = Graph()
        g.output("y", g.maximum(new(g, "half", 4), number))
        return Graph.from_json(g.to_json()).key

    assert key(1) == key(1.0)
    assert len(set(map(key, [1, 2, float("inf"), -float("inf"), float("nan")]))) == 5


@pytest.mark.parametrize(
    ("function", "operands", "dtype"),
    [
        ("sub", [("float32", 4), ("float16", 2, 4)], "float16"),
        ("add", [("float16", 4, 1), ("bfloat16", 5)], "bfloat16"),
        ("mul", [("int64", 2, 4), ("float16",)], "float16"),
        ("mul", [("bool", 4), ("float16", 4)], "float16"),
        ("add", [("int32", 2, 4), ("int64",)], "int64"),
        ("add", [("int8", 4), ("uint8", 4)], "int32"),
        ("add", [("bool", 4), ("bool", 4)], "int64"),
        ("add", [1, ("int32", 4)], "int32"),
        ("mul", [("uint8", 4), 0.5], "float32"),
        ("sub", [1.0, ("float16", 4)], "float16"),
        ("div", [("int32", 4), 2], "float32"),
        ("less", [("float16", 4), ("int64", 4)], "bool"),
        ("where", [("bool", 4), 0, -1e9], "float32"),
        ("where", [("bool", 4), ("bool", 4), False], "bool"),
        ("relu", [("int32", 4)], "float32"),
        ("sum", [("uint8", 4)], "int64"),
    ],
)
def test_the_dtype_of_a_result(function, operands, dtype):
    g = Graph()
    assert getattr(g, function)(*(new(g, *v) if isinstance(v, tuple) else v for v in operands)).dtype == dtype


def test_the_batch_travels_through_attention_as_exporters_write_it():
    g = Graph()
    x = g.input("x", (4, 4, 6), "float32", min_batch=1)
    x = g.concat([g.expand(g.literal(np.ones((1, 1, 6))), (4, -1, -1), batch_axis=0), x])
    rows = g.reshape(g.transpose(x, (1, 0, 2)), (5 * 4, 6))
    heads = g.transpose(g.reshape(g.tanh(rows), (5, 4 * 2, 3)), (1, 0, 2))
    y = g.reshape(g.transpose(g.attention(heads, heads, heads), (1, 0, 2)), (5, 4, 6))
    with pytest.raises(InputError, match="one after another on axis 0"):
        g.output("y", y)
    g.output("y", g.take(y, g.literal(0)))
    items = np.random.default_rng(0).normal(size=(4, 4, 6))
    whole = evaluate(g, {"x": items})["y"]
    for batch in g.batch_sizes:
        np.testing.assert_allclose(evaluate(g.with_batch(batch), {"x": items[:batch]})["y"], whole[:batch])


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.sum(x),
        lambda g, x: g.softmax(x, 0),
        lambda g, x: g.layer_norm(g.transpose(x)),
        lambda g, x: g.slice(x, 0, 0, 2),
        lambda g, x: g.flip(x, 0),
        lambda g, x: g.pad(x, [(1, -1), 0]),
        lambda g, x: g.take(x, g.literal([3, 2, 1, 0])),
        lambda g, x: g.sub(x, g.transpose(x)),
        lambda g, x: g.where(new(g, "bool", 4, 1), x, 0),
        lambda g, x: g.matmul(x, g.transpose(x)),
        lambda g, x: g.quantize(x, new(g, "float32", 4), axis=0),
        lambda g, x: g.expand(new(g, "half", 4, 4), (4, 4), batch_axis=0),
        lambda g, x: g.concat([x, g.expand(new(g, "half", 1, 4), (4, 4))]),
        lambda g, x: g.attention(*[g.unsqueeze(x, 0)] * 3),
    ],
)
def test_mixing_the_items_of_a_batch_is_refused(build):
    g = Graph()
    with pytest.raises(InputError, match="ties the batch"):
        build(g, new(g, "half", 4, 4, min_batch=1))


def scaled_problems():
    operands = [("int8", "int8"), ("float8_e4m3fn", "float8_e5m2"), ("bfloat16", "bfloat16")]
    for (a, b), out_dtype in product(operands, [None, "float32", "float16", "int8", "e4m3"]):
        conv = conv_problem(packed((2, 4, 5, 5), a), packed((6, 4, 3, 3), b))
        for plain in (conv, matmul_problem(packed((3, 8), a), packed((8, 6), b))):
            vector, residual = packed((6,), "float32"), packed(plain.out.shape, a)
            for options in (
                {},
                {"scale": (packed((1,), "float32"), vector), "bias": packed((6,), "int32")},
                {"residual": residual, "activation": "relu"},
                {"scale": 0.25, "residual": residual, "residual_scale": 0.5, "out_scale": 0.125},
            ):
                yield scaled_problem(plain, out_dtype=out_dtype, **options)
    steps = Step("scale", value=0.3), Step("clamp", bounds=(-2, 7)), Step("round"), Step("scale", value=0.5)
    yield replace(scaled_problem(matmul_problem(*[packed((4, 4), "int8")] * 2), scale=1), epilogue=steps)


def test_a_scaled_problem_and_its_graph_are_the_same():
    rng = np.random.default_rng(0)
    for problem in scaled_problems():
        g = Graph.from_json(Graph.from_problem(problem).to_json())
        assert (g.problem(), g.key) == (problem, problem.key)
        arrays = [rng.integers(-3, 4, t.shape).astype(numpy_dtype(t.dtype)) for t in problem.inputs]
        (result,) = evaluate(g, dict(zip(g.input_names, arrays, strict=True))).values()
        expected = oracle.evaluate(problem, arrays)
        assert (rounded(result, problem.out.dtype) == rounded(expected, problem.out.dtype)).all()


@pytest.mark.parametrize("spelling", ["argument", "scale", "mul", "dequantize"])
def test_a_quantised_layer_is_one_problem(spelling):
    g = Graph()
    a, b, scales = new(g, "int8", 3, 8), new(g, "int8", 8, 6), new(g, "float32", 6)
    bias, residual = new(g, "float16", 6), new(g, "int8", 3, 6)
    if spelling == "argument":
        y = g.matmul(a, b, scale=scales)
    else:
        y = getattr(g, spelling)(g.matmul(a, b), scales, **{"axis": 1} if spelling == "dequantize" else {})
    g.output("y", g.quantize(g.relu(g.add(g.dequantize(residual, 0.5), g.bias(y, bias))), 4))
    assert g.problem() == scaled_problem(
        matmul_problem(a.tensor, b.tensor),
        **{"scale": scales.tensor, "bias": bias.tensor, "residual": residual.tensor, "residual_scale": 0.5},
        **{"activation": "relu", "out_scale": 0.25, "out_dtype": "int8"},
    )


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda g, y: g.cast(y, "int8"), "has cast"),
        (lambda g, y: g.relu(g.cast(y, "bfloat16")), "has cast"),
        (lambda g, y: g.dequantize(g.quantize(y, 2), 2), "has quantize"),
        (lambda g, y: g.quantize(y, new(g, "float32")), "multiply by its inverse"),
        (lambda g, y: g.exp(y), "has exp"),
    ],
)
def test_what_an_epilogue_cannot_compute_is_no_problem(after, message):
    g = Graph()
    g.output("y", after(g, g.matmul(new(g, "half", 4, 4), new(g, "half", 4, 4))))
    with pytest.raises(InputError, match=message):
        g.problem()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: g.transpose(x, (0, 1)), "each of the 3 axes"),
        (lambda g, x: g.sum(x, (1, -2)), "an axis twice"),
        (lambda g, x: g.softmax(x, -4), "axis -4 is not one of 3 axes"),
        (lambda g, x: g.slice(x, 1, 2, 2), "leaves nothing of axis 1"),
        (lambda g, x: g.slice(x, 1, step=0), "step must not be 0"),
        (lambda g, x: g.slice(x, [1, 2], [0]), "one entry for each of 2 axes"),
        (lambda g, x: g.split(x, 2), "no 2 equal parts"),
        (lambda g, x: g.split(x, [1, 1]), "add up to the 3"),
        (lambda g, x: g.squeeze(x, 0), "must have size 1"),
        (lambda g, x: g.expand(x, (2, 6, 4)), "does not broadcast"),
        (lambda g, x: g.pad(x, [(1, 1, 1)]), "before, after"),
        (lambda g, x: g.pad(x, [1], "circular"), "mode 'circular' is not known"),
        (lambda g, x: g.pad(x, [1], "edge", 1), "only mode 'constant'"),
        (lambda g, x: g.pad(g.cast(x, "uint8"), [1], value=-1), "from 0 to 255"),
        (lambda g, x: g.resize(x), "sizes or scales"),
        (lambda g, x: g.resize(x, scales=0.1), "leave nothing"),
        (lambda g, x: g.resize(g.cast(x, "uint8"), 8, mode="linear"), "not uint8; use cast"),
        (lambda g, x: g.take(x, x), "indices must be integers"),
        (lambda g, x: g.take_along(x, new(g, "int64", 3, 3, 4), 1), "larger on none but axis 1"),
        (lambda g, x: g.sub(x, new(g, "half", 3)), r"\(2, 3, 4\) and \(3,\) do not broadcast"),
        (lambda g, x: g.sub(x, np.ones(4)), "b must come from this graph"),
        (lambda g, x: g.add(x, 2**70), "b must be below"),
        (lambda g, x: g.apply("sqr", x), "did you mean 'sqrt'"),
        (lambda g, x: g.apply("pow", x), "takes 2 operands"),
        (lambda g, x: g.where(x, x, x), "condition of where must be bool"),
        (lambda g, x: g.exp(g.quantize(x, 1, "e4m3")), "dequantize FP8 first"),
        (lambda g, x: g.mean(g.cast(x, "int32")), "not int32; use cast"),
        (lambda g, x: g.layer_norm(x, new(g, "half", 3)), r"weight has shape \(3,\), but needs \(4,\)"),
        (lambda g, x: g.attention(x, x, new(g, "half", 2, 5, 4)), "must be .batch, heads"),
        (lambda g, x: g.attention(x, x, x, new(g, "int64", 3)), "mask must be bool"),
        (lambda g, x: g.attention(x, x, x, new(g, "bool", 4)), "mask has shape"),
        (lambda g, x: g.quantize(x, 0), "scale must be above 0"),
        (lambda g, x: g.quantize(x, new(g, "half", 4)), "axis of a vector"),
        (lambda g, x: g.quantize(x, 1, "uint8"), "gives one of int8"),
        (lambda g, x: g.dequantize(x, 1), "not float16"),
        (lambda g, x: g.matmul(*[new(g, "int8", 4, 4)] * 2, 2, "int32"), "with no scale"),
        (lambda g, x: g.literal([0.5], "int32"), "does not hold the value 0.5"),
        (lambda g, x: g.literal(["a"]), "array of numbers"),
        (lambda g, x: g.literal(np.zeros(10**5)), "constant=True"),
        (lambda g, x: g.literal([]), "size below 1"),
    ],
)
def test_errors_name_the_value_and_the_rule(call, message):
    g = Graph()
    with pytest.raises(InputError, match=message):
        call(g, new(g, "half", 2, 3, 4))
