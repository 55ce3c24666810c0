"""The bytes of a file or of standard input, and their text however it was encoded."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from tuner.graphs.errors import InputError
from tuner.graphs.foreign import HEAD_BYTES, refuse_binary
from tuner.graphs.readers.reading import MAX_MODEL_BYTES, MAX_TEXT_BYTES

# A model starts with the tag of its first field, the IR version. As text, that is a backspace.
_MODEL_START = b"\x08"
_GZIP_START = b"\x1f\x8b"
# A terminal's colour codes, and Markdown's fences.
_COPIED_ALONG = re.compile(r"\x1b\[[0-9;]*m|^```\w*$", re.MULTILINE)
# Excel on Windows saves the first, and the second takes any bytes. All syntax is ASCII, so another code page
# can spoil only a name.
_LEGACY_ENCODINGS = ("cp1252", "latin_1")


def is_model(data: bytes, format: str | None) -> bool:
    return format == "onnx" if format else data.startswith(_MODEL_START)


def read_bytes(path: Path | None, format: str | None) -> bytes:
    """With no `path`, all of standard input. What is gzipped is unpacked, within the same limit."""
    try:
        if path is not None:
            with path.open("rb") as file:
                data = _within_limit(file, os.fstat(file.fileno()).st_size, format)
        elif sys.stdin is None:
            raise InputError("it is closed; pipe a workload into the command")
        else:
            data = _within_limit(sys.stdin.buffer, 0, format)
        if data.startswith(_GZIP_START):
            return _within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), 0, format)
        return data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"it is gzipped, but cut short or damaged ({error}); copy it again") from None
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None


def _within_limit(file: IO[bytes] | gzip.GzipFile, size_bytes: int, format: str | None) -> bytes:
    parts = [file.read(HEAD_BYTES)]
    refuse_binary(parts[0])
    what, limit = (
        ("a model", MAX_MODEL_BYTES) if is_model(parts[0], format) else ("a workload file", MAX_TEXT_BYTES)
    )
    read_so_far = len(parts[0])
    while max(size_bytes, read_so_far) <= limit:
        parts.append(file.read(2**24))
        if not parts[-1]:
            return b"".join(parts)
        read_so_far += len(parts[-1])
    raise InputError(
        f"{what} may have at most {limit >> 20:,} MiB, unpacked; split it, or record fewer steps"
    )


def decoded(data: bytes) -> str:
    """The text, with every line ending as a newline."""
    encodings = [json.detect_encoding(data).removesuffix("-sig"), *_LEGACY_ENCODINGS]
    # No sample is scored as prose: that takes a short table of numbers with one accented name for Chinese.
    matches = from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False)
    text = str(matches.best())
    if "\0" in text:
        raise InputError(
            "it is neither text nor an ONNX model; unpack an archive, and save a spreadsheet as CSV"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").removesuffix("\x1a")
    return _COPIED_ALONG.sub("", text) if "\x1b" in text or "```" in text else text
