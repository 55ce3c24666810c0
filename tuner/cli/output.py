"""Results on standard output, all else on standard error. No text passes through rich's markup."""

import io
import json
import os
import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, TextIO

import msgspec
from rich.cells import cell_len
from rich.console import Console

from tuner.errors import TunerError
from tuner.status import write_line
from tuner.text import column_widths, plain
from tuner.text import format_time as format_time

Row = Sequence[str]


class Status(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    UNAVAILABLE = 3
    INTERRUPTED = 130  # as shells report SIGINT


class _ClosedOutput(io.TextIOBase):
    def write(self, text: str) -> int:
        raise TunerError("standard output is closed; to discard the results, redirect it to /dev/null")


def replace_closed_streams() -> None:
    """Python gives None for a stream that was closed at the start."""
    # Else the next file to be opened would get its descriptor, and whatever a library prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or _ClosedOutput()
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115 (it lasts as long as the process)


def flush_or_discard(stream: TextIO) -> None:
    """What cannot be written stays in the buffer, and Python would complain of it at exit."""
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    lines = "".join(plain(line) + "\n" for line in text.split("\n"))
    sys.stdout.write(lines.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def note(text: str) -> None:
    """The work goes on even if nobody can read this."""
    write_line(text)
    flush_or_discard(sys.stderr)


def say_json(value: Any) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2), flush=True)


def screen_width() -> int:
    """A pipe or a file has no width to keep to, unless `COLUMNS` gives one."""
    return Console().width if sys.stdout.isatty() or os.environ.get("COLUMNS") else sys.maxsize


def table_width(header: Row, rows: Sequence[Row]) -> int:
    return sum(width + 2 for width in column_widths([header, *rows], cell_len)) - 2


def say_table(header: Row, rows: Sequence[Row], figures: range = range(0)) -> None:
    """One line a row, with the columns in `figures` set flush right. Nothing is ever cut.

    Where that is too wide, the first cell of each row gets a line of its own above the others.
    """
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = column_widths(cells, cell_len)
    width_in_all = table_width(header, cells)
    stacked = width_in_all > screen_width()
    lines = []
    for row in cells:
        padded = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(cell))
            padded.append(gap + cell if column in figures else cell + gap)
        if stacked:
            padded[0] = row[0] + "\n"
        lines.append("  ".join(padded).rstrip())
    longest = max(map(cell_len, "\n".join(lines).split("\n")))
    lines.insert(1, "-" * min(screen_width(), width_in_all, longest))
    say("\n".join(lines))
