"""Running the product of two dequantised values on their 8 bits."""

from math import prod

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.model.epilogues import times
from tuner.graphs.model.flow import Flow, Layer, Notes


def in_8_bits(flow: Flow, layer: Layer, notes: Notes) -> Layer:
    """A product with its operands' scales as its first steps, or else as it is."""
    head = layer.head
    dequantized = [flow.function(flow.viewed(each)[0]) == "dequantize" for each in layer.sources]
    if not isinstance(head, nodes.Product) or not any(dequantized):
        return layer
    try:
        if not all(dequantized):
            raise InputError(
                f"its {'second' if dequantized[0] else 'first'} operand is not quantised, or has a zero point"
            )
        return _narrowed(flow, layer, head)
    except InputError as reason:
        problem = head.problem(*(flow.tensors[each] for each in layer.sources))
        words = describe(problem).partition(f" {DTYPES[problem.dtype].spellings[0]}")[0]
        notes.add(f"{words} runs dequantised, in {problem.dtype}: {reason}")
        return layer


def _narrowed(flow: Flow, layer: Layer, head: nodes.Product) -> Layer:
    """Raises InputError with the reason why it cannot be."""
    if not isinstance(head, nodes.Matmul | nodes.ConvFprop):
        raise InputError("only forward convolutions and matmuls run in 8 bits")
    if any(flow.function(each) != "dequantize" for each in layer.sources):
        raise InputError("a reshape mixes the axis of its scales with another")
    (a, a_scale), (b, b_scale) = map(flow.operands, layer.sources)
    if not all(DTYPES[flow.dtype(each)].is_8_bit for each in (a, b)):
        raise InputError(f"its operands are {flow.dtype(a)} and {flow.dtype(b)}")
    head = replace(head, out_dtype=None)
    head.problem(flow.tensors[a], flow.tensors[b])
    rank = layer.result.rank
    a_scale, b_scale = flow.with_rank(a_scale, rank), flow.with_rank(b_scale, rank)
    left, right = flow.shape(a_scale), flow.shape(b_scale)
    summed = (left[-1], right[-2]) if isinstance(head, nodes.Matmul) else (*left[1:], *right[1:])
    if prod(summed) > 1:
        raise InputError("a scale varies along an axis that is summed")
    if isinstance(head, nodes.ConvFprop):
        b_scale = flow.along(b_scale, 1, rank)
    return times(flow, times(flow, replace(layer, operands=(a, b), head=head), a_scale), b_scale)
