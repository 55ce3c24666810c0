"""The verifier on norms: what it accepts, and the faults that it must find."""

import numpy as np
import pytest

from tests.measure.devices import device, read, write, write_bytes  # noqa: F401
from tests.oracle import evaluate_norm
from tests.problems import problem
from tuner.measure.data import Data
from tuner.measure.kinds import hard_data
from tuner.measure.verify import Verifier

pytestmark = pytest.mark.usefixtures("device")

RESNET = "batch_norm n=3 c=4 h=5 w=7 activation=relu residual=1 parameter_dtype=float32"
GROUPS = "group_norm n=2 c=6 w=150 groups=2 layout=nchw activation=silu"


def inputs_of(verifier):
    return [read(*each) for each in zip(verifier.pointers, verifier.problem.inputs, strict=False)]


def fault_of(verifier, outputs):
    given = verifier.problem
    verifier.arm(0)
    for (name, tensor), pointer in zip(given.named_tensors.items(), verifier.pointers, strict=True):
        if name in outputs:
            write(pointer, tensor, outputs[name])
    return verifier.check().fault


def exact(verifier):
    with np.errstate(invalid="ignore"):
        return evaluate_norm(verifier.problem, inputs_of(verifier))


@pytest.mark.parametrize(
    "words",
    [
        RESNET,
        RESNET + " direction=bprop",
        GROUPS + " dtype=float32 statistics=1",
        GROUPS + " dtype=bfloat16 direction=bprop",
        "group_norm n=2 c=6 w=50 groups=2 activation=clamp::0.5 direction=bprop",
        "batch_norm n=3 c=4 w=35 activation=hardswish direction=bprop",
        "instance_norm n=2 c=3 w=2 weight=0 bias=0 dtype=float32 statistics=1",
    ],
)
def test_exact_results_pass_and_a_fault_in_any_output_is_named(words):
    verifier = Verifier(problem(words))
    for data in (*hard_data(verifier.problem), Data.USUAL):
        verifier.use(data)
        assert fault_of(verifier, exact(verifier)) == ""
    right, digest = exact(verifier), verifier.digest()
    for name in right:
        assert fault_of(verifier, right | {name: right[name] * 1.05}).startswith(f"{name}: relative error")
        assert verifier.digest() != digest
        others = {other: values for other, values in right.items() if other != name}
        assert fault_of(verifier, others).endswith("unwritten or not finite")


@pytest.mark.parametrize("options", ["dtype=float32", "dtype=float16", "dtype=bfloat16 statistics=1"])
def test_a_sum_of_squares_about_zero_fails_only_on_a_large_mean(options):
    verifier = Verifier(problem(f"instance_norm n=2 c=16 w=300 weight=0 bias=0 {options}"))

    def naive():
        x = inputs_of(verifier)[0].astype(np.float32)
        mean = x.mean(2, keepdims=True)
        rstd = 1 / np.sqrt((x * x).mean(2, keepdims=True) - mean * mean + np.float32(1e-5))
        return {"y": (x - mean) * rstd, "mean": mean[..., 0], "rstd": rstd[..., 0]}

    assert fault_of(verifier, naive()) == ""
    verifier.use(Data.CANCELLING)
    with np.errstate(all="ignore"):
        assert fault_of(verifier, naive()).startswith("on data with a large mean")


def test_a_variance_that_is_taken_back_from_rstd_fails_where_it_is_small():
    verifier = Verifier(problem("batch_norm n=8 c=16 w=20 eps=0.001"), data=Data.BOTTOM)
    outputs = exact(verifier)
    outputs["variance"] = (outputs["rstd"].astype(np.float32) ** -2 - np.float32(0.001)) * 160 / 159
    assert "variance: " in fault_of(verifier, outputs)


def test_a_gradient_without_the_terms_of_its_statistics_fails_however_large_the_group():
    verifier = Verifier(problem("instance_norm n=1 c=2 w=9000 dtype=bfloat16 direction=bprop"))
    _, dy, _, rstd, weight, _ = inputs_of(verifier)
    dx = (dy - dy.mean(2, keepdims=True)) * (rstd * weight)[..., None]
    assert fault_of(verifier, exact(verifier) | {"dx": dx}).startswith("dx: ")


def test_a_write_past_a_later_output_is_seen():
    verifier = Verifier(problem(RESNET))
    assert fault_of(verifier, exact(verifier)) == ""
    write_bytes(verifier.pointers[-1] + verifier.problem.outputs[-1].span_bytes, np.zeros(1, np.uint8))
    assert verifier.check().fault.startswith("variance: wrote outside the output")
