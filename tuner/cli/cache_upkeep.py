"""`cudnn-tuner cache verify` and `cudnn-tuner cache prune`."""

import os
import re
import shlex
from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from tuner.cache import Cache, open_cache
from tuner.cache.changes import platform_changes
from tuner.cache.checking import BAD, STATUSES, EntryCheck, check_files
from tuner.cache.pruning import removals, remove
from tuner.cache.store import closed_folder
from tuner.cli import options
from tuner.cli.gpu import usable_gpu
from tuner.cli.output import Status, note, say, say_json, say_table
from tuner.errors import InputError, UnavailableError
from tuner.knob_spaces.platform import Platform
from tuner.providers.platform import current_ordinal, libraries
from tuner.settings import READ_ONLY_CACHES_VARIABLE, parse_bytes, resolve
from tuner.text import counted, format_bytes, format_time

if TYPE_CHECKING:
    from tuner.measure.rerunning import StoredRunner

_AGE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([smhdw])")
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PHRASES = {"age": "too old", "size": "over the size"}


def verify_entries(
    checksums_only: Annotated[
        bool, typer.Option("--checksums-only", help="Run nothing, even if there is a GPU.")
    ] = False,
    max_slowdown: Annotated[
        float, typer.Option(metavar="FACTOR", help="Fail a plan that takes this many times its stored time.")
    ] = 1.5,
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Check every entry's checksums and, on a GPU, its result and its time. Changes nothing."""
    if not max_slowdown >= 1:
        raise InputError(f"--max-slowdown must be a factor of at least 1, not {max_slowdown}")
    store, platform = open_cache(resolve(cache=cache)), None
    _check_readable(store)
    try:
        platform = None if checksums_only else usable_gpu()
    except UnavailableError:
        note("note: there is no usable GPU, so only the checksums are checked")
    checks = _checks(store, platform, max_slowdown)
    counts = {status: sum(check.status == status for check in checks) for status in STATUSES}
    if json:
        say_json({"platform": platform, "counts": counts, "results": checks})
    else:
        if rows := [_check_row(check) for check in checks if check.status != "intact" or check.reason]:
            say_table(("entry", "now", "when tuned", "status"), rows, range(1, 3))
            say()
        found = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
        say(f"{counted(len(checks), 'entry', 'entries')} in {store}" + (f": {found}" if found else ""))
    if bad := sum(counts[status] for status in BAD):
        note(
            f"error: {bad} of {len(checks)} entries did not pass; `cudnn-tuner tune --force` replaces an "
            "entry, and `cudnn-tuner cache prune` removes damaged ones"
        )
        raise typer.Exit(Status.FAILED)


def prune_entries(
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove what was tuned longer ago, such as 30d or 12h.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the oldest entries until the rest fit in this.")
    ] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Remove entries for other library versions than those installed.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")
    ] = False,
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Remove damaged entries, and those that the options choose, from the writable cache. Needs no GPU."""
    folder = resolve(cache=cache).cache
    chosen = removals(
        folder,
        older_than_s=None if older_than is None else _parse_age_s(older_than),
        most_bytes=None if max_size is None else parse_bytes(max_size, "--max-size"),
        libraries=libraries() if stale else None,
    )
    gone = []
    for removal in chosen:
        try:
            if not dry_run:
                remove(removal, folder)
            gone.append(removal)
        except OSError as error:
            note(f"error: {removal.path} cannot be removed: {error.strerror or error}")
    size_bytes = sum(removal.size_bytes for removal in gone)
    counts = Counter(removal.reason for removal in gone)
    if json:
        say_json({"dry_run": dry_run, "counts": dict(counts), "bytes": size_bytes, "removed": gone})
    else:
        if dry_run and gone:
            rows = [(each.name or each.path, format_bytes(each.size_bytes), each.reason) for each in gone]
            say_table(("entry", "size", "why"), rows, range(1, 2))
            say()
        reasons = "".join(f", {count:,} {_PHRASES.get(reason, reason)}" for reason, count in counts.items())
        verb = "Would remove" if dry_run else "Removed"
        say(f"{verb} {counted(len(gone), 'file')} ({format_bytes(size_bytes)}{reasons}) from {folder}")
    if len(gone) < len(chosen):
        raise typer.Exit(Status.FAILED)


def _check_readable(store: Cache) -> None:
    """Entries that cannot be found must not count as having passed."""
    if not any(map(os.path.isdir, store.layers)):
        raise InputError(
            f"{store} does not exist or cannot be read, so there is nothing to verify; "
            "name a cache with --cache"
        )
    for layer in store.layers[1:]:
        if not os.path.isdir(layer):
            raise InputError(
                f"the read-only cache {layer} does not exist or cannot be read; correct "
                f"{READ_ONLY_CACHES_VARIABLE}, or open the folder with `chmod -R a+rX`"
            )
    for layer in store.layers:
        if closed := closed_folder(layer):
            raise InputError(
                f"{closed} cannot be read, so its entries cannot be verified; run this as its owner, or "
                f"have them run `chmod -R a+rX {shlex.quote(str(layer))}`"
            )


def _checks(store: Cache, platform: Platform | None, most_slowdown: float) -> list[EntryCheck]:
    checks = []
    runner: StoredRunner | None = None
    with ExitStack() as stack:
        for check, entry in check_files(store):
            if entry and platform and entry.key.platform == platform:
                if runner is None:
                    from tuner.measure import rerunning  # it loads what only a GPU needs

                    runner = rerunning.StoredRunner(current_ordinal())
                    stack.callback(runner.stop)
                check = runner.rerun(check, entry, most_slowdown)
            elif entry and platform:
                changes = platform_changes(entry.key.platform, platform.device, platform.libraries)
                check = replace(
                    check, reason="not run, as it is for " + "; ".join(text for _, text in changes)
                )
            checks.append(check)
    return checks


def _check_row(check: EntryCheck) -> tuple[str, ...]:
    status = f"{check.status}: {check.reason}" if check.reason else check.status
    return (check.name or check.path, format_time(check.time_us), format_time(check.tuned_us), status)


def _parse_age_s(text: str) -> float:
    if not (match := _AGE.fullmatch(text.strip().lower())):
        raise InputError(
            f"--older-than must be a number and a unit (s, m, h, d, w), such as 30d, not {text!r}"
        )
    return float(match[1]) * _UNIT_S[match[2]]
