"""Making an entry's native code again from its engines and knobs, under the deny rules."""

from msgspec.structs import replace

from tuner.cache.entry import Entry
from tuner.errors import NoCandidateError
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import over_workspace
from tuner.knob_spaces.space import KnobSpace, needs_compiling
from tuner.memory_plan import memory_plan
from tuner.providers.registry import Providers


def rebuilt(entry: Entry, providers: Providers) -> Entry:
    """Raises NoCandidateError for a config that may not run here, and CudaError if one does not build."""
    program, limits = entry.program, entry.key.limits
    scratch_bytes = memory_plan(entry.key.problem, program.formulation).total_bytes
    binaries = []
    for stage, config, _ in program.parts:
        provider = providers.provider_for(stage)
        space = provider.space(stage)
        if reason := (
            Denials(stage, space, providers.platform, limits).reason(config)
            or (stage.traits.precompiled and _unknown_knob(config, space))  # a generator refuses them itself
            or over_workspace(scratch_bytes + provider.screen(stage, config), limits.max_workspace_bytes)
        ):
            raise NoCandidateError(reason)
        binaries.append(provider.compile(stage, config) if needs_compiling(stage, space, config) else None)
    return replace(entry, program=replace(program, binaries=tuple(binaries)), needs_rebuild=False)


def _unknown_knob(config: EngineConfig, space: KnobSpace) -> str | None:
    listed = {name for each in space.listed(config.engine) for name, _ in each.knobs}
    for name, _ in config.knobs:
        if name not in listed and not space.engine(config.engine).has_knob(name):
            return f"engine {config.engine} has no knob {name!r}"
    return None
