"""Making the cache's folders and files: private unless shared, and whole or not at all."""

import contextlib
import os
import shlex
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tuner.errors import CacheWarning


def make_folder(folder: Path, shared: bool) -> None:
    """Entries hold native code. `mkdir(parents=True)` would leave the parents open to others."""
    if folder.is_dir():
        return
    if folder.parent != folder:
        make_folder(folder.parent, shared)
    try:
        folder.mkdir(mode=0o770 if shared else 0o700)
    except FileExistsError:
        if not folder.is_dir():
            raise
    else:
        if shared:
            folder.chmod(0o2770)  # whatever the umask; what is made inside takes the folder's group


def share(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # it is another member's, who has shared it
        os.fchmod(descriptor, 0o660)


def warn_if_closed_to_group(folder: Path) -> None:
    """A folder that exists keeps its mode, as it may be closed for a reason."""
    if folder.stat().st_mode & stat.S_IRWXG != stat.S_IRWXG:
        warn(
            f"{folder} was not made as a shared cache, and its group still cannot use it; "
            f"run `chmod -R g+rwX {shlex.quote(str(folder))}`"
        )


@contextlib.contextmanager
def replacing(path: Path, shared: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    # No fsync: after a power cut the checksums turn a torn file into a miss.
    temporary = path.with_name(f".{path.stem[:64]}.{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if shared:
                share(file.fileno())
            yield file
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def publish(path: Path, data: bytes, shared: bool) -> None:
    for last in (False, False, True):
        try:
            make_folder(path.parent, shared)
            with replacing(path, shared) as file:
                file.write(data)
        except FileNotFoundError:  # a prune took the folder away while it was empty
            if last:
                raise
        else:
            return


def names_in(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        warn(f"cache folder {folder} cannot be listed: {error.strerror or error}")
        return []


def warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=3)
