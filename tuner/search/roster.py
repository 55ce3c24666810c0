"""The leads of one formulation. Each is made only once it could be followed, as most formulations lose."""

from collections.abc import Iterable, Iterator

from tuner.knob_spaces.engines import EngineConfig
from tuner.search import moves
from tuner.search.lead import Lead, Opening, Outlook
from tuner.search.leads import Exploration, Fallbacks, Listed, Neighbours, Seeded
from tuner.search.standings import StageStandings, Standings

_EXPLORED_WITHIN = 1.6  # of the best time


class Roster:
    def __init__(self, outlook: Outlook, standings: Standings) -> None:
        self.standings = standings
        self.leads: list[Lead] = [Opening(outlook, standings)] if len(standings.stages) > 1 else []
        self._outlook = outlook
        self._listed = self._explored = False
        self._followed: set[tuple[StageStandings, int]] = set()
        self.update()

    def update(self) -> None:
        """Add the leads that the formulation's latest trial has made possible."""
        outlook, standings = self._outlook, self.standings
        self.leads = [lead for lead in self.leads if not lead.spent]
        if len(standings.stages) > 1 and not standings.leader:
            return
        stages = [stage for stage in standings.stages if not stage.once or len(standings.stages) == 1]
        if not self._listed:
            self._listed = True
            self.leads += [lead for stage in stages for lead in self._lists(stage)]
        if not self._explored and standings.time_us <= outlook.best_us * _EXPLORED_WITHIN:
            self._explored = True
            self.leads += [Exploration(outlook, standings, s, e) for s in stages for e in s.engines.values()]
        for stage in stages:
            for engine in stage.timed_engines:
                if (stage, engine) not in self._followed and engine in stage.engines:
                    self._followed.add((stage, engine))
                    self.leads.append(Neighbours(outlook, standings, stage, stage.engines[engine]))

    def _lists(self, stage: StageStandings) -> Iterator[Lead]:
        seeds = list(self._seeds(stage))
        for kind, entries in ((Seeded, seeds), (Listed, stage.heuristics), (Fallbacks, stage.fallbacks)):
            for alike in _by_compiler(stage, entries):
                yield kind(self._outlook, self.standings, stage, alike)

    def _seeds(self, stage: StageStandings) -> Iterator[EngineConfig]:
        configs = [
            hint.configs[stage.positions[0]]
            for hint in self._outlook.hints
            if hint.formulation == self.standings.name and len(hint.configs) == self.standings.length
        ]
        for config in configs + self._outlook.experience.favourites(stage.kind):
            if config.engine in stage.engines and (
                own := moves.adapted(stage.engines[config.engine], config)
            ):
                yield own


def _by_compiler(stage: StageStandings, entries: Iterable[EngineConfig]) -> list[list[EngineConfig]]:
    """The precompiled entries first, and then those of each compiled engine."""
    groups: dict[int | None, list[EngineConfig]] = {None: []}
    for config in entries:
        groups.setdefault(config.engine if stage.compiles(config.engine) else None, []).append(config)
    return [group for group in groups.values() if group]
