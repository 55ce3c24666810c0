"""Each formulation, through the real engines and kernels, against the float64 reference."""

from itertools import islice

import pytest
from msgspec.structs import replace

from tests.problems import problem
from tests.quantised import E4M3, E5M2, scaled
from tuner.graphs.dtypes import DTYPES
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.measure.data import Data
from tuner.measure.gpu_runner import shared_runner
from tuner.providers.platform import live_platform
from tuner.search.baseline import listed_candidates
from tuner.search.trial_log import TrialLog

pytestmark = pytest.mark.gpu

STEM = "conv n=3 c=3 h=37 w=44 k=20 r=7 s=7 pad=3 stride=2"
LARGE_STEM = "conv n=8 c=3 h=224 w=224 k=64 r=7 s=7 pad=3 stride=2"
WIDE = "conv n=4 c=256 h=14 w=14 k=64 r=3 s=3 pad=1"
LONG = "matmul m=64 n=128 k=8192 trans_b=1"
LAYER = ("mul:channel:float32", "add:channel:float32", "add_scaled:all:int8", "relu")
THIN = "conv n=2 c=21 h=19 w=23 k=3 r=3 s=3 pad=1"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (f"{STEM} bias=1 activation=relu", {"patches", "padded"}),
        (f"{STEM} direction=dgrad dtype=bfloat16", {"patches+as_matmul", "phases"}),
        (f"{STEM} direction=wgrad layout=nchw", {"patches", "channels_last"}),
        (f"{LARGE_STEM} bias=1 activation=relu", {"folded_depth_patch2", "folded_depth_patch2+unfused"}),
        (THIN, {"shift_add", "padded"}),
        (f"{THIN} direction=dgrad dtype=float32", {"shift_add", "channels_first"}),
        ("conv n=4 c=64 h=32 w=32 k=32 r=1 s=1 direction=wgrad", {"as_matmul", "as_matmul+split_k16"}),
        (
            "conv n=2 c=24 h=13 w=11 k=24 r=7 s=7 pad=3 groups=24 layout=nchw",
            {"depthwise", "channels_last+depthwise"},
        ),
        (
            "matmul m=24 n=203 k=2056 trans_b=1",
            {"padded", "as_convolution", "split_k8"},
        ),
    ],
)
def test_no_formulation_is_wrong(words, expected):
    check(problem(words), expected, Limits())


@pytest.mark.parametrize(
    ("words", "dtypes", "steps", "expected"),
    [
        (WIDE, ("int8",) * 3, LAYER, {"as_given", "unfused"}),
        (WIDE, ("int8", "int8", "int32"), (), {"as_given"}),
        (f"{THIN} layout=nchw", ("int8",) * 3, LAYER[:2], {"channels_last", "padded"}),
        ("conv n=2 c=32 h=13 w=11 k=32 r=3 s=3 pad=1 groups=32", ("int8",) * 3, LAYER, {"depthwise"}),
        ("matmul m=24 n=203 k=2056", ("int8", "int8", "int32"), (), {"k_major"}),
        (WIDE, (E4M3,) * 3, LAYER, {"as_given", "unfused"}),
        (LONG, (E5M2, E4M3, "bfloat16"), ("mul:one:float32",), {"as_given", "cublaslt"}),
        (WIDE, ("float16", "float16", "int8"), ("mul:channel:float32",), {"as_given", "unfused"}),
    ],
)
def test_no_formulation_is_wrong_in_8_bits(words, dtypes, steps, expected):
    if live_platform(0).device.architecture < DTYPES[dtypes[0]].tensor_cores_since:
        pytest.skip(f"this card has no {dtypes[0]}")
    check(scaled(words, dtypes, *steps), expected, Limits(), finals=True)


def test_fast_accumulation_passes_its_own_checks():
    if live_platform(0).device.architecture < DTYPES[E4M3].tensor_cores_since:
        pytest.skip("this card has no FP8")
    given = scaled(LONG, (E4M3, E4M3, "float32"))
    check(given, {"as_given", "cublaslt"}, Limits(fast_accumulation=True), finals=True)


def check(given, expected, limits, finals=False):
    """With `finals`, the expected formulations must pass on all the hard data too."""
    with shared_runner(0) as runner:
        log = TrialLog(runner, replace(given, constants=(1,) if given.epilogue else ()), limits)
        tries = [
            list(islice(filter(log.admit, listed_candidates(log, name)), 4)) for name in log.formulations
        ]
        runner.ready([each[0] for each in tries if each])
        for candidates in tries:
            any(log.run(candidate).outcome is Outcome.TIMED for candidate in candidates)
        if finals:
            chosen = [each.candidate for each in log.timed() if each.candidate.formulation in expected]
            assert [
                each.reason for each in runner.finals(chosen, 0) if each.outcome is not Outcome.TIMED
            ] == []
        runner.close()
    trials = log.trials.values()
    failed = [trial for trial in trials if trial.outcome in (Outcome.WRONG, Outcome.CRASHED)]
    # Some of cuDNN's configs round partial sums. The formulation must then pass with another.
    assert not [trial for trial in failed if not trial.reason.startswith(f"on {Data.CANCELLING.value}")]
    assert expected <= {trial.candidate.formulation for trial in trials if trial.outcome is Outcome.TIMED}
