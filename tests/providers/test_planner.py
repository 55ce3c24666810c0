"""The real cuDNN, planning from a device profile."""

import json

import pytest

import tuner
from tests.problems import problem
from tuner.errors import UnsupportedError
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.cudnn.lowering import frontend_graph, lower
from tuner.providers.cudnn.planner import Planner
from tuner.providers.platform import read_profile

LAYER = "conv n=32 c=128 h=28 w=28 k=128 r=3 s=3 pad=1"
PROBLEMS = [
    LAYER,
    f"{LAYER} direction=dgrad",
    f"{LAYER} direction=wgrad dtype=bfloat16",
    f"{LAYER} layout=nchw dtype=float32",
    f"{LAYER} bias=1 residual=1 activation=relu",
    f"{LAYER} groups=128",
    "conv n=2 c=16 w=100 k=16 s=5 stride=2",
    "conv n=2 c=16 d=8 h=8 w=8 k=16 t=3 r=3 s=3",
]


@pytest.fixture(scope="module")
def planner():
    return Planner.for_profile("h100")


@pytest.mark.parametrize("words", PROBLEMS)
def test_the_catalogue_and_the_frontend_describe_the_same_graph(planner, words):
    space = planner.space(problem(words))
    graph = frontend_graph(lower(problem(words)), **planner._target)
    assert space.engine_count == graph.get_engine_count()
    knobs = {engine.id: {knob.name for knob in engine.knobs} for engine in space.engines}
    assert space.heuristics + space.fallbacks
    for config in (*space.heuristics, *space.fallbacks):
        assert {name for name, _ in config.knobs} <= knobs[config.engine]
        assert planner.screen(problem(words), config) == planner.build(problem(words), config).workspace_bytes


@pytest.mark.parametrize("activation", ["relu6", "hardswish", "hardsigmoid", "clamp:-1:2", "clamp::2"])
def test_activations_that_are_put_together_have_engines(planner, activation):
    fused = problem(f"{LAYER} bias=1 activation={activation}")
    space = planner.space(fused)
    assert space.engine_count == frontend_graph(lower(fused), **planner._target).get_engine_count()
    assert any(engine.runtime_compiled for engine in space.engines)


def test_notes_are_read(planner):
    engines = planner.space(problem(f"{LAYER} direction=wgrad")).engines
    assert any("NONDETERMINISTIC" in engine.numerical_notes for engine in engines)
    assert any("TENSOR_CORE" in engine.numerical_notes for engine in engines)
    assert any(engine.runtime_compiled for engine in engines)


def test_a_serialized_plan_is_restored(planner):
    layer = problem(LAYER)
    plan = planner.build(layer, planner.space(layer).fallbacks[0])
    assert planner.restore(layer, plan.serialize()).workspace_bytes == plan.workspace_bytes
    with pytest.raises(tuner.CudaError, match="deserialize"):
        planner.restore(layer, b"not a plan")


@pytest.mark.parametrize("step", [Planner.screen, Planner.build])
def test_a_config_that_does_not_build_is_unsupported(planner, step):
    first = planner.space(problem(LAYER)).heuristics[0]
    with pytest.raises(UnsupportedError):
        step(planner, problem(LAYER), EngineConfig.of(first.engine, dict(first.knobs) | {"TILE_SIZE": 23}))


def test_strides_of_size_one_axes_do_not_change_the_engines():
    def space(strides):
        g = tuner.Graph()
        x = g.input("x", (32, 192, 28, 28), "bfloat16", layout="nhwc")
        w = g.input("w", (192, 1, 7, 7), "bfloat16", strides=strides)
        g.output("y", g.conv(x, w, padding=3, groups=192))
        return tuner.knob_space(g, "h200")

    assert space((49, 49, 7, 1)) == space((49, 1, 7, 1))
    assert 5 in {engine.id for engine in space((49, 49, 7, 1)).engines}


def test_users_see_whole_knob_ranges():
    graph = tuner.Graph.from_problem(problem(f"{LAYER} direction=wgrad"))
    space = tuner.knob_space(graph, "h100")
    engine = next(engine for engine in space.engines if engine.has_knob("SPLIT_K"))
    assert space.config(engine.id, SPLIT_K=333).get("SPLIT_K") == 333
    with pytest.raises(tuner.InputError, match="device"):
        tuner.knob_space(graph, 1.5)


def test_a_profile_is_read_from_a_file(tmp_path):
    profile = json.loads(read_profile("h100")) | {"multiProcessorCount": 114}
    (tmp_path / "card.json").write_text(json.dumps(profile))
    assert Planner.for_profile(tmp_path / "card.json").platform.device.multiprocessors == 114


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "h100, h200.*written from specifications"),
        ("{}", "lacks the key"),
        ("[1", "JSON"),
        ("[]", "JSON"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "card.json").write_text(text)
    with pytest.raises(tuner.InputError, match=message):
        Planner.for_profile(tmp_path / "card.json")


def test_a_profile_with_an_infinite_number_is_named(tmp_path):
    profile = json.loads(read_profile("h100")) | {"l2CacheSize": float("inf")}
    (tmp_path / "card.json").write_text(json.dumps(profile))
    with pytest.raises(tuner.InputError, match="device properties"):
        Planner.for_profile(tmp_path / "card.json")
