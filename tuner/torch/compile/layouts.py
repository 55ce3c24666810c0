"""Letting a layer's layout run on through the steps that follow it, until one needs the model's own strides.

Inductor lays out concatenations and what is saved for the backward pass by the strides that it traced, and
makes 2-D runs channels-last only round convolutions of its own. So the graph itself must have the layout.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from tuner.graphs.tensor import channels_last, packed_strides
from tuner.torch.activations import ACTIVATIONS
from tuner.torch.compile.nodes import emit, hints, inverse, name_of, value_of, written

ANY_LAYOUT = "cudnn_tuner_any_layout"  # in the `meta` of a node that we added, if it reads any strides

_MEMORY_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CHANNELS_FIRST = {"group_norm", "instance_norm"}  # whatever their input's layout
_POOLS = {
    f"{a}{kind}_pool{axes}d" for a in ("", "adaptive_") for kind in ("max", "avg") for axes in (1, 2, 3)
}
_STEPS = (
    "add sub mul div truediv iadd isub imul itruediv neg pow exp sqrt rsqrt abs square clamp clip maximum "
    "minimum relu6 hardtanh hardswish hardsigmoid elu selu celu mish prelu softplus glu dropout dropout1d "
    "dropout2d dropout3d batch_norm layer_norm softmax mean sum interpolate pad cat concat to float half "
    "bfloat16 permute transpose getitem"
)
# Neither their values, nor whether their result shares its input's memory, depend on strides.
_INDIFFERENT = {*_STEPS.split(), *ACTIVATIONS, *_POOLS, *_CHANNELS_FIRST}


def reading_any_layout(graph: Graph, *call: Any, **keywords: Any) -> Node:
    """`emit`, for a node whose inputs may have any strides."""
    node = emit(graph, *call, **keywords)
    node.meta[ANY_LAYOUT] = True
    return node


def in_order(graph: Graph, node: Node, order: Sequence[int]) -> Node:
    """Packed, with its axes in this order in memory. If it already is when traced, nothing is copied."""
    add = partial(reading_any_layout, graph)
    if list(order) == sorted(order):
        return add("contiguous", node)
    if tuple(order) == channels_last(len(order)) and len(order) in _MEMORY_FORMATS:
        return add("contiguous", node, memory_format=_MEMORY_FORMATS[len(order)])
    return add("permute", add("contiguous", add("permute", node, tuple(order))), inverse(order))


def order_of(tensor: torch.Tensor) -> list[int]:
    shape, strides = hints(tensor.shape), hints(tensor.stride())
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))


def has_order(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    shape = hints(tensor.shape)
    triples = zip(shape, packed_strides(shape, order), hints(tensor.stride()), strict=True)
    return all(size == 1 or wanted == own for size, wanted, own in triples)


def converted(graph: Graph, node: Node, order: Sequence[int], is_input: bool = False) -> Node:
    """An operand in a layer's layout. The gradient of a contiguous input still comes out contiguous."""
    value = value_of(node)
    if has_order(value, order):
        return node
    is_input = is_input or node.op == "placeholder"
    if is_input and value.requires_grad and torch.is_grad_enabled() and value.is_contiguous():
        node = emit(graph, "view_as", emit(graph, "flatten", node), node)
    return in_order(graph, node, order)


def carry(graph: Graph, conv: Node) -> None:
    """Have a convolution that stays Inductor's run channels-last too, so that it does not end a run."""
    with graph.inserting_before(conv):
        for operand in dict.fromkeys(conv.all_input_nodes):
            if (value := value_of(operand)) is not None and value.dim() in _MEMORY_FORMATS:
                conv.replace_input_with(operand, converted(graph, operand, channels_last(value.dim())))
    conv.meta[ANY_LAYOUT] = True


def spread(graph: Graph, starts: Collection[Node]) -> None:
    """`starts` may give other strides than their fake tensors'. Whoever could tell gets a copy with those."""
    changed = set().union(*map(written, graph.nodes))
    sharing: Mapping[torch.UntypedStorage, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if (value := value_of(node)) is not None:
            sharing[value.untyped_storage()].append(node)
    loose: set[Node] = set()
    for first in [nodes[0] for nodes in sharing.values()]:
        value, inherits = value_of(first), not loose.isdisjoint(first.all_input_nodes)
        if value.dim() < 2 or not (first in starts or (inherits and not first.meta.get(ANY_LAYOUT))):
            continue
        group, users = sharing[value.untyped_storage()], list(first.users)
        # Views and in-place steps must all be of one tensor: the one that stays loose, or else the copy.
        if all(_is_indifferent(user) for member in group for user in member.users):
            strict = []
            loose.update(group)
        elif value.untyped_storage() in changed:
            strict = users
        else:
            strict = [user for user in users if user in group or not _is_indifferent(user)]
        with graph.inserting_before(first.next):
            own = first
            if name_of(first) in _CHANNELS_FIRST and len(strict) < len(users):
                own = in_order(graph, first, channels_last(value.dim()))
            restored = in_order(graph, first, order_of(value)) if strict else own
        for user in users:
            user.replace_input_with(first, restored if user in strict else own)
        loose.add(own)


def feeding_layers(graph: Graph) -> set[Node]:
    """The nodes whose results reach layers of ours, and nothing else that could tell their layout."""
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [user for user in node.users if name_of(user) != "size"]
        if readers and all(
            user.meta.get(ANY_LAYOUT) or (user in feeding and _is_indifferent(user)) for user in readers
        ):
            feeding.add(node)
    return feeding


def _is_indifferent(node: Node) -> bool:
    name = name_of(node).removesuffix("_")
    if node.meta.get(ANY_LAYOUT) or name == "size":
        return True
    return (
        name in _INDIFFERENT
        and value_of(node) is not None
        and not {"out", "memory_format"} & set(node.kwargs)
    )
