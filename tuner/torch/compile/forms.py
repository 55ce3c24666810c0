"""Compiling a graph for its trials, if possible so that the winner need not be compiled again."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from tuner import torch_compat as compat
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.torch.compile.switching import Compiled
from tuner.torch.compile.trials import Trial, real_values
from tuner.torch.measuring import Work

# A trial captures its own CUDA graphs, so that Inductor's trees know nothing of it.
_ONLY_FOR_TRIALS = {"triton.cudagraphs": False, "freezing_discard_parameters": False}

Rewrite = Callable[[GraphModule], GraphModule]


class Forms:
    """Each has a name of the caller's choosing. Call `compile` and `work` inside `unseen`."""

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        compiler: Callable[[GraphModule, dict[str, Any]], Compiled],
        options: dict[str, Any],
        frozen: bool,
    ) -> None:
        self._module, self._inputs, self._compiler, self._options = module, inputs, compiler, options
        self._frozen = frozen
        self._compiled: dict[Hashable, Compiled] = {}

    @cached_property
    def trial(self) -> Trial:
        return Trial(self._module, self._inputs)

    def compile(self, name: Hashable, rewrite: Rewrite) -> None:
        if name not in self._compiled:
            options = self._options if self._can_serve else self._options | _ONLY_FOR_TRIALS
            with compat.unlisted_code():
                self._compiled[name] = self._compiler(rewrite(self.trial.module()), options)

    def uncaptured(self) -> AbstractContextManager[object]:
        """Works run inside it. Compiles must not, or a later process would miss them in Inductor's cache."""
        return compat.no_inductor_captures() if self._can_serve else nullcontext()

    def work(self, name: Hashable, rewrite: Rewrite) -> Work:
        self.compile(name, rewrite)
        # A form that cannot serve goes with its work, as it may hold a copy of the weights.
        with self.uncaptured():
            return self.trial.work(self._compiled[name] if self._can_serve else self._compiled.pop(name))

    def take(self, name: Hashable) -> Compiled | None:
        """The form, if the real compile would give the same. The others are dropped."""
        forms, self._compiled = self._compiled, {}
        vars(self).pop("trial", None)
        return forms[name] if name in forms and self._can_serve else None

    @cached_property
    def _can_serve(self) -> bool:
        """Not one that holds stand-ins, has a backward pass, or is a piece of DistributedDataParallel's.

        Nor with a misaligned input: code for CUDA graphs copies it only once it is being captured.
        """
        values = real_values(self._module, self._inputs)
        results = (node.meta.get("example_value") for node in self._module.graph.nodes if node not in values)
        return not (
            self._frozen
            or any(node.op == "get_attr" for node in values)
            or any(isinstance(each, compat.FakeTensor) for each in self._inputs)
            or any(map(_is_misaligned, values.values()))
            or any(getattr(each, "grad_fn", None) is not None for each in results)
        ) and compat.can_withhold_captures(self._options)


def _is_misaligned(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return bool(value.data_ptr() % ALIGNMENT_BYTES or value.untyped_storage().data_ptr() % ALIGNMENT_BYTES)
