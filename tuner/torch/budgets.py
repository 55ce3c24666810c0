"""Tuning all that a model's ops lack under one total, before any of them is decided."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter as now_s

import torch
from msgspec.structs import replace

from tuner import settings
from tuner.cache import Key, open_cache
from tuner.errors import InputError, UnavailableError
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.limits import Limits
from tuner.providers.platform import live_platform
from tuner.torch import decisions, first_calls, recording
from tuner.torch.flags import Flags, read_flags
from tuner.torch.norms import AnyOp
from tuner.tuning.models import compile_ahead, stop_compiling_ahead, tune_missing, with_default_total

Search = tuple[int, Key]  # with the GPU's ordinal

_LEAST_EACH_S = 0.2  # of a default total: what a first visit takes, which a model's later graphs deserve too
_MOST_AHEAD = 2 / 3  # of the total. The rest is enough for the GPU to time what has been compiled by then


def flags_of(op: AnyOp) -> Flags:
    return Flags(*read_flags(bool(op.geometry.stride), op.dtype))


def can_search_on(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and not recording.is_active() and not torch.cuda.is_current_stream_capturing()


def searches_for(ops: Iterable[AnyOp], device: torch.device) -> list[Search]:
    """Those that `decide` would start in a first call, one for each op that needs one."""
    return [] if settings.current().on_miss in ("error", "heuristic") else missing(ops, device)


def missing(ops: Iterable[AnyOp], device: torch.device) -> list[Search]:
    """One for each op that has no entry, and could be searched for."""
    if not can_search_on(device):
        return []
    in_force, found = settings.current(), dict[AnyOp, Search | None]()
    cache, ops = open_cache(in_force), list(ops)
    for op in dict.fromkeys(ops):
        with suppress(InputError, UnavailableError):  # which `decide` reports
            if (flags := flags_of(op)).enabled:
                key = Key(op.problem(), live_platform(device.index), flags.applied(in_force.limits, op))
                if decisions.may_search(key, device.index) and not decisions.cached(cache, key):
                    found[op] = (device.index, key)
    return list(filter(None, map(found.get, ops)))


@contextmanager
def compiling_ahead(searches: Iterable[Search]) -> Iterator[None]:
    """Our compilers work on these searches meanwhile, so the time counts towards a default total."""
    in_force, groups, began_s = settings.current(), _grouped(searches), now_s()
    for (ordinal, limits), counts in groups.items():
        problems = {key.problem: count for key, count in counts.items()}
        compile_ahead(problems, replace(in_force, limits=limits), ordinal)
    try:
        yield
    except BaseException:
        for ordinal, _ in groups:
            stop_compiling_ahead(ordinal)
        raise
    if in_force.total_budget_s is None and (total_s := with_default_total(in_force).total_budget_s):
        total = first_calls.current_total()
        total.spent_s += min(now_s() - began_s, _MOST_AHEAD * max(total_s - total.spent_s, 0.0))


def tune_together(searches: Iterable[Search], share: float = 1.0) -> None:
    """Within that share of what is left of the total. Each GPU and set of limits gets a part, by its size."""
    groups = _grouped(searches)
    whole, total = with_default_total(settings.current()), first_calls.current_total()
    waiting = sum(map(len, groups.values()))
    for (ordinal, limits), counts in groups.items():
        first_calls.show_wait("loading plans")
        part = replace(whole, limits=limits)
        if whole.total_budget_s is not None:
            left_s = max(whole.total_budget_s - total.spent_s, 0.0)
            share_s = share * left_s * len(counts) / waiting
            least_s = _LEAST_EACH_S * len(counts) if settings.current().total_budget_s is None else 0.0
            part = replace(part, total_budget_s=max(share_s, least_s))
        began_s = now_s()
        _tune_group(counts, part, ordinal)
        total.spent_s += now_s() - began_s
        waiting -= len(counts)


def _grouped(searches: Iterable[Search]) -> dict[tuple[int, Limits], Counter[Key]]:
    groups: defaultdict[tuple[int, Limits], Counter[Key]] = defaultdict(Counter)
    for ordinal, key in searches:
        groups[ordinal, key.limits][key] += 1
    return groups


def _tune_group(counts: Counter[Key], part: settings.Settings, ordinal: int) -> None:
    keys: dict[AnyProblem, Key] = {key.problem: key for key in counts if decisions.may_search(key, ordinal)}
    try:
        for failure in tune_missing({problem: counts[key] for problem, key in keys.items()}, part, ordinal):
            decisions.note_failure(keys[failure.problem], failure.error)
    except MemoryError:
        pass  # `decide` takes the rest one at a time, and leaves to PyTorch only what does not fit
    except Exception as error:  # most often a worker that does not start; the model must run all the same
        decisions.note_no_worker(ordinal, error)
