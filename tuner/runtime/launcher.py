"""Running an executable on arrays that have its problem's shapes, strides and dtypes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphs.problem import Problem
from graphs.stages import ALIGNMENT_BYTES
from graphs.tensor import Tensor
from tuner.backend.driver import call, driver, failure, on_device, primary_context
from tuner.runtime.arrays import Library
from tuner.runtime.executable import Executable
from tuner.runtime.workspace import Block, allocate, captured_workspace, keep_for_captures, stream_workspace


class _Repacked(NamedTuple):
    pointers: list[int]
    arrays: list[Any]  # held, so that no other array can take their addresses
    block: Block


class Launcher:
    """`tensors` are the problem's as the caller's arrays show them: a bias may have fewer axes."""

    def __init__(self, problem: Problem, executable: Executable, tensors: Sequence[Tensor]) -> None:
        self.executable = executable
        self.tensors = tensors
        self._constants = problem.constants if executable.constant_bytes else ()
        self._repacked: _Repacked | None = None
        self._ordinal = executable.ordinal
        self._context = int(primary_context(self._ordinal))
        self._spans = [tensor.span_bytes for tensor in tensors]
        self._out = (tensors[-1].shape, tensors[-1].strides, tensors[-1].dtype, self._ordinal)
        self._current_context = driver().cuCtxGetCurrent
        self._is_capturing = driver().cuStreamIsCapturing

    def run(self, library: Library, inputs: Sequence[Any], out: Any = None) -> Any:
        """Queue the work on the library's current stream, and give the output."""
        if int(self._current_context()[1]) != self._context:
            with on_device(self._ordinal):
                return self.run(library, inputs, out)
        pointers = list(map(library.pointer, inputs))
        if out is None:
            out = library.empty(*self._out)
        elif not self.can_write(pointers, library.pointer(out)):
            library.copy(out, self.run(library, inputs))
            return out
        if any(pointer % ALIGNMENT_BYTES for pointer in pointers):
            inputs = [self._aligned(library, *each) for each in zip(inputs, self.tensors, strict=False)]
            pointers = list(map(library.pointer, inputs))
        pointers.append(library.pointer(out))
        self.launch(library, inputs, pointers, library.stream(self._ordinal))
        return out

    def can_write(self, inputs: Sequence[int], out: int) -> bool:
        """Whether an output at `out` is aligned and clear of the inputs."""
        end = out + self._spans[-1]
        for pointer, span in zip(inputs, self._spans, strict=False):
            if pointer < end and out < pointer + span:
                return False
        return not out % ALIGNMENT_BYTES

    def launch(self, library: Library, inputs: Sequence[Any], pointers: Sequence[int], stream: int) -> None:
        executable = self.executable
        status, capturing = self._is_capturing(stream)
        if status:
            raise failure("cuStreamIsCapturing", status)
        workspace = constants = 0
        if executable.workspace_bytes:
            source = captured_workspace if capturing else stream_workspace
            workspace = source(library, executable.workspace_bytes, self._ordinal, stream)
        if self._constants:
            repacked = self._repack(library, inputs, pointers, workspace, stream, bool(capturing))
            constants = repacked.block.pointer
        if capturing:
            keep_for_captures(executable)
        executable.launch(pointers, workspace, constants, stream)

    def forget_constants(self) -> None:
        if self._repacked:
            with on_device(self._ordinal):
                call("cuCtxSynchronize")  # any stream may still be reading the old copy
            self._repacked = None

    def _repack(
        self,
        library: Library,
        inputs: Sequence[Any],
        pointers: Sequence[int],
        workspace: int,
        stream: int,
        capturing: bool,
    ) -> _Repacked:
        given = [pointers[position] for position in self._constants]
        repacked = self._repacked
        if repacked is None or repacked.pointers != given:
            block = allocate(library, self.executable.constant_bytes, self._ordinal)
            repacked = _Repacked(given, [inputs[position] for position in self._constants], block)
            self.executable.prepare(pointers, workspace, block.pointer, stream)
            # In a capture nothing has run yet, so the copy is good for that graph alone.
            if not capturing:
                self.forget_constants()
                call("cuStreamSynchronize", stream)  # later runs may come on any stream
                self._repacked = repacked
        if capturing:
            keep_for_captures(repacked)
        return repacked

    def _aligned(self, library: Library, array: Any, tensor: Tensor) -> Any:
        if not library.pointer(array) % ALIGNMENT_BYTES:
            return array
        copy = library.empty(tensor.shape, tensor.strides, tensor.dtype, self._ordinal)
        library.copy(copy, array)
        return copy
