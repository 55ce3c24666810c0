"""The norm kernels' own code, on the CPU."""

import numpy as np
import pytest

from tests.cards import CARDS
from tests.norms import assert_outputs, random_arrays, run_formulation
from tests.problems import problem
from tuner.graphs.formulations import first_formulation
from tuner.providers.kernels import norm
from tuner.providers.kernels.norm_division import ONE_BLOCK, TWO_PASSES, Division, configs
from tuner.providers.registry import Providers

BACKWARD = " direction=bprop"
RESNET = "batch_norm n=5 c=24 h=7 w=9 activation=relu residual=1 parameter_dtype=float32"
VAE = "group_norm n=2 c=40 h=19 w=13 groups=4 activation=silu dtype=bfloat16 statistics=1"
UNET = "instance_norm n=2 c=3 d=6 h=10 w=12 activation=leaky_relu slope=0.2 layout=nchw statistics=1"
ODD = "group_norm n=3 c=15 w=131 groups=3 dtype=float32 layout=nchw bias=0 residual=1 activation=gelu"


def emulated(monkeypatch, given, arrays, engine, **knobs):
    """With a config that the cost model need not think well of. By default, one of many turns and parts."""
    fitting = {c: d for c in configs(given) if (d := Division(given, CARDS["t4"], c)).fits}
    matching = [c for c in fitting if c.engine == engine and knobs.items() <= dict(c.knobs).items()]
    config = max(
        matching, key=lambda c: (min(fitting[c].turns, 2) * min(fitting[c].parts, 3), -fitting[c].blocks)
    )
    monkeypatch.setattr(norm, "_divisions", lambda *_: fitting)
    return run_formulation(given, first_formulation(given), arrays, config)


@pytest.mark.parametrize(
    ("words", "engine", "knobs"),
    [
        (RESNET, TWO_PASSES, {"CHANNELS": 16}),  # the last slab is half empty
        (RESNET + BACKWARD, TWO_PASSES, {"CHANNELS": 16}),
        (RESNET + " layout=nchw" + BACKWARD, ONE_BLOCK, {}),
        (VAE, TWO_PASSES, {"CHANNELS": 16}),  # groups straddle slabs and vectors
        (VAE + BACKWARD, TWO_PASSES, {"CHANNELS": 16}),
        (VAE + " out_dtype=float32", ONE_BLOCK, {}),
        (UNET, ONE_BLOCK, {"CHANNELS": 2}),
        (ODD + BACKWARD, ONE_BLOCK, {"CHANNELS": 10}),
    ],
)
def test_every_output_is_right(monkeypatch, words, engine, knobs):
    given = problem(words)
    arrays = random_arrays(given)
    assert_outputs(given, arrays, emulated(monkeypatch, given, arrays, engine, **knobs))


@pytest.mark.parametrize(
    "activation",
    ["leaky_relu", "gelu_tanh", "sigmoid", "tanh", "relu6", "hardswish", "hardsigmoid", "clamp::0.5"],
)
def test_each_other_derivative(monkeypatch, activation):
    given = problem(f"batch_norm n=37 c=6 dtype=float32 weight=0 activation={activation}" + BACKWARD)
    arrays = random_arrays(given)
    assert_outputs(given, arrays, emulated(monkeypatch, given, arrays, ONE_BLOCK))


def test_a_large_mean_and_an_outlier_cost_no_more_than_in_pytorch(monkeypatch):
    torch = pytest.importorskip("torch")
    given = problem("group_norm n=4 c=16 w=1500 groups=8 dtype=float32 layout=nchw statistics=1")
    arrays = random_arrays(given, centre=1e4)
    arrays["x"][0, :, 0] = 0  # where each running mean starts
    ours = emulated(monkeypatch, given, arrays, TWO_PASSES)
    errors = []
    for dtype in (torch.float64, torch.float32):
        x, weight, bias = (torch.from_numpy(array).to(dtype) for array in arrays.values())
        errors.append(
            [each.numpy() for each in torch.native_group_norm(x, weight, bias, 4, 16, 1500, 8, 1e-5)]
        )
    for name, exact, theirs in zip(ours, *errors, strict=True):
        assert np.linalg.norm(ours[name] - exact) < 1.5 * np.linalg.norm(theirs - exact), name


def test_nan_spoils_its_own_group_only(monkeypatch):
    given = problem("group_norm n=2 c=8 w=50 groups=2 activation=relu")
    arrays = random_arrays(given)
    arrays["x"][1, 5, 7] = np.nan
    spoilt = np.zeros(given.x.shape, bool)
    spoilt[1, 4:] = True
    np.testing.assert_array_equal(np.isnan(emulated(monkeypatch, given, arrays, ONE_BLOCK)["y"]), spoilt)


@pytest.mark.parametrize(
    ("card", "words"),
    [
        ("h100", "group_norm n=1 c=128 h=512 w=512 groups=32 activation=silu"),
        ("h100", "batch_norm n=64 c=256 h=512 w=512 activation=relu residual=1" + BACKWARD),  # 2**32 elements
        ("t4", "group_norm n=7 c=1021 groups=1 dtype=bfloat16" + BACKWARD),
    ],
)
def test_the_default_compiles(card, words):
    (stage,) = first_formulation(problem(words)).stages
    provider = Providers.for_profile(card).provider_for(stage)
    binary = provider.compile(stage, provider.space(stage).heuristics[0])
    assert 1 <= len(binary.launches) <= 2
    assert {launch.kernel.dependent for launch in binary.launches} == {card == "h100"}


def test_any_packed_norm_has_configs_within_the_cards_limits():
    random = np.random.default_rng(0)
    for _ in range(40):
        n, groups, each, w = (int(2 ** random.uniform(0, top)) for top in (9, 8, 10, 14))
        layout, direction = random.choice(["nchw", "nhwc"]), random.choice(["fprop", "bprop"])
        given = problem(
            f"group_norm n={n} c={groups * each} w={w} {groups=} layout={layout} direction={direction}"
        )
        divisions = norm._divisions(given, CARDS["h100"]).values()
        assert divisions
        assert all(1 <= each.threads <= 512 and 1 <= each.blocks < 2**31 for each in divisions)
