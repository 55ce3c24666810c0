"""Bundles: entries in one ZIP file. Nothing is ever extracted: an entry's place comes from its key."""

import io
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from tuner.cache.changes import platform_changes
from tuner.cache.entry import Entry, outdated
from tuner.cache.files import replacing
from tuner.cache.format import DamagedEntryError, NewerEntryError, encode, read_entry
from tuner.cache.store import Cache
from tuner.cache.vetting import UNKNOWN_STAGES, flaws, inaccuracy, is_partial, objection, without_code
from tuner.errors import InputError, TunerError
from tuner.graphs.workload import Item
from tuner.knob_spaces.platform import Device, Libraries, absent_libraries

FORMAT = "cudnn-tuner bundle"
VERSION = 1
MOST_UNPACKED_BYTES = 2**30

_MANIFEST = "manifest.json"
_MOST_MANIFEST_BYTES = 2**16
_MEMBER = re.compile(r"entries/([0-9a-f]{32})\.entry")
# What zipfile raises for bytes that are not what was written. RuntimeError is its word for a password.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError)

Status = Literal["added", "kept", "unusable", "refused"]
STATUSES: tuple[Status, ...] = ("added", "kept", "unusable", "refused")


class _Header(Struct, frozen=True):
    format: str
    version: int


class Manifest(_Header, frozen=True):
    entries: int
    unpacked_bytes: int  # of the entries


class Imported(Struct, frozen=True):
    """Of an unusable entry, at least the problem is kept, to be tuned again. Of a refused one, nothing."""

    id: str
    name: str
    status: Status
    reason: str = ""


def write_bundle(path: Path, entries: Iterable[Entry]) -> Manifest:
    """Equal entries give equal bytes, so a bundle in an image's layer does not change by itself."""
    count = unpacked_bytes = 0
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for entry in entries:
                data = encode(entry)
                archive.writestr(_member(f"entries/{entry.key.digest}.entry"), data)
                count, unpacked_bytes = count + 1, unpacked_bytes + len(data)
            manifest = Manifest(FORMAT, VERSION, count, unpacked_bytes)
            archive.writestr(_member(_MANIFEST), msgspec.json.encode(manifest))
    except OSError as error:
        raise InputError(
            f"the bundle {path} cannot be written: {error.strerror or error}; "
            "name a file in a folder that is writable and has room"
        ) from None
    return manifest


def import_bundle(
    path: Path,
    cache: Cache,
    *,
    trust: bool = False,
    replace: bool = False,
    device: Device | None = None,
    libraries: Libraries | None = None,
    most_bytes: int = MOST_UNPACKED_BYTES,
) -> Iterator[Imported]:
    """Merge a bundle. `device` and `libraries` are those in use here, where they are known."""
    with _open(path, most_bytes) as archive:
        for member in archive.infolist():
            if member.filename == _MANIFEST:
                continue
            try:
                entry = _entry(archive, member)
            except (DamagedEntryError, NewerEntryError) as error:
                yield Imported("", member.filename[:100], "refused", str(error))
                continue
            changes = [text for _, text in platform_changes(entry.key.platform, device, libraries)]
            changes += outdated(entry.winner)
            status, reason = _merge(entry, cache, trust, replace, for_here=not changes)
            if changes and status in ("added", "kept"):
                status = "unusable"
                reason = f"tuned for {'; '.join(changes)}; stored for `cudnn-tuner tune --stale`"
            yield Imported(entry.key.digest, entry.name, status, reason)


def is_bundle(path: Path) -> bool:
    try:
        _open(path, sys.maxsize).close()
    except InputError:
        return False
    return True


def _merge(entry: Entry, cache: Cache, trust: bool, replace: bool, for_here: bool) -> tuple[Status, str]:
    reason = objection(entry, trust)
    if reason == UNKNOWN_STAGES:  # as another release's may be
        if cache.get(entry.key):
            return "kept", "the cache has this key already"
        cache.note_missed(Item(entry.name, entry.key.problem, entry.count), entry.key.limits)
        return "unusable", f"{reason}; import with --trust, or run `cudnn-tuner tune --missed`"
    if reason:
        return "refused", reason
    if not trust:
        entry = without_code(entry)
    ours = None if replace else cache.get(entry.key)
    if ours and _flaws(entry) >= _flaws(ours):
        return "kept", "the cache has this key already"
    try:
        cache.write(entry, for_here=for_here)
    except NewerEntryError as error:
        return "kept", f"the cache's own entry is left untouched: {error}"
    except OSError as error:
        raise TunerError(
            f"{cache.folder} cannot be written: {error.strerror or error}; choose a cache folder that is "
            "writable and has room, and import again"
        ) from None
    if for_here and (fault := inaccuracy(entry)):
        cache.note_unbuildable(entry)
        return "added", f"its winner is not run, as {fault}; `cudnn-tuner tune --missed` replaces it"
    if for_here and entry.needs_rebuild and (absent := absent_libraries(entry.program.formulation.stages)):
        cache.note_unbuildable(entry)
        return "added", (
            f"its code cannot be made again without {' and '.join(absent)}; install that, "
            "import with --trust, or run `cudnn-tuner tune --missed`"
        )
    if for_here and is_partial(entry.winner):
        cache.note_unbuildable(entry)
        return "added", "its search was partial; `cudnn-tuner tune --missed` searches again"
    return "added", ""


def _flaws(entry: Entry) -> tuple[bool, ...]:
    """The worst comes first. Missing code takes only a compile to mend."""
    return bool(outdated(entry.winner)), *flaws(entry), not entry.winner.hard_checked, entry.needs_rebuild


def _open(path: Path, most_bytes: int) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(f"the bundle {path} cannot be read: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise _not_a_bundle(path, error) from None
    try:
        _check_manifest(archive, path, most_bytes)
    except BaseException:
        archive.close()
        raise
    return archive


def _check_manifest(archive: zipfile.ZipFile, path: Path, most_bytes: int) -> None:
    try:
        text = _unpacked(archive, archive.getinfo(_MANIFEST), _MOST_MANIFEST_BYTES)
        header = msgspec.json.decode(text, type=_Header)
        manifest = msgspec.json.decode(text, type=Manifest) if header == _Header(FORMAT, VERSION) else None
    except KeyError:
        raise _not_a_bundle(path, f"it has no {_MANIFEST}") from None
    except (*_DAMAGE, msgspec.DecodeError) as error:
        raise _not_a_bundle(path, error) from None
    if header.format == FORMAT and header.version > VERSION:
        raise InputError(
            f"{path} is a {FORMAT} of version {header.version}, and this release reads version {VERSION}; "
            "upgrade cudnn-tuner"
        )
    if manifest is None:
        raise _not_a_bundle(path, f"it says it is {header.format[:50]!r}, version {header.version}")
    sizes = [member.file_size for member in archive.infolist() if member.filename != _MANIFEST]
    if (len(sizes), sum(sizes)) != (manifest.entries, manifest.unpacked_bytes):
        raise _not_a_bundle(
            path,
            f"it holds {len(sizes)} files of {sum(sizes)} bytes, where its manifest states "
            f"{manifest.entries} of {manifest.unpacked_bytes}",
        )
    if manifest.unpacked_bytes > most_bytes:
        raise InputError(
            f"{path} unpacks to {manifest.unpacked_bytes} bytes, over the limit of {most_bytes}; "
            "raise --max-size if that is expected"
        )


def _entry(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry:
    if not (named := _MEMBER.fullmatch(member.filename)):
        raise DamagedEntryError("it is not named as an entry is")
    try:
        data = _unpacked(archive, member, member.file_size)
    except _DAMAGE as error:
        raise DamagedEntryError(f"it cannot be unpacked: {error}") from None
    entry = read_entry(io.BytesIO(data))
    if entry.key.digest != named[1]:
        raise DamagedEntryError("it holds another key")
    return entry


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo, most_bytes: int) -> bytes:
    # zipfile bounds what one read inflates for these methods only.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"compression method {member.compress_type} is not deflate")
    with archive.open(member) as file:
        return file.read(most_bytes)


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.compress_type = zipfile.ZIP_DEFLATED
    return member


def _not_a_bundle(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is not a whole bundle ({cause}); make one with `cudnn-tuner cache export`")
