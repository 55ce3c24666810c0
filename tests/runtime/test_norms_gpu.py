"""Norms on the GPU: through the worker's checks, and as users call them, against PyTorch in float64."""

import pytest

import tuner
from tests.problems import problem
from tests.runtime.reference import assert_matches, randn, torch
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.gpu_runner import shared_runner

pytestmark = pytest.mark.gpu

F = torch.nn.functional
RESNET = "batch_norm n=8 c=64 h=28 w=28 activation=relu parameter_dtype=float32"


@pytest.mark.parametrize(
    "words",
    [
        "group_norm n=1 c=128 h=256 w=256 groups=32 activation=silu dtype=bfloat16",
        "group_norm n=2 c=320 h=16 w=16 groups=32 activation=gelu direction=bprop",
        "group_norm n=3 c=15 w=1031 groups=3 layout=nchw dtype=float32 statistics=1",
        "instance_norm n=2 c=8 d=24 h=24 w=24 activation=leaky_relu layout=nchw dtype=fp32 direction=bprop",
        f"{RESNET} residual=1",
        f"{RESNET} residual=1 direction=bprop",
    ],
)
def test_each_engine_passes_every_check_and_repeats_bit_for_bit(words):
    with shared_runner(0) as runner:
        runner.open(problem(words), Limits(deterministic=True))
        (space,) = runner.spaces("as_given")
        candidates = [
            Candidate("as_given", (c,)) for each in space.engines for c in space.listed(each.id)[:1]
        ]
        runner.ready(candidates)
        trials = runner.finals(candidates, 0)
        runner.close()
    assert {(trial.outcome, trial.hard_checked) for trial in trials} == {(Outcome.TIMED, True)}, trials


@pytest.mark.parametrize("tuned", [True, False])
def test_group_norm_follows_pytorch(tuned):
    tuner.configure(on_miss="tune" if tuned else "heuristic")
    x = randn(2, 24, 13, 10, channels_last=tuned) + 100
    weight, bias = randn(24, dtype=torch.float32), randn(24, dtype=torch.float32)
    expected = F.silu(F.group_norm(x.double(), 4, weight.double(), bias.double(), 1e-3))
    for _ in range(4):  # the later calls take the short path, and are replayed
        y = tuner.group_norm(x, 4, weight, bias, 1e-3, "silu")
        assert (y.dtype, y.stride()) == (x.dtype, x.stride())
        assert_matches(y, expected)
    assert tuner.group_norm(x, 4, weight, bias, 1e-3, "silu", out=x) is x
    assert_matches(x, expected)


def test_either_parameter_may_be_left_out_and_x_may_be_strided_or_empty():
    tuner.configure(on_miss="heuristic")
    x, vector = randn(5, 12, dtype=torch.float32), randn(12, dtype=torch.float32)
    plain = F.group_norm(x.double(), 3)
    assert_matches(tuner.group_norm(x, 3), plain)
    assert_matches(tuner.group_norm(x, 3, weight=vector), plain * vector)
    assert_matches(tuner.group_norm(x, 3, bias=vector), plain + vector)
    assert_matches(tuner.group_norm(x[:, :8], 2), plain[:, :8])
    assert tuner.group_norm(x[:0], 3, vector).shape == (0, 12)
    with pytest.raises(tuner.InputError, match="groups=5 must divide"):
        tuner.group_norm(x, 5)


def test_cupy_arrays():
    import cupy

    tuner.configure(on_miss="heuristic")
    x = randn(2, 6, 50, dtype=torch.float32)
    y = tuner.group_norm(cupy.asarray(x.cpu().numpy()), 6)
    assert_matches(torch.from_numpy(y.get()).cuda(), F.instance_norm(x.double()))


def test_in_a_model():
    tuner.configure(on_miss="heuristic")
    g, x = tuner.Graph(), randn(2, 16, 9, 9, channels_last=True)
    value = g.input("x", x.shape, "float16", layout="nhwc")
    g.output("y", g.scale(g.silu(g.add(g.group_norm(value, 4), value)), 2))
    with tuner.Model(g) as model:
        assert_matches(model.run({"x": x})["y"], 2 * F.silu(F.group_norm(x.double(), 4) + x))
