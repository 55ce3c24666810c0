"""What the steps of a model's first call share: one total for their searches, and one wait on show."""

import gc
import inspect
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter as now_s

from torch.utils.weak import WeakIdKeyDictionary

from tuner import memo, settings
from tuner import torch_compat as compat
from tuner.tuning.models import make_way

# Between the graphs of one call there is only a run and some tracing.
_NEW_TOTAL_AFTER_S = 60.0


@dataclass
class Total:
    spent_s: float = 0.0
    used_s: float = 0.0  # when its latest graph was finished
    is_collected: bool = False


@dataclass
class _Call:
    total: Total
    steps: ExitStack
    is_whole: bool
    doing: str = ""


_call: ContextVar[_Call | None] = ContextVar("first_call", default=None)
_graphs = memo.Memo(1)  # each model's latest total, until the settings change


@contextmanager
def first_call(is_whole: bool, is_layer: bool = False) -> Iterator[None]:
    """A whole model has a total of its own. A graph or layer goes on with its model's, if that is recent."""
    if _call.get():
        yield
        return
    since, totals = memo.now(), _graphs.get(Total) or WeakIdKeyDictionary()
    # A layer is often called without its model, so all share one total with the graphs that have no model.
    models = [] if is_layer or is_whole else _models_being_called()
    owner = models[-1] if models else Total
    total = None if is_whole else totals.get(owner)
    if total is None or now_s() - total.used_s > _NEW_TOTAL_AFTER_S:
        total = Total()
    with ExitStack() as steps:
        token = _call.set(call := _Call(total, steps, is_whole))
        try:
            yield
            if is_whole or (call.doing and not is_layer):
                _tidy_up(call)
        finally:
            _call.reset(token)
            total.used_s = now_s()
            if not is_whole:
                totals[owner] = total
                _graphs.keep(Total, totals, since)


def _models_being_called() -> list[object]:
    """Modules and compiled functions, the outermost last."""
    callers = (compat.called_model(frame) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [each for each in callers if type(each).__weakrefoffset__]  # which None lacks too


def _tidy_up(call: _Call) -> None:
    make_way(more_may_follow=not call.is_whole)
    if call.doing and not call.total.is_collected:
        # The searches' imports have made a full collection due, which would stall a later step.
        call.total.is_collected = True
        gc.collect()


def is_under_way() -> bool:
    return _call.get() is not None


def current_total() -> Total:
    return call.total if (call := _call.get()) else Total()


def forget_total() -> None:
    _graphs.clear()


def show_wait(doing: str) -> None:
    """From now until it ends, the first call in progress is a wait. A warm start never comes here."""
    if (call := _call.get()) and call.doing != doing:
        from tuner.tuning import progress

        call.doing = doing
        call.steps.enter_context(progress.step(settings.current(), doing, last=call.is_whole))
