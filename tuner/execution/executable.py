"""A built candidate, launched on raw pointers. The worker times the very code that users run."""

import threading
from collections.abc import Sequence

from tuner.cuda.launch import LoadedKernel, LoadedSequence
from tuner.execution.imitable import ImitableStage
from tuner.graphs.problem import AnyProblem
from tuner.memory_plan import memory_plan
from tuner.program import Program
from tuner.providers.cudnn.handles import Handle
from tuner.providers.protocol import LoadedStage
from tuner.providers.registry import Providers


class Executable:
    """Call it with its device current. `pointers` follows the problem's tensors, and each is aligned.

    Without a `handle`, cuDNN runs on the calling thread's.
    """

    def __init__(
        self, problem: AnyProblem, program: Program, ordinal: int, built: Sequence[LoadedStage] | None = None
    ) -> None:
        stages = program.formulation.stages
        if built is None:
            providers = Providers.for_device(ordinal)
            built = [providers.load(*part) for part in program.parts]
        memory = memory_plan(problem, program.formulation)
        self.ordinal = ordinal
        self.constant_bytes = memory.constant_bytes
        self.workspace_bytes = memory.scratch_bytes + max(stage.workspace_bytes for stage in built)
        self._memory = memory
        launched = (
            s if isinstance(s, LoadedKernel | LoadedSequence) else ImitableStage(s, ordinal) for s in built
        )
        steps = list(zip(launched, (stage.refs for stage in stages), memory.once, strict=True))
        self._once = [(step, refs) for step, refs, once in steps if once]
        self._always = [(step, refs) for step, refs, once in steps if not once]
        self._lock = threading.Lock()

    def prepare(
        self,
        pointers: Sequence[int],
        workspace: int,
        constants: int,
        stream: int,
        handle: Handle | None = None,
    ) -> None:
        """Repack the constant inputs into the `constant_bytes` at `constants`."""
        self.launch(pointers, workspace, constants, stream, handle, once=True)

    def launch(
        self,
        pointers: Sequence[int],
        workspace: int,
        constants: int,
        stream: int,
        handle: Handle | None = None,
        once: bool = False,  # the stages of `prepare`
    ) -> None:
        if placements := self._memory.placements:
            pointers = [*pointers, *[(constants if kept else workspace) + at for kept, at in placements]]
            workspace += self._memory.scratch_bytes
        with self._lock:
            for step, refs in self._once if once else self._always:
                arguments = [pointers[ref.buffer] + ref.offset_bytes for ref in refs]
                step.launch(arguments, workspace, stream, handle)
