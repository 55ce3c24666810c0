"""The calls that `on_miss="adaptive"` left to PyTorch, which are no error for a later process.

Most are never looked up, so they are known by a digest of their shapes and not by their problems.
"""

import hashlib
import os
import re
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.util import Finalize

from msgspec import Struct, json

from tuner import memo, settings
from tuner.cache import Cache, open_cache
from tuner.cache.files import publish
from tuner.cache.locks import locked
from tuner.providers.platform import live_platform
from tuner.torch.comparisons import file_of, read_comparison

MOST = 1 << 14  # the latest are kept
_DIGEST = hashlib.sha256(b"deferred").hexdigest()
_FILE = file_of(_DIGEST)
_DIGITS = 16
_WRITE_AFTER_S = 5.0


class _Deferred(Struct):
    plan: None  # `cache prune` knows our files by it
    calls: list[str]


_unwritten: deque[tuple[settings.Settings, object]] = deque(maxlen=MOST)
_writing = threading.Lock()
_timer: threading.Timer | None = None
_at_exit: object = None
_read = memo.Memo(1)


def note(call: object) -> None:
    """`call` must read the same in every process. It costs next to nothing now."""
    global _timer, _at_exit
    _unwritten.append((settings.current(), scoped(call)))
    if _timer is None:
        # Unlike `atexit`, this also runs in a child that `multiprocessing` forked.
        _at_exit = _at_exit or Finalize(None, write, exitpriority=0)
        _timer = timer = threading.Timer(_WRITE_AFTER_S, write)
        timer.daemon = True
        with suppress(RuntimeError):  # no thread starts while the interpreter exits
            timer.start()


def holds(call: object) -> bool:
    if (digests := _read.get(_FILE)) is None:
        since = memo.now()
        write()
        layers = open_cache(settings.current()).layers
        _read.keep(_FILE, digests := {each for layer in layers for each in _stored(Cache(layer))}, since)
    return digest(scoped(call))[:_DIGITS] in digests


def write() -> None:
    global _timer
    with _writing:
        _timer, groups = None, dict[settings.Settings, list[str]]()
        while _unwritten:
            in_force, call = _unwritten.popleft()
            groups.setdefault(in_force, []).append(digest(call)[:_DIGITS])
        for in_force, digests in groups.items():
            cache = open_cache(in_force)
            # A folder that cannot be written is reported when a plan is to be stored.
            with suppress(OSError), locked(cache.folder, _DIGEST, cache.shared):
                stored, latest = _stored(Cache(cache.folder)), dict.fromkeys(digests)
                calls = [*(each for each in stored if each not in latest), *latest][-MOST:]
                if calls != stored:
                    publish(cache.folder / _FILE, json.encode(_Deferred(None, calls)), cache.shared)


def _stored(cache: Cache) -> list[str]:
    found = read_comparison(cache, _FILE, _Deferred)
    return found.calls if found else []


def scoped(call: object) -> object:
    """With another card, library or limit, a miss is an error again."""
    return call, live_platform(0), settings.current().limits


def digest(call: object) -> str:
    """The same for every GPU's ordinal."""
    return hashlib.sha256(re.sub(r", index=\d+", "", repr(call)).encode()).hexdigest()


def _disown() -> None:
    global _timer, _at_exit, _writing
    _timer, _at_exit, _writing = None, None, threading.Lock()
    _unwritten.clear()


os.register_at_fork(after_in_child=_disown)
