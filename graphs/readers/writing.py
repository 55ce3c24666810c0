"""Workloads as our own JSON, which holds any problem, or as CSV, which holds the usual ones."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from tuner.graphs.arguments import choice
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import activation_name
from tuner.graphs.precisions import scale_kind
from tuner.graphs.problem import ACTIVATIONS, Conv, Problem, Step, is_first_release
from tuner.graphs.readers.documents import FORMAT, VERSION
from tuner.graphs.readers.fields import items_from_fields
from tuner.graphs.readers.reading import Reading
from tuner.graphs.readers.spellings import TAPS
from tuner.graphs.readers.table import TOTALS
from tuner.graphs.tensor import Tensor, channels_first, channels_last
from tuner.graphs.workload import Defaults, Item

WRITTEN_FORMATS = ("csv", "json")

_Row = dict[str, object]
_ALWAYS = ("name", "count", "op", "dtype")
_COLUMNS: tuple[str, ...] = (
    *_ALWAYS,
    "out_dtype",
    "layout",
    "m",
    "n",
    "c",
    "d",
    "h",
    "w",
    "k",
    "t",
    "r",
    "s",
)
_COLUMNS += ("pad", "stride", "dilation", "output_padding", "groups", "batch", "batch_a", "batch_b")
_COLUMNS += (
    "trans_a",
    "trans_b",
    "lda",
    "ldb",
    "ldc",
    "scale",
    "bias",
    "residual",
    "activation",
    "slope",
    "out_scale",
    "direction",
)


def format_for(path: str | os.PathLike[str]) -> str:
    return "csv" if Path(path).suffix.lower() == ".csv" else "json"


def write_workload(items: Iterable[Item], path: str | os.PathLike[str], format: str | None = None) -> None:
    """With no `format`, a path that ends in .csv gets CSV and any other JSON."""
    target = Path(path)
    text = workload_text(items, format or format_for(target))
    try:
        # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
        target.write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}") from None


def workload_text(items: Iterable[Item], format: str) -> str:
    return _csv(items) if choice("format", format, WRITTEN_FORMATS) == "csv" else _json(items)


def _json(items: Iterable[Item]) -> str:
    items = list(items)
    version = 1 if all(is_first_release(item.problem) for item in items) else VERSION
    entries = ({"name": i.name, "count": i.count, "problem": msgspec.to_builtins(i.problem)} for i in items)
    lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
    return f'{{"format": "{FORMAT}", "version": {version}, "problems": [\n{lines}\n]}}\n'


def _csv(items: Iterable[Item]) -> str:
    rows = [{"name": _plain_text(item.name), "count": item.count, **_row(item)} for item in items]
    used = {column for row in rows for column in row}
    columns = [column for column in _COLUMNS if column in used or column in _ALWAYS]
    text = io.StringIO()
    usual, quoted = (
        csv.DictWriter(text, columns, lineterminator="\n", quoting=quoting)
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    )
    usual.writeheader()
    for row in rows:
        # Some spreadsheets also split at semicolons, and what follows one could be a formula.
        (quoted if ";" in str(row["name"]) else usual).writerow(row)
    return text.getvalue()


def _plain_text(name: str) -> str:
    """A name that no spreadsheet takes for a formula, a number or a date. Reading drops the apostrophe."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)
    is_safe = text[:1].isalpha() and text.strip().lower() not in ("true", "false", *TOTALS)
    return text if is_safe or not text else f"'{text}"


def _row(item: Item) -> _Row:
    """The fields that read back as exactly this problem, whatever the options then are."""
    problem, reading = item.problem, Reading("", Defaults())
    if not isinstance(problem, Problem):
        raise InputError(f"CSV cannot express the norm {item.name!r}; write JSON instead")
    shared = {"dtype": ":".join(dict.fromkeys((problem.a.dtype, problem.b.dtype))), **_epilogue(problem)}
    if DTYPES[problem.dtype].is_8_bit:
        shared = {"scale": "none", "out_dtype": problem.out.dtype} | shared
    elif problem.out.dtype != problem.dtype:
        shared["out_dtype"] = problem.out.dtype
    for row in _conv_rows(problem, problem.conv) if problem.conv else _matmul_rows(problem):
        with suppress(InputError):
            [read] = items_from_fields({key: str(value) for key, value in (row | shared).items()}, reading)
            if read.problem == problem:
                return row | shared
    raise InputError(
        f"CSV cannot express {_obstacle(problem)} of {item.name!r} ({describe(problem)}); write JSON instead"
    )


def _obstacle(problem: Problem) -> str:
    if problem.constants:
        return "the constant inputs"
    if len({problem.out.dtype, *(step.operand.dtype for step in _addends(problem) if step.operand)}) > 1:
        return "the mixed dtypes"
    return "the epilogue or the strides" if problem.epilogue else "the strides"


def _addends(problem: Problem) -> list[Step]:
    return [step for step in problem.epilogue if step.kind == "add"]


def _epilogue(problem: Problem) -> _Row:
    row: _Row = {}
    for step in problem.epilogue:
        if step.kind == "mul" and step.operand:
            field = "out_scale" if row.keys() - {"scale"} else "scale"
            row[field] = "+".join(filter(None, (str(row.get(field, "")), scale_kind(problem, step.operand))))
        elif step.kind in ACTIVATIONS:
            row |= {"activation": activation_name(step)} | (
                {} if step.value is None else {"slope": step.value}
            )
        elif step.operand:
            # In a result of one row, a bias and a residual look alike.
            row["residual" if step.operand.shape == problem.out.shape else "bias"] = 1
            if len(_addends(problem)) > 1:
                row |= {"bias": 1, "residual": 1}
    return row


def _conv_rows(problem: Problem, conv: Conv) -> Iterator[_Row]:
    # Only as a transposed convolution can a data gradient have an epilogue.
    transposed = problem.op == "conv_dgrad" and bool(problem.epilogue)
    x, y = (problem.y, problem.x) if transposed else (problem.x, problem.y)
    axes, taps = "dhw"[5 - x.rank :], problem.w.shape[2:]
    sides = list(zip(conv.pre_padding, conv.post_padding, strict=True))
    row: _Row = {"op": problem.op, "n": x.shape[0], "c": x.shape[1], "k": y.shape[1], "groups": conv.groups}
    row |= dict(zip([*axes, *(TAPS[axis] for axis in axes)], x.shape[2:] + taps, strict=True))
    row |= {"stride": _per_axis(conv.stride), "dilation": _per_axis(conv.dilation)}
    pads = [before if before == after else f"{before}:{after}" for before, after in sides]
    # A spreadsheet would take a lone "0:1" for a time of day.
    row["pad"] = (
        _per_axis(pads) if conv.pre_padding == conv.post_padding else f"({', '.join(map(str, pads))})"
    )
    if transposed:
        spans = zip(y.shape[2:], sides, taps, conv.dilation, conv.stride, strict=True)
        extra = [(size + sum(pad) - (t - 1) * d - 1) % stride for size, pad, t, d, stride in spans]
        row |= {"op": "conv_transpose", "direction": "fprop", "output_padding": _per_axis(extra)}
    yield row | {"layout": "nchw" if problem.layout == channels_first(x.rank) else "nhwc"}
    layouts = ("nhwc" if each.is_packed(channels_last(x.rank)) else "nchw" for each in (x, problem.w, y))
    yield row | {"layout": ":".join(layouts)}


def _matmul_rows(problem: Problem) -> Iterator[_Row]:
    a, b, out = problem.a, problem.b, problem.out
    row: _Row = {"op": "matmul", "direction": "fprop", "m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1]}
    if a.shape[:-2] != b.shape[:-2] or a.shape[:-2] == (1,):
        row |= {"batch_a": _joined(a.shape[:-2]), "batch_b": _joined(b.shape[:-2])}
    elif a.rank > 2:
        row["batch"] = _joined(a.shape[:-2])
    row |= {"trans_a": int(_is_transposed(a)), "trans_b": int(_is_transposed(b))}
    yield row
    matrices = zip(("lda", "ldb", "ldc"), (a, b, out), strict=True)
    yield row | {name: each.strides[-1 if _is_transposed(each) else -2] for name, each in matrices}


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.shape[-1] > 1 and matrix.strides[-1] != 1


def _per_axis(values: Iterable[object]) -> str:
    words = list(values)
    return _joined(words if len(set(words)) > 1 else words[:1])


def _joined(values: Iterable[object]) -> str:
    return "x".join(map(str, values))
