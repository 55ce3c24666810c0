"""The Triton kernels on a GPU, at odd sizes, between guards and on hard data."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.providers.triton.cases import (
    CASES,
    IN_8_BITS,
    TIE_CONFIGS,
    far_rows,
    large_config,
    random_configs,
    stage_of,
    ties_and_extremes,
)
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.gpu_runner import shared_runner
from tuner.providers.registry import Providers

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

IN_BFLOAT16 = ("batch_1", "grouped_wgrad", "skinny")
OTHERS = (
    "stem",
    "strided_dgrad_3d",
    "transposed_1d",
    "channels_first_1x1",
    "float32",
    "small_batched",
    "tiny_batched",
)


def in_bfloat16(given):
    a, b, out = (replace(tensor, dtype="bfloat16") for tensor in (given.a, given.b, given.out))
    return replace(given, a=a, b=b, out=out)


@pytest.fixture(autouse=True)
def ampere_or_later():
    if Providers.for_device(0).platform.device.architecture < 80:
        pytest.skip("Triton needs Ampere or later")


@pytest.mark.parametrize("name", IN_BFLOAT16 + OTHERS + tuple(IN_8_BITS))
def test_guesses_and_random_configs_pass_the_finals(name):
    given = in_bfloat16(CASES[name]) if name in IN_BFLOAT16 else (CASES | IN_8_BITS)[name]
    if not Providers.for_device(0).space(stage_of(given)).engines:
        pytest.skip("this card has no FP8")
    with shared_runner(0) as runner:
        offered = runner.open(given, Limits(allow_tf32=True, deterministic=True, fast_accumulation=True))
        formulation = next(each for each in offered if each.name.startswith("triton"))
        *copies, space = runner.spaces(formulation.name)
        configs = [space.listed(engine.id)[0] for engine in space.engines]
        product, device = formulation.stages[-1].problem, runner.platform.device
        configs += [large_config(product, device), *random_configs(product, 2, device=device)]
        defaults = tuple(each.heuristics[0] for each in copies)
        candidates = [Candidate(formulation.name, (*defaults, config)) for config in dict.fromkeys(configs)]
        runner.ready(candidates)  # they compile side by side
        trials = runner.finals(candidates, 0)
        runner.close()
    assert [trial for trial in trials if trial.outcome is not Outcome.TIMED or not trial.hard_checked] == []


@pytest.mark.parametrize(
    ("config", "relu"),
    list(zip(TIE_CONFIGS, (False, True, True), strict=True)),
    ids=["plain", "swapped", "split"],
)
def test_a_residual_layer_is_exact_on_ties_and_extremes(config, relu):
    import cupy

    given, inputs, expected = ties_and_extremes(relu)
    arrays = [cupy.asarray(each) for each in (*inputs, np.full_like(expected, 85))]
    workspace = cupy.empty(2 * expected.size, np.int32)
    kernel = Providers.for_device(0).load(stage_of(given), config, None)
    kernel.launch([each.data.ptr for each in arrays], workspace.data.ptr, cupy.cuda.get_current_stream().ptr)
    np.testing.assert_array_equal(arrays[-1].get(), expected)


def test_a_tensor_past_32_bits():
    import cupy

    given = far_rows()
    if cupy.cuda.runtime.memGetInfo()[0] < 1.1 * given.a.span_bytes:
        pytest.skip("needs 5 GB of free device memory")
    rng = np.random.default_rng(0)
    rows, weights = (rng.integers(-3, 4, tensor.shape).astype(np.float16) for tensor in given.inputs)
    a, b = cupy.empty(given.a.span_bytes // 2, np.float16), cupy.asarray(weights)
    out = cupy.zeros(given.out.shape, np.float16)
    for number, row in enumerate(rows):
        a[number * given.a.strides[0] :][: len(row)].set(row)

    kernel = Providers.for_device(0).load(stage_of(given), EngineConfig(0), None)
    kernel.launch([array.data.ptr for array in (a, b, out)], 0, cupy.cuda.get_current_stream().ptr)

    np.testing.assert_array_equal(out.get(), rows @ weights)
    del a
    cupy.get_default_memory_pool().free_all_blocks()
