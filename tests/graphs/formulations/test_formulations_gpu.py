"""Each formulation, through the real engines and kernels, against the float64 reference."""

from itertools import islice

import pytest
from msgspec.structs import replace

from tests.problems import problem
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.measure.data import Data
from tuner.measure.gpu_runner import shared_runner
from tuner.search.baseline import listed_candidates
from tuner.search.trial_log import TrialLog

pytestmark = pytest.mark.gpu

STEM = "conv n=3 c=3 h=37 w=44 k=20 r=7 s=7 pad=3 stride=2"
LARGE_STEM = "conv n=8 c=3 h=224 w=224 k=64 r=7 s=7 pad=3 stride=2"
THIN = "conv n=2 c=21 h=19 w=23 k=3 r=3 s=3 pad=1"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (f"{STEM} bias=1 activation=relu", {"patches", "padded"}),
        (f"{STEM} direction=dgrad dtype=bfloat16", {"patches+as_matmul", "phases"}),
        (f"{STEM} direction=wgrad layout=nchw", {"patches", "channels_last"}),
        (f"{LARGE_STEM} bias=1 activation=relu", {"folded_depth_patch2", "folded_depth_patch2+unfused"}),
        (THIN, {"shift_add", "padded"}),
        (f"{THIN} direction=dgrad dtype=float32", {"shift_add", "as_forward", "channels_first"}),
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
    given = problem(words)
    with shared_runner(0) as runner:
        log = TrialLog(runner, replace(given, constants=(1,) if given.epilogue else ()), Limits())
        tries = [list(islice(listed_candidates(log, name), 4)) for name in log.formulations]
        runner.ready([each[0] for each in tries if each])
        for candidates in tries:
            any(log.run(candidate).outcome is Outcome.TIMED for candidate in candidates)
        runner.close()
    trials = log.trials.values()
    failed = [trial for trial in trials if trial.outcome in (Outcome.WRONG, Outcome.CRASHED)]
    # Some of cuDNN's configs round partial sums. The formulation must then pass with another.
    assert not [trial for trial in failed if not trial.reason.startswith(f"on {Data.CANCELLING.value}")]
    assert expected <= {trial.candidate.formulation for trial in trials if trial.outcome is Outcome.TIMED}
