"""A saved model: a preamble with the version, then one checksummed MessagePack record."""

import io
import os
import struct
import zlib
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tuner.cache import Entry
from tuner.cache.entry import UNTUNED
from tuner.cache.files import replacing
from tuner.cache.format import DamagedEntryError, NewerEntryError, read_entry
from tuner.errors import InputError
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.program import Binary

VERSION = 2

_MAGIC = b"cudnn-tuner model"
_PREAMBLE = struct.Struct("<20sII")  # the same in every version: magic, version, CRC-32 of the version
_RECORD = struct.Struct("<QI")  # length, CRC-32

FilePath = str | os.PathLike[str]


class SavedModel(Struct, frozen=True):
    graph: str  # its JSON
    buckets: tuple[int, ...]
    constants: dict[str, memoryview]  # row-major bytes, in the dtypes that the graph declares
    platform: Platform
    limits: Limits
    entries: tuple[bytes, ...]  # each as the cache writes it
    kernels: dict[str, Binary]  # the code of the work that is not tuned, by its digest
    version: int = 1  # of the file, and of the schedule that its plans are for
    unfused: dict[str, str] = {}
    notes: tuple[str, ...] = ()  # the importer's, for the summary
    folded: dict[str, memoryview] = {}  # the weights that take arithmetic, as on the device, by their digests

    def decoded_entries(self) -> list[Entry]:
        try:
            entries = [read_entry(io.BytesIO(data)) for data in self.entries]
        except (DamagedEntryError, NewerEntryError) as error:
            raise InputError(f"a plan in this saved model cannot be read: {error}") from None
        # Unlike a cache, a model may hold the heuristics' choices.
        return [replace(entry, tuned=not entry.winner.reason.startswith(UNTUNED)) for entry in entries]


def preamble(version: int = VERSION) -> bytes:
    return _PREAMBLE.pack(_MAGIC, version, zlib.crc32(version.to_bytes(4, "little")))


def is_saved_model(path: str) -> bool:
    """A pipe is not looked into, as that would take bytes from it."""
    try:
        with open(path if os.path.isfile(path) else os.devnull, "rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def write_model(path: FilePath, model: SavedModel) -> None:
    target, record = _path(path), msgspec.msgpack.encode(model)
    try:
        with replacing(target) as file:
            file.write(preamble(model.version) + _RECORD.pack(len(record), zlib.crc32(record)))
            file.write(record)
            file.flush()
            os.fsync(file.fileno())  # unlike a cache entry, it may be the only copy
    except OSError as error:
        raise InputError(f"the model cannot be saved as {target}: {error.strerror or error}") from error


def read_model(path: FilePath) -> SavedModel:
    """Its constants are views of one copy of the file, which lasts as long as any of them."""
    source = _path(path)

    def damaged(reason: object) -> InputError:
        return InputError(f"the saved model {source} is damaged ({reason}); copy or save it again")

    try:
        with source.open("rb") as file:
            head = file.read(_PREAMBLE.size + _RECORD.size)
            if not head.startswith(_MAGIC):
                raise InputError(f"{source} is not a saved model; pass a file that Model.save wrote")
            record = _rest(file)
    except OSError as error:
        raise InputError(f"the saved model {source} cannot be read: {error.strerror or error}") from error
    if len(head) < _PREAMBLE.size + _RECORD.size:
        raise damaged("it is cut short")
    _, version, _ = _PREAMBLE.unpack_from(head)
    if not head.startswith(preamble(version)):
        raise damaged("its version's checksum does not match")
    if not 1 <= version <= VERSION:
        raise InputError(
            f"{source} has model format version {version}, and this release reads up to {VERSION}; "
            "upgrade cudnn-tuner"
        )
    if _RECORD.unpack_from(head, _PREAMBLE.size) != (len(record), zlib.crc32(record)):
        raise damaged("its length or checksum does not match")
    try:
        saved = msgspec.msgpack.decode(record, type=SavedModel)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(error) from None
    return replace(saved, constants=_reshaped(saved.constants), folded=_reshaped(saved.folded))


def _reshaped(views: dict[str, memoryview]) -> dict[str, memoryview]:
    """msgspec 0.19 gives a view its own bytes, but the shape of the whole record."""
    return {name: view.cast("B") for name, view in views.items()}


def _rest(file: io.BufferedReader) -> memoryview:
    # NumPy asks for huge pages, and faults on small ones take longer than the reading.
    buffer = np.empty(os.fstat(file.fileno()).st_size, np.uint8).data
    known = buffer[: file.readinto(buffer)]
    more = file.read()  # a pipe has no size
    return memoryview(bytes(known) + more) if more else known.toreadonly()


def _path(path: FilePath) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text or not Path(text).name:
        raise InputError(f"path must be the path of a file, not {path!r}")
    return Path(text)
