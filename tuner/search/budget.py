"""How much a search may spend."""

from math import inf, sqrt

from msgspec import Struct

from tuner.search import policy


class Budget(Struct, frozen=True):
    """Seconds on the runner's clock, final rounds included, and candidates that reach `Runner.run`."""

    seconds: float = inf
    trials: float = inf

    @property
    def effort(self) -> float:
        """How much longer than usual to persist without a gain: a large budget asks for a deep search."""
        return min(
            sqrt(max(1.0, min(self.seconds / policy.USUAL_SECONDS, self.trials / policy.USUAL_TRIALS))),
            policy.MOST_EFFORT,
        )
