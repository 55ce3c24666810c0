"""One run's arrays: checked, and either used where they lie or copied through the arena."""

from collections.abc import Hashable, Mapping
from itertools import chain, combinations
from typing import Any

import numpy as np

from tuner.cuda.driver import call, is_capturing
from tuner.cuda.managed_memory import managed_ranges, mapped_address, prefetch
from tuner.errors import InputError
from tuner.graphs.model.schedule import Schedule
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Tensor
from tuner.model.host import check_array, host_empty, host_view, lies_as
from tuner.model.ports import Ports
from tuner.runtime.allocators import Allocator, note_copy
from tuner.runtime.arguments import Arguments
from tuner.runtime.arrays import SUSPECT_ADDRESS, Library, cupy_library, library_of, note_written


def leading_library(arrays: Mapping[str, Any]) -> Library:
    """Whose current stream a run goes on: the first device array's, else a pinned tensor's, else CuPy's."""
    on_device = (array for name, array in arrays.items() if host_view(name, array) is None)
    pinned = (array for array in arrays.values() if hasattr(array, "is_pinned") and array.is_pinned())
    return library_of(next(chain(on_device, pinned), None)) or cupy_library()


class Transfer:
    """Make and use it with the device current, and the run's stream current in `library`.

    Outputs that are not given are made: on the host if `to_host` is set or no array is on the device.
    """

    def __init__(
        self,
        ports: Ports,
        given: Mapping[str, Any],
        library: Library,
        allocator: Allocator,
        ordinal: int,
        to_host: bool,
    ) -> None:
        self._library, self._allocator, self._ordinal = library, allocator, ordinal
        self._inputs = ports.inputs
        self.stream = library.stream(ordinal)
        self.capturing = is_capturing(self.stream)
        self.on_host: dict[str, np.ndarray] = {}
        self._arguments: Arguments | None = None
        # What the GPU reads or writes for each input and output: the caller's array, or a dense stand-in.
        self.dense: dict[str, Any] = {}
        # The checks take as long as a small network does, so arrays like ones that passed are spared them.
        signature = _signature(given, library, to_host)
        if (batch := ports.usable.get(signature)) is not None:
            self.bucket, self._tensors, self._sizes_bytes = ports.at(batch)
            for name, tensor in self._tensors.items():
                self.dense[name] = given[name] if name in given else self._empty(tensor)
            arrays = self.dense
        else:
            batch = ports.batch_of(given)
            self.bucket, self._tensors, self._sizes_bytes = ports.at(batch)
            arrays = self._place(ports, given, to_host)
            if signature and not self.on_host and all(self.dense[name] is given[name] for name in given):
                ports.usable.keep(signature, batch)
        self.outputs = {name: arrays[name] for name in ports.outputs}
        self.pointers = {
            name: array.ctypes.data if name in self.on_host else library.pointer(array)
            for name, array in self.dense.items()
        }
        for name, pointer in self.pointers.items():
            if pointer < SUSPECT_ADDRESS and name not in self.on_host:
                library.view(name, self.dense[name])
        self._outputs_overlap_inputs = self._check_overlaps()
        for name in ports.outputs:
            if name in given:
                note_written(given[name])
        if not self.capturing:
            names = [name for name in given if name not in self.on_host]
            pointers, sizes_bytes = (
                map(self.pointers.__getitem__, names),
                map(self._sizes_bytes.__getitem__, names),
            )
            if managed := managed_ranges(pointers, sizes_bytes):
                prefetch(managed, ordinal, self.stream)

    def fits(self, schedule: Schedule) -> bool:
        """Whether the schedule's tasks can run on these arrays themselves."""
        whole = schedule.inputs | schedule.outputs
        return not (self.on_host or self._outputs_overlap_inputs) and all(
            tensor.shape == whole[name].shape and not self.pointers[name] % ALIGNMENT_BYTES
            for name, tensor in self._tensors.items()
        )

    def copy_in(self, schedule: Schedule, arena: int) -> None:
        for (name, whole), offset in zip(schedule.inputs.items(), schedule.offsets_bytes, strict=False):
            size_bytes = self._sizes_bytes[name]
            note_copy(self._allocator, f"{name} to the arena", size_bytes)
            call("cuMemcpyAsync", arena + offset, self.pointers[name], size_bytes, self.stream)
            if spare_bytes := whole.size_bytes - size_bytes:
                # A plan may multiply other items' elements by zero, which leftover NaNs would survive.
                call("cuMemsetD8Async", arena + offset + size_bytes, 0, spare_bytes, self.stream)

    def copy_out(self, schedule: Schedule, arena: int) -> None:
        for name, offset in zip(
            schedule.outputs, schedule.offsets_bytes[len(schedule.inputs) :], strict=False
        ):
            size_bytes = self._sizes_bytes[name]
            note_copy(self._allocator, f"{name} from the arena", size_bytes)
            call("cuMemcpyAsync", self.pointers[name], arena + offset, size_bytes, self.stream)

    def finish(self) -> None:
        """Pass outputs on from their stand-ins."""
        for name in self.outputs:
            dense = self.dense[name]
            if name in self.on_host:
                if dense is not self.on_host[name]:
                    call("cuStreamSynchronize", self.stream)
                    self.on_host[name][...] = dense
            elif self._arguments and (own := self._arguments.arrays.get(name, dense)) is not dense:
                note_copy(self._allocator, f"{name} to its own strides", self._sizes_bytes[name])
                self._library.copy(own, dense)
        if self._arguments:
            self._arguments.finish()

    def _place(self, ports: Ports, given: Mapping[str, Any], to_host: bool) -> dict[str, Any]:
        """Check the arrays and fill `dense`. Gives the caller's arrays, with the outputs that were made."""
        arrays = dict(given)
        for name in ports.outputs:
            if name in given and name in ports.batched:
                arrays[name] = _first_rows(given[name], self._tensors[name])
        self.on_host = {name: view for name, a in arrays.items() if (view := host_view(name, a)) is not None}
        on_device = {name: array for name, array in arrays.items() if name not in self.on_host}
        self._arguments = Arguments(on_device, self._ordinal, self._allocator) if on_device else None
        self._check()
        for name, tensor in self._tensors.items():
            if name in self.on_host:
                self.dense[name] = self._dense_on_host(name, tensor)
            elif self._arguments and name in on_device:
                choose = self._arguments.conformed if name in ports.inputs else self._arguments.target
                self.dense[name] = choose(name, tensor)
            elif to_host or (given and not on_device):
                self._refuse_in_capture(f"{name} would be a new NumPy array")
                arrays[name] = self.on_host[name] = self.dense[name] = host_empty(tensor, pinned=True)
            else:
                arrays[name] = self.dense[name] = self._empty(tensor)
        return arrays

    def _empty(self, tensor: Tensor) -> Any:
        return self._library.empty(tensor.shape, tensor.strides, tensor.dtype, self._ordinal)

    def _check(self) -> None:
        for name, array in self.on_host.items():
            check_array(name, array.shape, array.dtype.name, self._tensors[name])
            if name not in self._inputs and not array.flags.writeable:
                raise InputError(f"{name} is read-only; pass a writable array")
        if self._arguments:
            for name, view in self._arguments.views.items():
                check_array(name, view.shape, view.dtype, self._tensors[name])
                if name not in self._inputs and not self._tensors[name].has_strides(view.strides):
                    self._arguments.check_writable(name)

    def _dense_on_host(self, name: str, tensor: Tensor) -> np.ndarray:
        array = self.on_host[name]
        if lies_as(array, tensor):
            if self.capturing and not mapped_address(array.ctypes.data, tensor.size_bytes):
                self._refuse_in_capture(f"{name} is in pageable host memory")
            return array
        self._refuse_in_capture(f"{name} is in host memory without the strides {tensor.strides}")
        dense = host_empty(tensor)
        if name in self._inputs:
            dense[...] = array
        return dense

    def _check_overlaps(self) -> bool:
        """Whether an output shares memory with an input. Two outputs must not."""
        found = False
        for (first, a), (second, b) in combinations(self.pointers.items(), 2):
            sizes = self._sizes_bytes[first], self._sizes_bytes[second]
            if second not in self._inputs and a < b + sizes[1] and b < a + sizes[0]:
                if first not in self._inputs:
                    raise InputError(f"the outputs {first} and {second} overlap; give each its own array")
                found = True
        return found

    def _refuse_in_capture(self, reason: str) -> None:
        if self.capturing:
            raise InputError(f"{reason}, which a capture cannot record; pass device or pinned arrays")


def _signature(given: Mapping[str, Any], library: Library, to_host: bool) -> Hashable:
    """All that decides how the arrays are used, but for addresses. None unless all are the library's."""
    parts: list[object] = [library, to_host]
    for name, array in given.items():
        if library_of(array) is not library:
            return None
        try:
            parts += name, library.signature(array)
        except RuntimeError:  # a sparse tensor has no strides, and the checks will say so
            return None
    return tuple(parts)


def _first_rows(array: Any, tensor: Tensor) -> Any:
    """The part of an output that this batch fills, as it may have room for a larger one."""
    if isinstance(array, np.ndarray) or library_of(array):
        shape = tuple(array.shape)
        if len(shape) == tensor.rank and shape[0] > tensor.shape[0] and shape[1:] == tensor.shape[1:]:
            return array[: tensor.shape[0]]
    return array
