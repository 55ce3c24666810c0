"""Cutting a graph into groups: one operation, and the pointwise ones that can be fused after it."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.nodes import Document, Node, Source
from tuner.graphs.tensor import Tensor

_TAKES_EPILOGUE = nodes.Product | nodes.GroupNorm | nodes.AvgPool | nodes.Pointwise


def count_uses(graph: Document) -> Counter[Source]:
    """How often each value is read on the way to an output, or is one. A dead value has 0."""
    uses = Counter(output.source for output in graph.outputs)
    for position in reversed(range(len(graph.nodes))):
        if uses[position]:
            uses.update(graph.nodes[position].operands)
    return uses


def cut(graph: Document, tensors: Mapping[Source, Tensor]) -> dict[int, list[Node]]:
    """The groups by the position of their last node, in an order that they can run in.

    Each node after a group's first has the one before as its first operand, and is that one's only reader.
    """
    uses = count_uses(graph)
    groups: dict[int, list[Node]] = {}

    def is_open(source: Source) -> bool:
        return (
            isinstance(source, int) and uses[source] == 1 and isinstance(groups[source][0], _TAKES_EPILOGUE)
        )

    for position, node in enumerate(graph.nodes):
        if not uses[position]:
            continue
        if isinstance(node, nodes.Add | nodes.Mul) and node.axis is None:
            first, second = node.operands
            a, b = tensors[first], tensors[second]
            # Of two candidates the later one takes the step, so that groups keep the order of building.
            later = not is_open(first) or (isinstance(second, int) and second > int(first))
            if is_open(second) and later and (a.shape, a.dtype) == (b.shape, b.dtype):
                node = replace(node, operands=(second, first))
        joins = isinstance(node, nodes.Pointwise) and is_open(node.operands[0])
        # A group moves to its last node's place, where every operand of its steps has been computed.
        groups[position] = [*(groups.pop(int(node.operands[0])) if joins else ()), node]
    return groups
