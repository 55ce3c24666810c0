"""The third pass: a gate on the channels of an image goes into the pointwise convolution that reads it.

Squeeze-and-excitation scales a large image only for that convolution to sum over its channels. Scaling a
copy of the filter for each item moves fewer bytes, and leaves a batched matmul.
"""

from math import prod

from tuner.graphs import nodes
from tuner.graphs.model.flow import Flow, Layer
from tuner.graphs.problem import Step
from tuner.graphs.tensor import packed

# The scaled filter is rounded as the scaled image would have been, and with these it cannot overflow.
_GATES = ("sigmoid", "hardsigmoid")


def gated(old: Flow) -> Flow:
    readers, flow, moved = old.readers(), Flow(), dict[int, int]()
    for value, node in flow.rebuilding(old, moved):
        alone = isinstance(node, Layer) and len(readers[old.operands(value)[0]]) == 1
        product = _as_matmul(flow, node) if isinstance(node, Layer) and alone else None
        moved[value] = flow.add(node) if product is None else product
    return flow


def _is_gate(flow: Flow, value: int) -> bool:
    node = flow.nodes[flow.viewed(value)[0]]
    last = node.steps[-1] if isinstance(node, Layer) and node.steps else getattr(node, "step", None)
    return isinstance(last, Step) and last.kind in _GATES


def _as_matmul(flow: Flow, layer: Layer) -> int | None:
    if not isinstance(layer.head, nodes.ConvFprop) or flow.function(layer.sources[0]) != "mul":
        return None
    (scaled, w), conv = layer.sources, layer.head.conv
    (batch, channels, *spatial), outputs = flow.shape(scaled), layer.result.shape[1]
    gate, image = sorted(flow.operands(scaled), key=lambda each: prod(flow.shape(each)))
    pointwise = {conv.groups, *conv.stride, *flow.shape(w)[2:]} == {1}
    pointwise &= not any(conv.pre_padding + conv.post_padding)
    apart = flow.shape(gate) == (batch, channels, *[1] * len(spatial)) and flow.shape(image) == flow.shape(
        scaled
    )
    if not (pointwise and apart and outputs < prod(spatial) and _is_gate(flow, gate)):
        return None

    def rows(value: int) -> int:
        value = flow.with_rank(value, layer.result.rank)
        first, second, *rest = flow.shape(value)
        return flow.transpose(flow.reshape(value, (first, second, prod(rest))), (0, 2, 1))

    operands = [flow.with_rank(each, layer.result.rank) for _, each in layer.epilogue if each >= 0]
    if flow.dtype(image) != flow.dtype(w) or any(
        prod(flow.shape(x)[2:]) not in (1, prod(spatial)) for x in operands
    ):
        return None
    filters = flow.apply("mul", flow.reshape(w, (1, outputs, channels)), rows(gate), dtype=flow.dtype(w))
    sources = rows(image), flow.transpose(filters, (0, 2, 1))
    result = packed((batch, prod(spatial), outputs), layer.result.dtype)
    matmul = Layer((*sources, *map(rows, operands)), nodes.Matmul((0, 0)), layer.steps, result)
    return flow.reshape(flow.transpose(flow.add(matmul), (0, 2, 1)), layer.result.shape)
