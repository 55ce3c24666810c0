"""Plans: a graph's winner, built and ready to run."""

import os
from typing import Any

from msgspec.structs import replace

from graphs.builder import Graph
from graphs.describe import describe
from graphs.tensor import Tensor
from knob_spaces.trials import Trial
from tuner.backend.driver import on_device
from tuner.backend.platform import current_ordinal
from tuner.cache import Entry
from tuner.errors import InputError
from tuner.runtime.arguments import Arguments
from tuner.runtime.arrays import View
from tuner.runtime.executable import Executable
from tuner.runtime.finding import find
from tuner.runtime.launcher import Launcher
from tuner.settings import resolve


class Plan:
    """Call it with an array for each of the graph's inputs, by name or in the order of their declaration.

    The output is returned. To have it written in place, pass an array under the output's name or `out`.
    """

    def __init__(self, graph: Graph, entry: Entry, executable: Executable) -> None:
        self._inputs = graph.input_tensors
        ((self._output_name, self._output),) = graph.output_tensors.items()
        self._order = graph.input_names
        self._problem = entry.key.problem
        self._winner = entry.winner
        tensors = [*(self._inputs[name] for name in self._order), self._output]
        self._launcher = Launcher(self._problem, executable, tensors)

    @property
    def winner(self) -> Trial:
        """The candidate that this plan runs, with the time that was measured when it was tuned."""
        return self._winner

    @property
    def workspace_bytes(self) -> int:
        return self._launcher.executable.workspace_bytes

    @property
    def device(self) -> int:
        return self._launcher.executable.ordinal

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        arguments, out = self._arguments(arrays, named)
        with on_device(self.device):
            inputs = [arguments.conformed(name, self._inputs[name]) for name in self._order]
            in_place = out is not None and self._output.has_strides(arguments.views[out].strides)
            target = arguments.arrays[out] if out and in_place else None
            return arguments.delivered(self._launcher.run(arguments.library, inputs, target), out)

    def refresh_constants(self) -> None:
        """Have the next run read the constant inputs again, after they were changed in place."""
        self._launcher.forget_constants()

    def __repr__(self) -> str:
        return f"<Plan for {describe(self._problem)} on GPU {self.device}>"

    def _arguments(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[Arguments, str | None]:
        """The checked arrays, and the name under which an output is among them."""
        names = list(self._inputs)
        if len(arrays) > len(names):
            raise InputError(f"got {len(arrays)} arrays for the inputs {', '.join(names)}")
        given = dict(zip(names, arrays, strict=False))
        out = None
        for name, array in named.items():
            if name in given:
                raise InputError(f"{name} was passed twice")
            if name not in self._inputs:
                if name not in (self._output_name, "out") or out:
                    raise InputError(
                        f"unexpected {name}; the inputs are {', '.join(names)}, "
                        f"and the one output is {self._output_name}"
                    )
                if array is None:
                    continue
                out = name
            given[name] = array
        if missing := [name for name in names if name not in given]:
            raise InputError(f"no array was passed for {', '.join(missing)}")
        arguments = Arguments({name: given[name] for name in (*names, *filter(None, [out]))}, self.device)
        for name, view in arguments.views.items():
            _check(name, view, self._inputs.get(name, self._output))
        if out:
            arguments.check_writable(out)
        return arguments, out


def _check(name: str, view: View, tensor: Tensor) -> None:
    for part in ("shape", "dtype"):
        if getattr(view, part) != getattr(tensor, part):
            raise InputError(
                f"{name} has {part} {getattr(view, part)}, but the graph says {getattr(tensor, part)}"
            )


def load(
    graph: Graph,
    *,
    device: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    max_workspace: int | str | None = None,
    max_shared_memory: int | str | None = None,
    deterministic: bool | None = None,
    allow_tf32: bool | None = None,
) -> Plan:
    """The cached plan for a graph. It never searches, and raises CacheMissError if there is none.

    The limits are part of the cache key. Those left out are the configured ones, and `device` is the
    current one by default.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a tuner.Graph, not a {type(graph).__name__}")
    settings = resolve(
        cache=cache,
        max_workspace=max_workspace,
        max_shared_memory=max_shared_memory,
        deterministic=deterministic,
        allow_tf32=allow_tf32,
    )
    problem = graph.problem()
    ordinal = current_ordinal() if device is None else device
    return Plan(graph, *find(problem, replace(settings, on_miss="error"), ordinal))
