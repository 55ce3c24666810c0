"""Cutting what is pointwise, indexed or reduced into groups, each of which is one kernel."""

from dataclasses import dataclass, field

from tuner.graphs import nodes
from tuner.graphs.model.flow import Apply, AttentionWeights, Flow
from tuner.graphs.nodes import Operation
from tuner.graphs.tensor import Shape

_ALONG_ROWS = nodes.Reduce | nodes.CumSum | nodes.Softmax | nodes.LayerNorm | AttentionWeights
# These read their operands at other indices than their own, so from memory.
_GATHERS = nodes.Indexing | nodes.Pad | nodes.Resize | nodes.Slice | nodes.Concat

# A kernel's compile time grows with its operations, and its registers with its pointers.
_MOST_MEMBERS = 128
_MOST_POINTERS = 24
_MOST_GATHERED_PARTS = 4


@dataclass(eq=False)
class Group:
    """It runs in the place of its last member."""

    last: int
    shape: Shape
    axes: Shape = ()
    members: list[int] = field(default_factory=list)  # the last one first
    stored: list[int] = field(default_factory=list)
    reads: set[int] = field(default_factory=set)


def is_fused(node: Operation) -> bool:
    """Whether it is always a member of a group."""
    if isinstance(node, nodes.Slice):
        return min(node.steps, default=0) < 0  # no stride may be negative
    return isinstance(node, Apply | _ALONG_ROWS | _GATHERS) and not isinstance(node, nodes.Concat)


def grouped(flow: Flow, readers: dict[int, list[int]]) -> dict[int, Group]:
    """The group of each value that has one. A value joins that of its readers, or of the first to run."""
    groups: dict[int, Group] = {}
    for value in reversed(readers):
        node = flow.nodes[value]
        if flow.constant[value] or not (is_fused(node) or _is_prefixed(flow, value)):
            continue
        inner = [reader for reader in readers[value] if reader >= 0]
        first = min(inner, key=lambda each: groups[each].last if each in groups else each, default=-1)
        group = groups.get(first)
        own = [reader for reader in inner if group and groups.get(reader) is group]
        shared = len(own) < len(readers[value])
        gathered = any(isinstance(flow.nodes[reader], _GATHERS) for reader in own)
        if not group or gathered or not _admits(flow, group, value, shared):
            if not is_fused(node):
                continue
            group, shared = Group(value, flow.shape(value)), True
        if axes := _row_axes(flow, value):
            group.shape, group.axes = flow.shape(flow.operands(value)[0]), axes
        group.members.append(value)
        group.stored += [value] * shared
        group.reads.update(flow.operands(value))
        group.reads.discard(value)
        groups[value] = group
    return groups


def _is_prefixed(flow: Flow, value: int) -> bool:
    """Whether it joins constants to a value, as a class token is. In place, each would take a copy a run."""
    parts = flow.operands(value)
    few = isinstance(flow.nodes[value], nodes.Concat) and len(parts) <= _MOST_GATHERED_PARTS
    return few and any(flow.constant[part] for part in parts)


def _admits(flow: Flow, group: Group, value: int, stored: bool) -> bool:
    pointers = len(group.reads) + len(group.stored) + len(flow.operands(value))
    if len(group.members) == _MOST_MEMBERS or pointers > _MOST_POINTERS:
        return False
    whole = flow.shape(value) == group.shape
    if axes := _row_axes(flow, value):
        rows = flow.shape(flow.operands(value)[0]) == group.shape
        return (rows and group.axes in ((), axes)) or (whole and not group.axes)
    return whole or not (stored or isinstance(flow.nodes[value], nodes.Resize))


def _row_axes(flow: Flow, value: int) -> Shape:
    node, rank = flow.nodes[value], len(flow.shape(value))
    if isinstance(node, nodes.Reduce):
        return node.axes
    if isinstance(node, nodes.LayerNorm):
        return tuple(range(node.axis, rank))
    if isinstance(node, nodes.CumSum | nodes.Softmax):
        return (node.axis,)
    return (rank - 1,) if isinstance(node, AttentionWeights) else ()
