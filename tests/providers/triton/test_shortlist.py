"""Where the Triton kernel is offered, and which configs come first. None of it needs Triton."""

import pytest

from tests.cards import CARDS
from tests.problems import problem
from tests.providers.triton.cases import CASES, H100, far_rows, stage_of
from tests.quantised import scaled
from tuner.graphs.formulations import formulations
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.providers.registry import Providers
from tuner.providers.triton.shortlist import tiling_for, triton_space
from tuner.providers.triton.source import sources


def first_guess(words):
    given = problem(words)
    return tiling_for(given, H100, triton_space(given, H100).heuristics[0])


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("conv n=64 c=16 h=112 w=112 k=96 kernel=1", ["triton"]),
        ("conv n=8 c=24 h=56 w=56 k=54 kernel=1 layout=nchw", ["triton"]),
        ("conv n=8 c=3 h=224 w=224 k=32 kernel=3 stride=2 layout=nchw", ["triton"]),
        ("conv n=8 c=64 h=56 w=56 k=64 kernel=3 layout=nchw", ["triton_packed"]),
        ("conv n=8 c=27 h=56 w=56 k=64 kernel=3", ["triton", "triton_packed"]),
        ("matmul m=8 n=14336 k=4096", ["triton"]),
        ("matmul m=4096 n=4096 k=4096", []),
        ("conv n=64 c=512 h=28 w=28 k=512 kernel=3", []),
        ("conv n=8 c=128 h=28 w=28 k=128 kernel=3 groups=32", []),
    ],
)
def test_it_is_offered_only_where_it_has_a_chance(words, names):
    assert [each.name for each in formulations(problem(words)) if "triton" in each.name] == names


@pytest.mark.parametrize("card", CARDS)
def test_every_guess_passes_the_screen_and_old_cards_have_none(card):
    device = CARDS[card]
    for given in CASES.values():
        space = triton_space(given, device)
        assert bool(space.heuristics) == (device.architecture >= 80)
        for config in space.heuristics:
            assert space.allows(config)
            assert (
                tiling_for(given, device, config).shared_bytes(device.architecture)
                <= device.shared_memory_bytes
            )


def test_a_small_weight_gradient_is_split_to_fill_the_device():
    tiling = first_guess("conv n=64 c=40 h=28 w=28 k=240 kernel=1 direction=wgrad")
    assert tiling.parts > 1 and tiling.programs > 0.9 * H100.multiprocessors


def test_the_taps_of_few_channels_share_a_tile():
    tiling = first_guess("conv n=32 c=3 h=224 w=224 k=32 kernel=3 stride=2")
    assert tiling.steps * tiling.tile["k"] == 32


def test_the_weights_of_a_skinny_matmul_take_the_tensor_cores_rows():
    tiling = first_guess("matmul m=4 n=14336 k=4096")
    assert tiling.swapped and tiling.columns == 16 and tiling.uses_warpgroups(90)


def test_a_short_requantised_sum_starts_with_programs_that_share_a_multiprocessor():
    steps = ("mul:channel:float32", "add_scaled:all:int8", "relu")
    given = scaled("conv n=128 c=128 h=28 w=28 k=512 kernel=1", ("int8",) * 3, *steps)
    tilings = [tiling_for(given, H100, config) for config in triton_space(given, H100).heuristics[:4]]
    assert all(each.sums <= 64 * each.threads for each in tilings)
    assert tilings[0].steps == 1 and {each.warps for each in tilings} == {4, 8}
    assert any(each.stages > 1 for each in tilings)


@pytest.mark.parametrize(("result", "plain"), [("int8", [False, False, True]), ("float16", [False] * 3)])
def test_a_requantised_window_is_also_tried_with_plain_loads(result, plain):
    given = scaled(
        "conv n=128 c=64 h=56 w=56 k=64 kernel=3 pad=1", ("int8", "int8", result), "mul:one:float32"
    )
    assert [config.get("STAGES") == 1 for config in triton_space(given, H100).heuristics[:3]] == plain


def test_only_a_tensor_past_32_bits_gets_64_bit_offsets():
    (source,) = sources(tiling_for(far_rows(), H100, EngineConfig(0)), (), dependent_launch=False)
    assert [line.split()[0] for line in source.code.splitlines() if "int64" in line] == ["left"]


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"TILE_M": 128, "TILE_N": 128, "TILE_K": 256, "STAGES": 6}, "shared memory"),
        ({"TILE_M": 256, "TILE_N": 256, "TILE_K": 16, "WARPS": 4}, "registers"),
        ({"TILE_M": 16, "TILE_N": 16, "TILE_K": 256, "WARPS": 2, "SPLIT_K": 8}, "4 steps"),
        ({"TILE_M": 48}, "TILE_M=48"),
    ],
)
def test_the_screen_says_why(knobs, reason):
    assert reason in tiling_for(problem("matmul m=512 n=512 k=1024"), H100, EngineConfig.of(0, knobs))


@pytest.mark.parametrize(("allow_tf32", "engines"), [(False, {1}), (True, {0, 1})])
def test_float32_reaches_the_tensor_cores_only_with_allow_tf32(allow_tf32, engines):
    stage, platform = stage_of(CASES["float32"]), Providers.for_profile("h100").platform
    space = triton_space(stage.problem, H100)
    denials = Denials(stage, space, platform, Limits(allow_tf32=allow_tf32))
    assert {config.engine for config in space.heuristics if not denials.reason(config)} == engines
