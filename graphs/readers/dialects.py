"""Other tools' tables, known by their headings, whose cells do not mean what ours would."""

from collections.abc import Callable
from typing import NamedTuple

from tuner.graphs.dtypes import OPERAND_DTYPES
from tuner.graphs.readers.reading import NOT_READ, Unsupported
from tuner.graphs.readers.spellings import field_name, listed_dtype, squeezed, whole_number

_Row = dict[str, str]


class Dialect(NamedTuple):
    marks: tuple[str, ...] = ()  # the headings that tell it
    translated: Callable[[_Row], _Row] | None = None
    remark: str = ""
    # Headings with a meaning of their own. With these, no unknown column can be a slip.
    columns: _Row | None = None
    lists_kernels: bool = False  # a problem has a row for each kernel, so rows are no repeats

    def field(self, heading: str) -> str | None:
        return (self.columns or {}).get(squeezed(heading)) or field_name(heading)


_DEEPBENCH_REMARK = "with DeepBench's headings a_t and b_t, a table that has no layout column is column-major"


def _deepbench(row: _Row) -> _Row:
    return {"layout": "column_major"} | row if row["m"] else row


def _scale_sim(row: _Row) -> _Row:
    """A layer with DP in its name is depthwise, and has its filters for each channel."""
    if "DP" not in row.get("name", "") or "groups" in row:
        return row
    channels, filters = (whole_number(name, row.get(name, ""), 1) for name in "ck")
    return row | {"groups": str(channels), "k": str(channels * filters)}


# The operands and the result of each direction.
_CUTLASS_TENSORS = {"fprop": "XWY", "dgrad": "YWX", "wgrad": "XYW"}
_CUTLASS = {"operationkind": "op", "operation": "name", "convkind": "direction", "beta": "beta"}
_CUTLASS |= {"z": "out_d", "p": "out_h", "q": "out_w"}
_CUTLASS_GEMM = _CUTLASS | {"a": "A", "b": "B", "c": "C", "d": "D"}
_CUTLASS_CONV = _CUTLASS | {"activation": "X", "filter": "W", "output": "Y"}


def _cutlass(row: _Row) -> _Row:
    """Each tensor has a cell such as f16:column. The column of the operation names a kernel."""
    if row["op"].lower() not in ("gemm", "conv2d", "conv3d"):
        raise Unsupported("the operation is not supported", NOT_READ, row["op"])
    cells = {name: row.pop(name).lower().partition(":") for name in "ABCDXWY" if name in row}
    beta, direction = row.pop("beta", "0"), row.get("direction", "fprop").lower()
    row.pop("name", None)
    if beta.strip("0.,") and direction == "fprop" and cells.get("C", "?")[0] != "void":
        row["residual"] = "1"
    names = _CUTLASS_TENSORS.get(direction, "XWY") if "X" in cells else "ABD" if "D" in cells else "ABC"
    if not cells.keys() >= set(names):
        return row
    (dtype, _, a), (other, _, b), (out_dtype, _, out) = (cells[name] for name in names)
    row |= {"dtype": dtype if dtype == other else f"{dtype}:{other}", "out_dtype": out_dtype}
    if "residual" in row and listed_dtype(out_dtype, of_result=True) not in OPERAND_DTYPES:
        del row["out_dtype"]  # int32 holds only the sums themselves
    if not {a, b, out} <= {"row", "column", "nhwc", "ndhwc"}:
        raise Unsupported("the layout is not supported", NOT_READ, f"{a}:{b}:{out}")
    if "X" in cells:
        return row | {"layout": a}
    return row | {"layout": f"{out}_major", "trans_a": str(a != out), "trans_b": str(b != out)}


_DIALECTS = (
    Dialect(("operationkind", "convkind"), _cutlass, columns=_CUTLASS_CONV, lists_kernels=True),
    Dialect(("operationkind", "provider"), _cutlass, columns=_CUTLASS_GEMM, lists_kernels=True),
    *(Dialect(("m", mark), _deepbench, _DEEPBENCH_REMARK) for mark in ("at", "bt")),
    Dialect(("ifmapheight", "numfilter"), _scale_sim),
)


def dialect_of(headings: list[str]) -> Dialect:
    words = set(map(squeezed, headings))
    return next((each for each in _DIALECTS if words.issuperset(each.marks)), Dialect())
