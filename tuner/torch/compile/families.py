"""Knowing a graph again when Dynamo compiles it for other sizes, and what its first compile replaced."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import nn
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from tuner import settings
from tuner import torch_compat as compat
from tuner.cache import open_cache
from tuner.graphs.tensor import Shape
from tuner.memo import Memo
from tuner.torch import deferred
from tuner.torch.comparisons import file_of, read_comparison, write_comparison
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import hints
from tuner.torch.compile.norms import NormPattern
from tuner.torch.compile.scaled import ScaledPattern
from tuner.torch.scaled import ScaledOp

_MOST = 256


class Precedent(NamedTuple):
    """By their places among the patterns: the layers of a choice, and the directions that took plans."""

    own_layout: bool
    layers: Sequence[int]
    planned: Mapping[int, str]  # for those that were replaced


class _Named(Struct, frozen=True):
    """A precedent by the layers' names."""

    plan: dict[str, str]  # it comes first, since `cache prune` knows our files by it
    own_layout: bool


_by_weight = WeakIdKeyDictionary()
_weightless = Memo(_MOST)


class Family:
    """The graphs with the same parameters, dtypes and gradient mode. Their patterns may differ a little."""

    def __init__(self, module: GraphModule, real: Mapping[Node, Any], patterns: Sequence[Pattern]) -> None:
        weights = [value for value in real.values() if isinstance(value, nn.Parameter)]
        self._table = _by_weight.setdefault(min(weights, key=id), Memo(_MOST)) if weights else _weightless
        self._layers = _layer_names(patterns)
        contents = sorted(hints(each.shape) for each in weights) or self._layers
        dtypes = sorted({str(pattern.op.dtype) for pattern in patterns})
        self.name = repr((contents, dtypes, torch.is_grad_enabled()))
        data = [
            place
            for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if isinstance(real[node], torch.Tensor)
            and not (isinstance(real[node], nn.Parameter) or compat.has_fixed_address(node))
        ]
        self.name_of_call = partial(_name_of_call, self.name, data)

    def precedent(self) -> Precedent | None:
        """None for the first of its family in this process."""
        return self._numbered(self._table.get(self.name))

    def set_precedent(self, chosen: Precedent) -> None:
        by_name = {self._layers[number]: chosen.planned.get(number, "") for number in chosen.layers}
        self._table.keep(self.name, _Named(by_name, chosen.own_layout))

    def store_precedent(self) -> None:
        """For a process with `on_miss="error"`, which may meet the same shapes in another order."""
        cache, named = open_cache(settings.current()), self._table.get(self.name)
        if named and any(named.plan.values()) and read_comparison(cache, self._file, _Named) != named:
            write_comparison(cache, self._file, named)

    def stored_precedent(self) -> Precedent | None:
        return self._numbered(read_comparison(open_cache(settings.current()), self._file, _Named))

    @property
    def _file(self) -> str:
        return file_of(deferred.digest(deferred.scoped(self.name)))

    def _numbered(self, named: _Named | None) -> Precedent | None:
        if named is None:
            return None
        chosen = {number: named.plan[name] for number, name in enumerate(self._layers) if name in named.plan}
        return Precedent(named.own_layout, list(chosen), {n: each for n, each in chosen.items() if each})


def _name_of_call(family: str, data: Sequence[int], arguments: Sequence[Any]) -> object:
    """It is the same in every process, and whether or not the graph's sizes are symbols."""
    return family, sorted(hints(arguments[place].shape) for place in data)


def forget_families() -> None:
    _by_weight.clear()
    _weightless.clear()


def sized_inputs(pattern: Pattern) -> list[Node]:
    """Those whose shapes its op holds."""
    if isinstance(pattern, ScaledPattern):
        return [pattern.x, pattern.w, *pattern.operands]
    return [pattern.x] if isinstance(pattern, NormPattern) else [pattern.x, pattern.w]


def with_shapes(op: Any, shapes: Sequence[Shape]) -> Any:
    """One for each of `sized_inputs`."""
    if isinstance(op, ScaledOp):
        return op._replace(shapes=tuple(shapes))
    return op._replace(**dict(zip(("x_shape", "w_shape"), shapes, strict=False)))


def _layer_names(patterns: Sequence[Pattern]) -> list[str]:
    """Each op without its sizes, numbered among its equals."""
    seen, names = Counter[Hashable](), list[str]()
    for pattern in patterns:
        op = with_shapes(pattern.op, [()] * len(sized_inputs(pattern)))
        seen[op] += 1
        names.append(deferred.digest((op, seen[op]))[:16])
    return names
