"""Graphs with a range of batch sizes.

Axis 0 of a batched value holds the same number of rows for each item, and no operation may mix items. A small
batch can therefore be padded to a larger one without changing its results.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.arguments import integers
from tuner.graphs.errors import InputError
from tuner.graphs.nodes import Document, Node, Source
from tuner.graphs.tensor import Shape, Tensor


def check_outermost(tensor: Tensor) -> None:
    inner = (stride for size, stride in zip(tensor.shape[1:], tensor.strides[1:], strict=True) if size > 1)
    if tensor.strides[0] < max(inner, default=0):
        raise InputError(f"with a range of batch sizes, axis 0 needs the largest of strides {tensor.strides}")


def check_separate(node: Node, operands: Sequence[tuple[Tensor, bool]], result: Tensor, largest: int) -> None:
    """Refuse a node that mixes items. `operands` says of each whether it is batched, and one of them is."""

    def follows(tensor: Tensor, batched: bool, on_axis_0: bool) -> bool:
        if batched:
            return on_axis_0 and tensor.shape[0] == result.shape[0]
        return not on_axis_0 or tensor.shape[0] == 1

    if isinstance(node, nodes.Reshape):
        separate = result.shape[0] % largest == 0
    elif isinstance(node, nodes.Concat):
        separate = node.axis > 0 and all(batched for _, batched in operands)
    elif isinstance(node, nodes.Binary):
        (_, is_batched), (other, also) = operands
        aligned = other.rank == result.rank if node.axis is None else node.axis == 0
        separate = is_batched and follows(other, also, aligned)
    elif isinstance(node, nodes.Matmul) and result.rank > 2:
        separate = all(follows(tensor, batched, tensor.rank == result.rank) for tensor, batched in operands)
    else:
        separate = not isinstance(node, nodes.ConvWgrad) and not any(batched for _, batched in operands[1:])
    if not separate:
        shapes = " and ".join(str(tensor.shape) for tensor, _ in operands)
        raise InputError(
            f"{node.__struct_config__.tag} of {shapes} into {result.shape} ties the batch's items to each "
            "other or to a fixed size; keep them apart on axis 0, or declare the inputs without min_batch"
        )


def resized(shape: Shape, batch: int, largest: int) -> Shape:
    """A batched value's shape at another batch size."""
    return (shape[0] // largest * batch, *shape[1:])


def with_batch(graph: Document, batched: Collection[Source], batch: int, largest: int) -> Document:
    def fixed(node: Node) -> Node:
        if isinstance(node, nodes.Reshape):
            return replace(node, shape=resized(node.shape, batch, largest))
        if isinstance(node, nodes.ConvDgrad):
            return replace(node, input_shape=resized(node.input_shape, batch, largest))
        return node

    inputs = (
        replace(each, shape=resized(each.shape, batch, largest), min_batch=None) if each.min_batch else each
        for each in graph.inputs
    )
    operations = (fixed(node) if position in batched else node for position, node in enumerate(graph.nodes))
    return replace(graph, inputs=tuple(inputs), nodes=tuple(operations))


def bucket_sizes(batch_sizes: range | None, chosen: Iterable[int] | None = None) -> Shape:
    """The batch sizes to tune, ascending: the largest, and the chosen ones or else the powers of two."""
    if batch_sizes is None:
        if chosen is not None:
            raise InputError("buckets need a range of batch sizes; declare an input with min_batch")
        return ()
    least, largest = batch_sizes[0], batch_sizes[-1]
    if chosen is None:
        chosen = [2**power for power in range(largest.bit_length()) if 2**power >= least]
    sizes = integers("buckets", chosen, least=1)
    if outside := [size for size in sizes if size not in batch_sizes]:
        raise InputError(f"bucket {outside[0]} is outside the graph's batch sizes, {least} to {largest}")
    return tuple(sorted({*sizes, largest}))
