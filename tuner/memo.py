"""Bounded tables of what was worked out. A hit is a plain `get`, since changes are pushed to the tables."""

import threading
import weakref
from collections.abc import Hashable, Iterable
from itertools import count
from typing import Any, Generic, TypeVar

now = count().__next__

_SETTINGS = object()
_MOST_CHANGES = 1024
_Value = TypeVar("_Value")
_lock = threading.RLock()
_changes: dict[Hashable, tuple[int, int]] = {}  # for a problem or the settings: when, and by which thread
_watching: "weakref.WeakValueDictionary[int, Memo]" = weakref.WeakValueDictionary()


class Memo(dict[Hashable, Any]):
    """The oldest value goes when it is full. It frees nothing itself: whatever uses a plan holds it."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._sources: dict[Hashable, set[Hashable]] = {}

    def keep(self, key: Hashable, value: Any, since: int = -1, problems: Iterable[Hashable] = ()) -> None:
        """With `since`, the value lasts until the settings change or one of `problems` gets a new winner.

        It is `now()` from before either was read, so that another thread's change meanwhile is not lost.
        """
        sources = {_SETTINGS, *problems} if since >= 0 else set()
        with _lock:
            changes = filter(None, map(_changes.get, sources))
            if any(time > since and thread != threading.get_ident() for time, thread in changes):
                return
            if key not in self._sources and len(self._sources) >= self.most:
                del self._sources[oldest := next(iter(self._sources))]
                self.pop(oldest, None)
            self[key], self._sources[key], _watching[id(self)] = value, sources, self

    def expire(self, source: Hashable) -> list[Any]:
        """Take out the values that depend on `source`."""
        keys = [key for key, sources in self._sources.items() if source in sources]
        for key in keys:
            del self._sources[key]
        return [self.pop(key, None) for key in keys]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, since plans belong to a process and a device."""
        return type(self), (self.most,)


class Recent(Generic[_Value]):
    """A table that keeps what is in use, however many keys pass through it only once."""

    def __init__(self, most: int) -> None:
        self._half = most // 2
        self._young: dict[Hashable, _Value] = {}
        self._old: dict[Hashable, _Value] = {}

    def get(self, key: Hashable) -> _Value | None:
        if (value := self._young.get(key)) is None and (value := self._old.pop(key, None)) is not None:
            self.keep(key, value)
        return value

    def keep(self, key: Hashable, value: _Value) -> None:
        if len(self._young) >= self._half:
            self._young, self._old = {}, self._young
        self._young[key] = value


def forget(problem: Hashable = _SETTINGS) -> None:
    """Drop what depends on a problem's winner, or else all that depends on the settings."""
    with _lock:
        expired = [memo.expire(problem) for memo in list(_watching.values())]
        # Last, since until now another thread could copy an old value from one table to another.
        _changes.pop(problem, None)
        _changes[problem] = now(), threading.get_ident()
        if len(_changes) > _MOST_CHANGES:  # a change matters only to what is being worked out meanwhile
            del _changes[next(iter(_changes))]
    del expired  # outside the lock, as it may call a user's allocator
