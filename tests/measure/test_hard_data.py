"""Formulations, run in NumPy in their real dtypes, before the verifier's own kernels on hard data."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.cache.samples import inaccurate_entries
from tests.graphs.formulations.strategies import convolutions, matmuls
from tests.interpreter import run_stage
from tests.measure.devices import device, matmul, read, read_bytes, rounded, write, write_bytes  # noqa: F401
from tests.oracle import evaluate
from tests.problems import problem, step_named
from tuner.graphs.formulations import formulations
from tuner.graphs.formulations.folds import mixtures
from tuner.graphs.formulations.layout import as_given
from tuner.graphs.formulations.retired import retired
from tuner.graphs.formulations.splitting import split_batch
from tuner.graphs.formulations.views import simplified
from tuner.graphs.problem import ACTIVATIONS, Step
from tuner.measure.data import Data
from tuner.measure.kinds import hard_data
from tuner.measure.verify import Verifier

pytestmark = pytest.mark.usefixtures("device")

DTYPES = ["float16", "bfloat16", "float32"]
SCALE = Step("scale", value=0.125)


def fault(verifier, formulation):
    verifier.arm(0)
    tensors = zip(verifier.pointers, verifier.problem.tensors, strict=True)
    buffers = [read_bytes(pointer, tensor.span_bytes) for pointer, tensor in tensors]
    out = buffers[-1]
    buffers += [np.full(size, 0xFF, np.uint8) for size in formulation.scratch_bytes]
    with np.errstate(all="ignore"):
        for stage in formulation.stages:
            run_stage(stage, buffers)
    write_bytes(verifier.pointers[-1], out)
    return verifier.check().fault


def everything_for(given):
    view = simplified(given)
    folds = list(mixtures(view))[::3] if given.conv else []
    return [*formulations(given), *retired(given), *folds, *split_batch(view, given.a.span_bytes // 2)]


def assert_all_pass(given):
    verifier, offered = Verifier(given), everything_for(given)
    for data in hard_data(given):
        verifier.use(data)
        assert not {each.name: found for each in offered if (found := fault(verifier, each))}
    return {each.name for each in offered}


def judged(verifier, change):
    """The fault of the exact result, once `change(inputs)` has had its way with the arithmetic."""
    inputs = [read(*pair) for pair in zip(verifier.pointers, verifier.problem.inputs, strict=False)]
    verifier.arm(0)
    with np.errstate(all="ignore"):
        write(verifier.pointers[-1], verifier.problem.out, change(inputs))
    return verifier.check().fault


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(DTYPES).flatmap(lambda dtype: convolutions(dtype) | matmuls(dtype)))
def test_random_problems_pass_in_every_formulation(given):
    assert_all_pass(given)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("conv n=2 c=16 h=5 w=6 k=2 r=3 s=3 pad=1", {"shift_add", "shift_add+as_matmul", "padded"}),
        ("conv n=2 c=1 h=9 w=8 k=8 r=5 s=5 pad=2 stride=2 direction=dgrad", {"patches", "phases"}),
        ("conv n=2 c=8 h=4 w=4 k=8 r=3 s=3 direction=dgrad layout=nchw", {"as_forward", "channels_last"}),
        ("conv n=4 c=8 h=16 w=17 k=8 r=1 s=1 direction=wgrad", {"as_matmul+split_k4", "split_batch"}),
        ("conv n=2 c=8 h=5 w=5 k=8 r=3 s=3 groups=8 direction=wgrad", {"depthwise", "channels_first"}),
        ("matmul m=5 n=3 k=1031 bias=1 activation=gelu", {"split_k4", "padded_fused", "as_convolution"}),
    ],
)
def test_each_rule_passes(words, names, scaled, dtype):
    given = problem(f"{words} dtype={dtype}")
    assert names <= assert_all_pass(replace(given, epilogue=(SCALE,) * scaled + given.epilogue))


@pytest.mark.parametrize("name", inaccurate_entries())
def test_hard_data_alone_rejects_what_the_first_release_let_through(name):
    entry = inaccurate_entries()[name]
    verifier, old = Verifier(entry.key.problem), entry.program.formulation
    assert fault(verifier, old) == ""
    verifier.use(Data.TOP if entry.key.problem.epilogue else Data.CANCELLING)
    assert fault(verifier, old).startswith(f"on {verifier.data.value}: ")
    assert fault(verifier, as_given(simplified(entry.key.problem))) == ""


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("length", [16, 3000, 200_000])
def test_one_rounded_partial_sum_is_found_however_long_the_sum(length, dtype):
    verifier = Verifier(matmul(4, 6, length, dtype), data=Data.CANCELLING)

    def halves(kept_as):
        half = length // 2
        return lambda x: rounded(x[0][:, :half] @ x[1][:half], kept_as) + x[0][:, half:] @ x[1][half:]

    assert judged(verifier, halves("float32")) == ""
    assert "far from the reference" in judged(verifier, halves(dtype))


@pytest.mark.parametrize("data", [Data.TOP, Data.BOTTOM])
def test_float32_operands_may_lose_digits_to_tf32_but_not_their_range(data):
    verifier = Verifier(matmul(8, 8, 64, "float32"), allow_tf32=True, data=data)

    def tf32(x):
        return ((x.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(float)

    assert judged(verifier, lambda x: tf32(x[0]) @ tf32(x[1])) == ""
    assert judged(verifier, lambda x: rounded(x[0], "float16") @ rounded(x[1], "float16")) != ""


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_a_nan_must_come_through_every_activation(kind):
    given = matmul(5, 7, 8, epilogue=(step_named(kind),))
    assert Data.NAN in hard_data(given)
    verifier = Verifier(given, data=Data.NAN)
    assert judged(verifier, lambda x: evaluate(given, x)) == ""
    assert judged(verifier, lambda x: np.fmax(evaluate(given, x), 0)) == "on NaN: 35 of 35 elements lost it"


@pytest.mark.parametrize("kind", ["sigmoid", "tanh"])
def test_a_saturated_activation_may_flip_where_its_input_is_within_the_error(kind):
    verifier = Verifier(matmul(80, 80, 64, "float32", (Step(kind),)), allow_tf32=True, data=Data.TOP)
    shaken = 1 + 1e-3 * np.random.default_rng(0).standard_normal((80, 64))
    assert judged(verifier, lambda x: evaluate(verifier.problem, [x[0] * shaken, x[1]])) == ""


@pytest.mark.parametrize("strides", [(0, 1), (1, 1)])
def test_an_honest_sum_passes_where_its_terms_share_elements_and_cannot_cancel(strides):
    given = matmul(8, 8, 20_000, "float32")
    verifier = Verifier(replace(given, b=replace(given.b, strides=strides)), data=Data.CANCELLING)

    def in_order(x):
        return np.cumsum((x[0][:, :, None] * x[1]).astype(np.float32), axis=1)[:, -1]

    assert judged(verifier, in_order) == ""
    assert judged(verifier, lambda x: rounded(in_order(x), "bfloat16")) != ""
