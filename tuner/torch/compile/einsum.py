"""Spelling an `einsum` that is one product as a matmul, which is how PyTorch runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from tuner.torch.compile.layouts import converted, order_of
from tuner.torch.compile.nodes import (
    hints,
    name_of,
    permuted,
    same_shape,
    standing_for,
    supersede,
    value_of,
)


def open_einsum(node: Node) -> None:
    """Any other node is left as it is."""
    if name_of(node) != "einsum" or node.kwargs or not isinstance(node.args[0], str):
        return
    given: Any = node.args[1] if isinstance(node.args[1], list | tuple) else node.args[1:]
    y, values = value_of(node), list(map(value_of, given))
    if len(values) != 2 or any(each is None for each in (y, *values)) or not y.dtype.is_floating_point:
        return
    *terms, result = _labels(node.args[0], [each.dim() for each in values])
    if not result or not _is_one_product(terms, result, values):
        return
    # The operand that gives the result its innermost axis goes on the right, which saves a copy.
    strides = dict(zip(result, hints(y.stride()), strict=True))
    in_memory = sorted(result, key=lambda label: -strides[label])
    if in_memory[-1] not in terms[1]:
        given, terms = given[::-1], terms[::-1]
    (a, b), (left, right) = given, terms
    batch = [label for label in in_memory if label in left and label in right]
    rows = [label for label in in_memory if label not in right]
    columns = [label for label in in_memory if label not in left]
    summed = [label for label in left if label not in result]
    kept = [[label] for label in (batch or rows)]  # without a batch, a matmul takes any number of row axes
    with standing_for(node) as add:
        sizes = [_size(add, b, right.index(each)) for each in columns]
        x = _grouped(add, a, left, [*kept, rows, summed] if batch else [*kept, summed])
        w = _grouped(add, b, right, [*(kept if batch else ()), summed, columns])
        product = add(torch.matmul, x, w)
        if len(columns) != 1:
            product = add("unflatten", product, -1, sizes) if columns else add("squeeze", product, -1)
        if batch and len(rows) != 1:
            sizes = [_size(add, a, left.index(each)) for each in rows]
            at = len(batch)
            product = add("unflatten", product, at, sizes) if rows else add("squeeze", product, at)
        order = [*batch, *rows, *columns]
        product = permuted(add, product, [order.index(label) for label in result])
        product = converted(node.graph, product, order_of(y))
    supersede(node, product)


def _labels(equation: str, ranks: Sequence[int]) -> list[list[str]]:
    """One for each axis of each operand, and then of the result. An ellipsis becomes numbers."""
    operands, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = operands.split(",")
    if not arrow:
        once = sorted(label for label in operands if label.isalpha() and operands.count(label) == 1)
        result = "." * ("." in operands) + "".join(once)
    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    return [
        [each for label in term for each in (map(str, range(-count, 0)) if label == "." else [label])]
        for term, count in zip([*terms, result], [*hidden, max(hidden)], strict=True)
    ]


def _is_one_product(terms: Sequence[Sequence[str]], result: Sequence[str], values: Sequence[Any]) -> bool:
    left, right = (dict(zip(term, each.shape, strict=True)) for term, each in zip(terms, values, strict=True))
    shared = sorted(left.keys() & right.keys())
    return (
        [len(left), len(right)] == list(map(len, terms))
        and (left.keys() ^ right.keys()) <= set(result)
        and not set(shared) <= set(result)
        and same_shape([left[label] for label in shared], [right[label] for label in shared])
        and all(0 not in hints(each.shape) for each in values)
    )


def _grouped(
    add: Callable[..., Node], node: Node, labels: Sequence[str], groups: Sequence[Sequence[str]]
) -> Node:
    """With one axis for each group of labels."""
    node = permuted(add, node, [labels.index(label) for group in groups for label in group])
    for axis, group in enumerate(groups):
        if len(group) != 1:
            node = (
                add("flatten", node, axis, axis + len(group) - 1) if group else add("unsqueeze", node, axis)
            )
    return node


def _size(add: Callable[..., Node], node: Node, axis: int) -> int | Node:
    size = value_of(node).shape[axis]
    return size if isinstance(size, int) else add("size", node, axis)
