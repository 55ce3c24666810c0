"""What the heuristics alone would choose. This module does not import optuna."""

from collections.abc import Hashable, Iterator
from itertools import islice

from tuner.graphs.stages import CudnnStage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.ladders import configs_of, core
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.search.ledger import Ledger

_UNLISTED_RUNS_PER_ENGINE = 2


def listed_candidates(
    ledger: Ledger, formulation: str, precompiled_first: bool = False
) -> Iterator[Candidate]:
    """A formulation's candidates in the heuristics' order, fallbacks last. Equal stages share a config."""
    stages = ledger.formulations[formulation].stages
    lists = [_entries(space, precompiled_first) for space in ledger.spaces(formulation)]
    if len(stages) == 1:
        yield from (Candidate(formulation, (config,)) for config in lists[0])
        return
    keys = [stage_key(stage) for stage in stages]
    allowed: dict[Hashable, list[EngineConfig]] = {}
    for key, configs, denials in zip(keys, lists, ledger.denials(formulation), strict=True):
        allowed.setdefault(key, [config for config in configs if not denials.reason(config)] or configs[:1])
    if not all(allowed.values()):
        return
    # A failure does not say which stage caused it. So each rank is tried in one stage at a time, and then
    # in all of cuDNN's stages at once, as a limit that one of them breaks tends to catch the others too.
    cudnn: set[Hashable] = {
        key for key, stage in zip(keys, stages, strict=True) if isinstance(stage, CudnnStage)
    }
    seen = set()
    for rank in range(max(map(len, allowed.values()))):
        for moved in (cudnn, *({key} for key in allowed)):
            chosen = tuple(allowed[k][min(rank, len(allowed[k]) - 1) if k in moved else 0] for k in keys)
            if chosen not in seen:
                seen.add(chosen)
                yield Candidate(formulation, chosen)


def _entries(space: KnobSpace, precompiled_first: bool) -> list[EngineConfig]:
    later = {engine.id for engine in space.engines if precompiled_first and engine.runtime_compiled}
    return [*sorted(space.heuristics, key=lambda config: config.engine in later), *space.fallbacks]


class Baseline:
    """The first heuristic entry that ends timed, of the first formulation that has one."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._order = (c for name in ledger.formulations for c in listed_candidates(ledger, name))
        self._current = next(self._order, None)

    def candidate(self) -> Candidate | None:
        """The first entry that has not failed. It is the baseline once it has been timed."""
        while self._current and not self._ledger.admit(self._current):
            if self._ledger.trials[self._current].outcome is Outcome.TIMED:
                break
            self._current = next(self._order, None)
        return self._current

    def waiting(self) -> Candidate | None:
        """The entry to run next, or None once the baseline is known or there can be none."""
        candidate = self.candidate()
        return None if candidate in self._ledger.trials else candidate


def first_that_verifies(ledger: Ledger) -> Trial:
    """The baseline, checked as closely as a winner is; failing that, a config that is not listed."""
    baseline = Baseline(ledger)
    unlisted = _unlisted(ledger)
    while candidate := baseline.candidate() or next(unlisted, None):
        if ledger.run(candidate).outcome is Outcome.TIMED and (fresh := ledger.finals([candidate], 0)):
            return fresh[0]
    raise ledger.failure()


def _unlisted(ledger: Ledger) -> Iterator[Candidate]:
    for engine in core(ledger.spaces(ledger.as_given)[0]).engines:
        if engine.id not in ledger.denials(ledger.as_given)[0].engines:
            admitted = filter(ledger.admit, (Candidate(ledger.as_given, (c,)) for c in configs_of(engine)))
            yield from islice(admitted, _UNLISTED_RUNS_PER_ENGINE)
