"""From a one-shot call to its plan. A call like an earlier one costs a dictionary lookup."""

import re
from collections.abc import Callable, Hashable
from typing import Any

from graphs.problem import Problem
from graphs.tensor import Shape, Tensor, packed
from tuner import settings
from tuner.backend.driver import on_device
from tuner.errors import InputError
from tuner.runtime.arguments import Arguments, usable
from tuner.runtime.arrays import library_of
from tuner.runtime.executable import Executable
from tuner.runtime.finding import find
from tuner.runtime.launcher import Launcher

_MOST_REMEMBERED = 2048

# Takes the tensors by name, then the call's other arguments. Gives the problem, and the result as the
# caller sees it, which may lack size-1 axes of the problem's.
Describe = Callable[..., tuple[Problem, Tensor]]


class _Memory:
    """What was found under one set of settings."""

    def __init__(self, in_force: settings.Settings | None) -> None:
        self.settings = in_force
        self.launchers: dict[Hashable, Launcher] = {}
        self.executables: dict[tuple[Problem, int], Executable] = {}


_memory = _Memory(None)


def forget() -> None:
    """Look every problem up again, because the cache has a new winner."""
    global _memory
    _memory = _Memory(None)


def dispatch(
    describe: Describe, names: tuple[str, ...], given: tuple[Any, ...], out: Any, options: tuple[Any, ...]
) -> Any:
    """Run an operation on the arrays `given` under `names`. Those that are None are left out."""
    global _memory
    memory = _memory
    if memory.settings is not settings.current():
        memory = _memory = _Memory(settings.current())
    key = None
    if library := library_of(given[0]):
        try:
            key = (describe, options, *map(library.signature, given), library.signature(out))
            try:
                launcher = memory.launchers.get(key)
            except TypeError:
                key = (describe, _frozen(options), *key[2:])
                launcher = memory.launchers.get(key)
        except (AttributeError, TypeError, RuntimeError):
            key = launcher = None  # an array of another kind, or an odd argument
        if launcher:
            return launcher.run(library, [array for array in given if array is not None], out)
    named = {
        n: array
        for place, (n, array) in enumerate(zip(names, given, strict=True))
        if place < 2 or array is not None
    }
    return _first_call(describe, named, out, options, memory, key)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _first_call(
    describe: Describe,
    named: dict[str, Any],
    out: Any,
    options: tuple[Any, ...],
    memory: _Memory,
    key: Hashable,
) -> Any:
    arguments = Arguments(named if out is None else named | {"out": out})
    out_name = None if out is None else "out"
    if out_name:
        arguments.check_writable(out_name)
    with on_device(arguments.ordinal):
        if any(0 in view.shape for view in arguments.views.values()):
            return arguments.delivered(_run_empty(describe, arguments, options), out_name)
        tensors = {name: usable(view) for name, view in arguments.views.items()}
        problem, result = describe(tensors, *options)
        executable = memory.executables.get((problem, arguments.ordinal))
        if executable is None:
            _, executable = find(problem, memory.settings or settings.current(), arguments.ordinal)
            _remember(memory.executables, (problem, arguments.ordinal), executable)
        launcher = Launcher(problem, executable, [*(tensors[name] for name in named), result])

        inputs = [arguments.conformed(name, tensors[name]) for name in named]
        in_place = out is not None and result.has_strides(arguments.views["out"].strides)
        target = arguments.arrays["out"] if in_place else None
        if (
            key
            and target is out
            and all(used is given for used, given in zip(inputs, named.values(), strict=True))
        ):
            _remember(memory.launchers, key, launcher)
        return arguments.delivered(launcher.run(arguments.library, inputs, target), out_name)


def _remember(memo: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(memo) >= _MOST_REMEMBERED:
        memo.pop(list(memo)[0], None)  # noqa: RUF015 (a copy, as other threads may be adding to it)
    memo[key] = value


def _run_empty(describe: Describe, arguments: Arguments, options: tuple[Any, ...]) -> Any:
    """The result where an array has no elements: empty too, or the epilogue of a sum of nothing."""
    views, library = arguments.views, arguments.library
    # Shapes are checked with each 0 replaced by a size that occurs nowhere else.
    marker = 1_000_003 + max(size for view in views.values() for size in view.shape)

    def marked(shape: Shape) -> Shape:
        return tuple(size or marker for size in shape)

    tensors = {name: packed(marked(view.shape), view.dtype) for name, view in views.items()}
    try:
        problem, result = describe(tensors, *options, sizes=marked)
    except InputError as error:
        raise InputError(re.sub(rf"\b{marker}\b", "0", str(error))) from None
    (first, a), (second, b), *_ = views.items()
    if problem.conv and (0 in a.shape[1:] + b.shape[1:] or marker in problem.w.shape):
        raise InputError(f"only the batch may be empty, but {first} is {a.shape} and {second} {b.shape}")
    shape = tuple(0 if size == marker else size for size in result.shape)
    if 0 not in shape and problem.epilogue:
        return _epilogue_of_zero(describe, arguments, options, problem)
    strides = packed([size or 1 for size in shape], result.dtype).strides
    array = library.empty(shape, strides, result.dtype, arguments.ordinal)
    library.zero(array)
    return array


def _epilogue_of_zero(
    describe: Describe, arguments: Arguments, options: tuple[Any, ...], problem: Problem
) -> Any:
    """A matmul over k = 0 equals one of zeros over k = 1."""
    arrays = {name: array for name, array in arguments.arrays.items() if name != "out"}
    for name in list(arrays)[:2]:
        tensor = packed([size or 1 for size in arguments.views[name].shape], problem.dtype)
        arrays[name] = arguments.library.empty(tensor.shape, tensor.strides, tensor.dtype, arguments.ordinal)
        arguments.library.zero(arrays[name])
    return _first_call(describe, arrays, None, options, _memory, None)
