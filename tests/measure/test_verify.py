"""The verifier passes honest outputs and finds planted faults."""

from math import inf

import numpy as np
import pytest
from msgspec.structs import replace

from tests.measure.devices import (  # noqa: F401
    convolution,
    device,
    matmul,
    read,
    read_bytes,
    rounded,
    write,
    write_bytes,
)
from tests.oracle import evaluate
from tuner.graphs.problem import Conv, Step
from tuner.graphs.tensor import Tensor, packed
from tuner.knob_spaces.tolerance import tolerance
from tuner.measure.data import GUARD_BYTES
from tuner.measure.verify import Verifier

pytestmark = pytest.mark.usefixtures("device")

DTYPES = ["float16", "bfloat16", "float32"]
BIAS = Step("add", packed((1, 1), "float16"))


def inputs_of(verifier):
    return [read(*pair) for pair in zip(verifier.pointers[:-1], verifier.problem.inputs, strict=True)]


def exact(verifier):
    return evaluate(verifier.problem, inputs_of(verifier))


def put(verifier, values, workspace_bytes=0):
    """Play a candidate that writes `values`, and give the workspace's pointer."""
    workspace = verifier.arm(workspace_bytes)
    write(verifier.pointers[-1], verifier.problem.out, values)
    return workspace


def judge(verifier, values):
    put(verifier, values)
    return verifier.check()


def sloppy(verifier, parts=8):
    """A matmul as the least careful honest engine does it: it rounds each partial sum and each step."""
    problem, dtype = verifier.problem, verifier.problem.out.dtype
    a, b, *operands = inputs_of(verifier)
    total = 0
    for terms in np.array_split(np.arange(problem.sum_length), parts):
        total = rounded(total + a[:, terms] @ b[terms], dtype)
    m, n = total.shape
    for step in problem.epilogue:
        if step.kind == "sigmoid":  # through a tanh that is good to 11 bits
            total = 0.5 + 0.5 * rounded(np.tanh(total / 2), "float16")
        else:
            arrays = [total, np.eye(n), *([operands.pop(0)] if step.operand else [])]
            total = evaluate(matmul(m, n, n, epilogue=(step,)), arrays)
        total = rounded(total, dtype)
    return total


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_right_output_passes_with_its_relative_error(dtype):
    verifier = Verifier(matmul(60, 70, 33, dtype))
    expected = exact(verifier)
    verdict = judge(verifier, expected)
    assert verdict.fault == ""
    error = np.linalg.norm(rounded(expected, dtype) - expected) / np.linalg.norm(expected)
    assert verdict.error == pytest.approx(error, rel=0.01)
    assert verifier.check().error == pytest.approx(verdict.error)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_unwritten_output_fails(dtype):
    verifier = Verifier(matmul(5, 7, 3, dtype))
    assert judge(verifier, exact(verifier)).fault == ""
    verifier.arm(0)
    assert "35 of 35 elements unwritten" in verifier.check().fault


@pytest.mark.parametrize("value", [np.nan, inf, -inf])
def test_one_element_that_is_not_finite_fails(value):
    verifier = Verifier(matmul(5, 7, 3))
    values = exact(verifier)
    values[-1, -1] = value
    verdict = judge(verifier, values)
    assert verdict.error == inf
    assert "1 of 35" in verdict.fault


@pytest.mark.parametrize("epilogue", [(), (BIAS, Step("gelu"))])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_wrong_element_fails_though_the_norm_hides_it(dtype, epilogue):
    verifier = Verifier(matmul(300, 250, 4, dtype, epilogue))
    values = exact(verifier)
    values[-1, -1] += 60 * tolerance(verifier.problem)
    verdict = judge(verifier, values)
    assert verdict.error < tolerance(verifier.problem)
    assert "1 of 75000 elements far" in verdict.fault


def test_a_small_error_everywhere_fails():
    verifier = Verifier(matmul(40, 40, 64, "bfloat16"))
    verdict = judge(verifier, exact(verifier) + np.random.default_rng(0).normal(0, 2.3e-2, (40, 40)))
    assert "over the tolerance" in verdict.fault


@pytest.mark.parametrize("epilogue", [(), (BIAS, Step("relu")), (Step("sigmoid"),)])
@pytest.mark.parametrize("allow_tf32", [False, True])
def test_tf32_passes_only_where_it_is_allowed(allow_tf32, epilogue):
    verifier = Verifier(matmul(32, 32, 512, "float32", epilogue), allow_tf32=allow_tf32)
    a, b, *operands = inputs_of(verifier)
    a, b = (((x.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for x in (a, b))
    verdict = judge(verifier, evaluate(verifier.problem, [a, b, *operands]))
    assert (verdict.fault == "") == allow_tf32


@pytest.mark.parametrize(
    "epilogue",
    [
        (),
        (BIAS, Step("relu")),
        (Step("scale", value=0.3), BIAS, Step("relu")),
        (Step("scale", value=1e-6),),
        (Step("scale", value=5e4),),
        (Step("scale", value=0),),
        (BIAS, Step("scale", value=100), Step("tanh")),
        (Step("scale", value=8), Step("sigmoid")),
        (Step("mul", packed((1, 1), "float16")), BIAS, Step("silu")),
    ],
)
@pytest.mark.parametrize("size", [1, 24])
def test_no_false_alarm(size, epilogue):
    for seed in range(5):
        verifier = Verifier(matmul(size, size, 64, epilogue=epilogue), seed)
        assert judge(verifier, sloppy(verifier)).fault == ""


def test_a_lone_element_near_zero_is_judged_by_the_size_of_its_terms():
    verifiers = (Verifier(matmul(1, 1, 64), seed) for seed in range(200))
    verifier = next(verifier for verifier in verifiers if abs(exact(verifier).item()) < 0.05)
    assert judge(verifier, exact(verifier) + 1e-3).fault == ""
    assert judge(verifier, exact(verifier) + 2e-2).fault != ""


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_scaling_does_not_hide_an_error(scale):
    verifier = Verifier(matmul(24, 24, 64, epilogue=(Step("scale", value=scale),)))
    assert "over the tolerance" in judge(verifier, exact(verifier) * 1.005).fault


def test_an_output_that_is_mostly_zero():
    conv = Conv((0, 0), (0, 0), (16, 16), (1, 1))
    verifier = Verifier(convolution("conv_dgrad", (2, 8, 48, 48), (16, 8, 1, 1), conv, "bfloat16"))
    values = exact(verifier)
    assert np.count_nonzero(values) < values.size / 200
    assert judge(verifier, values).fault == ""
    values[0, 0, 1, 1] = 0.2
    assert judge(verifier, values).fault != ""


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_gap_is_watched(dtype):
    out = Tensor((3, 2), (2, 7), dtype)
    verifier = Verifier(replace(matmul(3, 2, 5, dtype), out=out))
    values = exact(verifier)
    assert judge(verifier, values).fault == ""
    for gap in (1, 3, 5, 6, 8, 10):
        put(verifier, values)
        write(verifier.pointers[-1] + gap * out.item_bytes, packed((1,), dtype), np.nan)
        assert verifier.check().fault == "wrote to 1 of the gaps between the output's elements"


@pytest.mark.parametrize("name", ["output", "workspace"])
def test_guards_are_hard_against_both_ends(name):
    verifier = Verifier(matmul(3, 5, 2))
    values = exact(verifier)
    verifier.arm(5000)
    for offset in (-GUARD_BYTES, -1, 30, 29 + GUARD_BYTES):
        workspace = put(verifier, values, 30)
        write_bytes(workspace, np.zeros(30, np.uint8))
        assert verifier.check().fault == ""
        write_bytes(
            {"output": verifier.pointers[-1], "workspace": workspace}[name] + offset, np.zeros(1, np.uint8)
        )
        assert verifier.check().fault == f"wrote outside the {name}, changing 1 of its guard bytes"


def test_the_workspace_is_dirty_aligned_and_reused():
    verifier = Verifier(matmul(3, 5, 2))
    workspace = verifier.arm(1001)
    assert workspace % 256 == 0
    write_bytes(workspace, np.zeros(1001, np.uint8))
    assert verifier.arm(0) == verifier.arm(1001) == workspace
    assert (read_bytes(workspace, 1001) == 0xFF).all()


def test_a_workspace_that_cannot_be_had_does_no_harm():
    verifier = Verifier(matmul(3, 5, 2))
    verifier.arm(1000)
    with pytest.raises(MemoryError):
        verifier.arm(2**50)
    put(verifier, exact(verifier), 1000)
    assert verifier.check().fault == ""


def test_the_digest_follows_bits_and_positions():
    verifier = Verifier(matmul(3, 5, 2))
    values = rounded(exact(verifier), "float16")
    nudged = values.copy()
    nudged[-1, -1] = np.nextafter(np.float16(values[-1, -1]), np.float16(inf))
    digests = []
    for output in (values, nudged, np.roll(values, 4), values):
        put(verifier, output)
        digests.append(verifier.digest())
    assert digests[0] == digests[-1]
    assert len(set(digests)) == 3


def test_restore_undoes_stray_writes():
    verifier = Verifier(matmul(6, 5, 4, epilogue=(BIAS, Step("relu"))))
    values, (a, b, bias, _) = exact(verifier), verifier.pointers
    for target in (a + 3, b - 1, bias + 2, verifier._reference.values + 7, verifier._reference.scales + 3):
        assert verifier.inputs_intact()
        write_bytes(target, ~read_bytes(target, 1))
        assert not verifier.inputs_intact()
        verifier.restore()
        assert np.array_equal(exact(verifier), values)
        assert judge(verifier, values).fault == ""
