"""What a search will compile first, worked out without running anything."""

from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random

from msgspec import Struct

from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.space import needs_compiling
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


def likely_compiles(log: TrialLog, hints: Sequence[Candidate], priors: Priors | None) -> list[Likely]:
    """The most worth first. Each is allowed and has passed the screen."""
    worths: dict[tuple[Stage, EngineConfig], float] = {}
    for worth, candidate in _likely_candidates(SearchState(log, Budget(), Random(0), None, hints, priors)):
        stages, spaces = log.formulations[candidate.formulation].stages, log.spaces(candidate.formulation)
        for stage, space, config in zip(stages, spaces, candidate.configs, strict=True):
            if needs_compiling(stage, space, config):
                part = stage_key(stage), config
                worths[part] = max(worths.get(part, 0.0), worth)
    return sorted((Likely(worth, *part) for part, worth in worths.items()), key=lambda each: -each.worth)


def _likely_candidates(state: SearchState) -> Iterator[tuple[float, Candidate]]:
    log = state.log
    if baseline := Baseline(log).candidate():
        yield policy.BASELINE_WORTH, baseline
    rivals = FormulationQueue(state).rivals[: policy.AHEAD_RIVALS]
    for place, name in [(0, log.as_given), *enumerate(rivals)]:
        listed = islice(listed_candidates(log, name, precompiled_first=True), policy.OPENING_TRIES)
        if not (opening := next(filter(log.admit, listed), None)):
            continue
        yield 1 / (1 + place), opening
        formulation = state.formulation(name)
        for stage in formulation.tuned_stages:
            for configs in (state.predicted(stage, opening), state.entries(formulation, stage)):
                compiled = (stage.put(opening, each) for each in configs if stage.compiler(each.engine))
                others = (each for each in compiled if each != opening and log.admit(each))
                for rank, candidate in enumerate(islice(others, policy.PROBES if stage.problem else 1)):
                    yield 1 / (1 + place) / (2 + rank), candidate
