"""An entry as bytes: a preamble with the version, then three sections, each with its length and checksum."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import asdict, replace

from tuner.cache.entry import Entry, Summary
from tuner.errors import TunerError
from tuner.graphs.decoding import problem_hook
from tuner.graphs.problem import AnyProblem, is_first_release
from tuner.graphs.stages import CudnnStage, Depthwise, Gather
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Trial
from tuner.program import CompiledKernel, Program, SerializedPlan

VERSION = 2

# An entry with only these is written in version 1, which every release reads.
_FIRST_KINDS = {CudnnStage, Gather, Depthwise, SerializedPlan, CompiledKernel, type(None)}

_MAGIC = b"cudnn-tuner plan"
_PREAMBLE = struct.Struct("<16sII")  # the same in every version: magic, version, CRC-32 of those two
_SECTION = struct.Struct("<II")  # length, CRC-32
_MOST_SECTION_BYTES = 2**28

_summaries = msgspec.json.Decoder(Summary, dec_hook=problem_hook)
_programs = msgspec.msgpack.Decoder(Program)
_histories = msgspec.msgpack.Decoder(tuple[Trial, ...])


class DamagedEntryError(TunerError):
    """The bytes are not what was written."""


class NewerEntryError(TunerError):
    """A later release wrote the entry."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"it has format version {version} and this release reads version {VERSION}; "
            "upgrade cudnn-tuner or use another cache folder"
        )


class _History(Sequence[Trial]):
    """Trials that stay packed until they are looked at, which running a plan never does."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed

    @cached_property
    def _trials(self) -> tuple[Trial, ...]:
        try:
            return _histories.decode(zlib.decompressobj().decompress(self.packed, _MOST_SECTION_BYTES))
        except (zlib.error, msgspec.DecodeError) as error:
            raise DamagedEntryError(f"the trials of a cache entry cannot be read: {error}") from error

    def __len__(self) -> int:
        return len(self._trials)

    def __getitem__(self, index: Any) -> Any:
        return self._trials[index]

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._trials)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._trials == tuple(other)

    def __repr__(self) -> str:
        return f"<trials in {len(self.packed)} bytes>"


def preamble(version: int = VERSION) -> bytes:
    """The version has a checksum of its own, or a flipped bit would pass for a release yet to come."""
    return _PREAMBLE.pack(_MAGIC, version, zlib.crc32(_MAGIC + version.to_bytes(4, "little")))


def has_first_key(problem: AnyProblem, limits: Limits) -> bool:
    """Whether a reader of version 1 knows all of the key, and so would not take it for damage."""
    return is_first_release(problem) and not limits.fast_accumulation


def encode(entry: Entry) -> bytes:
    trials = entry.trials
    # A name that came from a file's name may hold surrogates, which JSON cannot.
    summary = replace(entry.summary, name=entry.name.encode(errors="replace").decode())
    sections = (
        msgspec.json.encode(summary),
        msgspec.msgpack.encode(entry.program),
        trials.packed if isinstance(trials, _History) else zlib.compress(msgspec.msgpack.encode(trials)),
    )
    kinds = set(map(type, (*entry.program.formulation.stages, *entry.program.binaries)))
    is_first = kinds <= _FIRST_KINDS and has_first_key(entry.key.problem, entry.key.limits)
    start = preamble(1 if is_first else VERSION)
    return start + b"".join(_SECTION.pack(len(data), zlib.crc32(data)) + data for data in sections)


def begins_as_an_entry(file: BinaryIO) -> bool:
    """True of one that is cut short too, however early, and of one with damage to its magic alone."""
    start, checked = file.read(_PREAMBLE.size), len(_MAGIC)
    return _MAGIC.startswith(start[:checked]) or any(
        start[checked:] == preamble(n)[checked:] for n in range(1, VERSION + 1)
    )


def check_version(file: BinaryIO) -> None:
    data = _exactly(file, _PREAMBLE.size)
    _, version, _ = _PREAMBLE.unpack(data)
    if data != preamble(version) or version < 1:
        raise DamagedEntryError("it does not begin as an entry does")
    if version > VERSION:
        raise NewerEntryError(version)


def read_summary(file: BinaryIO) -> Summary:
    check_version(file)
    summary: Summary = _decoded(_summaries, _section(file))
    return summary


def read_entry(file: BinaryIO) -> Entry:
    summary = read_summary(file)
    program = _decoded(_programs, _section(file))
    trials = _History(_section(file))
    if file.read(1):
        raise DamagedEntryError("it goes on past its end")
    return Entry(**asdict(summary), program=program, trials=trials)


def _section(file: BinaryIO) -> bytes:
    length, checksum = _SECTION.unpack(_exactly(file, _SECTION.size))
    if length > _MOST_SECTION_BYTES:
        raise DamagedEntryError(f"a section claims {length} bytes")
    data = _exactly(file, length)
    if zlib.crc32(data) != checksum:
        raise DamagedEntryError("its checksum does not match")
    return data


def _exactly(file: BinaryIO, length: int) -> bytes:
    data = file.read(length)
    if len(data) < length:
        raise DamagedEntryError("it is cut short")
    return data


def _decoded(decoder: Any, data: bytes) -> Any:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedEntryError(str(error)) from error
