"""A lock for each key, held by the kernel on one byte of the cache's empty marker file.

No file stands for a lock, so a killed process leaves nothing to clean up. The locks belong to an open
file and not to a process, so they hold between threads too, and NFS carries them between machines.
"""

import fcntl
import os
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tuner.cache.files import make_folder, share

MARKER = ".cudnn-tuner"

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_held: dict[tuple[int, Path, str], int] = {}  # descriptors, by thread, folder and digest


def open_marker(folder: Path, shared: bool) -> int:
    make_folder(folder, shared)
    descriptor = os.open(folder / MARKER, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if shared:
        share(descriptor)
    return descriptor


def is_marked_shared(folder: Path) -> bool:
    """Once shared, a cache stays so: one member's private subfolder would shut the others out."""
    try:
        return bool(os.lstat(folder / MARKER).st_mode & stat.S_IWGRP)
    except OSError:
        return False


@contextmanager
def locked(folder: Path, digest: str, shared: bool) -> Iterator[None]:
    """Where no lock can be had, the body runs without one: tuning twice is better than not at all."""
    claim = (threading.get_ident(), folder, digest)
    if claim in _held:
        yield
        return
    try:
        with suppress(OSError):
            _held[claim] = open_marker(folder, shared)
            byte = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, int(digest[:15], 16), 1, 0)
            fcntl.fcntl(_held[claim], fcntl.F_OFD_SETLKW, byte)
        yield
    finally:
        if claim in _held:
            os.close(_held.pop(claim))


def _disown() -> None:
    """A forked child, such as a data loader, must not keep its parent's locks alive."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_disown)
