"""Plans: a graph's winner, built and ready to run."""

import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from tuner.cache import Entry
from tuner.cuda.driver import on_device
from tuner.cuda.streams import resolve_stream
from tuner.errors import InputError
from tuner.execution.executable import Executable
from tuner.graphs.builder import Graph
from tuner.graphs.describe import describe
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Tensor
from tuner.knob_spaces.trials import Trial
from tuner.memo import Memo
from tuner.providers.platform import current_ordinal
from tuner.runtime.allocators import Allocator, resolve_allocator
from tuner.runtime.arguments import Arguments
from tuner.runtime.arrays import OTHER_KIND, Library, View, cupy_library, library_of
from tuner.runtime.captures import release_memory
from tuner.runtime.holds import Hold
from tuner.runtime.launcher import Launcher
from tuner.settings import resolve
from tuner.tuning.lookup import find


class BoundPlan:
    """A plan with its arrays fixed, from `Plan.bind`. It keeps them alive.

    A PyTorch tensor that is given other memory is followed there, and checked again as `bind` checks it.
    """

    def __init__(
        self,
        launcher: Launcher,
        library: Library,
        arrays: list[Any],
        output: Any,
        rebind: Callable[[], list[Any]] | None = None,
    ) -> None:
        self._launcher = launcher
        self._library = library
        self._ordinal = launcher.executable.ordinal
        self._output = output
        self._note_written = partial((library_of(output) or cupy_library()).note_written, (output,))
        self._rebind = rebind or arrays.copy
        self._fix(arrays)

    @property
    def output(self) -> Any:
        """The array that every call writes."""
        return self._output

    def __call__(self, stream: Any = None) -> Any:
        """Queue the work on `stream`, or else the first array's library's current one, and give `output`."""
        ordinal = self._ordinal
        stream = self._library.stream(ordinal) if stream is None else resolve_stream(stream, ordinal)
        if self._fixed[0].moved():
            self._fix(self._rebind())
        _, arrays, pointers = self._fixed
        self._note_written()
        self._launcher.run_bound(self._library, arrays, pointers, stream)
        return self._output

    def refresh_constants(self) -> None:
        """Have the next run read the constant inputs again, after they were changed in place."""
        self._launcher.forget_constants()

    def _fix(self, arrays: list[Any]) -> None:
        """In one assignment, since other threads may be calling."""
        self._fixed = Hold(arrays), arrays, tuple(map(self._library.pointer, arrays))


class Plan:
    """Call it with an array for each of the graph's inputs, by name or in the order of their declaration.

    The output is returned. To have it written in place, pass an array under the output's name or `out`.
    The work goes on `stream`, or else on the current stream of the first input's library.
    """

    def __init__(
        self, graph: Graph, entry: Entry, executable: Executable, allocator: Allocator | None = None
    ) -> None:
        self._inputs = graph.input_tensors
        ((self._output_name, self._output),) = graph.output_tensors.items()
        self._tensors = {"out": self._output, **graph.output_tensors, **self._inputs}
        self._order = graph.input_names
        self._problem = entry.key.problem
        self._winner = entry.winner
        inputs = [self._inputs[name] for name in self._order]
        self._launcher = Launcher(executable, self._problem.constants, inputs, [self._output], allocator)
        self._launchers = weakref.WeakSet([self._launcher])  # with those of its bound plans
        # For calls that need no copies: how to pick the inputs from their arrays, and where the output is.
        self._routes = Memo(64)
        self._known_route = self._routes.get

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

    def __call__(self, /, *arrays: Any, stream: Any = None, **named: Any) -> Any:
        if stream is not None:
            stream = resolve_stream(stream, self.device)
        values = (*arrays, *named.values())
        key = None
        if values and (library := library_of(values[0])):
            try:
                key = (*named, *map(library.signature, values))
                route = self._known_route(key)
            except OTHER_KIND:
                key = route = None
            if route:
                pick, out = route
                return self._launcher.run(library, pick(values), None if out is None else values[out], stream)
        return self._checked_call(arrays, named, stream, key)

    def bind(self, /, *arrays: Any, **named: Any) -> BoundPlan:
        """Fix the arrays, given as for a call. Without an output, one is allocated.

        An array that could be used only through a copy is refused.
        """
        given, out = self._by_name(arrays, named)
        library, shared = library_of(next(iter(given.values()))) or cupy_library(), self._launcher
        if out is None:
            out, tensor = self._output_name, self._output
            with on_device(self.device):
                given[out] = library.empty(tensor.shape, tensor.strides, tensor.dtype, self.device)
        constants, tensors = self._problem.constants, (shared.inputs, shared.outputs)
        launcher = Launcher(shared.executable, constants, *tensors, shared.allocator, eager=True)
        self._launchers.add(launcher)
        in_place = partial(_in_place, launcher, self._tensors, self._order, given, out)
        return BoundPlan(launcher, library, in_place(), given[out], in_place)

    def refresh_constants(self) -> None:
        """Have the next run, bound or not, read the constant inputs again, after a change in place."""
        for launcher in list(self._launchers):
            launcher.forget_constants()

    def __repr__(self) -> str:
        return f"<Plan for {describe(self._problem)} on GPU {self.device}>"

    def _checked_call(
        self, arrays: tuple[Any, ...], named: dict[str, Any], stream: int | None, key: Hashable
    ) -> Any:
        given, out = self._by_name(arrays, named)
        library = library_of(next(iter(given.values()))) or cupy_library()
        with on_device(self.device), nullcontext() if stream is None else library.using(stream, self.device):
            arguments = _checked(self._launcher, self._tensors, given, out)
            used = {name: arguments.conformed(name, tensor) for name, tensor in self._inputs.items()}
            if out:
                used[out] = arguments.target(out, self._output)
            if key and all(used[name] is array for name, array in given.items()):
                place = [*list(self._inputs)[: len(arrays)], *named].index
                self._routes.keep(key, (itemgetter(*map(place, self._order)), place(out) if out else None))
            inputs = [used[name] for name in self._order]
            return arguments.delivered(self._launcher.run(library, inputs, used[out] if out else None), out)

    def _by_name(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        """The inputs in the order of their declaration, then any output; and that output's name."""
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
        return {name: given[name] for name in (*names, *filter(None, [out]))}, out


def _checked(
    launcher: Launcher, tensors: Mapping[str, Tensor], given: dict[str, Any], out: str | None
) -> Arguments:
    arguments = Arguments(given, launcher.executable.ordinal, launcher.allocator)
    for name, view in arguments.views.items():
        _check(name, view, tensors[name])
    if out:
        arguments.check_writable(out)
    return arguments


def _in_place(
    launcher: Launcher, tensors: Mapping[str, Tensor], order: Sequence[str], given: dict[str, Any], out: str
) -> list[Any]:
    """The arrays as the launcher takes them, where they lie now. None may need a copy."""
    arguments = _checked(launcher, tensors, given, out)
    pointers = {name: arguments.library.pointer(array) for name, array in arguments.arrays.items()}
    for name, view in arguments.views.items():
        tensor = tensors[name]
        if name in arguments.uploaded:
            rule = "is in host memory that the GPU cannot use in place; pass a device or pinned array"
        elif not tensor.has_strides(view.strides):
            rule = f"has strides {view.strides}; pass an array with the graph's, {tensor.strides}"
        elif pointers[name] % ALIGNMENT_BYTES:
            rule = f"does not start at a multiple of {ALIGNMENT_BYTES} bytes; pass an array that does"
        elif name == out and not launcher.can_write([pointers[each] for each in order], pointers[out]):
            rule = "overlaps an input; pass another array"
        else:
            continue
        raise InputError(f"a bound plan makes no copies, but {name} {rule}")
    return [arguments.arrays[name] for name in (*order, out)]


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
    cold_l2: bool | None = None,
    allocator: Allocator | str | None = None,
    fast_accumulation: bool | None = None,
) -> Plan:
    """The cached plan for a graph. It never searches, and raises CacheMissError if there is none.

    The limits are part of the cache key. Those left out are the configured ones, and `device` is the
    current one by default. Workspaces and repacked constants come from `allocator`, or else from the
    library of the arrays.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a tuner.Graph, not a {type(graph).__name__}")
    settings = resolve(
        cache=cache,
        max_workspace=max_workspace,
        max_shared_memory=max_shared_memory,
        deterministic=deterministic,
        allow_tf32=allow_tf32,
        cold_l2=cold_l2,
        fast_accumulation=fast_accumulation,
    )
    problem = graph.problem()
    if device is not None and type(device) is not int:
        raise InputError(f"device must be a GPU's ordinal, such as 0, not {device!r}")
    chosen = None if allocator is None else resolve_allocator(allocator)
    ordinal = current_ordinal() if device is None else device
    release_memory()
    return Plan(graph, *find(problem, replace(settings, on_miss="error"), ordinal), chosen)
