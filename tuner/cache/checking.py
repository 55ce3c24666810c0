"""Checking a cache: every file's checksums and, on a GPU, each stored program's result and time."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tuner.cache.entry import Entry
from tuner.cache.format import DamagedEntryError, NewerEntryError, read_entry
from tuner.cache.store import Cache, entry_paths, read_file
from tuner.cache.vetting import objection

Status = Literal["verified", "intact", "newer", "slow", "failed", "damaged"]
STATUSES: tuple[Status, ...] = ("verified", "intact", "newer", "slow", "failed", "damaged")
BAD: tuple[Status, ...] = ("slow", "failed", "damaged")


class Check(Struct, frozen=True):
    """An intact entry has the right checksums. A verified one has also run, rightly and in its time."""

    path: str
    status: Status
    reason: str = ""
    name: str = ""
    tuned_us: float | None = None
    time_us: float | None = None


def check_files(cache: Cache) -> Iterator[tuple[Check, Entry | None]]:
    """Every entry of every layer, with its contents if it is intact."""
    for path in (path for layer in cache.layers for path in entry_paths(layer)):
        try:
            entry = read_file(path, read_entry)
            len(entry.trials)  # unpacks them
        except FileNotFoundError:
            continue
        except OSError as error:
            yield Check(path, "damaged", error.strerror or str(error)), None
        except DamagedEntryError as error:
            yield Check(path, "damaged", str(error)), None
        except NewerEntryError as error:
            yield Check(path, "newer", str(error)), None
        else:
            check = Check(path, "intact", name=entry.name, tuned_us=entry.winner.time_us)
            if reason := objection(entry, trusted=True):
                yield replace(check, status="failed", reason=reason), None
            else:
                yield check, entry
