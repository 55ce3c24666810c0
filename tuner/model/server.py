"""The part of a model that lives on the device: it takes runs and new constants, from any thread."""

import threading
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np

from tuner.cuda.driver import is_capturing, on_device
from tuner.cuda.streams import resolve_stream
from tuner.cuda.successions import entered
from tuner.errors import InputError
from tuner.graphs.model.schedule import Schedule
from tuner.model.network import Network
from tuner.model.parts import Parts
from tuner.model.ports import Ports
from tuner.model.run import Run
from tuner.model.runtimes import Runtime, Runtimes
from tuner.model.transfer import Transfer, leading_library
from tuner.runtime.allocators import Allocator
from tuner.runtime.captures import capture_on, retire
from tuner.runtime.holds import Hold

_MOST_NAMED = 5


class Server:
    def __init__(
        self,
        schedules: Mapping[int, Schedule],
        ports: Ports,
        parts: Parts,
        constant_names: tuple[str, ...],
        num_runtimes: int,
        allocator: Allocator,
        ordinal: int,
        constants: dict[str, np.ndarray],
        folded: Mapping[str, memoryview],
    ) -> None:
        """It keeps `constants` without copying them. `folded` has weights that follow from those."""
        self._ports, self._parts, self._allocator, self._ordinal = ports, parts, allocator, ordinal
        self.constants = constants  # on the host, to fold again and to save
        self._unset = tuple(name for name in constant_names if name not in constants)
        self._setting = threading.Lock()
        self._captured = False
        # A failure half-way gives back what was taken, so that a smaller model can be tried at once.
        with on_device(ordinal), ExitStack() as undo:
            self._network = Network(schedules, parts, allocator, ordinal)
            undo.callback(self._network.block.free)
            runtimes = []
            for _ in range(num_runtimes):
                runtimes.append(Runtime(allocator, self._network.memory_bytes, ordinal))
                undo.callback(runtimes[-1].close)
            self._network.upload(
                self._network.first_images(constants, folded), runtimes[0].block.pointer, runtimes[0].handle
            )
            undo.pop_all()
        self.runtimes = Runtimes(runtimes)
        self.weight_bytes, self.runtime_bytes = self._network.block.size_bytes, self._network.memory_bytes

    def set_constants(self, arrays: dict[str, np.ndarray]) -> None:
        with self._setting:
            self.runtimes.check_open()
            constants = self.constants | arrays
            images = self._network.images(constants, arrays)
            with self.runtimes.all() as runtimes, on_device(self._ordinal):
                for runtime in runtimes:
                    runtime.drain()
                self._network.upload(images, runtimes[0].block.pointer, runtimes[0].handle)
                self.constants = constants
                self._unset = tuple(name for name in self._unset if name not in constants)

    def run(
        self,
        given: dict[str, Any],
        stream: Any,
        sync: bool,
        graph_mode: bool,
        to_host: bool = False,
        runtime: Runtime | None = None,
    ) -> Run:
        """`given` has the inputs and then any outputs. `runtime` is one that the caller holds already."""
        if self._unset:
            more = f" and {len(self._unset) - _MOST_NAMED} more" * (len(self._unset) > _MOST_NAMED)
            names = ", ".join(self._unset[:_MOST_NAMED])
            raise InputError(f"no value is set for the constants {names}{more}; give each with set_constant")
        ordinal = self._ordinal
        with on_device(ordinal):
            library = leading_library(given)
            current = library.stream(ordinal)
            number = current if stream is None else resolve_stream(stream, ordinal)
            if sync and is_capturing(number):
                raise InputError("a run cannot wait for its outputs during a capture; pass sync=False")
            with nullcontext() if number == current else library.using(number, ordinal):
                transfer = Transfer(self._ports, given, library, self._allocator, ordinal, to_host)
                # A library's pool knows only its current stream, and the host's memory knows none.
                kept: tuple[object, ...] = ()
                if number != current or transfer.on_host:
                    kept = (Hold([*given.values(), *transfer.outputs.values()]), transfer)
                own = runtime or self.runtimes.take(number)
                try:
                    self.runtimes.check_open()
                    if transfer.capturing:
                        return self._record(transfer, own)
                    return self._launch(transfer, own, sync, graph_mode, kept)
                finally:
                    if own is not runtime:
                        self.runtimes.give(own)

    def close(self) -> None:
        with self._setting, self.runtimes.all() as runtimes, on_device(self._ordinal), ExitStack() as steps:
            if self.runtimes.closed:
                return
            self.runtimes.closed, self.constants = True, {}
            if not self._captured:  # else it goes with the last of the caller's graphs that refers to it
                steps.callback(self._network.block.free)
            retire(list(self._parts.executables.values()))
            self._parts.executables.clear()
            del self._network
            for runtime in runtimes:
                steps.callback(runtime.close)

    def _launch(
        self, transfer: Transfer, runtime: Runtime, sync: bool, graph_mode: bool, kept: tuple[object, ...]
    ) -> Run:
        succession = entered(transfer.stream, self._ordinal)  # new outputs come from a pool
        runtime.begin(transfer.stream)
        try:
            self._queue(transfer, runtime, runtime.block.pointer, graph_mode)
        finally:
            event = runtime.end(transfer.stream, kept)
            if succession:
                succession.leave()
        if sync:
            runtime.drain()
        return Run(transfer.outputs, event, self._ordinal)

    def _record(self, transfer: Transfer, runtime: Runtime) -> Run:
        """Run into the caller's capture. Its graph may be replayed at any time, so it gets its own arena."""
        capture, size_bytes = capture_on(transfer.stream), self._network.buckets[transfer.bucket].memory_bytes
        memory = capture.workspace(self._allocator, size_bytes, self._ordinal, transfer.stream)
        capture.code.add(self._network)
        self._captured = True
        self._queue(transfer, runtime, memory, graph_mode=False)
        return Run(transfer.outputs, None, self._ordinal)

    def _queue(self, transfer: Transfer, runtime: Runtime, memory: int, graph_mode: bool) -> None:
        bucket = self._network.buckets[transfer.bucket]
        if not graph_mode and transfer.fits(bucket.schedule):
            bucket.launch(memory, transfer.stream, runtime.handle, list(transfer.pointers.values()))
        else:
            # A graph refers to the arena alone, so one capture serves whatever pointers come.
            transfer.copy_in(bucket.schedule, memory)
            if graph_mode:
                runtime.replay(bucket, transfer.stream)
            else:
                bucket.launch(memory, transfer.stream, runtime.handle)
            transfer.copy_out(bucket.schedule, memory)
        transfer.finish()
