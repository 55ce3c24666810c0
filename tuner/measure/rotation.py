"""Keeping weights cold while a plan is timed: each run of a graph reads another copy of them."""

from collections.abc import Sequence
from itertools import cycle

from tuner.cuda.driver import call
from tuner.execution.executable import Executable
from tuner.graphs.problem import AnyProblem
from tuner.graphs.tensor import block_bytes
from tuner.knob_spaces.cold_weights import ColdWeights
from tuner.measure.launch import allocate
from tuner.measure.timing import TimedGraph, Timer


class _Copies:
    def __init__(self, pointer: int, size_bytes: int, count: int, stream: int) -> None:
        step_bytes = block_bytes(size_bytes)
        self._memory = allocate(count * step_bytes)
        self.pointers = [self._memory.ptr + number * step_bytes for number in range(count)]
        call("cuMemcpyDtoDAsync", self.pointers[0], pointer, size_bytes, stream)
        for made in (1 << power for power in range((count - 1).bit_length())):
            more_bytes = min(made, count - made) * step_bytes
            call("cuMemcpyDtoDAsync", self.pointers[made], self.pointers[0], more_bytes, stream)


class Rotation:
    """The pointers of each run in turn. Without `cold`, every run has the same.

    Make it once the inputs are filled, with `stream` as CuPy's current one.
    """

    def __init__(
        self, problem: AnyProblem, pointers: Sequence[int], cold: ColdWeights | None, stream: int
    ) -> None:
        self.cold, self.turns = cold, [list(pointers)]
        if cold:
            at = cold.position
            self._weights = _Copies(pointers[at], problem.inputs[at].span_bytes, cold.copies, stream)
            self.turns = [[*pointers[:at], copy, *pointers[at + 1 :]] for copy in self._weights.pointers]

    def whole(self, repeats: int) -> int:
        """`repeats`, rounded up so that a graph which follows this one starts on the coldest copy."""
        return -(-repeats // len(self.turns)) * len(self.turns)

    def capture(
        self, timer: Timer, executable: Executable, workspace: int, constants: int, repeats: int
    ) -> TimedGraph:
        """Repacked constants, already prepared, are copied too, or repacking would make weights warm."""
        repacked = None
        if self.cold and executable.constant_bytes:
            repacked = _Copies(constants, executable.constant_bytes, self.cold.copies, timer.stream)
        turns = zip(cycle(self.turns), cycle(repacked.pointers if repacked else [constants]))

        def launch() -> None:
            pointers, constants = next(turns)
            executable.launch(pointers, workspace, constants, timer.stream)

        return timer.capture(launch, self.whole(repeats))._replace(held=repacked)
