"""The real cuDNN plans for every shipped device profile. Nothing runs."""

from functools import cache

import pytest

from tests.cards import CARDS, MEASURED
from tests.problems import problem
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import CudnnStage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.limits import Limits
from tuner.providers.cudnn.planner import Planner

DIRECTIONS = ("fprop", "dgrad", "wgrad")
LAYERS = {
    "plain": "conv n=32 c=128 h=28 w=28 k=128 r=3 s=3 pad=1",
    "channels_first": "conv n=8 c=64 h=56 w=56 k=128 r=3 s=3 pad=1 stride=2 layout=nchw",
    "depthwise": "conv n=8 c=96 h=28 w=28 k=96 r=7 s=7 pad=3 groups=96",
    "stem": "conv n=8 c=3 h=224 w=224 k=64 r=7 s=7 pad=3 stride=2",
}
PRECISIONS = [("float16", False), ("bfloat16", False), ("float32", False), ("float32", True)]

planner_of = cache(Planner.for_profile)


def allowed(planner, layer, limits):
    """The listed configs that may run, each with its engine."""
    space = planner.space(layer)
    denials = Denials(CudnnStage(layer, ()), space, planner.platform, limits)
    return [(c, space.engine(c.engine)) for c in space.heuristics + space.fallbacks if not denials.reason(c)]


@pytest.mark.parametrize(("dtype", "allow_tf32"), PRECISIONS)
@pytest.mark.parametrize("card", CARDS)
def test_every_layer_has_an_allowed_config_that_builds(card, dtype, allow_tf32):
    planner = planner_of(card)
    for words in (f"{each} direction={d} dtype={dtype}" for each in LAYERS.values() for d in DIRECTIONS):
        layer = problem(words)
        offers = allowed(planner, layer, Limits(allow_tf32=allow_tf32))
        # One config of each engine. Those compiled at run time need a driver.
        configs = {engine.id: config for config, engine in offers if not engine.runtime_compiled}
        assert bool(configs) == ((card, dtype) != ("t4", "bfloat16")), words
        for config in configs.values():
            assert planner.screen(layer, config) == planner.build(layer, config).workspace_bytes, words


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("card", CARDS)
def test_tensor_cores_serve_float16_and_never_strict_float32(card, direction):
    def notes(dtype):
        layer = problem(f"{LAYERS['plain']} direction={direction} dtype={dtype}")
        return {
            note
            for _, engine in allowed(planner_of(card), layer, Limits())
            for note in engine.numerical_notes
        }

    assert "TENSOR_CORE" in notes("float16")
    assert not notes("float32") & {"TENSOR_CORE", "DOWN_CONVERT_INPUTS"}


@pytest.mark.parametrize("card", CARDS)
def test_a_deterministic_weight_gradient_is_on_offer(card):
    layer = problem(f"{LAYERS['plain']} direction=wgrad dtype=float32")  # in 16 bits, atomics round too
    strict, free = (allowed(planner_of(card), layer, Limits(deterministic=each)) for each in (True, False))
    assert 0 < len(strict) < len(free)


@pytest.mark.parametrize("card", CARDS)
def test_the_convolutions_of_other_formulations_are_planned_too(card):
    offered = [each for d in DIRECTIONS for each in formulations(problem(f"{LAYERS['stem']} direction={d}"))]
    stages = {stage for each in offered for stage in each.stages if isinstance(stage, CudnnStage)}
    layers = {
        stage.problem for stage in stages if stage.problem.conv and stage.problem.out.dtype == "float16"
    }
    assert len(layers) > len(DIRECTIONS)
    assert [layer for layer in layers if not allowed(planner_of(card), layer, Limits())] == []


@pytest.mark.parametrize("card", CARDS)
def test_a_profile_that_no_card_wrote_says_so_in_its_name(card):
    name = planner_of(card).platform.device.name
    assert name.endswith("(written from specifications)") == (card not in MEASURED)


def test_there_is_a_profile_for_each_generation():
    assert {planner_of(card).platform.device.architecture for card in CARDS} >= {75, 80, 89, 90, 100, 120}
