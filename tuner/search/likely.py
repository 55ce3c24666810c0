"""What a search will try and compile first, worked out without running anything."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from random import Random

from msgspec import Struct

from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.space import KnobSpace, needs_compiling
from tuner.knob_spaces.trials import Candidate
from tuner.search import policy
from tuner.search.baseline import Baseline, listed_candidates
from tuner.search.budget import Budget
from tuner.search.formulation_queue import FormulationQueue
from tuner.search.priors import Priors
from tuner.search.state import SearchState
from tuner.search.trial_log import TrialLog


class Likely(Struct, frozen=True, array_like=True):
    worth: float  # 1 for what opens the most promising formulation
    stage: Stage
    config: EngineConfig


class Forecast(Struct, frozen=True):
    """The most worth first. Each candidate is allowed and has passed the screen."""

    compiles: list[Likely]
    candidates: list[tuple[Candidate, float, list[int]]]  # each with its worth, and its compiles' places
    spaces: list[tuple[Stage, KnobSpace]]  # that were asked for on the way

    def prepared(self, is_compiled: Callable[[Stage, EngineConfig], bool]) -> tuple[Candidate, ...]:
        return tuple(islice(self.ready(is_compiled), policy.PREPARED))

    def ready(self, is_compiled: Callable[[Stage, EngineConfig], bool]) -> dict[Candidate, float]:
        """Those that wait for no compile, with their worth."""
        done = [is_compiled(each.stage, each.config) for each in self.compiles]
        return {each: worth for each, worth, places in self.candidates if all(done[n] for n in places)}

    def awaits_baseline(self, is_pending: Callable[[Stage, EngineConfig], bool]) -> bool:
        first = (each for each in self.compiles if each.worth == policy.BASELINE_WORTH)
        return any(is_pending(each.stage, each.config) for each in first)


def forecast(
    log: TrialLog, hints: Sequence[Candidate], priors: Priors | None, whole: bool = True
) -> Forecast:
    """Unless `whole`, only what the search cannot end without, which takes a fraction of the time."""
    state = SearchState(log, Budget(), Random(0), None, hints, priors)
    likely = [(policy.BASELINE_WORTH, each) for each in _needed(log)]
    likely += _likely_candidates(state) if whole else ()
    compiles: list[Likely] = []
    places: dict[tuple[Stage, EngineConfig], int] = {}
    candidates: dict[Candidate, tuple[Candidate, float, list[int]]] = {}
    spaces: dict[Stage, KnobSpace] = {}
    for worth, candidate in sorted(likely, key=lambda pair: -pair[0]):
        stages, own = log.formulations[candidate.formulation].stages, log.spaces(candidate.formulation)
        needs: list[int] = []
        candidates.setdefault(candidate, (candidate, worth, needs))
        for stage, space, config in zip(map(stage_key, stages), own, candidate.configs, strict=True):
            spaces[stage] = space
            if needs_compiling(stage, space, config):
                if (stage, config) not in places:
                    places[stage, config] = len(compiles)
                    compiles.append(Likely(worth, stage, config))
                needs.append(places[stage, config])
    return Forecast(compiles, list(candidates.values()), list(spaces.items()))


def _needed(log: TrialLog) -> list[Candidate]:
    """The baseline, and of a search that goes on from earlier trials, those of its final rounds."""
    finalists, given = log.entrants(log.timed(), policy.FINALISTS)
    return [*filter(None, [Baseline(log).candidate()]), *finalists, *given]


def _likely_candidates(state: SearchState) -> Iterator[tuple[float, Candidate]]:
    log = state.log
    rivals = FormulationQueue(state).rivals[: policy.AHEAD_RIVALS]
    for place, name in [(0, log.as_given), *enumerate(rivals)]:
        listed = islice(listed_candidates(log, name, precompiled_first=True), policy.OPENING_TRIES)
        if not (opening := next(filter(log.admit, listed), None)):
            continue
        yield 1 / (1 + place), opening
        formulation = state.formulation(name)
        for stage in formulation.tuned_stages:
            lists = (state.predicted(stage, opening), state.entries(formulation, stage))
            for configs, compiles in product(lists, (True, False)):
                alike = (each for each in configs if bool(stage.compiler(each.engine)) == compiles)
                others = (c for each in alike if (c := stage.put(opening, each)) != opening and log.admit(c))
                for rank, candidate in enumerate(islice(others, policy.PROBES if stage.problem else 1)):
                    yield 1 / (1 + place) / (2 + rank), candidate
