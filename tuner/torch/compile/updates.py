"""Gathering the updates of norms' buffers, each of which Inductor would give a kernel of its own."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import Any, TypeVar

import torch
from torch.fx import Graph, Node

from tuner import torch_compat as compat
from tuner.torch.compile.nodes import storages, value_of

NEW_AVERAGE = "cudnn_tuner_new_average"  # in the `meta` of a `copy_` from a tensor that nothing else has

# Triton takes five times as long over a kernel of twice as many, and several kernels compile side by side.
_MOST_IN_A_KERNEL = 28

_Item = TypeVar("_Item")


def foreach_parts(items: Sequence[_Item]) -> list[Sequence[_Item]]:
    """Of even sizes, for one `_foreach` operator each."""
    count = ceil(len(items) / _MOST_IN_A_KERNEL)
    return [items[first::count] for first in range(count)]


def gather_updates(graph: Graph) -> None:
    """Those that nothing reads afterwards move to the end, where a `_foreach` operator makes them at once."""
    groups: defaultdict[tuple[Any, ...], list[Node]] = defaultdict(list)
    read_later: set[torch.UntypedStorage] = set()
    for node in reversed(graph.nodes):
        if _is_update(node) and not storages(node.args[:1]) & read_later:
            buffer = value_of(node.all_input_nodes[0])
            groups[node.target, buffer.device, buffer.dtype].append(node)
        read_later |= storages(node.all_input_nodes)
    with graph.inserting_before(graph.output_node()):
        parts = [(method, part) for (method, *_), group in groups.items() for part in foreach_parts(group)]
        for method, nodes in parts:
            if len(nodes) > 1:
                buffers, values = map(list, zip(*(node.args for node in reversed(nodes)), strict=True))
                if method == "copy_":
                    graph.call_function(compat.foreach_copy_, (buffers, values))
                else:
                    graph.call_function(compat.foreach_add_, (buffers, 1))
                for node in nodes:
                    graph.erase_node(node)


def _is_update(node: Node) -> bool:
    if node.op != "call_method" or node.users or node.kwargs or len(node.args) != 2:
        return False
    source, step = node.all_input_nodes[0], node.args[1]
    if source.op != "placeholder" or (buffer := value_of(source)) is None:
        return False
    counts = node.target == "add_" and type(step) is int and step == 1 and buffer.dtype is torch.int64
    return NEW_AVERAGE in node.meta or (counts and not buffer.dim())
