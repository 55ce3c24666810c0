"""Compiling a graph in a second form too, so that its later shapes wait for no search."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from torch.fx import GraphModule

from tuner import settings
from tuner import torch_compat as compat
from tuner.text import error_line
from tuner.torch import budgets, deferred
from tuner.torch.adaptive import WAITING
from tuner.torch.compile.estimates import Estimate, wanted_op
from tuner.torch.compile.families import Family, Precedent
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import hints, value_of
from tuner.torch.compile.reporting import Reporter
from tuner.torch.compile.rewriting import Replacement
from tuner.torch.compile.switching import Compiled, ReplacedLayer, Shapes, Switch
from tuner.torch.compile.trials import copied
from tuner.torch.decisions import OpDecision

Finish = Callable[[Compiled], Compiled]
Replacements = dict[int, Replacement]  # by their places among the patterns

_LEFT = "it was left to Inductor at the graph's first shape"


def as_it_is(compiled: Compiled) -> Compiled:
    return compiled


class LaterShapes:
    """`patterns` are those of `graph`, a copy of the module. `compiler` leaves the real compile alone."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        patterns: Sequence[Pattern],
        reporter: Reporter,
        family: Family,
        compiler: Callable[[GraphModule], Compiled],
    ) -> None:
        self._graph, self._inputs, self._patterns = graph, inputs, patterns
        self._reporter, self._compiler = reporter, compiler
        self._family, self._name = family, family.name_of_call
        self._device = value_of(patterns[0].nodes[0]).device if patterns else None

    @property
    def adapts(self) -> bool:
        """With `on_miss="error"`, a graph is compiled as it was by the process that filled the cache."""
        if self._on_miss != "error":
            return self._on_miss == "adaptive"
        return any(map(deferred.holds, (self._name(self._inputs), self._family.name)))

    @property
    def _on_miss(self) -> str | None:
        if self._device is None or not budgets.can_search_on(self._device):
            return None
        return settings.current().on_miss_in_pytorch

    def precedent(self) -> Precedent | None:
        """What was replaced at the first shape, here or in the process that filled the cache."""
        return self._stored or self._family.precedent()

    @cached_property
    def _stored(self) -> Precedent | None:
        stored = self._family.stored_precedent() if self._on_miss == "error" else None
        return stored if stored and stored.planned else None

    def set_precedent(self, chosen: Precedent) -> None:
        self._family.set_precedent(chosen)
        if self._on_miss == "adaptive":
            self._family.store_precedent()

    def beside(self, module: GraphModule, replacements: Replacements) -> Finish:
        """For a graph whose present shape is tuned, before it is rewritten."""
        if not (self.adapts or self._stored):
            return as_it_is
        if not replacements:
            return self._left_alone()
        if not ((shapes := self._shapes(replacements)) and shapes.can_change):
            return as_it_is
        self._note(self._name(self._inputs))
        return self._switched(shapes, lambda: copied(module), other_is_ours=False)

    def follow(
        self,
        module: GraphModule,
        precedent: Precedent,
        rewrite: Callable[[GraphModule, Precedent, Replacements], GraphModule],
    ) -> Finish:
        """For a graph that lacks plans, and is not its family's first. Nothing is searched for or timed."""
        self._note(self._name(self._inputs))
        replacements = self._borrowed(precedent)
        shapes = self._shapes(replacements) if replacements else None
        for number, pattern in enumerate(self._patterns):
            waits = shapes and number in replacements
            left = OpDecision(
                replacements[number].op if waits else pattern.op, reason=WAITING if waits else _LEFT
            )
            self._reporter.note(pattern.nodes[0], [pattern.w], Estimate([left], [None], 0.0).rows())
        if shapes is None:
            return self._left_alone()
        needs = shapes.needs(hints(shapes.sizes(self._inputs)))
        if budgets.missing(needs.ops, needs.device) or not shapes.gains(needs):
            return self._switched(shapes, lambda: rewrite(copied(module), precedent, replacements), True)
        finish = self._switched(shapes, lambda: copied(module), False) if shapes.can_change else as_it_is
        rewrite(module, precedent, replacements)
        return finish

    def _left_alone(self) -> Finish:
        """Nothing sees which sizes it runs at, so all of its family's count as seen."""
        if self._device and Shapes(self._graph, [], self._device).has_symbols:
            self._note(self._family.name)
        return as_it_is

    def _note(self, name: object) -> None:
        if settings.current().on_miss_in_pytorch == "adaptive":
            deferred.note(name)

    def _borrowed(self, precedent: Precedent) -> Replacements:
        """Their weights are not taken for constants, as those are repacked for a plan when it is compiled."""
        taken = {self._patterns[number]: number for number in precedent.planned}
        return {
            number: Replacement(wanted_op(pattern, False, precedent.own_layout), precedent.planned[number])
            for pattern, number in taken.items()
            if not pattern.shortcut_of or pattern.shortcut_of in taken
        }

    def _shapes(self, replacements: Mapping[int, Replacement]) -> Shapes | None:
        """None unless the arguments tell the layers' sizes, and the layers share a GPU."""
        patterns = [self._patterns[number] for number in replacements]
        layers = [
            ReplacedLayer.of(pattern, known, self._reporter.noter(pattern.nodes[0], [pattern.w]))
            for pattern, known in zip(patterns, replacements.values(), strict=True)
        ]
        device, *others = {value_of(pattern.nodes[0]).device for pattern in patterns}
        shapes = Shapes(self._graph, layers, device)
        try:
            shapes.needs(hints(shapes.sizes(self._inputs)))
        except TypeError:
            return None
        return None if others else shapes

    def _switched(self, shapes: Shapes, other: Callable[[], GraphModule], other_is_ours: bool) -> Finish:
        first_sizes = hints(shapes.sizes(self._inputs))
        try:
            switch = Switch(shapes, self._name, self._compiler(other()), other_is_ours)
        except Exception as error:
            if compat.restarts_tracing(error):
                raise
            reason = error_line(error)
            warnings.warn(f"a graph's new shapes will not be tuned: {reason}", RuntimeWarning, stacklevel=2)
            return as_it_is
        return partial(switch.around, first_sizes=first_sizes)
