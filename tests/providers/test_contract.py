"""What every provider and every kind of stage must do. A new kind joins by a row in SAMPLES."""

import subprocess
import sys
from typing import get_args

import msgspec
import pytest
from msgspec.structs import replace

from tests.emulator import emulate
from tests.gpu import why_no_gpu
from tests.interpreter import run_stage
from tests.problems import problem
from tests.providers.kernels.depthwises import assert_output, expected_output, random_buffers
from tuner.errors import UnsupportedError
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import (
    CublasLtStage,
    CudnnNorm,
    CudnnStage,
    Depthwise,
    Gather,
    Halo,
    KernelNorm,
    Stage,
    TritonStage,
    stage_key,
)
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.floor import LAUNCH_US, stage_floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import needs_compiling
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.compiling import CompilePool
from tuner.measure.gpu_runner import shared_runner
from tuner.memory_plan import memory_plan
from tuner.program import Binary, CompiledKernel, Cubin
from tuner.providers.kernels import kernel_source
from tuner.providers.registry import PROVIDERS, Providers, is_installed, offered
from tuner.report.stages import stage_texts

DEPTHWISE = "conv n=2 c=16 h=9 w=9 k=16 r=3 s=3 pad=1 groups=16"
BATCH_NORM = "batch_norm n=4 c=32 h=14 w=14 activation=relu parameter_dtype=float32"

# Small problems. The sample is the first stage of the kind among the problem's formulations.
SAMPLES = {
    CudnnStage: [
        "conv n=2 c=64 h=14 w=14 k=64 r=3 s=3 pad=1",
        "conv n=2 c=64 h=14 w=14 k=64 r=3 s=3 pad=1 direction=wgrad dtype=float32",
    ],
    CublasLtStage: ["matmul m=96 n=256 k=512 bias=1", "matmul m=40 n=24 k=72 batch=3 dtype=float32"],
    Gather: ["conv n=2 c=16 h=9 w=9 k=16 r=3 s=3 pad=1 layout=nchw dtype=float32"],
    Depthwise: [DEPTHWISE],
    Halo: [
        "conv n=2 c=32 h=9 w=9 k=32 r=3 s=3 pad=1 groups=4 layout=nchw",
        "conv n=2 c=32 h=9 w=9 k=32 r=3 s=3 pad=1 groups=4 direction=wgrad",
    ],
    TritonStage: ["conv n=4 c=16 h=28 w=28 k=24 r=1 s=1 direction=wgrad"],
    KernelNorm: [f"{BATCH_NORM} residual=1", "group_norm n=2 c=24 w=900 groups=3 direction=bprop"],
    CudnnNorm: [f"{BATCH_NORM} residual=1", f"{BATCH_NORM} direction=bprop"],
}


def first_of(kind, layer):
    return next((each, stage) for each in formulations(layer) for stage in each.stages if type(stage) is kind)


@pytest.fixture(
    params=[(kind, words) for kind, every in SAMPLES.items() for words in every],
    ids=lambda each: f"{each[0].__name__} {each[1]}",
)
def sample(request):
    kind, words = request.param
    formulation, stage = first_of(kind, problem(words))
    if not is_installed(stage):
        pytest.skip(f"{stage.traits.library} is not installed")
    return problem(words), formulation, stage


@pytest.fixture(params=["profile", pytest.param("gpu", marks=pytest.mark.gpu)])
def providers(request):
    return Providers.for_device(0) if request.param == "gpu" else Providers.for_profile("h100")


def space_of(stage, providers):
    if stage.traits.needs_device and providers.ordinal is None and stage.traits.provider != "cudnn":
        pytest.skip("only cuDNN plans from a profile")
    if isinstance(stage, CudnnNorm) and why_no_gpu():
        pytest.skip("cuDNN compiles every norm, for which it needs a driver")
    return providers.provider_for(stage).space(stage)


def default(stage, providers):
    """The first listed config that is allowed."""
    space = space_of(stage, providers)
    denials = Denials(stage, space, providers.platform, Limits(allow_tf32=True))
    return next(config for config in space.heuristics + space.fallbacks if not denials.reason(config))


def test_every_kind_and_every_provider_has_samples():
    assert {kind for kind, every in SAMPLES.items() if every} == set(get_args(Stage))
    assert {kind.traits.provider for kind in SAMPLES} == set(PROVIDERS)


def test_a_stage_is_stored_bounded_and_described(sample, providers):
    layer, _, stage = sample
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(stage), type=Stage) == stage
    assert 0 < stage_floor_us(stage, providers.platform.device) < 10 * LAUNCH_US
    assert stage_texts([stage], layer)[0].startswith(stage.traits.title)


def test_the_space_is_consistent(sample, providers):
    *_, stage = sample
    space, provider = space_of(stage, providers), providers.provider_for(stage)
    assert space == provider.space(stage_key(stage))
    assert space.heuristics[0] == provider.space(stage, leaders=1).heuristics[0]
    for config in space.heuristics:
        assert provider.engine(stage, config.engine) == space.engine(config.engine)
    assert provider.engine(stage, 9999) is None


def test_an_unknown_engine_or_knob_is_declined(sample, providers):
    *_, stage = sample
    for config in (EngineConfig(9999), default(stage, providers).changed("NO_SUCH_KNOB", 1)):
        with pytest.raises(UnsupportedError):
            providers.provider_for(stage).screen(stage, config)


def test_the_default_builds_with_the_workspace_that_was_screened(sample, providers):
    *_, stage = sample
    provider, config, binary = providers.provider_for(stage), default(stage, providers), None
    if needs_compiling(stage, space_of(stage, providers), config):
        binary = msgspec.msgpack.decode(msgspec.msgpack.encode(provider.compile(stage, config)), type=Binary)
        assert binary.code
    if isinstance(binary, Cubin) and providers.ordinal is None:
        built_bytes = 0 if isinstance(binary, CompiledKernel) else binary.workspace_bytes
    else:
        built_bytes = providers.load(stage, config, binary).workspace_bytes
    assert built_bytes == provider.screen(stage, config)


@pytest.mark.parametrize("kind", [kind for kind in SAMPLES if kind.traits.provider == "kernels"])
def test_an_emulated_kernel_serves_its_formulation(kind):
    layer = problem(SAMPLES[kind][0])
    formulation, chosen = first_of(kind, layer)
    buffers = random_buffers(layer, formulation)
    expected = expected_output(layer, buffers)
    for stage in formulation.stages:
        if stage is chosen:
            emulate(kernel_source(stage, default(stage, Providers.for_profile("h100"))), buffers, stage.refs)
        else:
            run_stage(stage, buffers)
    assert_output(layer, buffers, expected)


@pytest.mark.gpu
def test_the_default_is_right_in_the_worker(sample):
    layer, formulation, _ = sample
    providers = Providers.for_device(0)
    candidate = Candidate(formulation.name, tuple(default(stage, providers) for stage in formulation.stages))
    with shared_runner(0) as runner:
        runner.open(layer, Limits(allow_tf32=True))
        trial = runner.run(candidate)
        runner.close()
    assert trial.outcome is Outcome.TIMED, trial
    screened = max(map(providers.screen, formulation.stages, candidate.configs))
    assert trial.workspace_bytes == memory_plan(layer, formulation).total_bytes + screened


def with_traits(monkeypatch, words=DEPTHWISE, **traits):
    """A depthwise stage as the stage of another sort of provider."""
    monkeypatch.setattr(Depthwise, "traits", replace(Depthwise.traits, **traits))
    return first_of(Depthwise, problem(words))[1]


def test_a_kind_without_a_provider_fails_loudly(monkeypatch):
    with pytest.raises(TypeError, match=r"Depthwise.*'unheard_of'"):
        Providers.for_profile("h100").provider_for(with_traits(monkeypatch, provider="unheard_of"))


def test_tensor_cores_need_allow_tf32_and_lower_the_floor(monkeypatch):
    providers, words = (
        Providers.for_profile("h100"),
        "conv n=8 c=64 h=56 w=56 k=64 r=31 s=31 pad=15 groups=64",
    )
    plain_us = stage_floor_us(with_traits(monkeypatch, words), providers.platform.device)
    assert (
        stage_floor_us(with_traits(monkeypatch, words, tensor_cores=True), providers.platform.device)
        < plain_us
    )
    stage = with_traits(monkeypatch, f"{DEPTHWISE} dtype=float32", tensor_cores=True)
    denials = Denials(stage, space_of(stage, providers), providers.platform, Limits())
    assert "allow_tf32" in denials.reason(default(stage, providers))


def test_a_compiler_process_needs_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    stage, providers = with_traits(monkeypatch, compiles="in_process"), Providers.for_profile("h100")
    config, pool = default(stage, providers), CompilePool(0, providers.platform, 0)
    try:
        assert pool.submit(stage, config).result(120) == providers.provider_for(stage).compile(stage, config)
        assert any(worker.alive for worker in pool._workers)
    finally:
        pool.stop()


def test_without_its_library_a_kind_is_not_offered_and_its_cubin_still_loads(monkeypatch):
    layer, platform = problem(DEPTHWISE), Providers.for_profile("h100").platform
    stage = with_traits(monkeypatch, library="not_installed")
    others = tuple(each for each in formulations(layer) if Depthwise not in map(type, each.stages))
    assert offered(layer) == others != formulations(layer)
    with pytest.raises(UnsupportedError, match="not_installed is not installed"):
        Providers(platform, 0).load(stage, EngineConfig(0), None)
    monkeypatch.setattr("tuner.providers.registry.load_cubin", lambda *given: given)
    cubin = CompiledKernel(b"code", "name", (1, 1, 1), (1, 1, 1))
    assert Providers(platform, 0).load(stage, EngineConfig(0), cubin) == (cubin, 3, 0)


def test_running_a_plan_imports_no_provider_before_it_is_needed():
    modules = {path.partition(":")[0] for path in PROVIDERS.values()}
    script = f"import sys, tuner.execution.executable; print(sorted({modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
