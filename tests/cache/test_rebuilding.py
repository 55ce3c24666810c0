"""Rebuilding, and the untuned choice, with the real cuDNN planning from a device profile."""

import pytest
from msgspec.structs import replace

from tests.cache.samples import entry, on, running
from tests.problems import problem
from tuner.cache.vetting import without_code
from tuner.errors import NoCandidateError
from tuner.execution.rebuilding import rebuilt
from tuner.execution.untuned import untuned_choice
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import AS_GIVEN, CudnnStage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.program import CompiledKernel
from tuner.providers.cudnn.planner import Planner
from tuner.providers.cudnn.provider import CudnnProvider
from tuner.providers.registry import Providers

LAYER = "conv n=8 c=64 h=28 w=28 k=64 r=3 s=3 pad=1"


@pytest.fixture(scope="module")
def planner():
    return Planner.for_profile("h100")


def providers():
    return Providers.for_profile("h100")


def untuned(words, limits=None, default_bytes=2**30):
    choice = untuned_choice(problem(words), limits or Limits(), providers(), lambda: default_bytes)
    return choice and choice.entry


def imported(planner, words, config, limits=None):
    bare = running(entry(problem(words), limits=limits), configs=(config,))
    return without_code(on(planner.platform, bare))


def test_our_kernels_are_compiled_again_and_precompiled_engines_need_nothing(planner):
    layer = problem(f"{LAYER} bias=1 activation=gelu")
    unfused = next(each for each in formulations(layer) if each.name == "unfused")
    configs = tuple(providers().provider_for(stage).space(stage).heuristics[0] for stage in unfused.stages)
    fresh = rebuilt(without_code(running(entry(layer), unfused, configs)), providers())
    assert not fresh.needs_rebuild
    assert [type(binary) for binary in fresh.program.binaries] == [type(None), CompiledKernel]
    assert fresh.program.binaries[1].code.startswith(b"\x7fELF")


def test_a_rebuild_applies_the_deny_rules_and_the_limits(planner):
    words = f"{LAYER} direction=wgrad"
    space = planner.space(problem(words))
    compiled = next(engine for engine in space.engines if engine.runtime_compiled)
    hungry = next(config for config in space.heuristics if planner.screen(problem(words), config))
    for config, limits, cause in [
        (EngineConfig.of(compiled.id, {"SPLIT_K_SLC": 1999}), Limits(), "SPLIT_K_SLC=1999 is denied"),
        (EngineConfig(9999), Limits(), "engine 9999"),
        (hungry.changed("__class__", 1), Limits(), "no knob"),
        (hungry, Limits(max_workspace_bytes=0), "workspace"),
    ]:
        with pytest.raises(NoCandidateError, match=cause):
            rebuilt(imported(planner, words, config, limits), providers())


def test_a_rebuild_denies_an_engine_that_does_not_repeat(planner):
    words = f"{LAYER} direction=wgrad dtype=float32"  # in 16 bits it is denied for its rounding already
    unsteady = next(
        e for e in planner.space(problem(words)).engines if "NONDETERMINISTIC" in e.numerical_notes
    )
    with pytest.raises(NoCandidateError, match="NONDETERMINISTIC"):
        rebuilt(imported(planner, words, EngineConfig(unsteady.id), Limits(deterministic=True)), providers())


def test_the_untuned_choice_is_the_first_precompiled_heuristic(planner):
    found, space = untuned(LAYER), planner.space(problem(LAYER))
    first = next(config for config in space.heuristics if not space.engine(config.engine).runtime_compiled)
    assert (found.program.formulation.name, found.program.configs) == (AS_GIVEN, (first,))
    assert (found.tuned, found.winner.time_us) == (False, None)


@pytest.mark.parametrize("direction", ["fprop", "dgrad", "wgrad"])
def test_a_plain_untuned_choice_lists_nothing_more_and_builds_once(planner, direction, monkeypatch):
    built, build = [], Planner.build
    monkeypatch.setattr(Planner, "build", lambda *given: built.append(build(*given)) or built[-1])
    asked, space = [], Planner.space
    monkeypatch.setattr(Planner, "space", lambda *given: asked.append(given[2]) or space(*given))
    monkeypatch.delattr("tuner.execution.untuned.offered")
    choice = untuned_choice(problem(f"{LAYER} direction={direction}"), Limits(), providers(), lambda: 2**30)
    assert choice.stages(providers()) == built and len(built) == 1
    assert asked == [3]


@pytest.mark.parametrize(
    ("words", "limits"),
    [
        (f"{LAYER} direction=wgrad", Limits(max_workspace_bytes=0)),
        (f"{LAYER} direction=wgrad", Limits(deterministic=True)),
        (f"{LAYER} dtype=float32", Limits()),
        (f"{LAYER} bias=1 activation=gelu", Limits()),
        ("matmul m=100 n=64 k=64 dtype=float32", Limits()),
    ],
)
def test_the_untuned_choice_keeps_to_the_limits_and_has_cudnn_compile_nothing(planner, words, limits):
    program = untuned(words, limits).program
    for stage, config in zip(program.formulation.stages, program.configs, strict=True):
        space = providers().provider_for(stage).space(stage)
        assert Denials(stage, space, planner.platform, limits).reason(config) is None
        if isinstance(stage, CudnnStage):
            assert not space.engine(config.engine).runtime_compiled
            if limits.max_workspace_bytes is not None:
                assert planner.screen(stage.problem, config) <= limits.max_workspace_bytes


def test_without_a_limit_the_free_memory_bounds_the_workspace(planner):
    words = "conv n=2 c=64 h=57 w=56 k=64 r=3 s=3 pad=1 direction=wgrad"
    roomy, tight = (untuned(words, default_bytes=size).program for size in (2**30, 0))
    assert planner.screen(problem(words), roomy.configs[0]) > 0
    assert tight == untuned(words, Limits(max_workspace_bytes=0)).program


def test_what_only_triton_could_run_is_left_to_the_worker(monkeypatch):
    layer = problem("matmul m=64 n=63 k=64")
    (triton,) = (each for each in formulations(layer) if each.name == "triton")
    monkeypatch.setattr("tuner.execution.untuned.offered", lambda _: (triton,))
    monkeypatch.setattr(CudnnProvider, "space", lambda *_: KnobSpace(0, ()))
    assert untuned_choice(layer, Limits(), providers(), lambda: 2**30) is None


def test_a_shared_memory_limit_is_left_to_the_worker(planner):
    assert untuned(LAYER, replace(Limits(), max_shared_memory_bytes=48 * 1024)) is None
