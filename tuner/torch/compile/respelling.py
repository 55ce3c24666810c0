"""Rewriting a graph so that its products, and the steps after them, are in the forms that are matched."""

from math import isclose, pi, sqrt
from typing import Any

from torch.fx import Graph, Node
from torch.nn import functional

from tuner.torch.compile.attention import open_attention
from tuner.torch.compile.einsum import open_einsum
from tuner.torch.compile.nodes import name_of, same_shape, standing_for, stays_same, supersede, value_of
from tuner.torch.compile.products import is_by_columns, is_matmul, matmul_operands, turns
from tuner.torch.compile.projections import merge_projections
from tuner.torch.compile.upsampling import fold_upsampling

# As GPT-2 writes it out. "x" is the input.
_CUBIC = ("add", "x", ("mul", 0.044715, ("pow", "x", 3)))
_TANH_GELU = ("mul", ("mul", 0.5, "x"), ("add", 1, ("tanh", ("mul", sqrt(2 / pi), _CUBIC))))


def respell(graph: Graph, frozen: bool = False) -> None:
    """`frozen` says that Inductor computes once whatever depends on weights alone."""
    for node in list(graph.nodes):
        open_attention(graph, node)
    for change in (open_einsum, _keep_batch_axes, _name_gelu, fold_upsampling, _show_columns):
        for node in list(graph.nodes):
            change(node)
    merge_projections(graph, frozen)


def _keep_batch_axes(node: Node) -> None:
    """`addmm` between a view as a matrix and a view back is a linear layer, whose next steps then match."""
    if name_of(node) != "view" or name_of(product := _source(node)) != "addmm" or len(product.users) > 1:
        return
    matrix, w, bias = matmul_operands(product)
    if product.kwargs or len(product.args) != 3 or name_of(matrix) != "view":
        return
    x, y, vector = map(value_of, (_source(matrix), node, bias))
    if any(each is None for each in (x, y, vector, value_of(w))) or x.dtype != value_of(matrix).dtype:
        return
    depth, width = value_of(w).shape
    fits = same_shape([*x.shape, *vector.shape, *y.shape[-1:]], [*y.shape[:-1], depth, width, width])
    if fits and y.dtype == value_of(product).dtype and stays_same([product], product, node):
        with standing_for(product) as add:
            linear = add(functional.linear, _source(matrix), add("t", w), bias)
        supersede(node, linear)
        linear.graph.erase_node(product)


def _source(node: Node) -> Any:
    return node.args[0]


def _name_gelu(node: Node) -> None:
    inputs: list[Node] = []
    steps: list[Node] = []
    if not _spells(node, _TANH_GELU, inputs, steps) or len(set(inputs)) > 1:
        return
    x, ordered = inputs[0], sorted(steps)
    if any(value_of(each) is None or value_of(each).dtype != value_of(node).dtype for each in (x, *steps)):
        return
    if all(len(each.users) == 1 for each in ordered[:-1]) and stays_same([x], ordered[0], node):
        with standing_for(node) as add:
            gelu = add(functional.gelu, x, approximate="tanh")
        supersede(node, gelu)
        for each in reversed(ordered[:-1]):
            gelu.graph.erase_node(each)


def _spells(argument: Any, formula: Any, inputs: list[Node], steps: list[Node]) -> bool:
    """Whether it computes the formula, in that order of operands. The lists get the nodes that were met."""
    if not isinstance(formula, str | tuple):
        return isinstance(argument, int | float) and isclose(argument, formula)
    if not isinstance(argument, Node):
        return False
    (inputs if formula == "x" else steps).append(argument)
    if formula == "x":
        return True
    name, operands = formula[0], formula[1:]
    if name_of(argument) != name or argument.kwargs or len(argument.args) != len(operands):
        return False
    return all(_spells(*pair, inputs, steps) for pair in zip(argument.args, operands, strict=True))


def _show_columns(node: Node) -> None:
    """A right operand that is stored by columns becomes a transposition, through which a plan reads it."""
    if not is_matmul(node) or value_of(node) is None:
        return
    left, right, added = matmul_operands(node)
    if right in (left, added) or value_of(right) is None:
        return
    if is_by_columns(value_of(right)) and not turns(right):
        with standing_for(node) as add:
            node.replace_input_with(right, add("transpose", add("transpose", right, -2, -1), -2, -1))
