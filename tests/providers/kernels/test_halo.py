"""The halo kernels' real code, run on the CPU and compiled for a GPU."""

from random import Random

import pytest

from tests.cards import CARDS
from tests.problems import problem
from tests.providers.kernels.depthwises import assert_output, expected_output, random_buffers
from tests.providers.kernels.halos import CASES, random_problem, ranked_divisions, run_on_the_cpu
from tuner.graphs.formulations.halo import halo
from tuner.graphs.formulations.views import simplified
from tuner.providers.kernels.halo import divisions
from tuner.providers.registry import Providers

GROUPED = "conv n=32 c=128 h=56 w=56 k=128 kernel=3 pad=1 groups=32"
ROW = "conv n=1 c=128 w=12800 k=128 kernel=7 pad=3 layout=nchw"


def check(problem, division, edit=lambda code: code):
    formulation = next(halo(problem))
    buffers = random_buffers(problem, formulation)
    expected = expected_output(problem, buffers)
    run_on_the_cpu(formulation, division, buffers, edit)
    assert_output(problem, buffers, expected)


def best_with(problem, **knobs):
    return next(each for each in ranked_divisions(problem) if knobs.items() <= each.knobs.items())


def forbidding_bank_conflicts(code):
    return f"{code}\nconst bool forbidden = emulator::forbids_bank_conflicts = true;"


@pytest.mark.parametrize(
    ("name", "knobs"),
    [
        ("groups_of_4", {"PREFETCH": 1, "STAGE_RESULTS": 1}),
        ("dilated_row", {"PREFETCH": 1, "STAGE_RESULTS": 0, "STREAM_FILTER": 1}),
        ("few_outputs", {"PREFETCH": 0}),
        ("dgrad_strided_groups", {"PREFETCH": 0, "STAGE_RESULTS": 0}),
        ("dgrad_strided_volume", {"STAGE_RESULTS": 1}),
        ("pointwise", {}),
        ("wgrad_groups_of_8", {"PREFETCH": 1, "COLUMN_WARPS": 2}),
        ("wgrad_long_filter", {"PREFETCH": 0}),
        ("wgrad_many_taps", {}),
    ],
)
def test_each_kind_of_layer_matches_the_oracle(name, knobs):
    check(CASES[name], best_with(CASES[name], **knobs))


@pytest.mark.parametrize("seed", range(80, 86))
def test_any_config_of_any_problem_matches_the_oracle(seed):
    rng = Random(seed)
    drawn = random_problem(rng)
    check(drawn, rng.choice(ranked_divisions(drawn)))


@pytest.mark.parametrize("words", ["layout=nchw", "direction=wgrad"])
def test_matrices_that_span_strips_load_without_bank_conflicts(words):
    layer = problem(f"conv n=1 c=16 h=28 w=28 k=16 kernel=3 pad=1 stride=1x2 {words}")
    division = best_with(layer, ROWS=7, COLUMN_WARPS=2)
    check(layer, division, forbidding_bank_conflicts)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("wait_for_copies();", "", "Not equal"),
        ("wait_for_copies();\n            __syncthreads();", "wait_for_copies();", "Not equal"),
        ("(lane / 16 ^ row / 4)", "lane / 16", "bank conflict"),
        ("load_matrices(inputs.words, pixels", "load_matrices(inputs.words, 8 + pixels", "misaligned"),
    ],
    ids=["no wait", "no barrier", "conflict", "misaligned"],
)
def test_the_emulator_catches_a_broken_kernel(old, new, message):
    layer = problem("conv n=1 c=16 h=4 w=32 k=16 kernel=3 pad=1")
    division = best_with(layer, COLUMN_WARPS=2)
    with pytest.raises(AssertionError, match=message):
        check(layer, division, lambda code: forbidding_bank_conflicts(code.replace(old, new)))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("words", [GROUPED, f"{ROW} direction=wgrad"])
def test_every_guess_fits_its_card_and_older_cards_get_none(card, words):
    device, providers = CARDS[card], Providers.for_profile(card)
    (stage,) = next(halo(simplified(problem(words)))).stages
    provider = providers.provider_for(stage)
    space = provider.space(stage)
    assert bool(space.engines) == bool(space.heuristics) == (device.architecture >= 80)
    for config in space.heuristics:
        assert space.allows(config)
        first, *_ = divisions(stage.problem, device)[config].sources()
        assert first.shared_memory_bytes <= device.shared_memory_bytes


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (GROUPED, ["halo"]),
        (ROW, ["halo_packed"]),
        (f"{ROW} direction=wgrad", ["halo"]),
        ("conv n=2 c=64 w=500 k=64 kernel=3 layout=nchw", ["halo", "halo_packed"]),
        ("conv n=1 c=256 h=64 w=64 k=3 kernel=3", ["halo"]),
        (f"{GROUPED} dtype=float32", []),
        ("conv n=8 c=128 h=28 w=28 k=128 kernel=3", []),
        ("conv n=8 c=32 h=28 w=28 k=32 kernel=3 groups=32", []),
        ("conv n=8 c=32 h=28 w=28 k=32 kernel=1", []),
        ("conv n=128 c=32 h=512 w=512 k=32 kernel=3", []),
    ],
)
def test_what_the_rule_offers(words, names):
    assert [each.name for each in halo(simplified(problem(words)))] == names
