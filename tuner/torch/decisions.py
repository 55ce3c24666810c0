"""For each op: its plan, if there is one that can compete with PyTorch's kernels, and their times."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import perf_counter as now_s
from typing import NamedTuple

import torch
from msgspec.structs import replace

from tuner import memo, settings
from tuner.cache import Cache, Entry, Key, open_cache
from tuner.errors import CacheMissError, InputError, NoCandidateError, UnavailableError, WorkerError
from tuner.execution.executable import Executable
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.measure.worker import WorkerStartError
from tuner.providers.platform import live_platform
from tuner.torch.comparisons import Comparison, Kind, file_name, read_comparison, write_comparison
from tuner.torch.first_calls import is_under_way, show_wait
from tuner.torch.flags import Flags, read_flags
from tuner.torch.launches import LaunchSequence, single
from tuner.torch.measuring import compare
from tuner.torch.norms import AnyOp, NormOp
from tuner.tuning.lookup import find


class OpDecision(NamedTuple):
    """A plan without a comparison is untuned. With neither, `reason` says why."""

    op: AnyOp
    plan: Executable | None = None
    comparison: Comparison | None = None
    winner: str = ""
    reason: str = ""
    lasting: bool = True  # False if it must be made again outside the capture in progress
    alone: LaunchSequence | None = None  # the plan by itself, unless it is known to gain nothing on the GPU
    stored: tuple[Key, str] | None = None  # the entry's key and the comparison's file


@dataclass
class Leeway:
    """How long deciding may keep a running program waiting."""

    until_s: float  # after which no plan starts to load
    comparisons: int


class NotYetError(Exception):
    """The leeway is used up."""


_NOT_SEARCHED = "it missed the cache after the model's first call; run `cudnn-tuner tune --missed`"

_leeway: ContextVar[Leeway | None] = ContextVar("leeway", default=None)
_decisions = memo.Memo(1024)
_unsearchable = memo.Memo(1024)  # by ordinal, why no worker starts there
_failures = memo.Memo(1024)  # by cache key, why its search failed


def decide(op: AnyOp, device: torch.device, benchmark: bool) -> OpDecision:
    """`benchmark` is whether PyTorch, as the rival, may search for its kernel."""
    if device.type != "cuda" or torch.version.cuda is None:
        return OpDecision(op, reason=f"its tensors are on {device.type}, not on an NVIDIA GPU")
    is_conv = bool(op.geometry.stride)
    flags = read_flags(is_conv, op.dtype)
    key = (op, device.index, benchmark and is_conv, flags)
    decision = _decisions.get(key)
    if decision is None:
        since = memo.now()
        try:
            decision = _decided(op, device.index, benchmark and is_conv, Flags(*flags))
        except CacheMissError as error:
            # A cache that was made complete for a model before its norms were tuned must still serve it.
            if not isinstance(op, NormOp):
                raise
            decision = OpDecision(op, reason=str(error))
        except (InputError, NoCandidateError) as error:
            decision = OpDecision(op, reason=str(error))
        except (UnavailableError, WorkerError, MemoryError, torch.OutOfMemoryError) as error:
            warnings.warn(f"a layer is left to PyTorch: {error}", RuntimeWarning, stacklevel=2)
            decision = OpDecision(op, reason=str(error))
        if decision.lasting:
            _decisions.keep(key, decision, since, op.problems())
    return decision


@contextmanager
def within(leeway: Leeway | None) -> Iterator[None]:
    token = _leeway.set(leeway)
    try:
        yield
    finally:
        _leeway.reset(token)


def cached(cache: Cache, key: Key) -> Entry | None:
    """TF32 and fast accumulation concern few dtypes, but `tune` puts them in a whole workload's keys."""
    row, limits = DTYPES[key.problem.dtype], key.limits
    for fast in (limits.fast_accumulation, not limits.fast_accumulation)[: 1 if row.is_float8 else 2]:
        for tf32 in (limits.allow_tf32, not limits.allow_tf32)[: 1 if row.needs_tf32 else 2]:
            if entry := cache.get(
                replace(key, limits=replace(limits, allow_tf32=tf32, fast_accumulation=fast))
            ):
                return entry
    return None


def may_search(key: Key, ordinal: int) -> bool:
    return ordinal not in _unsearchable and key not in _failures


def note_failure(key: Key, error: Exception) -> None:
    """Leave the problem to PyTorch, until it has an entry or the settings change."""
    _failures.keep(key, str(error), memo.now())
    if not isinstance(error, InputError | NoCandidateError):
        warnings.warn(f"a layer is left to PyTorch: {error}", RuntimeWarning, stacklevel=2)


def note_no_worker(ordinal: int, error: Exception) -> str:
    _unsearchable.keep(ordinal, reason := str(error), memo.now())
    warnings.warn(f"layers with no cached plan are left to PyTorch: {reason}", RuntimeWarning, 2)
    return reason


def _decided(op: AnyOp, ordinal: int, benchmark: bool, flags: Flags) -> OpDecision:
    if not flags.enabled:
        return OpDecision(op, reason="torch.backends.cudnn.enabled is False")
    problem = op.problem()
    in_force = replace(settings.current(), limits=flags.applied(settings.current().limits, op))
    cache = open_cache(in_force)
    comparison = compared = None
    key = Key(problem, live_platform(ordinal), in_force.limits)
    if entry := cached(cache, key):
        in_force = replace(in_force, limits=entry.key.limits)
        comparison = read_comparison(cache, compared := file_name(entry, op, benchmark), Comparison)
        if comparison and not comparison.may_serve(host_counts=True):
            return OpDecision(op, None, comparison, str(entry.winner.candidate))
    elif (failure := _failures.get(key)) is not None:
        return OpDecision(op, reason=failure)
    may_raise = entry is None and in_force.on_miss == "error"
    if not may_raise and torch.cuda.is_current_stream_capturing():
        return OpDecision(op, reason="it first ran inside a CUDA graph capture; warm it up", lasting=False)
    leeway = _leeway.get()
    if leeway and entry and (now_s() > leeway.until_s or not (comparison or leeway.comparisons)):
        raise NotYetError
    found = _found(problem, in_force, ordinal)
    if isinstance(found, str):
        cache.note_missed(Item(describe(problem), problem), in_force.limits)
        return OpDecision(op, reason=found)
    entry, executable = found
    alone, winner = single(op, executable), str(entry.winner.candidate)
    if not entry.tuned:
        return OpDecision(op, executable, None, winner, alone=alone)
    name = file_name(entry, op, benchmark)
    if comparison is None or name != compared:  # a stand-in may run in the stored winner's place
        measure = partial(compare, op, executable, benchmark)
        comparison = measured_once(cache, entry.key, name, Comparison, ordinal, measure)
    decision = OpDecision(op, executable, comparison, winner, stored=(entry.key, name))
    return decision._replace(alone=alone) if comparison.plan_wins() else decision


def _found(problem: AnyProblem, in_force: settings.Settings, ordinal: int) -> tuple[Entry, Executable] | str:
    """Or why no search can be made. A start takes seconds to fail, so after one only the cache is asked."""
    if in_force.on_miss == "error":
        return find(problem, in_force, ordinal)
    reason: str | None = _unsearchable.get(ordinal)
    if in_force.on_miss_in_pytorch == "adaptive" and not is_under_way():
        reason = reason or _NOT_SEARCHED
    try:
        return find(problem, replace(in_force, on_miss="error") if reason else in_force, ordinal)
    except (CacheMissError, UnavailableError, WorkerStartError) as error:
        return note_no_worker(ordinal, error) if reason is None else reason


def measured_once(
    cache: Cache, key: Key, name: str, kind: type[Kind], ordinal: int, measure: Callable[[], Kind]
) -> Kind:
    """Ranks that share the cache measure once between them, and so choose alike.

    Within a leeway none waits for another, so each may measure for itself.
    """
    if leeway := _leeway.get():
        if not leeway.comparisons:
            raise NotYetError
        leeway.comparisons -= 1
    # Not under the lock: queued work may be a collective that needs a rank which is waiting for the lock.
    # Nor in a running program, whose other streams may hold a receive that only its next step answers.
    if not leeway:
        torch.cuda.synchronize(ordinal)
    with nullcontext() if leeway else cache.lock(key):
        if (comparison := read_comparison(cache, name, kind)) is None:
            show_wait("comparing plans with PyTorch")
            write_comparison(cache, name, comparison := measure())
    return comparison
