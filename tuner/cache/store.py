"""The cache folder. There is no index, and reading takes no lock: a key gives a path."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TypeVar

from tuner import memo
from tuner.cache import misses
from tuner.cache.entry import Entry, Key, Summary, outdated
from tuner.cache.files import names_in, publish, warn, warn_if_closed_to_group
from tuner.cache.format import (
    DamagedEntryError,
    NewerEntryError,
    check_version,
    encode,
    read_entry,
    read_summary,
)
from tuner.cache.locks import is_marked_shared, locked, open_marker
from tuner.graphs.problem import AnyProblem, Problem
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.settings import Settings

SUFFIX = ".entry"
ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.entry")
COMPARISONS = "torch"  # the folder in which tuner.torch keeps its times

_FAMILY = re.compile(r"(conv_(fprop|dgrad|wgrad)|matmul|norm_[fb]prop)-[a-z0-9_]+(-[0-9x]+)?")
_PROBLEM = re.compile(r"[0-9x-]+-[0-9a-f]{16}")
_Read = TypeVar("_Read", Entry, Summary)


def open_cache(settings: Settings) -> "Cache":
    return Cache(settings.cache, settings.read_only_caches, settings.shared_cache)


class Cache:
    """Entries under `folder/FAMILY/PROBLEM/DIGEST.entry`. Trouble with a file is only a CacheWarning.

    A problem's other keys are its file's siblings, and similar problems are its folder's siblings, with
    their sizes in their names: both can be found without opening a file. What `folder` lacks is looked
    for in the `read_only` folders, in order, and those are never written to.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        read_only: Iterable[str | os.PathLike[str]] = (),
        shared: bool = False,
    ) -> None:
        self.folder = Path(folder)
        self.layers = tuple(dict.fromkeys((self.folder, *map(Path, read_only))))
        self._shared = shared

    def __str__(self) -> str:
        below = ", ".join(map(str, self.layers[1:]))
        return f"{self.folder} (over read-only {below})" if below else str(self.folder)

    @property
    def shared(self) -> bool:
        return self._shared or is_marked_shared(self.folder)

    def path(self, key: Key) -> Path:
        """Where `put` writes."""
        return self.folder / _relative_path(key)

    def get(self, key: Key) -> Entry | None:
        relative = _relative_path(key)
        found = (_read(layer / relative, read_entry) for layer in self.layers)
        return next((entry for entry in found if entry and not outdated(entry.winner)), None)

    def put(self, entry: Entry) -> bool:
        """Store `entry` in place of any other with its key, and say whether that worked."""
        try:
            self.write(entry)
        except NewerEntryError as error:
            path = self.path(entry.key)
            warn(f"the winner was not stored, and cache entry {path} is left untouched: {error}")
        except OSError as error:
            warn(
                f"the winner was not stored in {self.folder}: {error.strerror or error}; "
                "choose a cache folder that is writable and has room"
            )
        else:
            return True
        return False

    def write(self, entry: Entry, *, for_here: bool = True) -> None:
        """`put`, but raising OSError or NewerEntryError. An entry for elsewhere leaves the notes alone."""
        if not entry.tuned:
            raise ValueError(f"{entry.name} is untuned, so it cannot be stored as a winner")
        path = self.path(entry.key)
        with contextlib.suppress(OSError, DamagedEntryError), path.open("rb") as file:
            check_version(file)
        if self._shared:
            os.close(open_marker(self.folder, shared=True))
            warn_if_closed_to_group(self.folder)
        publish(path, encode(entry), self.shared)
        if for_here:
            misses.clear(self.folder, entry.key)
            memo.forget(entry.key.problem)

    def discard(self, key: Key) -> None:
        with contextlib.suppress(OSError):
            self.path(key).unlink()

    def lock(self, key: Key) -> contextlib.AbstractContextManager[None]:
        """Hold off whoever else would tune `key` for this folder. Look in the cache again once inside.

        A thread may nest it. Take it before a runner, never while holding one.
        """
        return locked(self.folder, key.digest, self.shared)

    def note_missed(self, item: Item, limits: Limits) -> None:
        """Remember, until it is stored, a problem that ran untuned."""
        misses.write(misses.problem_path(self.folder, item.problem, limits), item, limits, self.shared)

    def note_unbuildable(self, entry: Entry) -> None:
        """Have the next `tune` replace an entry that does not build, whichever layer holds it."""
        item = Item(entry.name, entry.key.problem, entry.count)
        misses.write(misses.key_path(self.folder, entry.key), item, entry.key.limits, self.shared)

    def is_unbuildable(self, key: Key) -> bool:
        return os.path.exists(misses.key_path(self.folder, key))

    def missed(self) -> list[tuple[Item, Limits]]:
        return list(filter(None, map(misses.read, misses.note_paths(self.folder))))

    def entries(self) -> Iterator[Entry]:
        """Every readable entry."""
        return (entry for _, entry in self._visible(read_entry))

    def summaries(self, problem: AnyProblem | None = None) -> Iterator[Summary]:
        """What every entry says of itself, or only the entries of `problem` under any key."""
        return (summary for _, summary in self._visible(read_summary, problem))

    def same_shapes(self, problem: AnyProblem) -> Iterator[Summary]:
        """The entries whose problems differ from this one at most in strides, geometry and epilogue."""
        family, name = _folder_names(problem)
        sizes = name.rpartition("-")[0] + "-"
        for layer in self.layers:
            for other in names_in(layer / family):
                if other.startswith(sizes):
                    paths = _entries_in(os.path.join(layer, family, other))
                    yield from filter(None, (_read(path, read_summary) for path in paths))

    def listing(self, prefix: str = "") -> Iterator[tuple[str, Summary]]:
        """Each summary, after the path of its file."""
        return self._visible(read_summary, prefix=prefix)

    def _visible(
        self, reader: Callable[[BinaryIO], _Read], problem: AnyProblem | None = None, prefix: str = ""
    ) -> Iterator[tuple[str, _Read]]:
        seen: set[str] = set()
        for layer in self.layers:
            folders = [os.path.join(layer, *_folder_names(problem))] if problem else problem_folders(layer)
            for path in (path for folder in folders for path in _entries_in(folder)):
                name = os.path.basename(path)
                if name.startswith(prefix) and name not in seen and (value := _read(path, reader)):
                    seen.add(name)
                    yield path, value


def problem_folders(layer: Path) -> Iterator[str]:
    """Paths are text here, as making Path objects would be most of the cost of a long listing."""
    for folder in _family_folders(layer):
        yield from (f"{folder}/{name}" for name in names_in(folder) if _PROBLEM.fullmatch(name))


def closed_folder(layer: Path) -> str | None:
    """The first of the layer's folders that this user cannot look into, and whose entries no walk finds."""
    folders = chain([str(layer)], _family_folders(layer), problem_folders(layer))
    closed = (each for each in folders if os.path.isdir(each) and not os.access(each, os.R_OK | os.X_OK))
    return next(closed, None)


def _family_folders(layer: Path) -> list[str]:
    return [os.path.join(layer, name) for name in names_in(layer) if _FAMILY.fullmatch(name)]


def entry_paths(layer: Path) -> Iterator[str]:
    """The files that are named and placed as entries are, readable or not."""
    return (path for folder in problem_folders(layer) for path in _entries_in(folder))


def _entries_in(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in names_in(folder) if ENTRY_NAME.fullmatch(name)]


def read_file(path: str | Path, reader: Callable[[BinaryIO], _Read]) -> _Read:
    """Raises OSError, DamagedEntryError or NewerEntryError."""
    with open(path, "rb") as file:
        value = reader(file)
    if value.key.digest + SUFFIX != os.path.basename(path):
        raise DamagedEntryError("it holds another key")
    return value


def _relative_path(key: Key) -> str:
    return "/".join((*_folder_names(key.problem), key.digest + SUFFIX))


def _folder_names(problem: AnyProblem) -> tuple[str, str]:
    family = [problem.op, problem.dtype]
    shapes = tuple(tensor.shape for tensor in problem.inputs[:2])
    if isinstance(problem, Problem) and problem.conv:
        family.append("x".join(map(str, problem.w.shape[2:])))
        shapes = (problem.x.shape, problem.w.shape)
    sizes = "-".join("x".join(map(str, shape)) for shape in shapes)
    return "-".join(family), f"{sizes[:200]}-{problem.key[:16]}"  # a name holds 255 bytes at most


def _read(path: str | Path, reader: Callable[[BinaryIO], _Read]) -> _Read | None:
    try:
        return read_file(path, reader)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        warn(f"cache entry {path} cannot be read: {error.strerror or error}")
    except DamagedEntryError as error:
        warn(f"cache entry {path} is damaged ({error}); tuning its problem again replaces it")
    except NewerEntryError as error:
        warn(f"cache entry {path} is not used: {error}")
    return None
