"""Where a formulation's scratch buffers lie, and which of its stages need to run only once."""

from typing import NamedTuple

from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Formulation, written_refs
from tuner.graphs.tensor import block_bytes


class MemoryPlan(NamedTuple):
    """Scratch lies in the workspace, or in the block that holds repacked constants."""

    once: tuple[bool, ...]  # for each stage: it reads only constants
    placements: tuple[tuple[bool, int], ...]  # for each scratch buffer: with the constants?, and its offset
    scratch_bytes: int
    constant_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.scratch_bytes + self.constant_bytes


def memory_plan(problem: AnyProblem, formulation: Formulation) -> MemoryPlan:
    first_scratch = len(problem.tensors)
    constant = {*problem.constants, *range(first_scratch, first_scratch + len(formulation.scratch_bytes))}
    # Scratch is constant until a stage that writes it is seen to read something that varies.
    while True:
        once = tuple(all(ref.buffer in constant for ref in stage.refs) for stage in formulation.stages)
        repeated = (stage for stage, fixed in zip(formulation.stages, once, strict=True) if not fixed)
        varying = {ref.buffer for stage in repeated for ref in written_refs(stage)}
        if not varying & constant:
            break
        constant -= varying
    ends, placements = {False: 0, True: 0}, []
    for buffer, size in enumerate(formulation.scratch_bytes, first_scratch):
        kept = buffer in constant
        placements.append((kept, ends[kept]))
        ends[kept] += block_bytes(size)
    return MemoryPlan(once, tuple(placements), ends[False], ends[True])
