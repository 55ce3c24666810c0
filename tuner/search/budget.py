"""How much a search may spend."""

from math import inf, sqrt

from msgspec import Struct

_USUAL_SECONDS = 2.0
_USUAL_TRIALS = 300


class Budget(Struct, frozen=True):
    """Seconds on the runner's clock, final rounds included, and candidates that reach `Runner.run`."""

    seconds: float = inf
    trials: float = inf

    @property
    def effort(self) -> float:
        """How much longer than usual to persist without a gain: a large budget asks for a deep search."""
        return sqrt(min(max(1.0, min(self.seconds / _USUAL_SECONDS, self.trials / _USUAL_TRIALS)), 100.0))
