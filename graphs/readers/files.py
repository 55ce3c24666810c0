"""The bytes of a file or of standard input, and their text however it was encoded."""

import codecs
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

from graphs.errors import InputError
from graphs.readers.reading import MAX_MODEL_BYTES, MAX_TEXT_BYTES

# A model starts with the tag of its first field, the IR version. As text, that is a backspace.
_MODEL_START = b"\x08"
# A terminal's colour codes, and Markdown's fences.
_COPIED_ALONG = re.compile(r"\x1b\[[0-9;]*m|^```\w*$", re.MULTILINE)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def is_model(data: bytes, format: str | None) -> bool:
    return format == "onnx" if format else data.startswith(_MODEL_START)


def read_bytes(path: Path | None, format: str | None) -> bytes:
    """With no `path`, all of standard input."""
    try:
        if path is not None:
            with path.open("rb") as file:
                return _within_limit(file, os.fstat(file.fileno()).st_size, format)
        if sys.stdin is None:
            raise InputError("it is closed; pipe a workload into the command")
        return _within_limit(sys.stdin.buffer, 0, format)
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None


def _within_limit(file: BinaryIO, size_bytes: int, format: str | None) -> bytes:
    parts = [file.read(1)]
    what, limit = (
        ("a model", MAX_MODEL_BYTES) if is_model(parts[0], format) else ("a workload file", MAX_TEXT_BYTES)
    )
    read_so_far = len(parts[0])
    while max(size_bytes, read_so_far) <= limit:
        parts.append(file.read(2**24))
        if not parts[-1]:
            return b"".join(parts)
        read_so_far += len(parts[-1])
    raise InputError(f"{what} may have at most {limit >> 20:,} MiB; split it")


def decoded(data: bytes) -> str:
    """The text, with every line ending as a newline."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:4].count(0) == 2 and data[0:4:2].count(0) != 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Excel on Windows saves this. All syntax is ASCII, so a wrong guess can spoil only a name.
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError(
            "it is neither text nor an ONNX model; unpack an archive, and save a spreadsheet as CSV"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").removesuffix("\x1a")
    return _COPIED_ALONG.sub("", text) if "\x1b" in text or "```" in text else text
