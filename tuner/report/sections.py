"""What a report holds. Times add up only within a section: one platform, one set of limits, one source."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from tuner.cache import Cache, Entry, Key
from tuner.errors import CacheWarning, TunerError
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import ALIGNMENT_BYTES, Stage
from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.trials import Trial
from tuner.report.records import Totals
from tuner.result import TuneFailure, TuneResult


class Tuned(Struct, frozen=True):
    """A result with the search behind it, whether that ran just now or is kept in the cache."""

    result: TuneResult
    trials: Sequence[Trial]
    outcomes: dict[str, int]
    elapsed_s: float
    stages: tuple[Stage, ...]  # empty for a recorded formulation that this release does not make

    @property
    def floor_us(self) -> float:
        return floor_us(self.result.problem, self.result.platform.device, self.result.limits.allow_tf32)


class Conditions(Struct, frozen=True):
    """What results must share for their times to be added up."""

    platform: Platform
    limits: Limits
    alignment_bytes: int = ALIGNMENT_BYTES
    replayed: bool = False


class Section(Struct, frozen=True):
    """`conditions` is None for failures that no tuned result places."""

    conditions: Conditions | None
    tuned: Sequence[Tuned] = ()
    failed: Sequence[TuneFailure] = ()
    missing: Sequence[Item] = ()

    @property
    def totals(self) -> Totals:
        return Totals.of([each.result for each in self.tuned])

    @property
    def floor_us(self) -> float:
        return sum(each.result.count * each.floor_us for each in self.tuned)


def sections_of_results(results: Iterable[TuneResult | TuneFailure], cache: Cache | None) -> list[Section]:
    groups: dict[Conditions, list[Tuned]] = {}
    failed = []
    for result in results:
        if isinstance(result, TuneFailure):
            failed.append(result)
        else:
            conditions = Conditions(result.platform, result.limits, replayed=result.source == "replayed")
            groups.setdefault(conditions, []).append(with_search(result, cache))
    if len(groups) == 1:
        return [Section(conditions, tuned, failed) for conditions, tuned in groups.items()]
    sections = [Section(conditions, tuned) for conditions, tuned in groups.items()]
    return [*sections, Section(None, failed=failed)] if failed else sections


def sections_of_cache(cache: Cache, items: Sequence[Item] | None = None) -> list[Section]:
    """Every entry, or those of `items` under the items' own names and counts. The fullest comes first."""
    if items is None:
        found = [(Item(entry.name, entry.key.problem, entry.count), entry) for entry in cache.entries()]
    else:
        keys = ((item, summary.key) for item in items for summary in cache.summaries(item.problem))
        found = [(item, entry) for item, key in keys if (entry := cache.get(key))]
    groups: dict[Conditions, list[Tuned]] = {}
    for item, entry in found:
        key = entry.key
        conditions = Conditions(key.platform, key.limits, key.alignment_bytes)
        groups.setdefault(conditions, []).append(_from_entry(entry.result_for(item), entry))
    sections = []
    for conditions, tuned in groups.items():
        held = {each.result.problem for each in tuned}
        sections.append(Section(conditions, tuned, missing=[i for i in items or () if i.problem not in held]))
    return sorted(sections, key=lambda section: -len(section.tuned))


def with_search(result: TuneResult, cache: Cache | None = None) -> Tuned:
    if result.source == "cached" and cache is not None:
        entry = cache.get(Key(result.problem, result.platform, result.limits))
        # Another process may have tuned the problem again, and its trials would not explain this winner.
        if entry and entry.winner == result.winner:
            return _from_entry(result, entry)
    winner = result.winner.candidate
    named = (each.stages for each in formulations(result.problem) if each.name == winner.formulation)
    stages = next((stages for stages in named if len(stages) == len(winner.configs)), ())
    outcomes = dict(Counter(trial.outcome.value for trial in result.trials))
    return Tuned(result, result.trials, outcomes, result.elapsed_s, stages)


def _from_entry(result: TuneResult, entry: Entry) -> Tuned:
    try:
        trials = tuple(entry.trials)
    except TunerError as error:
        warnings.warn(
            f"entry {entry.key.digest} is shown without trials: {error}", CacheWarning, stacklevel=2
        )
        trials = ()
    return Tuned(result, trials, entry.outcomes, entry.elapsed_s, entry.program.formulation.stages)
