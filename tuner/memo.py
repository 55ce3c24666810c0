"""Bounded tables of what was worked out. A hit is a plain `get`, since changes are pushed to the tables."""

import threading
import weakref
from collections.abc import Hashable, Iterable
from itertools import count
from typing import Any

now = count().__next__

_SETTINGS = object()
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


def forget(problem: Hashable = _SETTINGS) -> None:
    """Drop what depends on a problem's winner, or else all that depends on the settings."""
    with _lock:
        expired = [memo.expire(problem) for memo in list(_watching.values())]
        # Last, since until now another thread could copy an old value from one table to another.
        _changes[problem] = now(), threading.get_ident()
    del expired  # outside the lock, as it may call a user's allocator
