"""Holding a candidate's outputs, and the memory round them, to the reference."""

from math import inf, sqrt

import numpy as np
from msgspec import Struct

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import AnyProblem
from tuner.graphs.tensor import Tensor
from tuner.knob_spaces.limits import Limits
from tuner.measure.data import GUARD_BYTES, Data, GuardedBuffer, guarded_bytes
from tuner.measure.kinds import CHECKS
from tuner.measure.launch import blocks_for, download, dtype_code, launch, pack, pack_layout, set_bytes
from tuner.measure.reference import Expected

_FINDINGS = 7  # the doubles of `Findings` in verify.cu


class Verification(Struct, frozen=True):
    """The outputs' largest relative L2 error (infinite, never NaN), and what is wrong, if anything is."""

    error: float
    fault: str = ""


class Verifier:
    """The buffers that a problem's candidates run on: `arm`, run on `pointers`, then `check`.

    All work goes on CuPy's current stream. `pointers` follows `problem.tensors` and never changes.
    """

    def __init__(
        self,
        problem: AnyProblem,
        seed: int = 0,
        allow_tf32: bool = False,
        data: Data = Data.USUAL,
        fast_accumulation: bool = False,
    ) -> None:
        self.problem = problem
        self.data = data
        self._seed, self._limits = seed, Limits(allow_tf32=allow_tf32, fast_accumulation=fast_accumulation)
        self._inputs = [GuardedBuffer(tensor.span_bytes) for tensor in problem.inputs]
        self._outputs = [GuardedBuffer(tensor.span_bytes) for tensor in problem.outputs]
        self._reference = CHECKS[problem.op].reference(problem)
        self._results = GuardedBuffer(len(self._outputs) * _FINDINGS * 8)
        # Kept for good, so that there is a workspace to check even after a larger one could not be had.
        self._no_workspace = self._workspace = GuardedBuffer(0)
        self._workspace_bytes = 0
        self.pointers = tuple(buffer.pointer for buffer in self._inputs + self._outputs)
        self._fill()

    def use(self, data: Data) -> None:
        """Put other data into the same buffers."""
        if data is not self.data:
            self.data = data
            self._fill()

    def arm(self, workspace_bytes: int) -> int:
        """Poison the outputs, and give the pointer of a dirty workspace with guards hard against both ends.

        The workspace moves only when it must grow, which frees the one before.
        """
        if workspace_bytes > self._workspace.size_bytes:
            self._workspace, self._workspace_bytes = self._no_workspace, 0
            self._workspace = GuardedBuffer(workspace_bytes)
        else:
            self._workspace.poison(workspace_bytes)
        self._workspace_bytes = workspace_bytes
        for buffer in self._outputs:
            buffer.poison()
        return self._workspace.pointer

    def check(self) -> Verification:
        """Wait for the stream, and judge every element, gap and guard."""
        set_bytes(self._results.pointer, 0, self._results.size_bytes)
        for blocks, job in self._comparisons:
            launch("compare", blocks, job + pack(self._workspace.pointer, self._workspace_bytes))
        findings = download(self._results.pointer, len(self._outputs) * _FINDINGS, np.float64)
        rows, (_, names) = findings.reshape(-1, _FINDINGS).tolist(), self.problem.names
        most_error, faults = 0.0, []
        for name, out, expected, row in zip(names, self.problem.outputs, self._expected, rows, strict=True):
            error, found = self._judge(out, expected, row)
            most_error = max(most_error, error)
            faults += [f"{name}: {fault}" if len(names) > 1 else fault for fault in found]
        if workspace_guards := findings[-1]:
            faults.append(f"wrote outside the workspace, changing {workspace_guards:.0f} of its guard bytes")
        where = f"on {self.data.value}: " if faults and self.data is not Data.USUAL else ""
        return Verification(most_error, where + "; ".join(faults))

    def digest(self) -> int:
        """A 64-bit hash of the outputs' bits and their positions."""
        return self._hash(self._outputs)

    def inputs_intact(self) -> bool:
        """Whether the inputs, their guards and the reference are as they were made."""
        return self._hash(self._inputs + self._reference.buffers) == self._inputs_digest

    def restore(self) -> None:
        """Make the same inputs, guards and reference again, in place, after a stray write."""
        for buffer in (*self._inputs, *self._reference.buffers, self._no_workspace):
            buffer.poison()
        self.arm(self._workspace_bytes)
        self._fill()

    def _judge(self, out: Tensor, expected: Expected, findings: list[float]) -> tuple[float, list[str]]:
        squares, not_finite, wrong, lost_nans, gaps, output_guards, _ = findings
        norm = expected.norm
        error = inf if not_finite or (squares and not norm) else sqrt(squares) / (norm or 1.0)
        faults = []
        if self.data is Data.NAN:  # which may spread further than the direct sum would take it
            error = 0.0
            if lost_nans:
                faults.append(f"{lost_nans:.0f} of {out.elements} elements lost it")
        elif not_finite:
            faults.append(f"{not_finite:.0f} of {out.elements} elements unwritten or not finite")
        elif error > expected.tolerance and self.data is Data.USUAL:
            faults.append(f"relative error {error:.2e} is over the tolerance of {expected.tolerance:.2e}")
        elif wrong:
            faults.append(f"{wrong:.0f} of {out.elements} elements far from the reference")
        if gaps:
            faults.append(f"wrote to {gaps:.0f} of the gaps between the output's elements")
        if output_guards:
            faults.append(f"wrote outside the output, changing {output_guards:.0f} of its guard bytes")
        return error, faults

    def _fill(self) -> None:
        CHECKS[self.problem.op].fill(self.problem, self._inputs, self._seed, self.data)
        inputs = self.pointers[: len(self._inputs)]
        self._expected = self._reference.compute(inputs, self.data, self._limits)
        self._inputs_digest = self._hash(self._inputs + self._reference.buffers)
        self._comparisons = [self._comparison(position) for position in range(len(self._outputs))]

    def _comparison(self, position: int) -> tuple[int, bytes]:
        """The blocks, and all of `Compare` but the workspace: packed once, as every trial is checked."""
        out, pointer = self.problem.outputs[position], self._outputs[position].pointer
        values, scales, unit, bound, underflow, *_, rounds_once = self._expected[position]
        span = out.span_bytes // out.item_bytes
        return blocks_for(max(span, GUARD_BYTES)), (
            pack(self._results.pointer + position * _FINDINGS * 8, pointer, dtype_code(out.dtype), span)
            + pack(values, scales, *map(float, (unit, bound, underflow, DTYPES[out.dtype].largest)))
            + pack(rounds_once)
            + pack_layout(out.shape, out.strides, out.order)
            + pack(GUARD_BYTES, pointer, out.span_bytes)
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
