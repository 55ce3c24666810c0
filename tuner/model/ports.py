"""A model's inputs and outputs: their names, and their tensors at each batch size."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tuner.errors import InputError
from tuner.graphs.arguments import suggestion
from tuner.graphs.batches import resized
from tuner.graphs.builder import Graph
from tuner.graphs.model.schedule import Schedule
from tuner.graphs.tensor import Tensor
from tuner.memo import Memo
from tuner.runtime.arguments import Arguments

# By name, or in the order of declaration. One array stands for a list of one.
Arrays = Mapping[str, Any] | Sequence[Any] | Any

FIXED = 0  # the batch size, and the one bucket, of a graph without a range


class Ports:
    def __init__(self, graph: Graph, schedules: Mapping[int, Schedule]) -> None:
        self._schedules, self._buckets = schedules, sorted(schedules)
        self.batch_sizes, self.batched = graph.batch_sizes, graph._batched_names()
        largest = schedules[self._buckets[-1]]
        self.inputs, self.outputs = largest.inputs, largest.outputs
        self._by_batch: dict[int, tuple[int, dict[str, Tensor], dict[str, int]]] = {}
        # The batch size for each signature of device arrays that have proved usable as they are.
        self.usable = Memo(1024)

    def batch_of(self, inputs: Mapping[str, Any]) -> int:
        sizes = self.batch_sizes
        if sizes is None:
            return FIXED
        name, array = next(each for each in inputs.items() if each[0] in self.batched)
        shape = tuple(getattr(array, "shape", None) or Arguments({name: array}).views[name].shape)
        if not shape or shape[0] not in sizes:
            raise InputError(
                f"{name} has shape {shape}, but the batch must be from {sizes[0]} to {sizes[-1]}"
            )
        return shape[0]

    def at(self, batch: int) -> tuple[int, dict[str, Tensor], dict[str, int]]:
        """A batch's bucket, the inputs' and outputs' tensors, which start the bucket's, and their bytes."""
        if batch not in self._by_batch:
            bucket = self._buckets[bisect_left(self._buckets, batch)]
            tensors = self._schedules[bucket].inputs | self._schedules[bucket].outputs
            for name in self.batched:
                tensors[name] = replace(tensors[name], shape=resized(tensors[name].shape, batch, bucket))
            self._by_batch[batch] = bucket, tensors, {name: t.size_bytes for name, t in tensors.items()}
        return self._by_batch[batch]


def by_name(kind: str, given: Arrays, names: Collection[str], partial: bool = False) -> dict[str, Any]:
    """The arrays in the order of `names`. Unless `partial`, none may be missing."""
    if not isinstance(given, Mapping):
        arrays = given if isinstance(given, list | tuple) else [given]
        if len(arrays) != len(names):
            raise InputError(f"got {len(arrays)} arrays for the {len(names)} {kind}s {', '.join(names)}")
        return dict(zip(names, arrays, strict=True))
    for name in given:
        if name not in names:
            way_out = suggestion(str(name), names) if names else "it has none"
            raise InputError(f"the model has no {kind} {name!r}; {way_out}")
    if not partial and len(given) < len(names):
        raise InputError(f"no array was passed for {', '.join(name for name in names if name not in given)}")
    return {name: given[name] for name in names if name in given}
