"""Which formulation to open next."""

import re
from collections import Counter
from collections.abc import Collection
from math import inf

from tuner.graphs.stages import CudnnStage
from tuner.knob_spaces.floor import stage_floor_us, trusted_us
from tuner.memory_plan import memory_plan
from tuner.search.budget import Budget
from tuner.search.ledger import Ledger

_OPENINGS_SHARE = 0.35
_SIBLING_HANDICAP = 0.25


class Agenda:
    """The formulations that are not open yet, lowest floor first; those in `hinted` go before the rest."""

    def __init__(
        self, ledger: Ledger, budget: Budget, names: Collection[str], hinted: Collection[str]
    ) -> None:
        self.floors_us: dict[str, float] = {}
        self._budget = budget
        self._spent_s, self._opened = 0.0, 0
        self._too_large: set[str] = set()
        self._with_kernels: set[str] = set()
        device, limits = ledger.runner.platform.device, ledger.limits
        for name in names:
            formulation = ledger.formulations[name]
            memory = memory_plan(ledger.problem, formulation)
            timed = (stage for stage, once in zip(formulation.stages, memory.once, strict=True) if not once)
            self.floors_us[name] = sum(stage_floor_us(stage, device, limits.allow_tf32) for stage in timed)
            most_bytes = limits.max_workspace_bytes
            if most_bytes is not None and memory.scratch_bytes + memory.constant_bytes > most_bytes:
                self._too_large.add(name)
            if not all(isinstance(stage, CudnnStage) for stage in formulation.stages):
                self._with_kernels.add(name)
        self.trusted_us = {name: trusted_us(floor_us, device) for name, floor_us in self.floors_us.items()}
        # Names that differ only in a number are one idea at several sizes, which must not crowd out others.
        siblings: Counter[str] = Counter()
        ranks = {}
        for name in sorted(names, key=self.floors_us.__getitem__):
            family = re.sub(r"\d+", "", name)
            ranks[name] = (
                name not in hinted,
                self.floors_us[name] * (1 + _SIBLING_HANDICAP * siblings[family]),
            )
            siblings[family] += 1
        self._waiting = sorted(ranks, key=ranks.__getitem__)
        self.rivals = [n for n in self._waiting if n != ledger.as_given and n not in self._too_large]

    @property
    def within_share(self) -> bool:
        """Whether openings still go before other work. Past their share, they only fill idle time."""
        seconds, trials = self._budget.seconds * _OPENINGS_SHARE, self._budget.trials * _OPENINGS_SHARE
        return self._spent_s < seconds and self._opened < trials

    def upcoming(self, best_us: float, may_compile_kernels: bool = True) -> str | None:
        """The first that could beat `best_us`."""
        for name in self._waiting:
            can_win = best_us == inf or (self.trusted_us[name] < best_us and name not in self._too_large)
            if can_win and (may_compile_kernels or name not in self._with_kernels):
                return name
        return None

    def opened(self, name: str, cost_s: float) -> None:
        if name in self._waiting:
            self._waiting.remove(name)
        self._spent_s += cost_s
        self._opened += 1
