"""The fourth pass: projections of one value, such as an attention's q, k and v, become one product."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import prod

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.model.epilogues import channel_axis, is_affine
from tuner.graphs.model.flow import Flow, Layer
from tuner.graphs.stages import ALIGNMENT_BYTES


def merged(old: Flow) -> Flow:
    families: dict[Hashable, list[int]] = defaultdict(list)
    for value, readers in old.readers().items():
        # An output or a concatenation has it written in place, and would need a copy of a slice.
        placed = any(reader < 0 or isinstance(old.nodes[reader], nodes.Concat) for reader in readers)
        if isinstance(layer := old.nodes[value], Layer) and _is_projection(old, layer) and not placed:
            families[layer.sources[0], layer.head, layer.result.dtype, _steps(layer)].append(value)
    firsts = {family[0]: family for family in families.values() if len(family) > 1}
    flow, moved = Flow(), dict[int, int]()
    for value, node in flow.rebuilding(old, moved):
        if value in firsts:
            layers = [_moved(old, each, moved) for each in firsts[value]]
            moved.update(zip(firsts[value], _slices(flow, layers), strict=True))
        elif value not in moved:
            moved[value] = flow.add(node)
    return flow


def _is_projection(flow: Flow, layer: Layer) -> bool:
    head, result = layer.head, layer.result
    if isinstance(head, nodes.ConvFprop):
        dense = head.conv.groups == 1 and prod(flow.shape(layer.sources[1])[2:]) == 1
    else:
        dense = isinstance(head, nodes.Matmul) and result.rank == 2
    if not dense or not flow.constant[layer.sources[1]]:
        return False
    return result.shape[channel_axis(layer)] * result.item_bytes % ALIGNMENT_BYTES == 0 and is_affine(
        flow, layer
    )


def _steps(layer: Layer) -> tuple[object, ...]:
    """With a last bias, as one that lacks it can have zeros."""
    return layer.steps if layer.steps[-1:] == ("add",) else (*layer.steps, "add")


def _moved(old: Flow, value: int, moved: dict[int, int]) -> Layer:
    layer = old.nodes[value]
    assert isinstance(layer, Layer)
    return replace(layer, operands=tuple(moved[each] for each in old.operands(value)))


def _slices(flow: Flow, layers: Sequence[Layer]) -> list[int]:
    longest = max(layers, key=lambda layer: len(layer.steps))
    axis, rank = channel_axis(longest), longest.result.rank
    widths = [layer.result.shape[axis] for layer in layers]

    def joined(number: int) -> int:
        given = [layer.epilogue[number][1] if number < len(layer.steps) else None for layer in layers]
        dtypes = {flow.dtype(each) for each in given if each is not None}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        parts = (flow.literal(0, dtype) if each is None else each for each in given)
        vectors = (flow.apply("cast", flow.along(part, 0, 1), dtype=dtype) for part in parts)
        full = (flow.expand(vector, (width,)) for vector, width in zip(vectors, widths, strict=True))
        return flow.along(flow.add(nodes.Concat(tuple(full), 0)), axis, rank)

    weights = nodes.Concat(
        tuple(layer.sources[1] for layer in layers), int(isinstance(longest.head, nodes.Matmul))
    )
    shape = tuple(sum(widths) if n == axis else size for n, size in enumerate(longest.result.shape))
    whole = replace(longest, result=replace(longest.result, shape=shape)).changed(
        (longest.sources[0], flow.add(weights)), [(step, joined(n)) for n, step in enumerate(longest.steps)]
    )
    product, starts = flow.add(whole), accumulate(widths, initial=0)
    corners = (tuple(start * (n == axis) for n in range(rank)) for start in starts)
    return [
        flow.add(nodes.Slice((product,), corner, (1,) * rank, layer.result.shape))
        for layer, corner in zip(layers, corners, strict=False)
    ]
