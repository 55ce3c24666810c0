"""A model's symbolic sizes, and the numbers that the user gives them."""

from collections.abc import Iterator, Mapping
from typing import Any

from tuner.graphs.arguments import integer
from tuner.graphs.errors import InputError
from tuner.graphs.importer import Size
from tuner.graphs.tensor import Shape

_MAX_PROBES = 64


class Sizes:
    """Sets the sizes in `graph` that `dims` and `batch` give. A range is set to its largest."""

    def __init__(self, graph: Any, dims: Mapping[str, Size], batch: Size | None) -> None:
        if not isinstance(dims, Mapping):
            raise InputError(f"dims must map the names of symbolic sizes to numbers, not be {dims!r}")
        stored = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
        self.inputs = [value for value in graph.input if value.name not in stored]
        given = {name: _as_range(f"the size {name}", size) for name, size in dims.items()}
        open_axes = list(_open_axes(self.inputs))
        self.symbols = list(dict.fromkeys(name for name, _, _ in open_axes))
        self.unknown = sorted(given.keys() - {n for n, _, _ in _open_axes([*self.inputs, *graph.value_info])})
        leading = [name for name, axis, _ in open_axes if axis == 0]
        # Where an input starts with another size, such as a sequence's length, the batch is the one so named.
        named = [name for name in self.symbols if "batch" in name.lower() and "[" not in name]
        batch_names = named + [name for name in leading if not named or "[" in name]
        self.has_batch = bool(batch_names)
        if batch is not None:
            given = dict.fromkeys(batch_names, _as_range("batch", batch)) | given
        ranged = {name: sizes for name, sizes in given.items() if len(sizes) > 1 and name in self.symbols}
        if len(set(ranged.values())) > 1 or any(axis and name in ranged for name, axis, _ in open_axes):
            raise InputError(
                f"only the batch, on axis 0 of the inputs, can have a range, and {' and '.join(ranged)} "
                "cannot be that; give one number, and build a model for each size"
            )
        self.batch_sizes = next(iter(ranged.values()), None)
        self.batched = {v.name for v in self.inputs if any(name in ranged for name, _, _ in _open_axes([v]))}
        for name, _, dim in _open_axes([*self.inputs, *graph.value_info, *graph.output]):
            if name in given:
                dim.dim_value = given[name][-1]
            elif dim.HasField("dim_value"):
                dim.ClearField("dim_value")
        # Each size that is still open, and whether the batch would set it.
        self.unset = {name: name in batch_names for name in self.symbols if name not in given}

    @property
    def options(self) -> list[str]:
        """What would set the open sizes, on the command line."""
        return [f"--dim {name}=VALUE" + " (or --batch)" * is_batch for name, is_batch in self.unset.items()]


def probes(batch_sizes: range) -> Shape:
    """The batches for which shape arithmetic is worked out: all, or a sample of a long range."""
    if len(batch_sizes) <= _MAX_PROBES:
        return tuple(batch_sizes)
    powers = (2**power + step for power in range(batch_sizes[-1].bit_length()) for step in (-1, 0, 1))
    return tuple(sorted({*batch_sizes[:16], *batch_sizes[-2:], *(n for n in powers if n in batch_sizes)}))


def static_shape(value_type: Any) -> Shape | None:
    tensor = value_type.tensor_type
    if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return tuple(dim.dim_value for dim in tensor.shape.dim)
    return None


def _as_range(name: str, size: Any) -> range:
    if isinstance(size, range) and size and size.step == 1:
        size = size[0], size[-1]
    ends = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    least, largest = (integer(name, end, least=1) for end in ends)
    if least > largest:
        raise InputError(f"{name} runs from {least} to {largest}; give the least first")
    return range(least, largest + 1)


def _open_axes(values: list[Any]) -> Iterator[tuple[str, int, Any]]:
    """The sizes that are no number, each with its axis. One with no name is called like "image[2]"."""
    for value in values:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                name = str(dim.dim_param).strip("?")
                yield name or f"{value.name}[{axis}]", axis, dim
