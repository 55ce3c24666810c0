"""Removing entries. A file counts as ours only by its name, its place and its first bytes together."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from knob_spaces.platform import Libraries
from tuner.cache import misses
from tuner.cache.entry import Summary
from tuner.cache.files import names_in
from tuner.cache.format import DamagedEntryError, NewerEntryError, begins_as_an_entry, read_entry
from tuner.cache.store import problem_folders, read_file

_OURS = re.compile(r"[0-9a-f]{32}\.entry|(?P<temporary>\.[0-9a-f]{32}\.[0-9a-f]{16}\.tmp)")
_ABANDONED_S = 3600.0  # a younger temporary file may still be being written


class Removal(Struct, frozen=True):
    path: str
    name: str
    size_bytes: int
    reason: str  # "age", "size", "stale", "damaged" or "abandoned"


class _Sound(NamedTuple):
    created_s: float
    path: str
    name: str
    size_bytes: int


def removals(
    folder: Path,
    *,
    older_than_s: float | None = None,
    most_bytes: int | None = None,
    libraries: Libraries | None = None,
) -> list[Removal]:
    """What is damaged, abandoned, too old or not for `libraries`; then the oldest, to fit `most_bytes`."""
    now_s = time.time()
    earliest_s = float("-inf") if older_than_s is None else now_s - older_than_s
    found, sound = [], []
    for path, status, temporary in _files(folder):
        if temporary:
            if status.st_mtime < now_s - _ABANDONED_S:
                found.append(Removal(path, "", status.st_size, "abandoned"))
            continue
        try:
            summary = _summary(path)
        except (OSError, NewerEntryError):
            continue
        except DamagedEntryError:
            found.append(Removal(path, "", status.st_size, "damaged"))
            continue
        if summary is None:
            continue
        if libraries and summary.key.platform.libraries != libraries:
            found.append(Removal(path, summary.name, status.st_size, "stale"))
        elif summary.created_s < earliest_s:
            found.append(Removal(path, summary.name, status.st_size, "age"))
        else:
            sound.append(_Sound(summary.created_s, path, summary.name, status.st_size))
    excess_bytes = 0 if most_bytes is None else sum(each.size_bytes for each in sound) - most_bytes
    for each in sorted(sound):
        if excess_bytes <= 0:
            break
        found.append(Removal(each.path, each.name, each.size_bytes, "size"))
        excess_bytes -= each.size_bytes
    return found + list(_old_notes(folder, earliest_s))


def remove(removal: Removal, folder: Path) -> None:
    """Remove the file, and the folders below `folder` that this leaves empty. Raises OSError."""
    path = Path(removal.path)
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for parent in path.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result, bool]]:
    for parent in problem_folders(folder):
        if os.path.islink(parent) or os.path.islink(os.path.dirname(parent)):
            continue
        for named in filter(None, map(_OURS.fullmatch, names_in(parent))):
            if status := _regular(path := f"{parent}/{named[0]}"):
                yield path, status, bool(named["temporary"])


def _summary(path: str) -> Summary | None:
    with open(path, "rb") as file:
        if not begins_as_an_entry(file):
            return None
    return read_file(path, read_entry).summary


def _old_notes(folder: Path, earliest_s: float) -> Iterator[Removal]:
    for path in () if (folder / misses.FOLDER).is_symlink() else misses.note_paths(folder):
        status = _regular(str(path))
        if status and status.st_mtime < earliest_s and (note := misses.read(path)):
            yield Removal(str(path), note[0].name, status.st_size, "age")


def _regular(path: str) -> os.stat_result | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None
