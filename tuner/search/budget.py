"""How much a search may spend."""

from math import inf, sqrt

from msgspec import Struct

from tuner.search import policy


class Budget(Struct, frozen=True):
    """Seconds on the runner's clock, final rounds included, and candidates that reach `Runner.run`.

    A `brief` search has no overrun, and starts no compile that it can do without. Its seconds count from when
    its baseline is known.
    """

    seconds: float = inf
    trials: float = inf
    brief: bool = False

    @property
    def most_s(self) -> float:
        return self.seconds * (1 if self.brief else policy.MOST_BUDGETS)

    def is_used_up(self, elapsed_s: float) -> bool:
        """False for a search that ended by itself, sooner than its final rounds could be due."""
        return elapsed_s >= self.seconds * (1 - policy.MOST_FOR_FINALS)

    @property
    def effort(self) -> float:
        """How much longer than usual to persist without a gain: a large budget asks for a deep search."""
        return min(
            sqrt(max(1.0, min(self.seconds / policy.USUAL_SECONDS, self.trials / policy.USUAL_TRIALS))),
            policy.MOST_EFFORT,
        )
