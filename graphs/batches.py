"""Graphs with a range of batch sizes.

One axis of a batched value grows and shrinks with the batch, and no operation may mix the items. A small
batch can therefore be padded to a larger one without changing its results.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.arguments import integers
from tuner.graphs.errors import InputError
from tuner.graphs.nodes import Document, Node, Source
from tuner.graphs.tensor import Shape, Tensor


class Batch(NamedTuple):
    """Where a value holds its items: index `i` on `axis` belongs to item `i // inner % batch size`."""

    axis: int
    inner: int

    def leads(self, shape: Shape, largest: int) -> bool:
        """Whether the items come one after another, as they must in inputs and outputs."""
        return self.axis == 0 and shape[0] == self.inner * largest


# For each axis of an operand, the result's axis that keeps its indices apart and in place, if one does.
_Axes = Sequence[int | None]


def check_outermost(tensor: Tensor) -> None:
    inner = (stride for size, stride in zip(tensor.shape[1:], tensor.strides[1:], strict=True) if size > 1)
    if tensor.strides[0] < max(inner, default=0):
        raise InputError(f"with a range of batch sizes, axis 0 needs the largest of strides {tensor.strides}")


def follow(
    node: Node, operands: Sequence[Tensor], batches: Sequence[Batch | None], result: Tensor, largest: int
) -> Batch | None:
    """Where a node's result holds the batch, given where its operands do. Refuses one that mixes items."""
    found: set[Batch | None] = set()
    if isinstance(node, nodes.Reshape):
        found = {_reshaped(batch, operands[0].shape, result.shape, largest) for batch in batches if batch}
    elif any(batches):
        fixed = set()
        for tensor, batch, axes in zip(operands, batches, _kept_axes(node, operands, result), strict=True):
            if batch is None:
                fixed |= {axis for axis, size in zip(axes, tensor.shape, strict=True) if size > 1}
            elif (axis := axes[batch.axis]) is None or result.shape[axis] != tensor.shape[batch.axis]:
                found.add(None)
            else:
                found.add(Batch(axis, batch.inner))
        found = {None if batch is None or batch.axis in fixed else batch for batch in found}
    if isinstance(node, nodes.Expand) and (axis := node.batch_axis) is not None:
        own = ((1,) * result.rank + operands[0].shape)[axis - result.rank]
        if not any(batch and batch.axis == axis for batch in found):
            inner, rest = divmod(result.shape[axis], largest)
            found.add(Batch(axis, inner) if own == 1 and not rest else None)
    if None in found or len(found) > 1:
        shapes = " and ".join(str(tensor.shape) for tensor in operands)
        raise InputError(
            f"{node.op} of {shapes} into {result.shape} ties the batch's items to each other or to a fixed "
            "size; keep them apart, or declare the inputs without min_batch"
        )
    return found.pop() if found else None


def _reshaped(batch: Batch, old: Shape, new: Shape, largest: int) -> Batch | None:
    item_elements = batch.inner * prod(old[batch.axis + 1 :])
    for axis, size in enumerate(new):
        inner, rest = divmod(item_elements, prod(new[axis + 1 :]))
        if not rest and size % (inner * largest) == 0:
            return Batch(axis, inner)
    return None


def _kept_axes(node: Node, operands: Sequence[Tensor], result: Tensor) -> list[_Axes]:
    x, rank = operands[0], result.rank

    def aligned(tensor: Tensor, mixed: Iterable[int] = ()) -> _Axes:
        lost = set(mixed)
        return [None if axis in lost else axis for axis in range(rank - tensor.rank, rank)]

    def only_x(mixed: Iterable[int]) -> list[_Axes]:
        return [aligned(x, mixed), *([None] * other.rank for other in operands[1:])]

    match node:
        case nodes.Add(axis=int()) | nodes.Mul(axis=int()) | nodes.Scaling(axis=int()):
            return [aligned(x), [node.axis]]
        case nodes.Binary() | nodes.Unary() | nodes.Elementwise() | nodes.Expand():
            return [aligned(each) for each in operands]
        case nodes.Scaling():
            return only_x(())
        case nodes.Matmul():
            return [aligned(x, [rank - 1]), aligned(operands[1], [rank - 2])]
        case nodes.ConvWgrad():
            return only_x(range(rank))
        case nodes.Product() | nodes.Pool() | nodes.GroupNorm():
            return only_x(range(1, rank))
        case nodes.BatchNorm():
            return only_x([1])
        case nodes.LayerNorm():
            return only_x(range(node.axis, rank))
        case nodes.Reduce() | nodes.Resize():
            return only_x(node.axes)
        case nodes.Softmax() | nodes.CumSum() | nodes.Concat():
            return [aligned(each, [node.axis]) for each in operands]
        case nodes.Transpose():
            return [[node.axes.index(axis) for axis in range(rank)]]
        case nodes.Slice():
            return only_x(axis for axis, step in enumerate(node.steps) if step != 1)
        case nodes.Pad():
            return only_x(axis for axis in range(rank) if node.before[axis] or node.after[axis])
        case nodes.Take():
            end = node.axis + operands[1].rank
            return [[*range(node.axis), None, *range(end, rank)], range(node.axis, end)]
        case nodes.TakeAlong():
            return [aligned(x, [node.axis]), aligned(operands[1])]
        case nodes.Attention():
            return [aligned(each, (2, 3)) for each in operands]
    raise TypeError(f"{node.op} has no rule for ranges of batch sizes")


def resized(shape: Shape, batch: int, largest: int, axis: int = 0) -> Shape:
    """A batched value's shape at another batch size."""
    return (*shape[:axis], shape[axis] // largest * batch, *shape[axis + 1 :])


def with_batch(graph: Document, batches: Mapping[Source, Batch | None], batch: int, largest: int) -> Document:
    def fixed(node: Node, held: Batch | None) -> Node:
        if held and isinstance(node, nodes.Expand):
            node = replace(node, batch_axis=None)
        if held and isinstance(node, nodes.Reshape | nodes.Slice | nodes.Expand):
            return replace(node, shape=resized(node.shape, batch, largest, held.axis))
        if held and isinstance(node, nodes.ConvDgrad):
            return replace(node, input_shape=resized(node.input_shape, batch, largest))
        return node

    inputs = (
        replace(each, shape=resized(each.shape, batch, largest), min_batch=None) if each.min_batch else each
        for each in graph.inputs
    )
    operations = (fixed(node, batches[position]) for position, node in enumerate(graph.nodes))
    return replace(graph, inputs=tuple(inputs), nodes=tuple(operations))


def bucket_sizes(batch_sizes: range | None, chosen: Iterable[int] | None = None) -> Shape:
    """The batch sizes to tune, ascending: the largest, and the chosen ones or else the powers of two."""
    if batch_sizes is None:
        if chosen is not None:
            raise InputError(
                "buckets need a range of batch sizes; give min_batch, or a range as a file's batch"
            )
        return ()
    least, largest = batch_sizes[0], batch_sizes[-1]
    if chosen is None:
        chosen = [2**power for power in range(largest.bit_length()) if 2**power >= least]
    sizes = integers("buckets", chosen, least=1)
    if outside := [size for size in sizes if size not in batch_sizes]:
        raise InputError(f"bucket {outside[0]} is outside the graph's batch sizes, {least} to {largest}")
    return tuple(sorted({*sizes, largest}))
