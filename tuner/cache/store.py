"""The cache folder. There is no index and no lock: a key gives a path, and a rename publishes a file."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from graphs.problem import Problem
from tuner.cache.entry import Entry, Key, Summary
from tuner.cache.format import (
    DamagedEntryError,
    NewerEntryError,
    check_version,
    encode,
    read_entry,
    read_summary,
)
from tuner.errors import CacheWarning

_SUFFIX = ".entry"
_Read = TypeVar("_Read", Entry, Summary)


class Cache:
    """Entries under `folder/FAMILY/PROBLEM/DIGEST.entry`. Trouble with a file is only a CacheWarning.

    A problem's other keys are its file's siblings, and similar problems are its folder's siblings, with
    their sizes in their names: both can be found without opening a file.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def path(self, key: Key) -> Path:
        return self.folder.joinpath(*_folder_names(key.problem), key.digest + _SUFFIX)

    def get(self, key: Key) -> Entry | None:
        return _read(self.path(key), read_entry)

    def put(self, entry: Entry) -> bool:
        """Store `entry` in place of any other with its key, and say whether that worked."""
        path = self.path(entry.key)
        try:
            with contextlib.suppress(OSError, DamagedEntryError), path.open("rb") as file:
                check_version(file)
            _make_private_folder(path.parent)
            _write_atomically(path, encode(entry))
        except NewerEntryError as error:
            _warn(f"the winner was not stored, and cache entry {path} is left untouched: {error}")
        except OSError as error:
            _warn(
                f"the winner was not stored in {self.folder}: {error.strerror or error}; "
                "choose a cache folder that is writable and has room"
            )
        else:
            return True
        return False

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """Every readable entry whose key's digest starts with `prefix`."""
        return filter(None, (_read(path, read_entry) for path in self._paths(prefix)))

    def summaries(self, problem: Problem | None = None) -> Iterator[Summary]:
        """What every entry says of itself, or only the entries of `problem` under any key."""
        paths = _files(self.folder.joinpath(*_folder_names(problem))) if problem else self._paths()
        return filter(None, (_read(path, read_summary) for path in paths))

    def _paths(self, prefix: str = "") -> Iterator[Path]:
        for family in _children(self.folder):
            if family.name.startswith(("conv_", "matmul-")):
                for problem in _children(family):
                    yield from _files(problem, prefix)


def _folder_names(problem: Problem) -> tuple[str, str]:
    family = [problem.op, problem.dtype]
    shapes = (problem.a.shape, problem.b.shape)
    if problem.conv:
        family.append("x".join(map(str, problem.w.shape[2:])))
        shapes = (problem.x.shape, problem.w.shape)
    sizes = "-".join("x".join(map(str, shape)) for shape in shapes)
    return "-".join(family), f"{sizes[:200]}-{problem.key[:16]}"  # a name holds 255 bytes at most


def _children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        _warn(f"cache folder {folder} cannot be listed: {error.strerror or error}")
        return []


def _files(folder: Path, prefix: str = "") -> Iterator[Path]:
    return (path for path in _children(folder) if path.suffix == _SUFFIX and path.name.startswith(prefix))


def _read(path: Path, reader: Callable[[BinaryIO], _Read]) -> _Read | None:
    try:
        with path.open("rb") as file:
            value = reader(file)
        if value.key.digest != path.stem:
            raise DamagedEntryError("it holds another key")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        _warn(f"cache entry {path} cannot be read: {error.strerror or error}")
    except DamagedEntryError as error:
        _warn(f"cache entry {path} is damaged ({error}); tuning its problem again replaces it")
    except NewerEntryError as error:
        _warn(f"cache entry {path} is not used: {error}")
    else:
        return value
    return None


def _make_private_folder(folder: Path) -> None:
    """Entries hold native code. `mkdir(parents=True)` would leave the parents open to others."""
    for level in reversed([folder, *folder.parents]):
        if not level.is_dir():
            level.mkdir(mode=0o700, exist_ok=True)


def _write_atomically(path: Path, data: bytes) -> None:
    # No fsync: after a power cut the checksums turn a torn file into a miss.
    temporary = path.with_name(f".{path.stem}.{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=3)
