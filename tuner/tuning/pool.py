"""Sharing a workload's seconds between problems that are searched in turn."""

import time
from collections.abc import Callable, Iterable
from math import exp, inf, log

from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device

FIRST_CHOICE_S = 0.001  # a search with so little verifies the heuristics' first choice, and ends

_SOUND_S = 1.2  # enough to open the formulations and to compile one round of configs
_LEAST_SHARE = 0.25  # of the budget
_MOST_SHARE = 8.0
_USUAL_ABOVE_FLOOR = 2.0
_OVERRUN_S = 1.0  # a short search may take twice its share, to see a round of compiles end


class BudgetPool:
    """`budget_s` for each item, spent on a minimum for all and the rest in proportion to count x time.

    A problem's time is measured when its turn comes. Those still waiting are taken to stand as far above
    their floors as the earlier ones did, so the first result does not wait for a survey of them all.
    No share reaches past `total_s` on `clock`.
    """

    def __init__(
        self,
        items: Iterable[Item],
        budget_s: float,
        device: Device,
        limits: Limits,
        total_s: float = inf,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._device, self._limits = device, limits
        self._budget_s = budget_s
        self._least_s = min(budget_s, max(_SOUND_S, budget_s * _LEAST_SHARE))
        floors_us = [self.floor_us(item) for item in items]
        self._waiting, self._waiting_floor_us = len(floors_us), sum(floors_us)
        self._left_s = budget_s * self._waiting
        self._log_ratios, self._measured = log(_USUAL_ABOVE_FLOOR), 1
        self._clock, self._deadline_s = clock, clock() + total_s
        self.allotted_s = self.usual_s = budget_s  # the latest share, and what it would be without a total

    def allot_s(self, item: Item, time_us: float | None) -> float:
        """The seconds for a waiting item, one run of which takes `time_us`, if that is known."""
        above_floor = exp(self._log_ratios / self._measured)
        own_floor_us = self.floor_us(item)
        own_us = own_floor_us * above_floor if time_us is None else item.count * time_us
        others_us = max(self._waiting_floor_us - own_floor_us, 0.0) * above_floor
        if time_us is not None:
            self._log_ratios += log(own_us / own_floor_us)
            self._measured += 1
        part = own_us / (own_us + others_us)
        self.allotted_s = self.usual_s = self._share_s(self._left_s, part, self._least_s)
        if (until_s := self._deadline_s - self._clock()) < inf:
            share_s = self._share_s(until_s, part, min(self._least_s, until_s / self._waiting))
            most_s = max(until_s / 2, until_s - _OVERRUN_S)
            self.allotted_s = max(min(self.usual_s, share_s, most_s), FIRST_CHOICE_S)
        return self.allotted_s

    def settle(self, item: Item, spent_s: float | None = None) -> None:
        """Take an item off the waiting list. One that was not searched takes its own budget with it."""
        self._waiting -= 1
        self._waiting_floor_us -= self.floor_us(item)
        self._left_s -= self._budget_s if spent_s is None else spent_s

    def floor_us(self, item: Item) -> float:
        return item.count * floor_us(item.problem, self._device, self._limits.allow_tf32)

    def _share_s(self, left_s: float, part: float, least_s: float) -> float:
        spare_s = max(left_s - least_s * self._waiting, 0.0)
        return min(least_s + spare_s * part, self._budget_s * _MOST_SHARE)
