"""What the heuristics alone would choose. This module does not import optuna."""

from collections.abc import Iterator
from itertools import islice

from tuner.graphs.stages import Stage, stage_key
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.ladders import configs_of, core
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.search import policy
from tuner.search.trial_log import TrialLog


def listed_candidates(
    log: TrialLog, formulation: str, precompiled_first: bool = False
) -> Iterator[Candidate]:
    """A formulation's candidates in the heuristics' order, fallbacks last. Equal stages share a config."""
    stages = log.formulations[formulation].stages
    lists = [_entries(space, precompiled_first) for space in log.spaces(formulation)]
    if len(stages) == 1:
        yield from (Candidate(formulation, (config,)) for config in lists[0])
        return
    keys = [stage_key(stage) for stage in stages]
    allowed: dict[Stage, list[EngineConfig]] = {}
    for key, configs, denials in zip(keys, lists, log.denials(formulation), strict=True):
        allowed.setdefault(key, [config for config in configs if not denials.reason(config)] or configs[:1])
    if not all(allowed.values()):
        return
    # A failure does not say which stage caused it. So each rank is tried in one stage at a time, and then
    # in all that compute at once, as a limit that one of them breaks tends to catch the others too.
    computing = {stage_key(stage) for stage in stages if stage.problem}
    seen = set()
    for rank in range(max(map(len, allowed.values()))):
        for moved in (computing, *({key} for key in allowed)):
            chosen = tuple(allowed[k][min(rank, len(allowed[k]) - 1) if k in moved else 0] for k in keys)
            if chosen not in seen:
                seen.add(chosen)
                yield Candidate(formulation, chosen)


def _entries(space: KnobSpace, precompiled_first: bool) -> list[EngineConfig]:
    later = {engine.id for engine in space.engines if precompiled_first and engine.runtime_compiled}
    return [*sorted(space.heuristics, key=lambda config: config.engine in later), *space.fallbacks]


class Baseline:
    """The first heuristic entry that ends timed, of the first formulation that has one."""

    def __init__(self, log: TrialLog) -> None:
        self._log = log
        self._order = (c for name in log.formulations for c in listed_candidates(log, name))
        self._current = next(self._order, None)

    def candidate(self) -> Candidate | None:
        """The first entry that has not failed. It is the baseline once it has been timed."""
        while self._current and not self._log.admit(self._current):
            if self._log.trials[self._current].outcome is Outcome.TIMED:
                break
            self._current = next(self._order, None)
        return self._current

    def waiting(self) -> Candidate | None:
        """The entry to run next, or None once the baseline is known or there can be none."""
        candidate = self.candidate()
        return None if candidate in self._log.trials else candidate


def first_that_verifies(log: TrialLog) -> Trial:
    """The baseline, checked as closely as a winner is; failing that, a config that is not listed."""
    baseline = Baseline(log)
    unlisted = _unlisted(log)
    while candidate := baseline.candidate() or next(unlisted, None):
        if log.run(candidate).outcome is Outcome.TIMED and (fresh := log.finals([candidate], 0)):
            return fresh[0]
    raise log.failure()


def _unlisted(log: TrialLog) -> Iterator[Candidate]:
    for engine in core(log.spaces(log.as_given)[0]).engines:
        if engine.id not in log.denials(log.as_given)[0].engines:
            admitted = filter(log.admit, (Candidate(log.as_given, (c,)) for c in configs_of(engine)))
            yield from islice(admitted, policy.UNLISTED_RUNS)
