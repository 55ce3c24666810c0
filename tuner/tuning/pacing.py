"""When tuning may hold up a running program, and for what. Nothing here reads a clock."""

from math import ceil, inf

# Of the run's time. Together they are the share that the manual states.
PAUSES_SHARE = 0.045  # searches' turns on the GPU, and comparisons with PyTorch
LOOKUPS_SHARE = 0.005  # looking in the cache for what it does not hold
LOOKUPS_BURST_S = 0.01  # so that one layer's miss does not hide the next layer's plan

TURN_S = 0.12  # in which a search may start work on the GPU
LONGEST_PAUSE_S = 0.2  # after which the program goes on, even if that work has not ended
SEARCH_S = 0.5  # for a problem, unless the user set a budget

_HORIZON = 10  # a shape that keeps coming back is taken to have this many times its calls ahead of it
_LEAST_CALLS = 3
_ABOVE_FLOOR = 2.0
_HOST_US = 10.0  # of a call, which a replayed plan can shorten too
_FIRST_GAIN, _FIRST_GAIN_WEIGHT = 0.2, 4  # until some are measured
_LEAST_GAIN = 0.02  # so that a few useless searches do not end all tuning


class Pace:
    """Keeps some work to a share of the time. No more than `burst_s` of it can be saved up."""

    def __init__(self, share: float, burst_s: float = 0.0) -> None:
        self._share, self._burst_s = share, burst_s
        self.opens_s = -inf

    def spend(self, began_s: float, spent_s: float, ranks: int = 1) -> None:
        """Ranks wait for each other at every step, so they have one share between them."""
        share = self._share / ranks
        self.opens_s = max(self.opens_s, began_s - self._burst_s / share) + spent_s / share


class Payoff:
    """Whether a search will repay its time, by what the plans of earlier ones gained."""

    def __init__(self) -> None:
        self._gains, self._count = _FIRST_GAIN * _FIRST_GAIN_WEIGHT, _FIRST_GAIN_WEIGHT

    def learn(self, before_us: float, after_us: float) -> None:
        """A plan that loses is not run, so it gains nothing."""
        self._gains += 1 - after_us / before_us if after_us < before_us else 0.0
        self._count += 1

    def calls_to_repay(self, call_us: float, searches_s: float) -> int:
        saved_s = max(self._gains / self._count, _LEAST_GAIN) * call_us / 1e6
        return max(ceil(searches_s / (_HORIZON * saved_s)), _LEAST_CALLS)


def untuned_us(floor_us: float) -> float:
    """A guess, as timing a new shape would mean waiting for the GPU."""
    return _ABOVE_FLOOR * floor_us + _HOST_US
