import random

import pytest

pytest.importorskip("torch")

from tuner.torch.compile.verdicts import MOST_FURTHER_COMPILES, Layer, is_faster, search


def searched(effects_us, kinds=None, gain_us=50):
    """Each layer wins by itself, and adds its effect to a graph of 1,000 us."""
    raced = []

    def race(*choices):
        raced.append(choices[1])
        return [tuple(1000 + sum(effects_us[n] for n in choice.layers) for choice in choices)] * 8

    return search([Layer(kind, gain_us) for kind in kinds or "a" * len(effects_us)], race), raced


@pytest.mark.parametrize(
    ("effects_us", "kinds", "kept", "races"),
    [
        ([-50, -50, 20, -50], None, (0, 1, 2, 3), 1),
        ([-50, -50, 300, -50], None, (0, 1, 3), 4),
        ([-50, 90, -50, 90], "abab", (0, 2), 4),
        ([-5], None, (), 1),
        ([10] * 16, None, (), 1 + MOST_FURTHER_COMPILES),
    ],
)
def test_only_regions_that_gain_are_kept(effects_us, kinds, kept, races):
    verdict, raced = searched(effects_us, kinds)
    assert (verdict.plan.layers, len(raced), len(set(raced))) == (kept, races, races)
    assert verdict.after_us == pytest.approx(1000 + sum(effects_us[n] for n in kept))
    assert (verdict.before_us, verdict.whole_us) == pytest.approx((1000, 1000 + sum(effects_us)))


def test_a_region_whose_gain_could_not_be_seen_is_not_compiled():
    assert len(searched([0] * 8, gain_us=2)[1]) == 1


def test_noise_is_no_gain_and_does_not_hide_one():
    rng = random.Random(0)

    def wins(ratio):
        races = ([(rng.gauss(1, 0.05), rng.gauss(ratio, 0.05)) for _ in range(40)] for _ in range(200))
        return sum(map(is_faster, races))

    assert wins(1.0) <= 1 and wins(0.88) >= 199
