import json
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.graphs.builder import Graph
from tuner.graphs.errors import InputError
from tuner.graphs.problem import ACTIVATIONS
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults


def fused(prefix="", *, swap=False, slope=0.2, constant=True, w_strides=(4, 1, 4, 4)):
    g = Graph()
    skip = g.input(prefix + "skip", (2, 6, 8, 8), "float16", layout="nchw")
    x = g.input(prefix + "x", (2, 4, 8, 8), "float16", layout="nhwc")
    w = g.input(prefix + "w", (6, 4, 1, 1), "float16", strides=w_strides, constant=constant)
    b = g.input(prefix + "b", (6,), "float32")
    y = g.scale(g.bias(g.scale(g.conv(x, w), b), b), 0.5)
    g.output(prefix + "y", g.leaky_relu(g.add(skip, y) if swap else g.add(y, skip), slope))
    return g


def mlp(names="abc", *, reverse=False, activation="relu"):
    g = Graph()
    values = {name: g.input(name, (4, 4), "bf16") for name in (names[::-1] if reverse else names)}
    a, b, c = (values[name] for name in names)
    hidden = getattr(g, activation)(g.matmul(a, b))
    g.output("out", g.add(g.matmul(hidden, c), hidden))
    return g


def test_a_fused_graph_is_one_problem():
    g = fused()
    problem = g.problem()
    assert [step.kind for step in problem.epilogue] == ["mul", "add", "scale", "add", "leaky_relu"]
    assert g.input_names == ("x", "w", "b", "b", "skip")
    assert problem.inputs[2].shape == (1, 6, 1, 1)
    assert g.input_tensors["b"].shape == (6,)
    assert problem.constants == (1,)
    assert g.output_names == ("y",)
    assert g.output_tensors["y"].strides == problem.out.strides == (384, 1, 48, 6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_matmul_has_a_bias_for_each_column_and_any_activation(activation):
    g = Graph()
    c = g.matmul(g.input("a", (3, 4, 5), "fp32"), g.input("b", (5, 4), "fp32", layout="column_major"))
    options = {"max": 2} if activation == "clamp" else {}
    g.output("c", getattr(g, activation)(g.bias(c, g.input("bias", (4,), "fp32")), **options))
    problem = g.problem()
    assert problem.b.strides[1:] == (1, 5)
    assert problem.inputs[2].shape == (1, 1, 4)
    assert problem.epilogue[1].kind == activation
    assert g.key == problem.key == Graph.from_problem(problem).key
    assert Graph.from_json(g.to_json()).problem() == problem


@pytest.mark.parametrize("bounds", [(None, None), (2, 1), (0, float("nan")), ("0", 1)])
def test_a_clamp_needs_bounds_in_order(bounds):
    g = Graph()
    c = g.matmul(g.input("a", (4, 5), "fp32"), g.input("b", (5, 4), "fp32"))
    with pytest.raises(InputError, match=r"finite bound|min must be a number"):
        g.clamp(c, *bounds)


def test_gradients_and_transposed_convolutions_infer_their_shapes():
    g = Graph()
    x, w = g.input("x", (2, 4, 9), "half", "nwc"), g.input("w", (6, 2, 3), "half", "nwc")
    y = g.conv(x, w, stride=2, padding=[(0, 1)], groups=2)
    assert y.shape == (2, 6, 4)
    assert g.conv_dgrad(y, w, x.shape, stride=2, padding=[(0, 1)], groups=2).tensor == x.tensor
    assert g.conv_wgrad(x, y, w.shape, stride=2, padding=[(0, 1)], groups=2).tensor == w.tensor
    assert g.conv_transpose(y, w, stride=2, output_padding=1, groups=2).shape == (2, 4, 10)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("Half", "float16"),
        ("torch.bfloat16", "bfloat16"),
        (np.float16, "float16"),
        (np.dtype("float32"), "float32"),
        (ml_dtypes.bfloat16, "bfloat16"),
    ],
)
def test_spellings_of_dtypes(dtype, name):
    assert Graph().input("x", np.array([2, 3]), dtype).dtype == name


def test_pytorch_dtypes_and_sizes():
    torch = pytest.importorskip("torch")
    value = Graph().input("x", torch.Size([2, 3]), torch.bfloat16)
    assert (value.shape, value.dtype) == ((2, 3), "bfloat16")


def test_the_key_ignores_names_operand_order_and_strides_of_size_one_axes():
    assert fused().key == fused("other_", swap=True, w_strides=(4, 1, 1, 1)).key
    assert mlp().key == mlp("xyz", reverse=True).key


def test_the_key_follows_what_is_computed():
    graphs = [fused(), fused(slope=0.1), fused(constant=False), fused(w_strides=(8, 1, 1, 1))]
    graphs += [mlp(), mlp(activation="tanh"), Graph.from_problem(fused().problem())]
    assert len({g.key for g in graphs}) == len(graphs)


@pytest.mark.parametrize("build", [fused, mlp])
def test_json_round_trip(build):
    g = build()
    again = Graph.from_json(g.to_json())
    assert (again.key, again.to_json()) == (g.key, g.to_json())
    assert (again.input_tensors, again.output_tensors) == (g.input_tensors, g.output_tensors)


def test_version_one_of_the_format_reads():
    g = Graph.from_json("""{"format": "cudnn-tuner-graph", "version": 1,
        "inputs": [{"name": "a", "shape": [2, 3], "dtype": "float16"},
                   {"name": "b", "shape": [3, 4], "dtype": "float16", "strides": [1, 3], "constant": true},
                   {"name": "bias", "shape": [4], "dtype": "float16"}],
        "nodes": [{"op": "matmul", "operands": ["a", "b"]},
                  {"op": "add", "operands": [0, "bias"], "axis": 1},
                  {"op": "pointwise", "operands": [1], "function": "relu"}],
        "outputs": [{"name": "c", "source": 2}]}""")
    [item] = read_workloads(["matmul m=2 n=4 k=3 trans_b=1 bias=1 activation=relu"], Defaults())
    assert (g.problem().tensors, g.problem().epilogue) == (item.problem.tensors, item.problem.epilogue)
    assert g.problem().constants == (1,)


def test_from_problem_gives_the_problem_back():
    items = read_workloads(["unet3d", "vit-b16"], Defaults(layout="nchw", direction="all"))
    for problem in [fused().problem(), *(item.problem for item in items)]:
        assert Graph.from_json(Graph.from_problem(problem).to_json()).problem() == problem


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3, "nodes": [{"op": "fft"}]}, "cudnn-tuner-graph version 3.*upgrade"),
        ({"format": "onnx"}, "not a graph"),
        ({"nodes": [{"op": "fft", "operands": ["x"]}]}, "fft"),
        ({"nodes": [{"op": "matmul", "operands": ["x", 0]}]}, "node 0: 0 is neither"),
        ({"nodes": [{"op": "matmul", "operands": ["x", "w"]}]}, "node 0: .* columns"),
        ({"extra": 1}, "unknown field `extra`"),
    ],
)
def test_bad_json_is_refused_with_the_cause(change, message):
    with pytest.raises(InputError, match=message):
        Graph.from_json(json.dumps(json.loads(fused().to_json()) | change))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data())
def test_a_changed_json_value_gives_a_graph_or_an_input_error(data):
    document = parent = json.loads(fused().to_json())
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not isinstance(parent[key], dict | list):
            break
        parent = parent[key]
    parent[key] = data.draw(st.sampled_from([None, -1, 0, 1, 3, 2**70, 0.5, "", "x", "mul", [], {}]))
    with suppress(InputError):
        g = Graph.from_json(json.dumps(document))
        assert Graph.from_problem(g.problem()).problem() == g.problem()


def two_outputs(g, a):
    g.output("y", g.matmul(a, a))
    g.output("z", g.matmul(a, a))


def unused_input(g, a):
    g.input("bias", (4,), "half")
    g.output("y", g.matmul(a, a))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, a: g.matmul(a, a), "no output"),
        (two_outputs, "2 outputs"),
        (unused_input, "does not depend on the input 'bias'"),
        (lambda g, a: g.output("y", g.relu(a)), "pointwise function of the input 'a'"),
        (lambda g, a: g.output("y", g.matmul(g.relu(a), a)), "computes an operand"),
        (lambda g, a: g.output("y", g.add(g.matmul(a, a), g.relu(a))), "computes an operand"),
    ],
)
def test_graphs_that_are_not_one_problem(build, message):
    g = Graph()
    build(g, g.input("a", (4, 4), "half"))
    with pytest.raises(InputError, match=message):
        g.problem()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, a: g.input("a", (4,), "half"), "'a' is already taken"),
        (lambda g, a: g.input("x", (4, 0), "half"), "input 'x': .* shape must be at least 1"),
        (lambda g, a: g.input("x", 4, "half"), "shape must be a sequence"),
        (lambda g, a: g.input("x", (4,), float), "dtype 'float64' is not supported"),
        (lambda g, a: g.input("x", (4, 4), "half", "nhwc"), "needs at least 3 axes"),
        (lambda g, a: g.input("x", (4, 4, 4, 4), "half", "nhcw"), "layout 'nhcw' is not known"),
        (lambda g, a: g.input("x", (4, 4), "half", "nchw", (4, 1)), "not both"),
        (lambda g, a: g.input("x", (4, 4), "half", strides=(1,)), "one entry for each size"),
        (lambda g, a: g.matmul(a, np.zeros((4, 4))), "b must come from this graph"),
        (lambda g, a: g.relu(Graph().input("a", (4, 4), "half")), "x belongs to another graph"),
        (lambda g, a: g.bias(g.matmul(a, a), g.input("b", (5,), "half")), "bias has shape"),
        (lambda g, a: g.bias(a, g.input("b", (4,), "half"), axis=2), "axis 2 is not one"),
        (lambda g, a: g.bias(g.input("x", (4, 4, 4), "half"), g.input("b", (4,), "half")), "needs an axis"),
        (lambda g, a: g.add(g.input("b", (3,), "half"), a), "a has shape .* does not broadcast"),
        (lambda g, a: g.scale(a, "2"), "factor must be a number"),
        (lambda g, a: g.scale(a, float("nan")), "must be finite"),
        (lambda g, a: g.gelu(a, "fast"), "approximate 'fast'"),
        (lambda g, a: g.output("y", a), "not the input 'a'"),
        (lambda g, a: g.output("y", g.relu(a), strides=(1, 1)), "output 'y': .* overlap"),
    ],
)
def test_errors_name_the_argument(call, message):
    g = Graph()
    with pytest.raises(InputError, match=message):
        call(g, g.input("a", (4, 4), "half"))
