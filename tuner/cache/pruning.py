"""Removing entries. A file counts as ours only by its name, its place and its first bytes together."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from tuner.cache import misses
from tuner.cache.entry import Summary, outdated
from tuner.cache.files import names_in
from tuner.cache.format import DamagedEntryError, NewerEntryError, begins_as_an_entry, read_entry
from tuner.cache.store import COMPARISONS, ENTRY_NAME, problem_folders, read_file
from tuner.knob_spaces.platform import Libraries

_COMPARISON = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.json")
_KERNEL_STEM = r"convert-sm\w+-[0-9a-f]{16}"
_KERNEL = re.compile(rf"{_KERNEL_STEM}\.cubin")
_TEMPORARY = re.compile(rf"\.([0-9a-f]{{32}}(-[0-9a-f]{{16}})?|{_KERNEL_STEM})\.[0-9a-f]{{16}}\.tmp")
_COMPARISON_START = b'{"plan":'
_DIGEST_DIGITS = 32
_ABANDONED_S = 3600.0  # a younger temporary file may still be being written


class Removal(Struct, frozen=True):
    path: str
    name: str
    size_bytes: int
    reason: str  # "age", "size", "stale", "damaged" or "abandoned"


class _File(NamedTuple):
    created_s: float
    path: str
    name: str
    size_bytes: int

    def removal(self, reason: str) -> Removal:
        return Removal(self.path, self.name, self.size_bytes, reason)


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
    parents = [each for each in problem_folders(folder) if not os.path.islink(os.path.dirname(each))]
    others = [str(folder / name) for name in (misses.FOLDER, COMPARISONS)]
    found = [
        file.removal("abandoned")
        for file in _files([*parents, *others], _TEMPORARY)
        if file.created_s < now_s - _ABANDONED_S
    ]
    comparisons = _comparisons(folder)
    groups: list[list[_File]] = []  # each stays or goes whole, by the age of its first file
    for file in _files(parents, ENTRY_NAME):
        own = comparisons.pop(_digest(file), [])
        try:
            summary = _summary(file.path)
        except (OSError, NewerEntryError):
            continue
        except DamagedEntryError:
            found += [each.removal("damaged") for each in (file, *own)]
            continue
        if summary is None:
            continue
        group = [file._replace(created_s=summary.created_s, name=summary.name), *own]
        if libraries and (summary.key.platform.libraries != libraries or outdated(summary.winner)):
            found += [each.removal("stale") for each in group]
        else:
            groups.append(group)
    # The entries of the comparisons that are left are in read-only caches, or were deleted.
    groups += [[file] for files in comparisons.values() for file in files]
    groups += [[file] for file in _files([str(folder / COMPARISONS)], _KERNEL)]
    size_bytes = sum(file.size_bytes for group in groups for file in group)
    for group in sorted(groups):
        too_old = group[0].created_s < earliest_s
        if not too_old and (most_bytes is None or size_bytes <= most_bytes):
            break
        found += [file.removal("age" if too_old else "size") for file in group]
        size_bytes -= sum(file.size_bytes for file in group)
    return found + list(_old_notes(folder, earliest_s))


def remove(removal: Removal, folder: Path) -> None:
    """Remove the file, and the folders below `folder` that this leaves empty. Raises OSError."""
    path = Path(removal.path)
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for parent in path.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()


def _files(parents: Iterable[str], names: re.Pattern[str]) -> Iterator[_File]:
    for parent in filterfalse(os.path.islink, parents):
        for name in filter(names.fullmatch, names_in(parent)):
            if status := _regular(path := f"{parent}/{name}"):
                yield _File(status.st_mtime, path, "", status.st_size)


def _comparisons(folder: Path) -> dict[str, list[_File]]:
    """By the digest of the entry whose plan they compare with PyTorch."""
    found: dict[str, list[_File]] = {}
    for file in _files([str(folder / COMPARISONS)], _COMPARISON):
        with contextlib.suppress(OSError), open(file.path, "rb") as opened:
            if _COMPARISON_START.startswith(opened.read(len(_COMPARISON_START))):
                found.setdefault(_digest(file), []).append(file)
    return found


def _digest(file: _File) -> str:
    return os.path.basename(file.path)[:_DIGEST_DIGITS]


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
