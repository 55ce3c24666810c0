"""Results on standard output, all else on standard error. No text passes through rich's markup."""

import json
import os
import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, TextIO

import msgspec
from rich.cells import cell_len
from rich.console import Console

from tuner.report.text import counted as counted
from tuner.report.text import format_bytes as format_bytes
from tuner.report.text import format_time as format_time
from tuner.report.text import plain as plain

Row = Sequence[str]


class Status(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    UNAVAILABLE = 3
    INTERRUPTED = 130  # as shells report SIGINT


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    lines = "".join(plain(line) + "\n" for line in text.split("\n"))
    stream.write(lines.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def say(text: str = "") -> None:
    _write(sys.stdout, text)


def note(text: str) -> None:
    _write(sys.stderr, text)


def say_json(value: Any) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2), flush=True)


def screen_width() -> int:
    """A pipe or a file has no width to keep to, unless `COLUMNS` gives one."""
    return Console().width if sys.stdout.isatty() or os.environ.get("COLUMNS") else sys.maxsize


def table_width(header: Row, rows: Sequence[Row]) -> int:
    return sum(width + 2 for width in _widths([header, *rows])) - 2


def say_table(header: Row, rows: Sequence[Row], figures: range = range(0)) -> None:
    """One line a row, with the columns in `figures` set flush right. Nothing is ever cut.

    Where that is too wide, the first cell of each row gets a line of its own above the others.
    """
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = _widths(cells)
    stacked = table_width(header, cells) > screen_width()
    lines = []
    for row in cells:
        padded = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(cell))
            padded.append(gap + cell if column in figures else cell + gap)
        if stacked:
            padded[0] = row[0] + "\n"
        lines.append("  ".join(padded).rstrip())
    lines.insert(1, "-" * min(screen_width(), max(map(cell_len, "\n".join(lines).split("\n")))))
    say("\n".join(lines))


def _widths(rows: Sequence[Row]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
