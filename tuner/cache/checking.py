"""Checking a cache: every file's checksums and, on a GPU, each stored program's result and time."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tuner.cache.entry import Entry
from tuner.cache.format import DamagedEntryError, NewerEntryError, read_entry
from tuner.cache.store import Cache, entry_paths, read_file
from tuner.cache.vetting import inaccuracy, objection
from tuner.knob_spaces.trials import Outcome, Trial

Status = Literal["verified", "intact", "newer", "slow", "failed", "damaged"]
STATUSES: tuple[Status, ...] = ("verified", "intact", "newer", "slow", "failed", "damaged")
BAD: tuple[Status, ...] = ("slow", "failed", "damaged")

_JITTER_US = 2.0  # so that the jitter of a very short kernel is not a slowdown


class EntryCheck(Struct, frozen=True):
    """An intact entry has the right checksums. A verified one has also run, rightly and in its time."""

    path: str
    status: Status
    reason: str = ""
    name: str = ""
    tuned_us: float | None = None
    time_us: float | None = None


def check_files(cache: Cache) -> Iterator[tuple[EntryCheck, Entry | None]]:
    """Every entry of every layer, with its contents if it is intact."""
    for path in (path for layer in cache.layers for path in entry_paths(layer)):
        try:
            entry = read_file(path, read_entry)
            len(entry.trials)  # unpacks them
        except FileNotFoundError:
            continue
        except OSError as error:
            yield EntryCheck(path, "damaged", error.strerror or str(error)), None
        except DamagedEntryError as error:
            yield EntryCheck(path, "damaged", str(error)), None
        except NewerEntryError as error:
            yield EntryCheck(path, "newer", str(error)), None
        else:
            check = EntryCheck(path, "intact", name=entry.name, tuned_us=entry.winner.time_us)
            if reason := objection(entry, trusted=True) or inaccuracy(entry):
                yield replace(check, status="failed", reason=reason), None
            else:
                yield check, entry


def judged(check: EntryCheck, trial: Trial, most_slowdown: float) -> EntryCheck:
    """An intact entry's check, once its program has run again as `trial`."""
    if trial.outcome is not Outcome.TIMED or trial.time_us is None:
        return replace(check, status="failed", reason=f"{trial.outcome.replace('_', ' ')}: {trial.reason}")
    check = replace(check, status="verified", time_us=trial.time_us)
    if not check.tuned_us or trial.time_us <= most_slowdown * check.tuned_us + _JITTER_US:
        return check
    reason = f"it takes {trial.time_us / check.tuned_us:.2f}x its time when tuned"
    if trial.noisy:
        reason += ", but other work is using the GPU; verify again once it is idle"
    return replace(check, status="slow", reason=reason)
