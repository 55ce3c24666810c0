"""Computing only the part of a value that is read, as where a transformer's head takes one token of many."""

from collections.abc import Iterator, Mapping

from tuner.graphs import nodes
from tuner.graphs.nodes import Document, Node, Source
from tuner.graphs.tensor import Shape, Tensor

Box = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def cropped(graph: Document, tensors: Mapping[Source, Tensor]) -> Iterator[tuple[int, Box, list[Box] | None]]:
    """Each live node, last first: the part of it to compute, and the parts of its operands that this takes.

    None stands for a node that is computed as it is written.
    """
    needed = {output.source: whole(tensors[output.source].shape) for output in graph.outputs}
    for position in reversed(range(len(graph.nodes))):
        if position not in needed:
            continue
        node, shape = graph.nodes[position], tensors[position].shape
        shapes = [tensors[each].shape for each in node.operands]
        box = _computable(node, needed[position], shape)
        parts = _picked(graph, node, shapes) or (None if box == whole(shape) else _parts(node, box, shapes))
        yield position, box, parts
        for operand, part in zip(node.operands, parts or map(whole, shapes), strict=True):
            both = zip(part, needed.get(operand, part), strict=True)
            needed[operand] = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in both)


def _computable(node: Node, box: Box, shape: Shape) -> Box:
    """The least part with the box in it that the node computes by itself. Rows stay whole, and so aligned."""
    if isinstance(node, nodes.LayerNorm | nodes.Softmax):
        kept = node.axis
    elif isinstance(node, nodes.Binary | nodes.Scaling):
        kept = len(shape) - 1 if node.axis in (None, len(shape) - 1) else 0
    else:
        kept = len(shape) - 1 if isinstance(node, nodes.Unary | nodes.Elementwise | nodes.Matmul) else 0
    return (*box[:kept], *whole(shape[kept:]))


def _parts(node: Node, box: Box, shapes: list[Shape]) -> list[Box]:
    def broadcast(shape: Shape, own_axes: int) -> Box:
        outer = shape[: max(0, len(shape) - own_axes)]
        spans = zip(box[max(0, len(box) - len(shape)) :], outer, strict=False)
        return (*(span if size > 1 else range(1) for span, size in spans), *whole(shape[len(outer) :]))

    if isinstance(node, nodes.Matmul):
        return [broadcast(shapes[0], 1), broadcast(shapes[1], 2)]
    if isinstance(node, nodes.Scaling):
        return [box, whole(shapes[1])]
    return [broadcast(shape, 1) for shape in shapes]


def _picked(graph: Document, node: Node, shapes: list[Shape]) -> list[Box] | None:
    """The parts of its operands, if its result is just a box of the first."""
    if isinstance(node, nodes.Slice) and set(node.steps) == {1}:
        return [
            tuple(range(start, start + size) for start, size in zip(node.starts, node.shape, strict=True))
        ]
    if isinstance(node, nodes.Take) and isinstance(source := node.operands[1], int):
        indices, (shape, _), axis = graph.nodes[source], shapes, node.axis
        if isinstance(indices, nodes.Literal) and indices.array.size == 1:
            index, size = indices.array.item(), shape[axis]
            if -size <= index < size:
                picked = range(index % size, index % size + 1)
                return [(*whole(shape[:axis]), picked, *whole(shape[axis + 1 :])), whole(indices.shape)]
    return None
