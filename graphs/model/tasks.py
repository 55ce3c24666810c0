"""A schedule: tasks on numbered buffers, each of which has a place in the arena."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from msgspec import Struct

from tuner.graphs import nodes
from tuner.graphs.core import GraphCore
from tuner.graphs.formulations.sketch import Affine, Indices
from tuner.graphs.model.arena import Lifetime, arrange
from tuner.graphs.model.weights import Shares, Weight
from tuner.graphs.model.work import Work
from tuner.graphs.problem import Step
from tuner.graphs.stages import ALIGNMENT_BYTES, Ref
from tuner.graphs.tensor import Tensor, packed

# The number of a buffer in the arena, or a weight.
Location = int | Weight


class Task(Struct, frozen=True):
    """A problem to tune, or work that needs no tuning, with each pointer's location and offset into that."""

    work: Work
    locations: tuple[Location, ...]
    offsets_bytes: tuple[int, ...]


class Schedule(Struct, frozen=True):
    """Buffers are numbered: the inputs that are not constant, the outputs, and then the intermediates.

    Inputs and outputs are dense. They have room in the arena too, for runs that must copy them.
    """

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    tasks: tuple[Task, ...]
    offsets_bytes: tuple[int, ...]
    arena_bytes: int
    notes: tuple[str, ...] = ()  # sentences on what does not run as the graph may lead one to expect

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(at for t in self.tasks for at in t.locations if not isinstance(at, int)))


class Stored(NamedTuple):
    """Where a value lies."""

    tensor: Tensor
    location: Location
    offset_bytes: int = 0

    @property
    def is_aligned(self) -> bool:
        return self.offset_bytes % ALIGNMENT_BYTES == 0

    def seen_as(self, tensor: Tensor, offset_bytes: int = 0) -> "Stored":
        return Stored(tensor, self.location, self.offset_bytes + offset_bytes)

    def is_at(self, other: "Stored") -> bool:
        return self[1:] == other[1:] and self.tensor.has_strides(other.tensor.strides)


# Each step of an epilogue, with where its operand lies.
Steps = list[tuple[Step, Stored | None]]


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_dense:
        return tensor
    return packed(tensor.shape, tensor.dtype, None if tensor.overlaps else tensor.order)


class Tasks:
    """A schedule in the making."""

    def __init__(self, graph: GraphCore) -> None:
        self.tasks: list[Task] = []
        self._sizes_bytes: list[int] = []
        self.inputs = {name: self.buffer(dense(tensor)) for name, tensor in graph._run_inputs().items()}
        self.outputs = {name: self.buffer(dense(tensor)) for name, tensor in graph.output_tensors.items()}

    def buffer(self, tensor: Tensor) -> Stored:
        self._sizes_bytes.append(tensor.size_bytes)
        return Stored(tensor, len(self._sizes_bytes) - 1)

    def add(self, work: Work, *pointers: Stored) -> None:
        locations = tuple(each.location for each in pointers)
        self.tasks.append(Task(work, locations, tuple(each.offset_bytes for each in pointers)))

    def copy(self, x: Stored, target: Stored, steps: Steps | None = None) -> Stored:
        indices = Indices()
        self._gather(x, target, indices, [indices.axis(n) for n in x.tensor.shape], steps or [])
        return target

    def average(self, x: Stored, target: Stored, node: nodes.AvgPool, steps: Steps) -> None:
        window, indices = node.window, Indices()
        n, c, *spatial = (indices.axis(size) for size in target.tensor.shape)
        axes = zip(spatial, window.stride, window.size, window.padding, strict=True)
        at = [n, c, *(index * stride + indices.sum(taps) - pad for index, stride, taps, pad in axes)]
        counts = window.counts(x.tensor.shape, node.count_include_pad)
        if all(len(set(along)) == 1 for along in counts):
            steps = [(Step("scale", value=1 / prod(along[0] for along in counts)), None), *steps]
        else:
            shares = Shares(packed((1, 1, *target.tensor.shape[2:]), "float32"), counts)
            steps = [(Step("mul", shares.tensor), Stored(shares.tensor, shares)), *steps]
        self._gather(x, target, indices, at, steps)

    def scheduled(self, notes: tuple[str, ...] = ()) -> Schedule:
        """A buffer lives from the first task that touches any part or view of it to the last."""
        first = dict.fromkeys(range(len(self.inputs)), -1)
        last = dict(first)
        for number, task in enumerate(self.tasks):
            for buffer in task.locations:
                if isinstance(buffer, int):
                    first.setdefault(buffer, number)
                    last[buffer] = number
        last |= {len(self.inputs) + number: len(self.tasks) for number in range(len(self.outputs))}
        sizes = enumerate(self._sizes_bytes)
        offsets, size_bytes = arrange([Lifetime(n, first[b], last[b]) for b, n in sizes])
        inputs, outputs = (
            {name: at.tensor for name, at in each.items()} for each in (self.inputs, self.outputs)
        )
        return Schedule(inputs, outputs, tuple(self.tasks), offsets, size_bytes, notes)

    def _gather(
        self, x: Stored, target: Stored, indices: Indices, coordinates: Sequence[Affine], steps: Steps
    ) -> None:
        pointers = (x, *(at for _, at in steps if at), target)
        refs = (Ref(number, each.offset_bytes) for number, each in enumerate(pointers))
        self.add(indices.stage(target.tensor, x.tensor, coordinates, (s for s, _ in steps), *refs), *pointers)
