"""Tables: a header that names the fields, then one layer a row."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice

from tuner.graphs.arguments import layout_name
from tuner.graphs.errors import InputError
from tuner.graphs.precisions import scale_kinds
from tuner.graphs.readers import spellings
from tuner.graphs.readers.dialects import dialect_of
from tuner.graphs.readers.fields import items_from_fields
from tuner.graphs.readers.reading import BAD_DTYPE, Reading, Unsupported
from tuner.graphs.readers.spellings import field_name, squeezed
from tuner.graphs.workload import Item

MAX_COLUMNS = 1000
MAX_LINES_ABOVE_HEADER = 100
TOTALS = ("total", "totals", "grand total", "subtotal", "sum")
_DELIMITERS = ",;\t|"
_SIZES = {"m", "n", "k", "c", "d", "h", "w", "t", "r", "s", "kernel", "batch"}
# Headings that may stand for several fields, or for none: the values under them tell.
_VAGUE = ("type", "kind", "mode", "format", "pass", "layertype")
_ROWS_SAMPLED = 100
_VALUE_READERS: dict[str, Callable[[str], str]] = {
    "dtype": spellings.listed_dtype,
    "layout": layout_name,
    "direction": spellings.direction_name,
    "op": spellings.op_name,
}
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.0+)?")
_DECIMAL_COMMA = re.compile(r"[0-9]+,00?")
# The dtype of a sum, or of what is no operand.
_INNER_DTYPE = re.compile(r"acc|comput|math|scale|bias")
_NUMERIC_ROW = re.compile(r"""[\s"]*[0-9][0-9.]*([\s"]*[,;\t|][\s"]*[0-9.]+){2}""")


def find_header(text: str) -> tuple[int, str] | None:
    """The number of the first line that names several sizes, and the delimiter that it uses."""
    lines = enumerate(io.StringIO(text[: 2**20]), start=1)
    commented = None
    for number, line in islice(((n, line) for n, line in lines if line.strip()), MAX_LINES_ABOVE_HEADER):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = [field_name(cell[:80]) for cell in line.split(delimiter, MAX_COLUMNS)]
            if len(_SIZES.intersection(names)) >= 2:
                if not _is_comment(line):
                    return number, delimiter
                # NumPy writes its header as a comment, but a comment may also describe the real one.
                commented = number, delimiter
                break
    return commented


def read_table(text: str, reading: Reading) -> None:
    """A row with no name of its own is called `name:line`."""
    lines = io.StringIO(text).readlines()
    start, delimiter = find_header(text) or (0, "")
    _skip_title(lines[: start - 1] if start else lines[:MAX_LINES_ABOVE_HEADER], reading)
    if not start:
        if text.strip():
            raise InputError(
                "it holds no problem in a known format; a table needs a header such as m,n,k or "
                "n,c,h,w,k,r,s, and --format names any other format"
            )
        return
    if _is_comment(lines[start - 1]):
        lines[start - 1] = lines[start - 1].lstrip("# ")
    rows = _rows(lines, start, delimiter)
    (_, headings), first = next(rows), list(islice(rows, _ROWS_SAMPLED))
    try:
        columns = _Columns(headings, [cells for _, cells in first], delimiter, reading)
    except InputError as error:
        raise InputError(f"line {start}: {error}") from None
    for line, cells in chain(first, rows):
        if cells == headings:
            reading.skip(line, "the header again")
        elif delimiter != "|" or "".join(cells).strip("-: "):
            reading.take(line, columns.items, cells, line)


def _skip_title(lines: list[str], reading: Reading) -> None:
    for number, line in enumerate(lines, start=1):
        if _NUMERIC_ROW.match(line[:200]):
            raise InputError(
                f"line {number}: the table has no header above this row; "
                "start it with the columns' names, such as m,n,k"
            )
        if line.strip(_DELIMITERS + ' "\n') and not _is_comment(line) and not line.startswith("sep="):
            reading.skip(number, "text above the header")


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows from line `start` on that are neither empty nor comments, each with its first line."""
    row_line = 0

    def source() -> Iterator[str]:
        nonlocal row_line
        for number, line in enumerate(islice(lines, start - 1, None), start):
            # A comment is dropped before parsing, as it may hold a lone quotation mark.
            if row_line or "#" not in line or not _is_comment(line):
                row_line = row_line or number
                yield line

    try:
        for cells in csv.reader(source(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if (joined := "".join(cells)).strip():
                if "\n" in joined:
                    _check_long_cells(cells, delimiter, row_line)
                yield row_line, cells
            row_line = 0
    except csv.Error as error:
        raise InputError(f"line {row_line}: this is not valid CSV ({error})") from None


def _check_long_cells(cells: list[str], delimiter: str, line: int) -> None:
    """A lone quotation mark opens a cell that takes in every row up to the next one."""
    for cell in cells:
        if "\n" in cell and sum(part.strip().isdigit() for part in re.split(f"[\n{delimiter}]", cell)) > 1:
            raise InputError(
                f"line {line}: a quotation mark opens a cell that spans lines and seems to hold other rows; "
                "write out any ditto marks, or put the cell on one line"
            )


def _is_comment(line: str) -> bool:
    # "#1,..." may be a layer's row and "#N/A,..." a spreadsheet's error; neither may vanish unnoticed.
    text = line.lstrip()
    if text.startswith('"# '):
        # A spreadsheet quotes a comment that holds a delimiter.
        return text.rstrip(_DELIMITERS + "\n").endswith('"') and text.count('"') == 2
    return text.startswith("#") and (
        text.lstrip("#")[:1] in ("", " ", "\n") or not any(each in text for each in _DELIMITERS)
    )


def _field_of_value(value: str) -> str | None:
    for field, read in _VALUE_READERS.items():
        with suppress(InputError):
            try:
                read(value[:40])
            except Unsupported as entry:
                # Any word at all is an unsupported op.
                if entry.reason != BAD_DTYPE:
                    continue
            return field
    return None


def _values(sample: list[list[str]], place: int) -> list[str]:
    return [cells[place].strip() for cells in sample if place < len(cells) and cells[place].strip()]


def _holds_scales(values: list[str]) -> bool:
    """A column called scale may as well hold a scale's value, or a model's size."""
    for value in values:
        with suppress(InputError):
            scale_kinds("scale", value)
            return True
    return not values


class _Columns:
    """Which field each cell of a row holds."""

    def __init__(
        self, headings: list[str], sample: list[list[str]], delimiter: str, reading: Reading
    ) -> None:
        if len(headings) > MAX_COLUMNS:
            raise InputError(f"a table may have at most {MAX_COLUMNS:,} columns")
        self._reading, self._delimiter = reading, delimiter
        self._width = max(place for place, heading in enumerate(headings, start=1) if heading.strip())
        self._places: dict[str, int] = {}
        self._dialect = dialect_of(headings)
        self._other_dtypes: list[int] = []  # the places of dtypes that have to be the row's own
        for place, heading in enumerate(headings):
            field = self._dialect.field(heading)
            if field not in spellings.SCALE_FIELDS or _holds_scales(_values(sample, place)):
                self._claim(place, field, headings)
        self._has_only_matmuls = "m" in self._places and "c" not in self._places
        if self._has_only_matmuls:
            self._places.pop("kernel", None)  # the code that ran
        ignored = []
        for place in sorted(set(range(self._width)).difference(self._places.values())):
            heading = headings[place].strip()
            values = _values(sample, place)
            if not self._dialect.columns:
                self._claim(place, self._unlisted(heading, values), headings)
            if place not in self._places.values() and (heading or values):
                ignored.append(repr(heading[:40]))
                is_dtype = "dtype" in map(spellings.implied_field, values) or "dtype" in squeezed(heading)
                if is_dtype and not _INNER_DTYPE.search(heading.lower()):
                    self._other_dtypes.append(place)
        if self._dialect.remark:
            reading.remark(self._dialect.remark)
        elif self._has_blas_letters(sample):
            reading.remark(
                "the matrices are taken as row-major; if not, add a column layout with column_major"
            )
        if ignored:
            reading.remark(f"ignored the column{'s' * (len(ignored) > 1)} {', '.join(ignored)}")
        self._check_axes()
        self._last = max(self._places.values(), default=0)

    def _has_blas_letters(self, sample: list[list[str]]) -> bool:
        """Transposes written N and T suggest the arguments of a BLAS call, which are column-major."""
        places = [self._places[field] for field in ("trans_a", "trans_b") if field in self._places]
        words = {cell.strip().upper() for cells in sample for at in places for cell in cells[at : at + 1]}
        return "layout" not in self._places and bool(words) and words <= {"N", "T"}

    def _claim(self, place: int, field: str | None, headings: list[str]) -> None:
        if field is None or (field == "name" and field in self._places):
            return
        if (other := self._places.setdefault(field, place)) != place:
            raise InputError(
                f"the column {field!r} is given twice, as {headings[other][:40]!r} and "
                f"{headings[place][:40]!r}; keep one"
            )

    def _unlisted(self, heading: str, values: list[str]) -> str | None:
        """The field of a column that has none of the usual names, or None if it is safe to ignore."""
        word = squeezed(heading)
        if word in _VAGUE:
            field = next(filter(None, map(_field_of_value, values)), None)
            if field and field not in self._places:
                return field
        self._check_values(heading, values)
        if word in _VAGUE:
            return None
        if word == "b" and "m" in self._places:
            return "batch"
        if word in ("p", "q"):
            axis = "h" if word == "p" else "w"
            if "pad" in self._places or f"pad_{axis}" in self._places:
                return f"out_{axis}"
            raise InputError(
                f"the column {heading!r} may be a padding or a size; call it pad_{axis} or out_{axis}"
            )
        if len(word) == 1 and word in "abefjloxyz":
            raise InputError(
                f"the column {heading[:40]!r} may be a size; give it its full name, or delete it"
            )
        meant = spellings.meant_field(heading)
        if self._has_only_matmuls and meant not in (*spellings.MATMUL_FIELDS, "stride", "transposed"):
            return None
        # Beside the column that it resembles, it is no misspelling of that one.
        if meant and (meant not in self._places or meant in spellings.PER_AXIS):
            raise InputError(
                f"unknown column {heading[:40]!r}; did you mean {meant!r}? "
                "If it is no part of the problem, delete it or give it another name"
            )
        return None

    def _check_values(self, heading: str, values: list[str]) -> None:
        """Whatever its heading, a column of dtypes or directions is about the problem."""
        for value in dict.fromkeys(values):
            if (field := spellings.implied_field(value)) and field not in self._places:
                raise InputError(
                    f"the column {heading[:40]!r} holds {value[:40]!r}, which would change the problem; "
                    f"say that in a column called {field!r}, or delete this one"
                )

    def _check_axes(self) -> None:
        for name in ("pad", "stride", "dilation"):
            own = [f"{name}_{axis}" for axis in "dhw" if axis in self._places]
            missing = [column for column in own if column not in self._places]
            if 0 < len(missing) < len(own) and name not in self._places:
                raise InputError(
                    f"the column {missing[0]} is missing; give {', '.join(own)}, or {name} for all axes"
                )

    def items(self, cells: list[str], line: int) -> list[Item]:
        if len(cells) <= self._last or "".join(cells[self._width :]).strip():
            raise InputError(f"the row has {len(cells)} cells, but the header has {self._width}")
        fields = {field: cells[place] for field, place in self._places.items()}
        if self._dialect.translated:
            fields = self._dialect.translated({field: text.strip() for field, text in fields.items()})
        name = fields.pop("name", "").strip()
        if name.lower() in TOTALS or cells[0].strip().lower() in TOTALS:
            raise InputError(
                "this looks like a row of totals, not a problem; delete it or give it another name"
            )
        if "," in "".join(fields.values()):
            fields = {field: self._plain_number(text.strip()) for field, text in fields.items()}
        # An apostrophe is how a spreadsheet is told that a cell is text.
        items = items_from_fields(
            fields, self._reading, name.removeprefix("'") or f"{self._reading.name}:{line}"
        )
        for text in (cell.strip() for at in self._other_dtypes for cell in cells[at : at + 1]):
            if _field_of_value(text) == "dtype" and spellings.listed_dtype(text) != items[0].problem.dtype:
                raise Unsupported(
                    "the dtypes differ", "a second dtype, in a column other than out_dtype", text
                )
        if self._dialect.lists_kernels:
            return [item for item in items if item.problem not in self._reading]
        return items

    def _plain_number(self, text: str) -> str:
        """Where commas separate cells they are no decimal mark; where semicolons do, they are."""
        if self._delimiter == ",":
            return text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
        return text.partition(",")[0] if _DECIMAL_COMMA.fullmatch(text) else text
