"""The real cuDNN plans 8-bit problems for every card that has the type. Nothing runs."""

import pytest

from tests.cards import CARDS
from tests.providers import driverless
from tests.providers.driverless import allowed, first_served, providers_of
from tests.quantised import E4M3, E5M2, scaled
from tuner.errors import NoCandidateError
from tuner.execution.untuned import untuned_choice
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations import first_formulation
from tuner.graphs.problem import Step
from tuner.knob_spaces.deny import FAST_ACCUMULATION
from tuner.knob_spaces.floor import peak_flops
from tuner.knob_spaces.limits import Limits

PLAIN = "conv n=8 c=128 h=28 w=28 k=128 r=3 s=3 pad=1"
AWKWARD = (
    "conv n=2 c=3 h=33 w=31 k=5 r=7 s=7 pad=3 stride=2 layout=nchw",
    "conv n=2 c=24 h=9 w=9 k=24 r=3 s=3 groups=24 layout=nchw",
    "conv n=2 c=6 h=9 w=9 k=12 r=3 s=3 groups=6",
    "matmul m=3 n=7 k=33",
    "matmul batch=3 m=17 n=10 k=50 trans_a=1",
)
LAYER = ("mul:channel:float32", "add:channel:float32", "add_scaled:all:int8", "relu")


def every_layer_has_a_plan():
    for card in ("t4", "a100", "l40s", "h100", "b200", "rtx5090"):
        for a, b, sums in (("int8", "int8", "int32"), (E4M3, E5M2, "bfloat16")):
            if CARDS[card].architecture >= DTYPES[a].tensor_cores_since:
                for words in AWKWARD:
                    for layer in (scaled(words, (a, b, sums)), scaled(words, (a, b, a), *LAYER)):
                        assert first_served(card, layer), (card, layer)


def a_whole_layer_compiles_as_one_kernel():
    steps = (*LAYER[:2], Step("clamp", bounds=(-128, 127)), "round", *LAYER[2:], "mul:one:float32")
    (stage,) = first_formulation(scaled(PLAIN, ("int8",) * 3, *steps)).stages
    config, engine = next(allowed("a100", stage))
    assert "TENSOR_CORE" in engine.numerical_notes
    assert providers_of("a100").provider_for(stage).compile(stage, config).code


def fast_engines_run_only_with_the_limit():
    (stage,) = first_formulation(scaled(PLAIN, (E4M3, E4M3, "float16"))).stages
    provider = providers_of("h100").provider_for(stage)
    for is_on in (False, True):
        offers = list(allowed("h100", stage, Limits(fast_accumulation=is_on)))
        assert {FAST_ACCUMULATION in engine.numerical_notes for _, engine in offers} == {False, is_on}
        config, engine = offers[0]
        assert (FAST_ACCUMULATION in engine.numerical_notes) == is_on
        assert provider.engine(stage, config.engine) == engine


def all_of_them():
    every_layer_has_a_plan()
    a_whole_layer_compiles_as_one_kernel()
    fast_engines_run_only_with_the_limit()


def test_with_the_engines_that_are_compiled_at_run_time(tmp_path):
    driverless.run(tmp_path, all_of_them)


def test_a_card_without_the_type_says_so():
    layer = scaled(PLAIN, (E4M3, E4M3, "float16"))
    with pytest.raises(
        NoCandidateError, match=r"capability 8.0\) cannot multiply float8_e4m3fn, which needs 8.9"
    ):
        untuned_choice(layer, Limits(), providers_of("a100"), int)


@pytest.mark.parametrize(
    ("card", "dtype"), [("t4", "int8"), ("a100", "int8"), ("l40s", E4M3), ("h100", E5M2)]
)
def test_8_bits_double_the_rate(card, dtype):
    assert peak_flops(CARDS[card], dtype) == 2 * peak_flops(CARDS[card], "float16")
