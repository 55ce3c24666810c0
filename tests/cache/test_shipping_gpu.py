"""From an untuned first call to a shipped plan, on a GPU. The commands run in this process, to save time."""

import json

import pytest
from msgspec.structs import replace

import tuner
from tests.cache.samples import entry, on, running
from tests.problems import problem
from tests.runtime.reference import assert_matches, conv, randn
from tuner.cache import Cache
from tuner.cli.app import main
from tuner.execution.rebuilding import rebuilt
from tuner.graphs.formulations import formulations
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.providers.cudnn.planner import Planner
from tuner.providers.platform import live_platform
from tuner.providers.registry import Providers
from tuner.settings import current
from tuner.tuning.lookup import find

pytestmark = pytest.mark.gpu

LAYER = "conv n=2 c=64 h=14 w=14 k=64 r=3 s=3 pad=1"


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main([*map(str, arguments), "--json"])
        out, errors = capsys.readouterr()
        assert ending.value.code == status, out + errors
        return json.loads(out)

    return run


def made(words, name, choose):
    """An entry with real code, whose made-up time is too long for any run to count as slow."""
    providers, layer = Providers.for_device(0), problem(words)
    formulation = next(each for each in formulations(layer) if each.name == name)
    configs = tuple(choose(stage, providers.provider_for(stage).space(stage)) for stage in formulation.stages)
    bare = running(on(providers.platform, entry(layer, words)), formulation, configs)
    return rebuilt(replace(bare, winner=replace(bare.winner, time_us=500.0)), providers)


def first(stage, space):
    return space.heuristics[0]


def runtime_compiled(stage, space):
    planner = Planner.for_device(0)
    listed = [config for config in space.heuristics if space.engine(config.engine).runtime_compiled]
    for engine in space.engines:
        if engine.runtime_compiled and engine.has_knob("KERNEL_CFG"):
            listed += [
                EngineConfig.of(engine.id, {"KERNEL_CFG": n}) for n in engine.knob("KERNEL_CFG").choices
            ]
    for config in listed:
        try:
            planner.build(stage.problem, config)
        except tuner.CudaError:
            continue
        return config
    pytest.skip("cuDNN has no runtime-compiled engine for this layer here")


def test_an_untuned_shape_runs_rightly_and_is_noted(private_cache):
    tuner.configure(on_miss="heuristic")
    x, w, bias = randn(2, 16, 9, 9, channels_last=True), randn(16, 16, 3, 3, channels_last=True), randn(16)
    expected = conv(x, w, padding=1)
    assert_matches(tuner.conv(x, w, padding=1), expected)
    fused = tuner.conv(x, w, bias, padding=1, activation="sigmoid")
    assert_matches(fused, (expected + bias[:, None, None]).sigmoid())
    assert not find(problem("matmul m=100 n=64 k=64 dtype=float32"), current(), 0)[0].tuned
    assert (len(Cache(private_cache).missed()), list(Cache(private_cache).entries())) == (3, [])


def test_a_bundle_is_rebuilt_run_and_verified(command, private_cache, tmp_path):
    fused = f"{LAYER} bias=1 activation=gelu"
    entries = [made(LAYER, "as_given", runtime_compiled), made(fused, "unfused", first)]
    source, cache, bundle = Cache(tmp_path / "source"), Cache(private_cache), tmp_path / "plans.zip"
    for each in entries:
        source.put(each)
    command("cache", "export", bundle, "--device", "here", "--cache", source.folder)
    assert command("cache", "import", bundle)["counts"]["added"] == 2
    assert all(each.needs_rebuild and not any(each.program.binaries) for each in cache.entries())

    early = command("run", LAYER, "matmul m=8 n=8 k=8", "--require-cached", status=1)
    assert [result["status"] for result in early["results"]] == ["skipped", "missing"]
    (miss,) = command("run", LAYER, "--deterministic", status=1)["results"]
    assert miss["changed"] == ["limits"]
    ran = command("run", LAYER, fused, "--require-cached")["results"]
    assert all(result["time_us"] > 0 and result["tuned_us"] == 500.0 for result in ran)
    assert all(any(each.program.binaries) and not each.needs_rebuild for each in cache.entries())

    # Right engines and knobs, but the kernel of another activation: only the stored code shows the fault.
    wrong = made(f"{LAYER} bias=1 activation=tanh", "unfused", first)
    cache.put(replace(wrong, program=replace(wrong.program, binaries=entries[1].program.binaries)))
    hasty = replace(entries[0], name="hasty", winner=replace(entries[0].winner, time_us=0.001))
    cache.put(replace(hasty, key=replace(hasty.key, limits=Limits(allow_tf32=True))))
    found = {each["name"]: each["status"] for each in command("cache", "verify", status=1)["results"]}
    assert found == {LAYER: "verified", fused: "verified", wrong.name: "failed", "hasty": "slow"}


def test_a_miss_after_an_upgrade_names_the_library(private_cache):
    here = live_platform()
    Cache(private_cache).put(on(replace(here, libraries=replace(here.libraries, cudnn="9.0.1")), entry()))
    with pytest.raises(tuner.CacheMissError, match=r"cuDNN 9\.0\.1, not .* tune --stale"):
        tuner.load(tuner.Graph.from_problem(entry().key.problem))
