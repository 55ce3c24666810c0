"""Problems in words, one a line: "conv n=32 c=64 h=56 w=56 k=64 r=3 s=3 pad=1"."""

import re
import shlex
from collections.abc import Iterator

from tuner.graphs.errors import InputError
from tuner.graphs.readers.fields import items_from_fields
from tuner.graphs.readers.norms import NORMS, norm_items
from tuner.graphs.readers.reading import Reading
from tuner.graphs.readers.spellings import field_names
from tuner.graphs.workload import Item

EXAMPLES = '"conv n=32 c=64 h=56 w=56 k=64 r=3 s=3 pad=1" or "matmul m=4096 n=4096 k=4096"'
# shlex takes quadratic time over one long word.
MAX_LINE_LENGTH = 10_000
_QUOTING = re.compile(r"""['"\\]""")
# What comes before a word that starts with # outside quotation marks.
_COMMENTED = re.compile(r"""((?:[^\s'"]++|'[^']*+'|"[^"]*+"|\s++(?!#))++)\s++#""")


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither empty nor comments, stripped, with their numbers."""
    for number, line in enumerate(text.split("\n"), start=1):
        if (content := line.strip()) and content[0] != "#":
            yield number, content


def read_words(text: str, reading: Reading) -> None:
    for number, line in content_lines(text):
        reading.take(number, read_line, line, reading, f"{reading.name}:{number}")


def read_line(line: str, reading: Reading, name: str | None = None) -> list[Item]:
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(f"a problem in words may have at most {MAX_LINE_LENGTH:,} characters")
    if "#" in line and (commented := _COMMENTED.match(line)):
        line = commented[1]
    line = line.replace(" = ", "=")
    try:
        op, *words = shlex.split(line) if _QUOTING.search(line) else line.split()
    except ValueError:
        raise InputError("a quotation mark or backslash is left open") from None
    if "=" in op:
        raise InputError(f"a problem starts with its operation, as in {EXAMPLES}")
    keys, values = ["op"], [op]
    for word in words:
        key, _, value = word.rstrip(",").partition("=")
        if not value.strip():
            raise InputError(f"{key!r} has no value; write each field as key=value")
        keys.append(key)
        values.append(value)
    if op in NORMS:
        return norm_items(op, keys[1:], values[1:], reading, name)
    return items_from_fields(dict(zip(field_names(tuple(keys)), values, strict=True)), reading, name)
