"""Converting many layers' weights together under autocast, where Inductor would give each a kernel.

It runs a `_foreach` operator, with the pointwise steps that feed it, as one kernel. Multiplying by 1 is such
an operator that changes no value.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tuner import torch_compat as compat
from tuner.torch.compile.layouts import converted, reading_any_layout
from tuner.torch.compile.nodes import emit, fixed_inputs, value_of
from tuner.torch.compile.updates import foreach_parts

# A larger weight repays a kernel of its own, and its copy then need not live as long.
_MOST_ELEMENTS = 1 << 20


class Conversion(NamedTuple):
    source: Node
    dtype: torch.dtype
    order: Sequence[int]  # of its axes in memory


class _GradientsTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)  # an optimizer skips a weight that has no gradient
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = [each for each in gradients if each is not None]
        found = iter(compat.foreach_mul(given, 1) if given else ())
        return tuple(None if each is None else next(found) for each in gradients)


# As an operator, it lets PyTorch cache the graph. It is traced through, and is not in the compiled code.
_library = torch.library.Library("cudnn_tuner", "FRAGMENT")
_library.define("gradients_together(Tensor[] tensors) -> Tensor[]")
_library.impl(
    "gradients_together",
    lambda tensors: list(_GradientsTogether.apply(*tensors)),
    "CompositeImplicitAutograd",
)
_gradients_together = torch.ops.cudnn_tuner.gradients_together.default


def convert_together(graph: Graph, conversions: Sequence[Conversion]) -> dict[Node, Node]:
    """By source, the results of those that gain by it. Call it to insert at the graph's start."""
    fixed, groups, results = fixed_inputs(graph), defaultdict(list), dict[Node, Node]()
    for each in conversions:
        value = value_of(each.source)
        # The gradients of a weight that several layers share are to be summed in its own dtype.
        is_own = each.source in fixed and each.source.op == "placeholder" and len(each.source.users) == 1
        is_small = all(isinstance(size, int) for size in value.shape) and value.numel() <= _MOST_ELEMENTS
        if is_own and is_small and value.dtype != each.dtype:
            groups[each.dtype, value.dtype, value.device, value.requires_grad].append(each)
    add = partial(reading_any_layout, graph)
    for part in (part for group in groups.values() if len(group) > 1 for part in foreach_parts(group)):
        sources = aliases = [each.source for each in part]
        if torch.is_grad_enabled() and value_of(sources[0]).requires_grad:
            aliases = _items(graph, add(_gradients_together, sources))
        operands = [
            add("to", converted(graph, alias, each.order, is_input=True), each.dtype)
            for each, alias in zip(part, aliases, strict=True)
        ]
        results.update(zip(sources, _items(graph, add(compat.foreach_mul, operands, 1)), strict=True))
    return results


def _items(graph: Graph, node: Node) -> list[Node]:
    return [emit(graph, operator.getitem, node, number) for number in range(len(node.meta["example_value"]))]
