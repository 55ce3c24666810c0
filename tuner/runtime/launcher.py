"""Running an executable on arrays that have its problem's shapes, strides and dtypes."""

import threading
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple, Protocol

from tuner.cuda.driver import CapturedGraph, driver, failure, on_device, primary_context, private_stream
from tuner.cuda.failures import FOREIGN, translated
from tuner.cuda.managed_memory import managed_ranges, prefetch
from tuner.cuda.streams import PER_THREAD
from tuner.cuda.successions import entered, succession_of
from tuner.errors import CudaError
from tuner.execution.imitable import studying
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Tensor
from tuner.runtime.allocators import Allocator, Block, is_stream_ordered, note_copy
from tuner.runtime.arrays import SUSPECT_ADDRESS, Library, temporary
from tuner.runtime.cached_graphs import CachedGraph, GraphCache
from tuner.runtime.captures import capture_on, retire, tidy, unloading
from tuner.runtime.holds import Hold
from tuner.runtime.workspace import shared_workspace

_MOST_STREAMS = 64


class Code(Protocol):
    """What a launcher needs of an Executable."""

    ordinal: int
    workspace_bytes: int
    constant_bytes: int

    def prepare(self, pointers: Sequence[int], workspace: int, constants: int, stream: int) -> None: ...

    def launch(self, pointers: Sequence[int], workspace: int, constants: int, stream: int) -> None: ...


class _Repacked(NamedTuple):
    source: list[int]  # the launcher's count of refreshes, then the pointers of the constants
    hold: Hold  # until it has moved, no other array can have those addresses
    block: Block

    def is_of(self, source: list[int]) -> bool:
        return self.source == source and not self.hold.moved()


class _Lane:
    """What a launcher keeps for one thread and stream handle. Every use is in order, so nothing locks."""

    def __init__(self, allocator: Allocator, ordinal: int, stream: int, eager: bool) -> None:
        self.workspace = shared_workspace(allocator, ordinal, stream)
        self.succession = succession_of(stream, ordinal)
        self.graphs = GraphCache(eager)
        self.repacked: _Repacked | None = None
        # PyTorch's pool takes the per-thread streams of all threads for one stream.
        self.marks = stream == PER_THREAD or not is_stream_ordered(allocator)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.lanes: dict[int, _Lane] = {}


class Launcher:
    """`inputs` and `outputs` are the problem's as the caller's arrays show them: a bias may have fewer
    axes. `constants` are the positions of its constant inputs. Only `run` is limited to one output.

    Without an `allocator`, memory comes from the arrays' library. `eager` is for pointers that are
    known to repeat, and captures the first launch. Without `replays` none is captured.
    """

    def __init__(
        self,
        executable: Code,
        constants: Sequence[int],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        allocator: Allocator | None = None,
        eager: bool = False,
        replays: bool = True,
    ) -> None:
        self.executable = executable
        self.inputs, self.outputs = inputs, outputs
        self.allocator = allocator
        self.direct_launches = self.captures = 0  # launches that no replay served, and replays made
        self._eager, self._replays = eager, replays
        self._constants = constants if executable.constant_bytes else ()
        self._refreshes = 0
        self._ordinal = executable.ordinal
        self._workspace_bytes = executable.workspace_bytes
        self._context = int(primary_context(self._ordinal))
        self._spans = [tensor.span_bytes for tensor in (*inputs, *outputs)]
        self._study_at = 1.0  # direct launches
        self._unmanaged: Sequence[int] = ()
        self._makers: dict[Library, Callable[[], Any]] = {}
        self._local = _PerThread()
        self._current_context = driver().cuCtxGetCurrent
        self._is_capturing = driver().cuStreamIsCapturing

    def run(self, library: Library, inputs: Sequence[Any], out: Any = None, stream: int | None = None) -> Any:
        """Queue the work on `stream`, or else the library's current one, and give the output."""
        if int(self._current_context()[1] or 0) != self._context:
            with on_device(self._ordinal):
                return self.run(library, inputs, out, stream)
        pointer = library.pointer
        pointers, bits = [], 0
        for array in inputs:
            pointers.append(address := pointer(array))
            bits |= address
            if address < SUSPECT_ADDRESS:
                library.view(f"input {len(pointers) - 1}", array)
        copies = bits % ALIGNMENT_BYTES
        if out is not None:
            if (address := pointer(out)) < SUSPECT_ADDRESS:
                library.view("the output", out)
            copies = copies or not self.can_write(pointers, address)
            library.note_written((out,))
        if stream is None:
            stream = library.stream(self._ordinal)
        elif (copies or out is None) and stream != library.stream(self._ordinal):
            with library.using(stream, self._ordinal):  # its pool must know the stream of a new array
                return self.run(library, inputs, out)
        if copies:
            succession = entered(stream, self._ordinal)
            try:
                return self._run_on_copies(library, inputs, out)
            finally:
                if succession:
                    succession.leave()
        if out is None:
            try:
                out = (self._makers.get(library) or self._maker(library))()
            except FOREIGN as error:
                raise translated("allocating the output", error) from None
        pointers.append(pointer(out))
        self.launch(library, inputs, pointers, stream)
        return out

    def run_bound(
        self, library: Library, inputs: Sequence[Any], pointers: Sequence[int], stream: int
    ) -> None:
        """`launch`, whichever device is current."""
        if int(self._current_context()[1] or 0) == self._context:
            return self.launch(library, inputs, pointers, stream)
        with on_device(self._ordinal):
            return self.launch(library, inputs, pointers, stream)

    def can_write(self, earlier: Sequence[int], out: int) -> bool:
        """Whether an output at `out` is aligned and clear of all the tensors that come before it."""
        end = out + self._spans[len(earlier)]
        for pointer, span in zip(earlier, self._spans):  # noqa: B905 (the keyword takes as long as the loop)
            if pointer < end and out < pointer + span:
                return False
        return not out % ALIGNMENT_BYTES

    def launch(self, library: Library, inputs: Sequence[Any], pointers: Sequence[int], stream: int) -> None:
        """Queue the work, with the device current. `pointers` are aligned, and the outputs' come last."""
        status, capturing = self._is_capturing(stream)
        if status:
            raise failure("cuStreamIsCapturing", status)
        if capturing:
            return self._launch_in_capture(library, pointers, stream)
        lane = self._local.lanes.get(stream) or self._new_lane(library, stream)
        shared, succession = lane.workspace, lane.succession
        if succession:
            succession.enter()
        if shared.block.size_bytes < self._workspace_bytes:
            shared.grow(self._workspace_bytes)
        workspace = shared.block.pointer if self._workspace_bytes else 0
        constants = self._repacked(lane, inputs, pointers, workspace, stream) if self._constants else 0
        # A graph is found only through addresses that are live now, so it never runs on freed memory.
        key = (workspace, constants, *pointers)
        try:
            if graph := lane.graphs.ready.get(key):
                graph.used = True
                if graph.managed:
                    prefetch(graph.managed, self._ordinal, stream)
                graph.launch(stream)
            else:
                self._launch_directly(lane.graphs, key, stream)
        finally:
            if succession:
                succession.leave()
            if lane.marks:
                if workspace:
                    shared.block.mark(stream)
                if lane.repacked:
                    lane.repacked.block.mark(stream)

    def forget_constants(self) -> None:
        self._refreshes += 1

    def __del__(self, retire: Callable[[object], None] = retire) -> None:
        retire(self.executable)

    def _maker(self, library: Library) -> Callable[[], Any]:
        (output,) = self.outputs
        return self._makers.setdefault(library, library.maker(output, self._ordinal))

    def _allocator(self, library: Library) -> Allocator:
        return library.allocator if self.allocator is None else self.allocator

    def _new_lane(self, library: Library, stream: int) -> _Lane:
        tidy()
        lanes = self._local.lanes
        if len(lanes) >= _MOST_STREAMS:
            del lanes[next(iter(lanes))]
        lane = lanes[stream] = _Lane(self._allocator(library), self._ordinal, stream, self._eager)
        if not self._replays:
            lane.graphs.give_up()
        return lane

    def _launch_directly(self, graphs: GraphCache, key: tuple[int, ...], stream: int) -> None:
        self.direct_launches += 1
        workspace, constants, *pointers = key
        if managed := self._managed(pointers) if self._spans else []:
            prefetch(managed, self._ordinal, stream)
        launch = self.executable.launch
        if self.direct_launches >= self._study_at and self._may_study(graphs):
            with unloading, on_device(self._ordinal), studying():
                launch(pointers, workspace, constants, stream)
            self._study_at = inf
        else:
            launch(pointers, workspace, constants, stream)
        if graphs.is_due(key):
            tidy()
            try:
                with unloading, on_device(self._ordinal), private_stream(self._ordinal) as own:
                    graph = CapturedGraph(own, lambda: launch(pointers, workspace, constants, own))
                    graphs.add(key, CachedGraph(graph.instantiate(stream), managed))
                self.captures += 1
            except CudaError:
                graphs.give_up()  # the work is queued, and a graph would only have saved time

    def _may_study(self, graphs: GraphCache) -> bool:
        """Other threads may end, but asking after them takes time, so it is done ever more seldom."""
        self._study_at = 2 * self.direct_launches
        return graphs.may_capture()

    def _managed(self, pointers: list[int]) -> list[tuple[int, int]]:
        """Asking takes time, and the weights' addresses are most often those of the last launch."""
        managed = managed_ranges(pointers, self._spans, self._unmanaged)
        self._unmanaged = () if managed else pointers
        return managed

    def _launch_in_capture(self, library: Library, pointers: Sequence[int], stream: int) -> None:
        executable, allocator = self.executable, self._allocator(library)
        # A thread's first launch makes a cuDNN handle and may load kernels, which a capture forbids.
        with on_device(self._ordinal):
            capture = capture_on(stream)
            capture.code.add(executable)
            workspace = constants = 0
            if self._workspace_bytes:
                workspace = capture.workspace(allocator, self._workspace_bytes, self._ordinal, stream)
            if self._constants:
                source = self._source(pointers)
                copies = [lane.repacked for lane in self._local.lanes.values() if lane.repacked]
                if block := next((copy.block for copy in copies if copy.is_of(source)), None):
                    block.wait()  # the graph may be launched on any stream
                    capture.blocks.append(block)
                else:
                    # The constants may not hold their values before the graph runs, so it repacks them.
                    block = capture.block(allocator, executable.constant_bytes, self._ordinal)
                    executable.prepare(pointers, workspace, block.pointer, stream)
                constants = block.pointer
            executable.launch(pointers, workspace, constants, stream)

    def _source(self, pointers: Sequence[int]) -> list[int]:
        return [self._refreshes, *map(pointers.__getitem__, self._constants)]

    def _repacked(
        self, lane: _Lane, inputs: Sequence[Any], pointers: Sequence[int], workspace: int, stream: int
    ) -> int:
        source = self._source(pointers)
        if lane.repacked is None or not lane.repacked.is_of(source):
            lane.repacked = None
            allocator, size_bytes = lane.workspace.allocator, self.executable.constant_bytes
            block = Block(allocator, size_bytes, self._ordinal, stream)
            note_copy(allocator, "the constants, to repack them", size_bytes)
            try:
                self.executable.prepare(pointers, workspace, block.pointer, stream)
            finally:
                block.mark(stream)
            lane.repacked = _Repacked(source, Hold(inputs[place] for place in self._constants), block)
        return lane.repacked.block.pointer

    def _run_on_copies(self, library: Library, inputs: Sequence[Any], out: Any) -> Any:
        aligned = list(inputs)
        for position, (array, tensor) in enumerate(zip(inputs, self.inputs, strict=False)):
            if library.pointer(array) % ALIGNMENT_BYTES:
                aligned[position] = temporary(library, tensor, self._ordinal)
                note_copy(self.allocator, f"input {position}, to align it", tensor.size_bytes)
                library.copy(aligned[position], array)
        if out is None or self.can_write(list(map(library.pointer, aligned)), library.pointer(out)):
            return self.run(library, aligned, out)
        (output,) = self.outputs
        result = self.run(library, aligned, temporary(library, output, self._ordinal))
        note_copy(self.allocator, "the result to the output", output.size_bytes)
        library.copy(out, result)
        return out
