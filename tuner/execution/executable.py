"""A built candidate, launched on raw pointers. The worker times the very code that users run."""

import threading
from collections.abc import Sequence

from tuner.cuda.launch import LoadedKernel
from tuner.errors import UnsupportedError
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CudnnStage, Ref, Stage
from tuner.knob_spaces.engines import EngineConfig
from tuner.memory_plan import memory_plan
from tuner.program import Binary, CompiledKernel, Program, SerializedPlan
from tuner.providers.cudnn.handles import Handle, thread_handle
from tuner.providers.cudnn.planner import CudnnPlan, Planner

BuiltStage = CudnnPlan | LoadedKernel


def compile_stage(stage: Stage, config: EngineConfig, architecture: int) -> CompiledKernel:
    from tuner.providers.kernels import compile_kernel, kernel_source  # a warm start does without these

    source = kernel_source(stage, config)
    if source is None:
        raise UnsupportedError("compiling a kernel", f"{config} does not apply")
    return compile_kernel(source, architecture)


def build_stage(
    stage: Stage, config: EngineConfig, binary: Binary | None, planner: Planner, ordinal: int
) -> BuiltStage:
    if isinstance(stage, CudnnStage):
        if isinstance(binary, SerializedPlan):
            return planner.restore(stage.problem, binary.code)
        return planner.build(stage.problem, config)
    if not isinstance(binary, CompiledKernel):
        binary = compile_stage(stage, config, planner.platform.device.architecture)
    return LoadedKernel(binary, len(stage.refs), ordinal)


class Executable:
    """Call it with its device current. `pointers` follows the problem's tensors, and each is aligned.

    Without a `handle`, cuDNN runs on the calling thread's.
    """

    def __init__(
        self, problem: Problem, program: Program, ordinal: int, built: Sequence[BuiltStage] | None = None
    ) -> None:
        stages = program.formulation.stages
        if built is None:
            planner = Planner.for_device(ordinal)
            parts = zip(stages, program.configs, program.binaries, strict=True)
            built = [build_stage(*part, planner, ordinal) for part in parts]
        memory = memory_plan(problem, program.formulation)
        self.ordinal = ordinal
        self.constant_bytes = memory.constant_bytes
        self.workspace_bytes = memory.scratch_bytes + max(stage.workspace_bytes for stage in built)
        self._memory = memory
        steps = list(zip(built, (stage.refs for stage in stages), memory.once, strict=True))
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
        self._launch(self._once, pointers, workspace, constants, stream, handle)

    def launch(
        self,
        pointers: Sequence[int],
        workspace: int,
        constants: int,
        stream: int,
        handle: Handle | None = None,
    ) -> None:
        self._launch(self._always, pointers, workspace, constants, stream, handle)

    def _launch(
        self,
        steps: Sequence[tuple[BuiltStage, Sequence[Ref]]],
        pointers: Sequence[int],
        workspace: int,
        constants: int,
        stream: int,
        handle: Handle | None,
    ) -> None:
        if placements := self._memory.placements:
            pointers = [*pointers, *[(constants if kept else workspace) + at for kept, at in placements]]
            workspace += self._memory.scratch_bytes
        with self._lock:
            for step, refs in steps:
                arguments = [pointers[ref.buffer] + ref.offset_bytes for ref in refs]
                if isinstance(step, CudnnPlan):
                    step.launch(arguments, workspace, (handle or thread_handle(self.ordinal)).on(stream))
                else:
                    step.launch(arguments, stream)
