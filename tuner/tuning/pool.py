"""Sharing a workload's seconds between its problems."""

import time
from collections.abc import Callable, Iterable
from math import exp, inf, log
from statistics import fmean, median

from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device

_SOUND_S = 1.2  # enough to open the formulations and to compile one round of configs
_LEAST_SHARE = 0.25  # of the budget
_MOST_SHARE = 8.0
_USUAL_ABOVE_FLOOR = 2.0

# Under a total
_FIRST_CHOICE_S = 0.001  # a search with so little verifies the heuristics' first choice, and ends
_USUAL_OVERHEAD_S = 0.15  # what that takes, until it has been seen
_FINALS_OPENINGS = 0.5  # its final rounds, in units of the time until it was first timed
_OVERRUN_S = 1.0  # a short search may take twice its share, to see a round of compiles end
_LEAST_GAP = 0.1  # of a problem's time: the floor is an estimate, and times below it occur
_STAKE_POWER = 1 / 3  # a search gains most in its first moments: shares in full proportion lose to equal ones
_NEGLIGIBLE = 0.001  # of the model's time; a problem that cannot gain more gets only its first choice
# A first choice can be tens of times too slow, and that shows only at its turn, when the time may be spent.
_RESERVE = 0.2  # of the total, held back for such outliers while problems wait
_OUTLIER_ABOVE_FLOOR, _OUTLIER_STAKE = 3.0, 0.03  # the second is of the model's time
# No other moments of a search gain as much as a look at the candidates that were compiled ahead.
_LOOK_S, _LOOK_COST_S = 0.06, 0.15  # the second has its overrun and its longer final rounds


class BudgetPool:
    """`budget_s` for each item, spent on a minimum for all and the rest in proportion to count x time.

    A problem's time is measured when its turn comes. Those still waiting are taken to stand as far above
    their floors as the earlier ones did, so the first result does not wait for a survey of them all.

    If `total_s` on `clock` is too little for that, there is no minimum. What a verified first choice costs
    is held back for each waiting problem, and shares of the rest grow with count x distance from the floor.
    An outlier gets a sound search out of a reserve, even once first choices have overrun the total.
    A prepared problem gets at least a look. Where there is no time for all, those with larger stakes do.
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
        self._model_floor_us = self._waiting_floor_us
        self._waiting_weight = sum(us**_STAKE_POWER for us in floors_us)
        self._left_s = budget_s * self._waiting
        self._log_ratios, self._measured = log(_USUAL_ABOVE_FLOOR), 1
        self._scarce = total_s / max(self._waiting, 1) < budget_s
        self._clock, self._turn_began_s = clock, clock()
        self._deadline_s = self._turn_began_s + total_s
        self._reserve_s = total_s * _RESERVE
        # Nothing is held back where every share is a sound search anyway.
        self._held_each_s = _SOUND_S if total_s < min(budget_s, _SOUND_S) * self._waiting else 0.0
        self._granted_s = 0.0  # out of it, to the latest item
        self._overheads_s: list[float] = []
        self._openings_s: list[float] = []
        self._opening_s = 0.0
        self.allotted_s = self.usual_s = budget_s  # the latest share, and what it would be without a total

    def allot_s(self, item: Item, time_us: float | None, prepared: bool = False) -> float:
        """The seconds for a waiting item, one run of which takes `time_us`, if that is known.

        It is `prepared` if it has been compiled for ahead.
        """
        above_floor = exp(self._log_ratios / self._measured)
        own_floor_us = self.floor_us(item)
        own_us = own_floor_us * above_floor if time_us is None else item.count * time_us
        others_us = max(self._waiting_floor_us - own_floor_us, 0.0) * above_floor
        if time_us is not None:
            self._log_ratios += log(own_us / own_floor_us)
            self._measured += 1
        spare_s, most_s = max(self._left_s - self._least_s * self._waiting, 0.0), self._budget_s * _MOST_SHARE
        share_s = self.usual_s = min(self._least_s + spare_s * own_us / (own_us + others_us), most_s)
        if self._deadline_s < inf:
            self._opening_s = self._clock() - self._turn_began_s
            # The first problem's overhead holds the start of the worker, which is paid once.
            held_s = fmean([_USUAL_OVERHEAD_S, *self._overheads_s[1:]]) * (self._waiting - 1)
            held_s += min(self._reserve_s, self._held_each_s * (self._waiting - 1))
            free_s = self._deadline_s - self._clock() - held_s
            if self._scarce:
                share_s = free_s * self._part(own_us, own_floor_us, above_floor)
            share_s = max(min(share_s, most_s, max(free_s / 2, free_s - _OVERRUN_S)), _FIRST_CHOICE_S)
            if prepared and self._gets_a_look(own_us, own_floor_us, above_floor):
                share_s = max(share_s, min(self._opening_s, _LOOK_S) + _LOOK_S)
            can_grant = time_us is not None and self._reserve_s > self._opening_s
            if can_grant and self._is_outlier(own_us, own_floor_us, above_floor):
                share_s = max(share_s, self._opening_s)
                lacking_s = max(self._opening_s + min(self._budget_s, _SOUND_S) - share_s, 0.0)
                self._granted_s = min(lacking_s, self._reserve_s / 2)  # a search may take twice its share
                share_s += self._granted_s
        self.allotted_s = share_s
        return share_s

    def settle(self, item: Item, spent_s: float | None = None) -> None:
        """Take an item off the waiting list. One that was not searched takes its own budget with it."""
        self._waiting -= 1
        self._waiting_floor_us -= self.floor_us(item)
        self._waiting_weight -= self.floor_us(item) ** _STAKE_POWER
        self._left_s -= self._budget_s if spent_s is None else spent_s
        self._reserve_s, self._granted_s = self._reserve_s - self._granted_s, 0.0
        now_s = self._clock()
        if spent_s is not None:
            overrun_s = now_s - self._turn_began_s - max(self.allotted_s, self._opening_s)
            self._overheads_s.append(self._opening_s + max(overrun_s, self._opening_s * _FINALS_OPENINGS))
            self._openings_s.append(self._opening_s)
        self._turn_began_s = now_s

    def floor_us(self, item: Item) -> float:
        return item.count * floor_us(item.problem, self._device, self._limits.allow_tf32)

    def _gets_a_look(self, own_us: float, own_floor_us: float, above_floor: float) -> bool:
        first_choice_s = median(self._openings_s[1:] or [0.0]) * (1 + _FINALS_OPENINGS)
        looks = (self._deadline_s - self._clock() - first_choice_s * self._waiting) / _LOOK_COST_S
        usual_gap_us = _gap_us(above_floor, 1.0) * self._waiting_floor_us / self._waiting
        least_gap_us = usual_gap_us * (self._waiting / looks - 1) if looks >= 1 else inf
        matters = self._part(own_us, own_floor_us, above_floor) > 0
        return matters and _gap_us(own_us, own_floor_us) >= least_gap_us

    def _is_outlier(self, own_us: float, own_floor_us: float, above_floor: float) -> bool:
        model_us = (self._model_floor_us - own_floor_us) * above_floor + own_us
        return (
            own_us > _OUTLIER_ABOVE_FLOOR * own_floor_us and own_us - own_floor_us > _OUTLIER_STAKE * model_us
        )

    def _part(self, own_us: float, own_floor_us: float, above_floor: float) -> float:
        """An item's part of the free seconds, against the others that wait."""
        gap_us = _gap_us(own_us, own_floor_us)
        if gap_us < _NEGLIGIBLE * self._model_floor_us * above_floor:
            return 0.0
        own, others = gap_us**_STAKE_POWER, max(self._waiting_weight - own_floor_us**_STAKE_POWER, 0.0)
        return own / (own + others * _gap_us(above_floor, 1.0) ** _STAKE_POWER)


def _gap_us(time_us: float, floor_us: float) -> float:
    return max(time_us - floor_us, time_us * _LEAST_GAP)
