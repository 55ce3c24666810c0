"""From a one-shot call to its plan. A call like an earlier one costs a dictionary lookup."""

import re
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

from msgspec.structs import replace

from tuner import memo, settings
from tuner.cuda.driver import is_capturing, on_device
from tuner.errors import CacheMissError, InputError
from tuner.execution.executable import Executable
from tuner.graphs.describe import describe as in_words
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import AnyProblem, Problem
from tuner.graphs.tensor import Shape, Tensor, packed
from tuner.runtime.allocators import Allocator, resolve_allocator
from tuner.runtime.arguments import Arguments, usable
from tuner.runtime.arrays import OTHER_KIND, library_of
from tuner.runtime.launcher import Launcher
from tuner.tuning.lookup import find

# Takes the tensors by name, then the call's other arguments. Gives the problem, and the result as the
# caller sees it, which may lack size-1 axes of the problem's.
Describe = Callable[..., tuple[AnyProblem, Tensor]]

_launchers = memo.Memo(2048)  # by the arguments of calls that need no copies
_by_tensors = memo.Memo(2048)
_executables = memo.Memo(2048)
_known_launcher = _launchers.get
_allocator: Allocator | None = None


def set_allocator(allocator: Allocator | str | None) -> None:
    """Choose where the one-shot functions get their workspaces. None means the arrays' own library."""
    global _allocator
    _allocator = None if allocator is None else resolve_allocator(allocator)
    _launchers.clear()
    _by_tensors.clear()


def dispatch(
    describe: Describe, names: tuple[str, ...], given: tuple[Any, ...], out: Any, options: tuple[Any, ...]
) -> Any:
    """Run an operation on the arrays `given` under `names`. Those that are None are left out."""
    key: tuple[Any, ...] | None = None
    if library := library_of(given[0]):
        try:
            signature = library.signature
            # Written out, since a loop over the arrays shows in the call's time.
            if len(given) == 2 or (len(given) > 2 and given[2] is None and given[-1] is None):
                inputs: Sequence[Any] = given[:2]
                key = (describe, options, signature(given[0]), signature(given[1]))
                if out is not None:
                    key += (signature(out),)
            else:
                inputs = [array for array in given if array is not None]
                key = (describe, options, *map(signature, given), signature(out))
            try:
                launcher = _known_launcher(key)
            except TypeError:
                key = (describe, _frozen(options), *key[2:])
                launcher = _known_launcher(key)
        except OTHER_KIND:
            key = launcher = None  # an array of another kind, or an odd argument
        if launcher:
            return launcher.run(library, inputs, out)
    named = {
        n: array
        for place, (n, array) in enumerate(zip(names, given, strict=True))
        if place < 2 or array is not None
    }
    return _first_call(describe, named, out, options, key)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _first_call(
    describe: Describe, named: dict[str, Any], out: Any, options: tuple[Any, ...], key: Hashable
) -> Any:
    since = memo.now()
    arguments = Arguments(named if out is None else named | {"out": out}, allocator=_allocator)
    out_name = None if out is None else "out"
    if out_name:
        arguments.check_writable(out_name)
    with on_device(arguments.ordinal):
        if any(0 in view.shape for view in arguments.views.values()):
            return arguments.delivered(_run_empty(describe, arguments, options), out_name)
        tensors = {name: usable(view) for name, view in arguments.views.items()}
        problem, result = describe(tensors, *options)
        shown = tuple(tensors[name] for name in named)
        launcher = _by_tensors.get((problem, shown, result, arguments.ordinal))
        if launcher is None:
            executable = _executable(problem, arguments, since)
            launcher = Launcher(executable, problem.constants, shown, [result], _allocator)
            _by_tensors.keep((problem, shown, result, arguments.ordinal), launcher, since, [problem])

        inputs = [arguments.conformed(name, tensors[name]) for name in named]
        target = arguments.target(out_name, result)
        if (
            key
            and target is out
            and all(used is given for used, given in zip(inputs, named.values(), strict=True))
        ):
            _launchers.keep(key, launcher, since, [problem])
        return arguments.delivered(launcher.run(arguments.library, inputs, target), out_name)


def _executable(problem: AnyProblem, arguments: Arguments, since: int) -> Executable:
    ordinal = arguments.ordinal
    if executable := _executables.get((problem, ordinal)):
        return executable
    in_force = settings.current()
    capturing = is_capturing(arguments.library.stream(ordinal))
    try:
        _, executable = find(problem, replace(in_force, on_miss="error") if capturing else in_force, ordinal)
    except CacheMissError as error:
        if not capturing:
            raise
        raise CacheMissError(
            f"no plan is cached for {in_words(problem)}, and none is searched for while the stream is "
            "capturing; make the same call once before the capture, which is unharmed"
        ) from error
    _executables.keep((problem, ordinal), executable, since, [problem])
    return executable


def _run_empty(describe: Describe, arguments: Arguments, options: tuple[Any, ...]) -> Any:
    """The result where an array has no elements: empty too, or the epilogue of a sum of nothing."""
    views, library = arguments.views, arguments.library
    # Shapes are checked with each 0 replaced by a size that occurs nowhere else.
    sizes = {size for view in views.values() for size in view.shape}
    marker = 1_000_003 + max(sizes)
    if DTYPES[next(iter(views.values())).dtype].is_integer:  # whose sums may not be so long
        marker = next(size for size in count(100_003) if size not in sizes)

    def marked(shape: Shape) -> Shape:
        return tuple(size or marker for size in shape)

    tensors = {name: packed(marked(view.shape), view.dtype) for name, view in views.items()}
    try:
        problem, result = describe(tensors, *options, sizes=marked)
    except InputError as error:
        raise InputError(re.sub(rf"\b{marker}\b", "0", str(error))) from None
    if isinstance(problem, Problem) and problem.conv:
        (first, a), (second, b), *_ = views.items()
        if 0 in a.shape[1:] + b.shape[1:] or marker in problem.w.shape:
            raise InputError(f"only the batch may be empty, but {first} is {a.shape} and {second} {b.shape}")
    shape = tuple(0 if size == marker else size for size in result.shape)
    if 0 not in shape and problem.epilogue:
        return _epilogue_of_zero(describe, arguments, options)
    strides = packed([size or 1 for size in shape], result.dtype).strides
    array = library.empty(shape, strides, result.dtype, arguments.ordinal)
    library.zero(array)
    return array


def _epilogue_of_zero(describe: Describe, arguments: Arguments, options: tuple[Any, ...]) -> Any:
    """A matmul over k = 0 equals one of zeros over k = 1."""
    arrays = {name: array for name, array in arguments.arrays.items() if name != "out"}
    for name, view in list(arguments.views.items())[:2]:
        tensor = packed([size or 1 for size in view.shape], view.dtype)
        arrays[name] = arguments.library.empty(tensor.shape, tensor.strides, tensor.dtype, arguments.ordinal)
        arguments.library.zero(arrays[name])
    return _first_call(describe, arrays, None, options, None)
