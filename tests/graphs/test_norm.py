"""Norms as problems: their meaning, their formulations, and the ways to state one."""

import numpy as np
import pytest
from msgspec.structs import replace

import tuner
from tests.norms import assert_outputs, random_arrays, run_formulation
from tests.oracle import evaluate_norm
from tests.problems import problem
from tuner.graphs.formulations import formulations
from tuner.graphs.norm import norm_problem
from tuner.graphs.problem import Step
from tuner.graphs.readers import read_workloads
from tuner.graphs.tensor import Tensor, packed
from tuner.graphs.workload import Defaults

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.mark.parametrize(
    ("words", "activation"),
    [
        ("batch_norm n=3 c=4 h=5 w=2", "relu"),
        ("batch_norm n=7 c=3", "tanh"),
        ("group_norm n=2 c=6 w=5 groups=2 statistics=1", "silu"),
        ("instance_norm n=2 c=3 d=2 h=3 w=2 statistics=1", "leaky_relu"),
    ],
)
def test_the_oracle_is_pytorch_with_its_autograd_and_running_statistics(words, activation):
    forward = problem(f"{words} residual=1 activation={activation}")
    arrays = random_arrays(forward)
    leaves = x, weight, bias, residual = [
        torch.tensor(a, dtype=torch.float64).requires_grad_() for a in arrays.values()
    ]
    ours = evaluate_norm(forward, arrays.values())
    if forward.over_batch:
        running = torch.zeros(2, x.shape[1], dtype=torch.float64)
        normalised = F.batch_norm(x, *running, weight, bias, training=True, momentum=1.0)
        np.testing.assert_allclose(np.concatenate([ours["mean"], ours["variance"]]), running)
    else:
        normalised = F.group_norm(x, forward.groups, weight, bias)
    y = getattr(F, activation)(normalised + residual)
    np.testing.assert_allclose(ours["y"], y.detach(), atol=1e-12)

    backward, dy = forward.backward(), np.random.default_rng(1).normal(size=y.shape)
    given = arrays | ours | {"dy": dy}
    gradients = evaluate_norm(backward, [given[name] for name in backward.named_inputs])
    for found, expected in zip(
        gradients.values(), torch.autograd.grad(y, leaves, torch.tensor(dy)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-7)


GAPS = Tensor((2, 4, 3), (40, 8, 2), "float16")
STRIDED = norm_problem(
    GAPS,
    2,
    Tensor((4,), (3,), "float32"),
    None,
    0.1,
    Step("relu"),
    packed((2, 4, 3), "float32", (0, 2, 1)),
    out=GAPS,
)


@pytest.mark.parametrize(
    ("norm", "names"),
    [
        (STRIDED, ["as_given", "packed"]),
        (STRIDED.backward(GAPS), ["as_given", "packed"]),
        (problem("batch_norm n=2 c=4 w=5 activation=relu residual=1"), ["as_given", "cudnn"]),
        (problem("instance_norm n=2 c=4 w=5 direction=bprop"), ["as_given", "cudnn"]),
        (problem("batch_norm n=2 c=4 w=5 activation=silu"), ["as_given"]),
    ],
)
def test_every_formulation_computes_the_problem(norm, names):
    assert [each.name for each in formulations(norm)] == names
    arrays = random_arrays(norm)
    for formulation in formulations(norm):
        assert_outputs(norm, arrays, run_formulation(norm, formulation, arrays))
    assert all(stage.problem.is_packed for stage in formulation.stages if stage.problem)


def test_equal_problems_have_one_key():
    odd = norm_problem(Tensor((1, 8, 1, 4), (5, 1, 77, 8), "float16"), 2, eps=1)
    assert odd.key == problem("group_norm c=8 h=1 w=4 groups=2 weight=0 bias=0 eps=1.0").key
    assert odd.backward() == replace(odd, eps=0.5, residual=odd.x, statistics=2).backward()


def graph_of(steps=lambda g, y: g.silu(y), groups=4, weight_shape=(8,)):
    g = tuner.Graph()
    x = g.input("x", (2, 8, 5, 5), "float16", layout="nhwc")
    weight, bias = g.input("weight", weight_shape, "float16"), g.input("bias", (8,), "float16")
    g.output("y", steps(g, g.group_norm(x, groups, weight, bias)))
    return g


def test_a_graph_and_a_line_state_the_same_problem():
    graph = graph_of(lambda g, y: g.silu(g.add(y, g.input("skip", y.shape, "float16", layout="nhwc"))))
    assert graph.problem() == problem("group_norm n=2 c=8 h=5 w=5 groups=4 residual=1 activation=silu")
    assert graph.input_names == ("x", "weight", "bias", "skip")
    assert tuner.Graph.from_json(graph.to_json()).key == graph.key == graph.problem().key
    assert tuner.Graph.from_problem(graph.problem()).key == graph.key
    assert tuner.knob_space(graph, "h100").heuristics


def test_all_directions_are_a_training_step():
    forward, backward = read_workloads(["instance_norm c=4 w=9 count=2"], Defaults(direction="all"))
    assert (forward.problem.names[1], backward.count) == (("y", "mean", "rstd"), 2)
    assert backward.problem == forward.problem.backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: graph_of(groups=3), "groups=3 must divide the 8 channels"),
        (lambda: graph_of(groups=2.5), "groups"),
        (lambda: graph_of(weight_shape=(4,)), r"weight has shape \(4,\), but needs \(8,\)"),
        (
            lambda: graph_of(lambda g, y: g.scale(y, 2)).problem(),
            "not this scale; run the graph as a tuner.Model",
        ),
        (lambda: tuner.Graph.from_problem(problem("batch_norm c=4")), "save a workload"),
        (lambda: norm_problem(packed((4,), "float16"), 1), "2 to 5 axes"),
        (lambda: norm_problem(Tensor((2, 4), (0, 1), "float16"), 1), "overlap"),
        (lambda: problem("group_norm c=4"), "give groups"),
        (lambda: problem("batch_norm c=4 groups=2"), "groups does not apply to batch_norm"),
        (lambda: problem("batch_norm c=4 eps=-1"), "eps must be a finite number"),
        (lambda: problem("batch_norm c=4 eps=small"), "write a number"),
        (lambda: problem("batch_norm c=4 wieght=0"), "unknown key 'wieght'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tuner.InputError, match=message):
        mistake()
