"""Results with made-up figures, for tests of how results are shown."""

from tests.cache.samples import PLATFORM, matmul, trial
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.result import TuneResult

MARKUP_NAMES = (
    "</script><script>window.ran = 1</script>",
    '<img src="x.png" onerror="window.ran = 1">',
    '<a href="other.html">link</a><b>bold</b>',
    '" onmouseover="window.ran = 1',
    "<!--<script> &amp; %{x} $x^2$",
)


def result(name="layer", m=64, count=1, winner=0, baseline=10, **changes):
    """A trial numbered n takes 10 + n microseconds."""
    trials = (trial(baseline), trial(1, Outcome.UNSUPPORTED), trial(2, Outcome.WRONG), trial(winner))
    fields = {"problem": matmul(m), "platform": PLATFORM, "limits": Limits(), "trials": trials} | changes
    return TuneResult(name=name, count=count, winner=trial(winner), baseline=trial(baseline), **fields)
