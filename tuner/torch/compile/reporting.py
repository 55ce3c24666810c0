"""Telling `summary` what became of a graph's layers, and which were not matched."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.utils.weak import TensorWeakRef

from tuner import torch_compat as compat
from tuner.errors import InputError
from tuner.torch.compile.attention import is_attention
from tuner.torch.compile.matching import Pattern, bare_pattern
from tuner.torch.compile.nodes import (
    hints,
    is_inference_norm,
    is_measuring_norm,
    name_of,
    norm_arguments,
    value_of,
)
from tuner.torch.compile.norms import bare_norm
from tuner.torch.compile.products import is_product
from tuner.torch.compile.scaled import bare_scaled, is_scaled
from tuner.torch.compile.upsampling import foldable_factors, upsampled_convolution
from tuner.torch.summaries import GraphTime, Row, note_compiled


class Reporter:
    """`real` has the program's own value for each input of the graph."""

    def __init__(self, graph: Graph, real: Mapping[Node, Any]) -> None:
        self._graph = graph
        self._parameters = {node: value for node, value in real.items() if isinstance(value, nn.Parameter)}
        # For each node that is computed from parameters alone, those parameters.
        self._sources: dict[Node, list[nn.Parameter]] = {}
        for node in graph.nodes:
            if node in self._parameters:
                self._sources[node] = [self._parameters[node]]
            elif node.all_input_nodes and all(each in self._sources for each in node.all_input_nodes):
                found = {id(w): w for each in node.all_input_nodes for w in self._sources[each]}
                self._sources[node] = list(found.values())

    def note(
        self, node: Node, weights: Sequence[Any], rows: Sequence[Row], time: GraphTime | None = None
    ) -> None:
        """Under the layers that own the weights, or else under the name of the module that made the call."""
        self.noter(node, weights)(rows, time)

    def noter(self, node: Node, weights: Sequence[Any]) -> Callable[..., None]:
        """`note`, for rows that come later. It keeps no weight alive."""
        owned, layer = [w for each in weights for w in self._sources.get(each, ())], ""
        if not owned:
            owned, layer = list(self._parameters.values())[:1], compat.module_path(node) or "(top level)"
        return partial(_note, [TensorWeakRef(w) for w in owned], layer)

    def note_unmatched(self, patterns: Sequence[Pattern]) -> None:
        matched = {node for pattern in patterns for node in pattern.nodes}
        for node in self._graph.nodes:
            if node not in matched and (reason := _why_unmatched(node)):
                self._note_left(node, f"not matched: {reason}")
            for upsampling, reason in _unfolded_upsampling(node):
                self._note_left(upsampling, f"not folded: {reason}")

    def note_all_left(self, reason: str) -> None:
        for node in filter(is_product, self._graph.nodes):
            self._note_left(node, f"not matched: {reason}")

    def _note_left(self, node: Node, reason: str) -> None:
        operands = [each for each in node.all_input_nodes if value_of(each) is not None]
        shapes = ("x".join(map(str, hints(value_of(each).shape))) for each in operands[:2])
        name = name_of(node) or getattr(node.target, "__name__", "")
        self.note(node, operands, [Row("", "PyTorch", reason, problem=f"{name} of {' and '.join(shapes)}")])


def _note(owners: Sequence[Any], layer: str, rows: Sequence[Row], time: GraphTime | None = None) -> None:
    for owner in owners:
        if (w := owner()) is not None:
            note_compiled(w, [replace(row, layer=layer) for row in rows], time)


def _why_unmatched(node: Node) -> str:
    """Empty for a node that nobody would expect to match."""
    try:
        if is_product(node):
            bare_pattern(node)
        elif is_measuring_norm(node):
            bare_norm(node)
        elif is_scaled(node):
            bare_scaled(node)
    except InputError as error:
        return str(error)
    if is_attention(node):
        return "only batch-first self-attention with no mask, dropout or returned weights is opened up"
    if is_inference_norm(node):
        return _why_unfolded(node)
    if any(map(is_product, _inner_nodes(node))):
        return "it holds its layers in a graph of their own, as a checkpoint or a condition does"
    return ""


def _why_unfolded(norm: Node) -> str:
    source = norm_arguments(norm)["input"]
    if not is_product(source) or len(source.users) > 1:
        return "a batch norm is folded only into a layer right before it, whose result has no other use"
    if getattr(value_of(norm), "requires_grad", False):
        return "a batch norm is not folded where gradients are needed"
    return "the layer before it is unmatched, is grouped and transposed, or has computed weights"


def _unfolded_upsampling(node: Node) -> Iterator[tuple[Node, str]]:
    if product := upsampled_convolution(node):
        try:
            foldable_factors(node, product)
        except InputError as error:
            yield product.x, str(error)


def _inner_nodes(node: Node) -> Iterator[Node]:
    for each in node.all_input_nodes:
        inner = each.op == "get_attr" and getattr(node.graph.owning_module, str(each.target), None)
        if isinstance(inner, GraphModule):
            yield from inner.graph.nodes
