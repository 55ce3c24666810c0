"""Making an entry's native code again from its engines and knobs, under the deny rules."""

from msgspec.structs import replace

from tuner.cache.entry import Entry
from tuner.errors import NoCandidateError
from tuner.execution.executable import compile_stage
from tuner.graphs.stages import CudnnStage, Stage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.memory_plan import memory_plan
from tuner.program import Binary, SerializedPlan
from tuner.providers.cudnn.planner import Planner


def rebuilt(entry: Entry, planner: Planner) -> Entry:
    """Raises NoCandidateError for a config that may not run here, and CudaError if one does not build."""
    program, limits = entry.program, entry.key.limits
    parts = list(zip(program.formulation.stages, program.configs, strict=True))
    spaces = [stage_space(stage, planner) for stage, _ in parts]
    memory = memory_plan(entry.key.problem, program.formulation)
    needed_bytes = memory.scratch_bytes + memory.constant_bytes
    needed_bytes += max(
        _admit(*part, space, planner, limits) for part, space in zip(parts, spaces, strict=True)
    )
    if limits.max_workspace_bytes is not None and needed_bytes > limits.max_workspace_bytes:
        raise NoCandidateError(
            f"it needs {needed_bytes} bytes of workspace; the limit is {limits.max_workspace_bytes}"
        )
    binaries = tuple(_binary(*part, space, planner) for part, space in zip(parts, spaces, strict=True))
    return replace(entry, program=replace(program, binaries=binaries), needs_rebuild=False)


def stage_space(stage: Stage, planner: Planner) -> KnobSpace:
    if isinstance(stage, CudnnStage):
        return planner.space(stage.problem)
    from tuner.providers.kernels import kernel_space  # most plans do without our kernels

    return kernel_space(stage)


def _admit(stage: Stage, config: EngineConfig, space: KnobSpace, planner: Planner, limits: Limits) -> int:
    """The bytes of workspace that a stage needs."""
    if reason := Denials(stage, space, planner.platform, limits).reason(config):
        raise NoCandidateError(reason)
    if not isinstance(stage, CudnnStage):
        return 0  # our kernels refuse unknown knobs as they are generated
    listed = {name for each in space.listed(config.engine) for name, _ in each.knobs}
    for name, _ in config.knobs:
        if name not in listed and not space.engine(config.engine).has_knob(name):
            raise NoCandidateError(f"engine {config.engine} has no knob {name!r}")
    return planner.screen(stage.problem, config)


def _binary(stage: Stage, config: EngineConfig, space: KnobSpace, planner: Planner) -> Binary | None:
    if not isinstance(stage, CudnnStage):
        return compile_stage(stage, config, planner.platform.device.architecture)
    if space.engine(config.engine).runtime_compiled:
        return SerializedPlan(planner.build(stage.problem, config).serialize())
    return None
