"""Tables: a header that names the fields, then one layer a row."""

import csv
import io
from collections.abc import Iterator

from graphs.errors import InputError
from graphs.readers.fields import field_names, items_from_fields
from graphs.workload import Defaults, Item

_DELIMITERS = ",;\t"


def read_table(text: str, name: str, defaults: Defaults) -> list[Item]:
    """A row with no name of its own is called `name:line`."""
    items: list[Item] = []
    columns: list[str] = []
    for line, cells in _rows(text):
        try:
            if columns:
                items += items_from_fields(_fields(columns, cells), defaults, f"{name}:{line}")
            else:
                columns = _header(cells)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    if not items:
        raise InputError("it holds no problem; a table needs a header such as m,n,k and a row under it")
    return items


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are neither empty nor comments, with their line numbers."""
    # A comment becomes an empty line before parsing, as it may hold a lone quotation mark.
    lines = ["\n" if _is_comment(line) else line for line in io.StringIO(text, newline=None)]
    header = next((line for line in lines if line.strip()), "")
    reader = csv.reader(
        lines, delimiter=max(_DELIMITERS, key=header.count), skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: this is not valid CSV ({error})") from None


def _is_comment(line: str) -> bool:
    # "#1" may be a layer's name and "#N/A" a spreadsheet's error; neither row may vanish unnoticed.
    text = line.lstrip()
    return text.startswith("#") and text.lstrip("#")[:1] in ("", " ", "\n")


def _header(cells: list[str]) -> list[str]:
    while not cells[-1].strip():
        cells = cells[:-1]
    if all(cell.strip().isdigit() for cell in cells):
        raise InputError("the table has no header; start it with the columns' names, such as m,n,k")
    columns = field_names(cells, "column")
    for name in ("pad", "stride", "dilation"):
        own = [f"{name}_{axis}" for axis in "dhw" if axis in columns]
        missing = [column for column in own if column not in columns]
        if 0 < len(missing) < len(own) and name not in columns:
            raise InputError(
                f"the column {missing[0]} is missing; give {', '.join(own)}, or {name} for all axes"
            )
    return columns


def _fields(columns: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) < len(columns) or any(cell.strip() for cell in cells[len(columns) :]):
        raise InputError(f"the row has {len(cells)} cells, but the header has {len(columns)}")
    fields = dict(zip(columns, cells, strict=False))
    if fields.get("name", "").strip().lower() in ("total", "totals", "grand total"):
        raise InputError("this looks like a row of totals, not a problem; delete it or give it another name")
    return fields
