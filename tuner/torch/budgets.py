"""Tuning all that a model's ops lack under one total, before any of them is decided."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter as now_s

import torch
from msgspec.structs import replace

from tuner import settings
from tuner.cache import Key, open_cache
from tuner.errors import InputError, UnavailableError
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.limits import Limits
from tuner.measure.worker import WorkerStartError
from tuner.providers.platform import live_platform
from tuner.torch import decisions, first_calls, recording
from tuner.torch.flags import Flags, read_flags
from tuner.torch.norms import AnyOp
from tuner.tuning.models import tune_missing, with_default_total

Search = tuple[int, Key]  # with the GPU's ordinal


def flags_of(op: AnyOp) -> Flags:
    return Flags(*read_flags(bool(op.geometry.stride), op.dtype))


def searches_for(ops: Iterable[AnyOp], device: torch.device) -> list[Search]:
    """Those that `decide` would start now, one for each op that needs one."""
    in_force, searches = settings.current(), []
    if in_force.on_miss != "tune" or recording.is_active() or not _can_search_on(device):
        return []
    for op in ops:
        with suppress(InputError, UnavailableError):  # which `decide` reports
            if (flags := flags_of(op)).enabled:
                key = Key(op.problem(), live_platform(device.index), flags.applied(in_force.limits, op))
                if decisions.may_search(key, device.index) and not decisions.cached(
                    open_cache(in_force), key
                ):
                    searches.append((device.index, key))
    return searches


def tune_together(searches: Iterable[Search]) -> None:
    """Each GPU and set of limits gets a part of what is left of the total, by its number of problems."""
    groups: defaultdict[tuple[int, Limits], Counter[Key]] = defaultdict(Counter)
    for ordinal, key in searches:
        groups[ordinal, key.limits][key] += 1
    whole, total = with_default_total(settings.current()), first_calls.current_total()
    waiting = sum(map(len, groups.values()))
    for (ordinal, limits), counts in groups.items():
        first_calls.show_wait("loading plans")
        part = replace(whole, limits=limits)
        if whole.total_budget_s is not None:
            left_s = max(whole.total_budget_s - total.spent_s, 0.0)
            part = replace(part, total_budget_s=left_s * len(counts) / waiting)
        began_s = now_s()
        _tune_group(counts, part, ordinal)
        total.spent_s += now_s() - began_s
        waiting -= len(counts)


def _tune_group(counts: Counter[Key], part: settings.Settings, ordinal: int) -> None:
    keys: dict[AnyProblem, Key] = {key.problem: key for key in counts if decisions.may_search(key, ordinal)}
    try:
        for failure in tune_missing({problem: counts[key] for problem, key in keys.items()}, part, ordinal):
            decisions.note_failure(keys[failure.problem], failure.error)
    except (UnavailableError, WorkerStartError) as error:
        decisions.note_no_worker(ordinal, error)
    except MemoryError:
        pass  # `decide` takes the rest one at a time, and leaves to PyTorch only what does not fit


def _can_search_on(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and not torch.cuda.is_current_stream_capturing()
