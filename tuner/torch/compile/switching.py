"""A graph in two compiled forms: Inductor's own for new shapes, and ours for those that have been tuned.

Our operators could run a new shape in PyTorch's eager kernels, but those lose Inductor's fusions, and
a CUDA graph would keep them for good.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from tuner import memo, settings
from tuner import torch_compat as compat
from tuner.torch import adaptive, budgets, deferred, recording
from tuner.torch.adaptive import Needs
from tuner.torch.compile import estimates
from tuner.torch.compile.estimates import Estimate
from tuner.torch.compile.families import sized_inputs, with_shapes
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import value_of
from tuner.torch.compile.rewriting import Replacement
from tuner.torch.decisions import OpDecision
from tuner.torch.norms import AnyOp, NormOp
from tuner.torch.summaries import Row

Compiled = Callable[..., Any]

_MOST_SHAPES = 2048
_NO_GAIN = "at this shape the graph's plans together gain nothing"


class ReplacedLayer(NamedTuple):
    """It holds neither the graph nor a weight."""

    op: Any
    gradients: Sequence[str]  # the directions that our operators run
    shapes: list[list[Any]]  # the op's, with symbols
    absorbed: bool
    report: Callable[[Sequence[Row]], None]

    @classmethod
    def of(cls, pattern: Pattern, known: Replacement, report: Callable[..., None]) -> "ReplacedLayer":
        is_norm = isinstance(known.op, NormOp)
        shapes = [list(map(_expression, value_of(node).shape)) for node in sized_inputs(pattern)]
        gradients = [op.direction for op in pattern.gradients if is_norm or op.direction in known.planned]
        return cls(known.op, gradients, shapes, pattern.absorbed and bool(pattern.residual), report)

    def ops(self, size_of: Callable[[Any], int]) -> list[AnyOp]:
        op = with_shapes(self.op, [tuple(map(size_of, shape)) for shape in self.shapes])
        return [op, *map(op.bare, self.gradients)]


class _Decided(NamedTuple):
    layers: list[Estimate]

    @property
    def decisions(self) -> list[OpDecision]:
        return [each for layer in self.layers for each in layer.decisions]


class Shapes:
    """From a graph's arguments to the ops of its replaced layers."""

    def __init__(self, module: GraphModule, layers: Sequence[ReplacedLayer], device: torch.device) -> None:
        self.layers, self.device = layers, device
        places: dict[Any, tuple[int, int | None]] = {}  # of each symbol: the argument, and a tensor's axis
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            value = node.meta.get("example_value")
            sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
            for axis, size in sizes:
                if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                    places.setdefault(size.node.expr, (place, axis))
        self._symbols, self._places = list(places), list(places.values())

    @property
    def has_symbols(self) -> bool:
        return bool(self._symbols)

    @property
    def can_change(self) -> bool:
        return any(not isinstance(n, int) for each in self.layers for s in each.shapes for n in s)

    def sizes(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([arguments[n] if axis is None else arguments[n].shape[axis] for n, axis in self._places])

    def needs(self, sizes: Sequence[int]) -> Needs:
        """Raises TypeError if the arguments do not tell a layer's sizes."""
        from sympy import Integer  # PyTorch has loaded it

        known, found = dict(zip(self._symbols, map(Integer, sizes), strict=True)), dict[Any, int]()

        def size_of(size: Any) -> int:
            if size not in found:
                found[size] = size if isinstance(size, int) else int(size.xreplace(known))
            return found[size]

        ops = [layer.ops(size_of) for layer in self.layers]
        return Needs([op for each in ops for op in each], self.device, partial(self._decided, ops))

    def gains(self, needs: Needs) -> bool | None:
        """Whether the plans together are faster, which `summary` is told. None inside a capture."""
        decided: _Decided = needs.prepare()
        if not all(each.lasting for each in decided.decisions):
            return None
        gains = sum(each.gain_us for each in decided.layers) > 0 or any(e.untuned for e in decided.layers)
        for layer, estimate in zip(self.layers, decided.layers, strict=True):
            layer.report(estimate.rows("" if gains else _NO_GAIN))
        return gains

    def _decided(self, ops: Sequence[Sequence[AnyOp]]) -> _Decided:
        decide = partial(estimates.decide, device=self.device, benchmark=torch.backends.cudnn.benchmark)
        pairs = zip(self.layers, ops, strict=True)
        return _Decided([Estimate.of(list(map(decide, own)), layer.absorbed, 0.0) for layer, own in pairs])


class Switch:
    """`name` gives what `deferred` knows a call by. `main` is the backend's real compile."""

    def __init__(
        self, shapes: Shapes, name: Callable[[Sequence[Any]], object], other: Compiled, other_is_ours: bool
    ) -> None:
        self._shapes, self._name, self._other, self._other_is_ours = shapes, name, other, other_is_ours
        self._token = object()
        self._chosen: memo.Recent[bool] = memo.Recent(_MOST_SHAPES)  # whether ours runs those sizes

    def around(self, main: Compiled, first_sizes: tuple[int, ...]) -> Compiled:
        ours, plain = (self._other, main) if self._other_is_ours else (main, self._other)
        is_first = True

        def run(*arguments: Any) -> Any:
            nonlocal is_first
            if is_first:
                is_first = False
                if any(isinstance(each, compat.FakeTensor) for each in arguments):
                    return main(*arguments)  # DistributedDataParallel asks for fake results
            sizes = self._shapes.sizes(arguments)
            if sizes == first_sizes and main is ours:
                return ours(*arguments)
            if (is_ours := self._chosen.get(sizes)) is None:
                is_ours = self._takes_ours(sizes, arguments)
            return (ours if is_ours else plain)(*arguments)

        return run

    def _takes_ours(self, sizes: tuple[int, ...], arguments: Sequence[Any]) -> bool:
        needs, name = partial(self._shapes.needs, sizes), partial(self._name, arguments)
        on_miss = settings.current().on_miss_in_pytorch
        if recording.is_active():
            return True
        if on_miss == "adaptive" and not adaptive.is_ready((self._token, sizes), needs, name=name):
            return False
        found = needs()
        if on_miss == "error" and budgets.missing(found.ops, found.device) and deferred.holds(name()):
            self._chosen.keep(sizes, False)
            return False
        if (gains := self._shapes.gains(found)) is not None:
            self._chosen.keep(sizes, gains)
        return bool(gains)


def _expression(size: Any) -> Any:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr
