"""In the example run, a layer that needs a search runs in PyTorch, and gets its policy once all are known."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from tuner.torch.budgets import Search, flags_of, searches_for, tune_together
from tuner.torch.eager.policies import LayerPolicy
from tuner.torch.first_calls import first_call
from tuner.torch.flags import Flags
from tuner.torch.norms import AnyOp


class Postponed(NamedTuple):
    make: Callable[[], LayerPolicy]
    searches: list[Search]
    forward: AnyOp
    flags: Flags


_calls: ContextVar[list[tuple[Postponed, Callable[[], object]]] | None] = ContextVar("calls", default=None)


def now_or_later(
    make: Callable[[], LayerPolicy], ops: Sequence[AnyOp], device: torch.device
) -> LayerPolicy | Postponed:
    if _calls.get() is not None and (searches := searches_for(ops, device)):
        return Postponed(make, searches, ops[0], flags_of(ops[0]))
    return make()


def note(postponed: Postponed, finish: Callable[[], object]) -> None:
    """Once for each call of the layer. `finish` is called after the searches."""
    if (calls := _calls.get()) is not None:
        calls.append((postponed, finish))


@contextmanager
def tuning_afterwards() -> Iterator[None]:
    calls: list[tuple[Postponed, Callable[[], object]]] = []
    with first_call(is_whole=True):
        token = _calls.set(calls)
        try:
            yield
        finally:
            _calls.reset(token)
        tune_together(search for postponed, _ in calls for search in postponed.searches)
        for postponed, finish in calls:
            # A layer that the model runs under flags of its own takes up its plans at its next call.
            if flags_of(postponed.forward) == postponed.flags:
                finish()
