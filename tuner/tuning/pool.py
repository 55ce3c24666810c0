"""Sharing a workload's seconds between its problems."""

from collections.abc import Iterable
from math import exp, log

from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device

_SOUND_S = 1.2  # enough to open the formulations and to compile one round of configs
_LEAST_SHARE = 0.25  # of the budget
_MOST_SHARE = 8.0
_USUAL_ABOVE_FLOOR = 2.0


class BudgetPool:
    """`budget_s` for each item, spent on a minimum for all and the rest in proportion to count x time.

    A problem's time is measured when its turn comes. Those still waiting are taken to stand as far above
    their floors as the earlier ones did, so the first result does not wait for a survey of them all.
    """

    def __init__(self, items: Iterable[Item], budget_s: float, device: Device, limits: Limits) -> None:
        self._device, self._limits = device, limits
        self._budget_s = budget_s
        self._least_s = min(budget_s, max(_SOUND_S, budget_s * _LEAST_SHARE))
        floors_us = [self._floor_us(item) for item in items]
        self._waiting, self._waiting_floor_us = len(floors_us), sum(floors_us)
        self._left_s = budget_s * self._waiting
        self._log_ratios, self._measured = log(_USUAL_ABOVE_FLOOR), 1

    def allot_s(self, item: Item, time_us: float | None) -> float:
        """The seconds for a waiting item, one run of which takes `time_us`, if that is known."""
        above_floor = exp(self._log_ratios / self._measured)
        own_floor_us = self._floor_us(item)
        own_us = own_floor_us * above_floor if time_us is None else item.count * time_us
        others_us = max(self._waiting_floor_us - own_floor_us, 0.0) * above_floor
        if time_us is not None:
            self._log_ratios += log(own_us / own_floor_us)
            self._measured += 1
        spare_s = max(self._left_s - self._least_s * self._waiting, 0.0)
        return min(self._least_s + spare_s * own_us / (own_us + others_us), self._budget_s * _MOST_SHARE)

    def settle(self, item: Item, spent_s: float | None = None) -> None:
        """Take an item off the waiting list. One that was not searched takes its own budget with it."""
        self._waiting -= 1
        self._waiting_floor_us -= self._floor_us(item)
        self._left_s -= self._budget_s if spent_s is None else spent_s

    def _floor_us(self, item: Item) -> float:
        return item.count * floor_us(item.problem, self._device, self._limits.allow_tf32)
