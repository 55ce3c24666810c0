"""The tolerance lies between the errors of honest engines and those of wrong ones."""

import pytest

from tests.measure.devices import convolution, matmul
from tuner.graphs.problem import Conv, Step
from tuner.knob_spaces.tolerance import tolerance

LENGTHS = [1, 64, 25_088, 500_000, 10**9]


def test_the_subtlest_known_wrong_config_is_rejected():
    conv = Conv((3, 3), (3, 3), (1, 1), (1, 1), 192)
    problem = convolution("conv_wgrad", (32, 192, 28, 28), (192, 1, 7, 7), conv, "bfloat16")
    good, wrong = 2e-3, 2.3e-2
    assert 2 * good < tolerance(problem) < wrong / 2


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("epilogue", [(), (Step("gelu"),)])
def test_tf32_passes_only_where_it_is_allowed(length, epilogue):
    problem = matmul(8, 8, length, "float32", epilogue)
    winograd, rounded_tf32, truncated_tf32 = 1e-5, 3e-4, 8e-4
    assert 2 * winograd < tolerance(problem, allow_tf32=False) < rounded_tf32 / 2
    assert tolerance(problem, allow_tf32=True) > 2 * truncated_tf32


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_allowing_tf32_leaves_other_dtypes_alone(dtype):
    problem = matmul(8, 8, 64, dtype)
    assert tolerance(problem, allow_tf32=True) == tolerance(problem, allow_tf32=False)


def test_truncated_sums_pass_even_into_float32():
    assert tolerance(matmul(16, 512, 500_000, out_dtype="float32")) > 1.5e-3
    assert tolerance(matmul(16, 512, 500, out_dtype="float32")) < 1e-4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_tolerance_grows_with_the_sum_but_stays_small(dtype):
    bounds = [tolerance(matmul(8, 8, length, dtype), allow_tf32=True) for length in LENGTHS]
    assert bounds == sorted(set(bounds))
    assert bounds[-1] < 2e-2
