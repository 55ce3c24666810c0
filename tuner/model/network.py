"""What all of a model's runtimes share: the weights on the device, and each bucket's launches."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tuner.cuda.driver import call, private_stream
from tuner.execution.executable import Executable
from tuner.graphs.model.folding import Computed
from tuner.graphs.model.schedule import Schedule, Task
from tuner.graphs.model.weights import Constants, Weight, memory_image
from tuner.graphs.tensor import block_bytes
from tuner.model.parts import Parts
from tuner.model.untuned import UntunedExecutable
from tuner.providers.cudnn.handles import Handle
from tuner.runtime.allocators import Allocator, Block, note_copy

Image = tuple[Weight, np.ndarray]  # with its bytes as they lie on the device


class _Launch(NamedTuple):
    task: Task
    executable: Executable | UntunedExecutable
    # For each pointer: a buffer's number and an offset into it. A weight is its address into buffer -1.
    refs: tuple[tuple[int, int], ...]
    repacked: int  # the address of the constants as its plan wants them


class Bucket:
    """A schedule, ready to launch. A runtime's memory holds its arena and then the plans' workspace."""

    def __init__(self, schedule: Schedule, launches: Sequence[_Launch]) -> None:
        self.schedule = schedule
        self.launches = launches
        self.memory_bytes = schedule.arena_bytes + max(each.executable.workspace_bytes for each in launches)

    def launch(self, memory: int, stream: int, handle: Handle, ports: Sequence[int] = ()) -> None:
        """`ports` holds the addresses of the inputs and outputs, where those are not in the arena."""
        bases, workspace = self._bases(memory), memory + self.schedule.arena_bytes
        bases[: len(ports)] = ports
        for _, executable, refs, repacked in self.launches:
            executable.launch(
                [bases[buffer] + by for buffer, by in refs], workspace, repacked, stream, handle
            )

    def repack(self, changed: set[Weight], memory: int, stream: int, handle: Handle) -> None:
        bases, workspace = self._bases(memory), memory + self.schedule.arena_bytes
        for task, executable, refs, repacked in self.launches:
            if repacked and isinstance(executable, Executable) and not changed.isdisjoint(task.locations):
                executable.prepare(
                    [bases[buffer] + by for buffer, by in refs], workspace, repacked, stream, handle
                )

    def _bases(self, memory: int) -> list[int]:
        return [*(memory + offset for offset in self.schedule.offsets_bytes), 0]


class Network:
    """Nothing here ever moves: new constants are written in place, so captured graphs see them."""

    def __init__(
        self, schedules: Mapping[int, Schedule], parts: Parts, allocator: Allocator, ordinal: int
    ) -> None:
        self._allocator, self._ordinal = allocator, ordinal
        weights = _weights(schedules)
        tasks = [task for schedule in schedules.values() for task in schedule.tasks]
        sizes = [weight.tensor.size_bytes for weight in weights]
        sizes += [parts.executables[task.work].constant_bytes for task in tasks]
        self.block = Block(allocator, sum(map(block_bytes, sizes)), ordinal)
        addresses = accumulate(map(block_bytes, sizes), initial=self.block.pointer)
        self._addresses = {weight: next(addresses) for weight in weights}

        def launch(task: Task) -> _Launch:
            executable, repacked = parts.executables[task.work], next(addresses)
            refs = tuple(
                (at, by) if isinstance(at, int) else (-1, self._addresses[at] + by)
                for at, by in zip(task.locations, task.offsets_bytes, strict=True)
            )
            return _Launch(task, executable, refs, repacked if executable.constant_bytes else 0)

        self.buckets = {size: Bucket(each, list(map(launch, each.tasks))) for size, each in schedules.items()}
        self.memory_bytes = max(bucket.memory_bytes for bucket in self.buckets.values())

    def images(self, constants: Constants, changed: Collection[str]) -> list[Image]:
        """The weights that follow from a changed constant and lack none."""
        return [
            (weight, memory_image(weight, constants))
            for weight in _complete(self._addresses, constants)
            if any(name in changed for name in weight.names)
        ]

    def first_images(self, constants: Constants, folded: Mapping[str, memoryview]) -> Iterator[Image]:
        """The weights that lack no constant. One at a time, since fresh memory for all is slow to get."""
        for weight in _complete(self._addresses, constants):
            data = folded.get(weight.digest) if isinstance(weight, Computed) else None
            if data is not None and len(data) == weight.tensor.size_bytes:
                yield weight, np.frombuffer(data, np.uint8)
            else:
                yield weight, memory_image(weight, constants)

    def upload(self, images: Iterable[Image], memory: int, handle: Handle) -> None:
        """Write weights while no run is in flight, with the `memory` and `handle` of a runtime."""
        changed = set()
        with private_stream(self._ordinal) as stream:
            try:
                for weight, image in images:
                    note_copy(
                        self._allocator, f"{', '.join(weight.names) or 'a table'} to the device", image.size
                    )
                    call("cuMemcpyAsync", self._addresses[weight], image.ctypes.data, image.size, stream)
                    call("cuStreamSynchronize", stream)  # the next image may take this one's memory
                    changed.add(weight)
                for bucket in self.buckets.values():
                    bucket.repack(changed, memory, stream, handle)
            finally:
                call("cuStreamSynchronize", stream)


def folded_weights(schedules: Mapping[int, Schedule], constants: Constants) -> dict[str, memoryview]:
    """Those that take much longer to compute than to read, by their digests."""
    return {
        weight.digest: memory_image(weight, constants).data
        for weight in _complete(_weights(schedules), constants)
        if isinstance(weight, Computed) and weight.needs_arithmetic
    }


def _weights(schedules: Mapping[int, Schedule]) -> list[Weight]:
    return list(dict.fromkeys(weight for schedule in schedules.values() for weight in schedule.weights))


def _complete(weights: Iterable[Weight], constants: Constants) -> Iterator[Weight]:
    return (weight for weight in weights if all(name in constants for name in weight.names))
