"""Linear interpolation between channels-last layers, as one step with the channels innermost.

Inductor's own spelling is several steps. They run channels-first unless the graph has convolutions of its
own, and before a concatenation each is stored in float32. Ours is written straight into the concatenation.
"""

from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from functools import partial
from math import isclose
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from tuner.graphs.tensor import channels_last
from tuner.torch.compile.layouts import feeding_layers, has_order, reading_any_layout
from tuner.torch.compile.nodes import arguments, fixed_float, inverse, name_of, storages, supersede, value_of
from tuner.torch.ops import DTYPES

_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
_ARGUMENTS = "input size scale_factor mode align_corners recompute_scale_factor antialias"
_FEWEST_CHANNELS = 16  # with fewer, neighbouring threads read far apart

_library = torch.library.Library("cudnn_tuner", "FRAGMENT")
_library.define("resize(Tensor x, int[] size, float[]? factors, bool align_corners) -> Tensor")
resize = torch.ops.cudnn_tuner.resize.default  # its tensors have the channels as their last axis


def _in_pytorch(x: torch.Tensor, size: list[int], factors: Any, align_corners: bool) -> torch.Tensor:
    y = functional.interpolate(
        x.movedim(-1, 1), None if factors else size, factors, _MODES[x.dim()], align_corners
    )
    return y.movedim(1, -1).contiguous()


def _fake(x: torch.Tensor, size: list[int], *_: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], *size, x.shape[-1]))


_library.impl("resize", _in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake(resize, _fake, lib=_library)


def respell_resizes(graph: Graph, ranks: Collection[int]) -> list[Node]:
    """`ranks` are those of the channels-last layers. Gives the results whose layout is not the model's."""
    feeding, starts = feeding_layers(graph), []
    resized: set[Node] = set()
    detached = storages(node for node in graph.nodes if name_of(node) == "detach_")  # which no view can be
    for node in list(graph.nodes):
        if (
            (value := value_of(node)) is None
            or value.dim() not in ranks
            or value.untyped_storage() in detached
        ):
            continue
        order = channels_last(value.dim())
        if node not in feeding and not has_order(value, order):
            continue
        with graph.inserting_before(node):
            add = partial(reading_any_layout, graph)
            if (inner := _resize(node, add) or _concatenation(node, resized, add)) is None:
                continue
            new = add("permute", inner, inverse(order))
        supersede(node, new)
        if inner.target is resize:
            resized.add(new)
        if not has_order(value, order):
            starts.append(new)
    return starts


def _resize(node: Node, add: Callable[..., Node]) -> Node | None:
    if node.target is not functional.interpolate:
        return None
    given, y = arguments(node, _ARGUMENTS), value_of(node)
    x = value_of(given["input"])
    if x is None or given["mode"] != _MODES.get(y.dim()) or given["antialias"] or y.requires_grad:
        return None
    fixed = all(isinstance(size, int) for size in (*x.shape[1:], *y.shape[2:]))
    if not fixed or y.dtype not in DTYPES or x.shape[1] < _FEWEST_CHANNELS:
        return None
    copies = x.shape[2:] == y.shape[2:]  # as PyTorch then does, whatever the factors
    factors = None if copies or given["recompute_scale_factor"] else given["scale_factor"]
    if factors is not None:
        factors = list(map(fixed_float, factors if isinstance(factors, list | tuple) else [factors]))
        factors *= (y.dim() - 2) // len(factors)
        if None in factors:
            return None
    size, aligned = list(y.shape[2:]), bool(given["align_corners"])
    if _steps(x.shape[2:], size, factors, aligned) is None:
        return None
    source = add("permute", add("to", given["input"], y.dtype), channels_last(y.dim()))
    return add(resize, source, size, factors, aligned)


def _steps(before: Sequence[int], size: Sequence[int], factors: Any, aligned: bool) -> list[Fraction] | None:
    """How far apart each axis is sampled, if 32-bit integers can count in such steps.

    Triton reads several channels at once only where no float has gone into their address.
    """
    steps = []
    for old, new, factor in zip(before, size, factors or [None] * len(size), strict=True):
        step = Fraction(old - 1, max(new - 1, 1)) if aligned else Fraction(old, new)
        if factor and not aligned:
            step = Fraction(1 / factor).limit_denominator()
            if not isclose(step, 1 / factor):
                return None
        if 2 * max(new * step.numerator, step.denominator) >= 2**31:
            return None
        steps.append(step)
    return steps


def _concatenation(node: Node, resized: Collection[Node], add: Callable[..., Node]) -> Node | None:
    """Inductor has a part written in place only if no view comes between."""
    if name_of(node) not in ("cat", "concat") or node.kwargs.keys() - {"tensors", "dim"}:
        return None
    given, rank = arguments(node, "tensors dim", dim=0), value_of(node).dim()
    parts, order = given["tensors"], channels_last(rank)
    if not isinstance(parts, list | tuple) or not isinstance(given["dim"], int):
        return None
    own = {part for part in parts if part in resized and len(part.users) == 1}
    if not own or any(value_of(part) is None or value_of(part).dim() != rank for part in parts):
        return None
    if value_of(node).requires_grad:
        return None
    inner = [part.args[0] if part in own else add("permute", part, order) for part in parts]
    return add(torch.cat, inner, order.index(given["dim"] % rank))


def lowered(inductor: Any, x: Any, size: Sequence[int], factors: Any, align_corners: bool) -> Any:
    """The operator in Inductor's own terms, in float32."""
    ops, (batch, *before, channels) = inductor.ops, x.get_size()
    x.realize_hint()  # each element is read several times
    load = x.make_loader()
    steps = _steps(before := list(map(int, before)), size, factors, align_corners)

    def whole(value: int) -> Any:
        return ops.constant(value, torch.int32)

    def neighbours(place: Any, old: int, new: int, step: Fraction) -> tuple[Any, ...]:
        """The one or two places that it is taken from, and how far it is from the first."""
        if step == 1 and old == new:
            return place, None
        parts = 2 * step.denominator  # of one element, in which `at` counts
        at = 2 * step.numerator * place + (0 if align_corners else step.numerator - step.denominator)
        at = ops.maximum(ops.index_expr(at, torch.int32), whole(0))
        low = ops.minimum(ops.truncdiv(at, whole(parts)), whole(old - 1))
        high = ops.minimum(ops.add(low, whole(1)), whole(old - 1))
        beyond = ops.to_dtype(ops.sub(at, ops.mul(low, whole(parts))), torch.float32)
        places = [ops.indirect_indexing(each, old, check=False) for each in (low, high)]
        return *places, ops.mul(beyond, ops.constant(1 / parts, torch.float32))

    def element(index: Sequence[Any]) -> Any:
        axes = list(map(neighbours, index[1:-1], before, size, steps or ()))

        def blended(*chosen: Any) -> Any:
            if len(chosen) == len(axes):
                return ops.to_dtype(load([index[0], *chosen, index[-1]]), torch.float32)
            *places, share = axes[len(chosen)]
            first, *others = (blended(*chosen, place) for place in places)
            return ops.add(first, ops.mul(ops.sub(others[0], first), share)) if others else first

        return ops.to_dtype(blended(), x.get_dtype())

    shape = [batch, *inductor.sizes(size), channels]
    y = inductor.pointwise(device=x.get_device(), dtype=x.get_dtype(), inner_fn=element, ranges=shape)
    y.realize()  # or a concatenation would compute all its parts for every element
    return y
