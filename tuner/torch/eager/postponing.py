"""In a model's first call, layers that need a search run in PyTorch. They are tuned together at its end."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tuner.torch.budgets import flags_of, tune_together
from tuner.torch.eager.tables import Memo
from tuner.torch.first_calls import first_call


def run_as_first_call(run: Callable[[], object], tables: Sequence[Memo]) -> bool:
    """Says whether it counts as one, which it does not if no layer ran on a GPU."""
    with first_call(is_whole=True):
        _begin(tables)
        try:
            run()
        except BaseException:
            _give_up(tables)
            raise
        return _end(tables)


class _Hooks:
    """They go after the first call, and no copy or saved model has them: its layers tune one by one."""

    def __init__(self, model: nn.Module, tables: Sequence[Memo]) -> None:
        self.model_id, self._tables = id(model), tables
        self._handles = [
            model.register_forward_pre_hook(self._before),
            model.register_forward_hook(self._after, always_call=True),
        ]
        for handle in self._handles:
            for hooks in _tables_of(handle):
                hooks.__reduce_ex__ = partial(_without, hooks, handle.id)

    def remove(self) -> None:
        _hooked.discard(self)
        _give_up(self._tables)
        for handle in self._handles:
            for hooks in _tables_of(handle):
                vars(hooks).pop("__reduce_ex__", None)
            handle.remove()

    def _before(self, model: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling():
            _begin(self._tables)

    def _after(self, model: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        failed = output is None and sys.exception()  # the program may go on with the model's parts alone
        # After a call on the CPU the hooks stay, since the model may yet move to a GPU.
        if failed or not any(table.has_run for table in self._tables):
            _give_up(self._tables)
            return
        with first_call(is_whole=True):
            if _end(self._tables):
                self.remove()


_hooked: WeakSet[_Hooks] = WeakSet()


def hook_first_call(model: nn.Module, tables: Sequence[Memo]) -> None:
    if tables:
        _hooked.add(_Hooks(model, tables))


def unhook(model: nn.Module) -> None:
    ids = set(map(id, model.modules()))
    for hooks in [each for each in _hooked if each.model_id in ids]:
        hooks.remove()


def _tables_of(handle: RemovableHandle) -> list[Any]:
    """The module's dictionaries that may know the hook, unless it has been freed."""
    return [each for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref) if (each := ref()) is not None]


def _without(hooks: dict[int, Any], ours: int, protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, (item for item in list(hooks.items()) if item[0] != ours)


def _begin(tables: Sequence[Memo]) -> None:
    for table in tables:
        if table.postponed is None:  # or else Ctrl-C or another thread has left problems to be tuned
            table.postponed = {}


def _give_up(tables: Sequence[Memo]) -> None:
    for table in tables:
        table.postponed = None


def _end(tables: Sequence[Memo]) -> bool:
    calls = [(table, *item) for table in tables for item in list((table.postponed or {}).items())]
    has_run = any(table.has_run for table in tables)
    for table in tables:
        table.postponed, table.has_run = None, has_run
    try:
        tune_together(search for *_, each in calls for search in each.searches * each.calls)
        for table, key, each in calls:
            # A layer that the model runs under flags of its own takes up its plans at its next call.
            if key not in table and flags_of(each.needs.ops[0]) == each.flags:
                table.made(key, each.needs)
            elif key not in table:
                table.expect(key)
    except KeyboardInterrupt:
        for table in tables:  # the next call goes on from what is finished
            table.has_run = False
        raise
    return has_run
