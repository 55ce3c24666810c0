"""Holding a candidate's output, and the memory round it, to the reference."""

from math import inf, sqrt

import numpy as np
from msgspec import Struct

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import Problem
from tuner.knob_spaces.tolerance import ELEMENT_TOLERANCES, exact_bounds, tolerance
from tuner.measure.data import (
    CANCELLATION,
    GUARD_BYTES,
    Data,
    GuardedBuffer,
    can_cancel,
    fill_inputs,
    guarded_bytes,
    product_size,
)
from tuner.measure.launch import blocks_for, download, dtype_code, launch, pack, pack_layout, set_bytes
from tuner.measure.reference import Reference

_FINDINGS = 7  # the doubles of `Findings` in verify.cu


class Verification(Struct, frozen=True):
    """The relative L2 error (infinite, never NaN), and what is wrong; `fault` is empty when nothing is."""

    error: float
    fault: str = ""


class Verifier:
    """The buffers that a problem's candidates run on: `arm`, run on `pointers`, then `check`.

    All work goes on CuPy's current stream. `pointers` follows `problem.tensors` and never changes.
    """

    def __init__(
        self, problem: Problem, seed: int = 0, allow_tf32: bool = False, data: Data = Data.USUAL
    ) -> None:
        self.problem = problem
        self.tolerance = tolerance(problem, allow_tf32)
        self.data = data
        self._seed, self._allow_tf32 = seed, allow_tf32
        self._inputs = [GuardedBuffer(tensor.span_bytes) for tensor in problem.inputs]
        self._output = GuardedBuffer(problem.out.span_bytes)
        self._reference = Reference(problem)
        self._results = GuardedBuffer(_FINDINGS * 8)
        # Kept for good, so that there is a workspace to check even after a larger one could not be had.
        self._no_workspace = self._workspace = GuardedBuffer(0)
        self._workspace_bytes = 0
        self.pointers = tuple(buffer.pointer for buffer in (*self._inputs, self._output))
        self._fill()

    def use(self, data: Data) -> None:
        """Put other data into the same buffers."""
        if data is not self.data:
            self.data = data
            self._fill()

    def arm(self, workspace_bytes: int) -> int:
        """Poison the output, and give the pointer of a dirty workspace with guards hard against both ends.

        The workspace moves only when it must grow, which frees the one before.
        """
        if workspace_bytes > self._workspace.size_bytes:
            self._workspace, self._workspace_bytes = self._no_workspace, 0
            self._workspace = GuardedBuffer(workspace_bytes)
        else:
            self._workspace.poison(workspace_bytes)
        self._workspace_bytes = workspace_bytes
        self._output.poison()
        return self._workspace.pointer

    def check(self) -> Verification:
        """Wait for the stream, and judge every element, gap and guard."""
        set_bytes(self._results.pointer, 0, _FINDINGS * 8)
        launch(
            "compare", self._blocks, self._comparison + pack(self._workspace.pointer, self._workspace_bytes)
        )
        findings = download(self._results.pointer, _FINDINGS, np.float64).tolist()
        squares, not_finite, wrong, lost_nans, gaps, output_guards, workspace_guards = findings
        norm = self._reference.norm
        error = inf if not_finite or (squares and not norm) else sqrt(squares) / (norm or 1.0)

        faults = []
        if self.data is Data.NAN:  # which may spread further than the direct sum would take it
            error = 0.0
            if lost_nans:
                faults.append(f"{lost_nans:.0f} of {self.problem.out.elements} elements lost it")
        elif not_finite:
            faults.append(f"{not_finite:.0f} of {self.problem.out.elements} elements unwritten or not finite")
        elif error > self.tolerance and self.data is Data.USUAL:
            faults.append(f"relative error {error:.2e} is over the tolerance of {self.tolerance:.2e}")
        elif wrong:
            faults.append(f"{wrong:.0f} of {self.problem.out.elements} elements far from the reference")
        if gaps:
            faults.append(f"wrote to {gaps:.0f} of the gaps between the output's elements")
        if output_guards:
            faults.append(f"wrote outside the output, changing {output_guards:.0f} of its guard bytes")
        if workspace_guards:
            faults.append(f"wrote outside the workspace, changing {workspace_guards:.0f} of its guard bytes")
        where = f"on {self.data.value}: " if faults and self.data is not Data.USUAL else ""
        return Verification(error, where + "; ".join(faults))

    def digest(self) -> int:
        """A 64-bit hash of the output's bits and their positions."""
        return self._hash([self._output])

    def inputs_intact(self) -> bool:
        """Whether the inputs, their guards and the reference are as they were made."""
        return self._hash(self._inputs + self._reference.buffers) == self._inputs_digest

    def restore(self) -> None:
        """Make the same inputs, guards and reference again, in place, after a stray write."""
        for buffer in (*self._inputs, *self._reference.buffers, self._no_workspace):
            buffer.poison()
        self.arm(self._workspace_bytes)
        self._fill()

    def _fill(self) -> None:
        problem, out, reference = self.problem, self.problem.out, self._reference
        fill_inputs(problem, self._inputs, self._seed, self.data)
        bound, unit = ELEMENT_TOLERANCES * self.tolerance, None
        if self.data is Data.CANCELLING and can_cancel(problem):
            bound, of_parts = exact_bounds(problem, self._allow_tf32)
            unit = CANCELLATION * of_parts / bound
        reference.compute(self.pointers[:-1], bound, product_size(problem, self.data), unit)
        largest = DTYPES[out.dtype].largest
        smallest = DTYPES[out.dtype].smallest * (1 + len(problem.epilogue))  # the steps may each round
        self._inputs_digest = self._hash(self._inputs + reference.buffers)
        span = out.span_bytes // out.item_bytes
        self._blocks = blocks_for(max(span, GUARD_BYTES))
        # All of `Compare` but the workspace, packed once because `check` runs for every trial.
        self._comparison = (
            pack(self._results.pointer, self._output.pointer, dtype_code(out.dtype), span)
            + pack(reference.values, reference.scales, reference.unit, bound, smallest, largest)
            + pack_layout(out.shape, out.strides, out.order)
            + pack(GUARD_BYTES, self._output.pointer, out.span_bytes)
        )

    def _hash(self, buffers: list[GuardedBuffer]) -> int:
        total = self._results.pointer
        set_bytes(total, 0, 8)
        for position, buffer in enumerate(buffers):
            words = guarded_bytes(buffer.size_bytes) // 8
            launch(
                "hash_words", blocks_for(words), pack(total, buffer.pointer - GUARD_BYTES, words, position)
            )
        return int(download(total, 1, np.uint64)[0])
