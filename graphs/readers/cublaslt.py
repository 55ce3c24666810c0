"""The matmuls in the log that CUBLASLT_LOG_LEVEL=2 or more writes. It leaves out what has its default."""

import re
from functools import lru_cache

from msgspec.structs import replace

from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import with_epilogue
from tuner.graphs.problem import Problem
from tuner.graphs.readers import shapes
from tuner.graphs.readers.line import content_lines
from tuner.graphs.readers.reading import BAD_DTYPE, NOT_READ, Reading, Unsupported
from tuner.graphs.readers.spellings import TF32_REMARK, whole_number
from tuner.graphs.tensor import Tensor, packed
from tuner.graphs.workload import Item

SIGNATURE = re.compile(r"Adesc=\[type=")

# cuBLAS's own functions come through others, such as cublasLtHSHMatmul.
_CALL = re.compile(r"\[Trace\]\[\w+[mM]atmul\]")
_GROUP = re.compile(r"\b([ABCD]|compute)[dD]esc=\[([^][]*)\]")
# Addresses differ from call to call, and would make every line a new one to parse.
_ADDRESS = re.compile(r" \w+=0[xX]\w+")
_BETA = re.compile(r" beta=(\S+)")
_DTYPES = {row.cuda_name: name for name, row in FLOAT_DTYPES.items() if row.cuda_name}
_ACTIVATIONS = {"RELU": "relu", "GELU": "gelu_tanh"}

_Fields = dict[str, str]


def read_cublaslt(text: str, reading: Reading) -> None:
    lines = [(number, line) for number, line in content_lines(text) if "Adesc=[" in line]
    calls = [(number, line) for number, line in lines if _CALL.search(line)]
    if lines and not calls:
        reading.remark("the log has no calls, so its searches for kernels are read; they show no residual")
    for number, line in calls or lines:
        reading.take(number, _items, line, f"{reading.name}:{number}", reading)


def _items(line: str, name: str, reading: Reading) -> list[Item]:
    problem, remarks = _parsed(_ADDRESS.sub("", line[line.index("Adesc=[") :]))
    for remark in remarks:
        reading.remark(remark)
    return [Item(name, problem)]


@lru_cache(maxsize=4096)
def _parsed(line: str) -> tuple[Problem, list[str]]:
    """D = activation(A B + beta C + bias), and how anything doubtful was taken."""
    groups = {
        name: {key.lower(): value for key, _, value in (word.partition("=") for word in words.split())}
        for name, words in _GROUP.findall(line)
    }
    if missing := [name for name in (*"ABCD", "compute") if name not in groups]:
        raise InputError(f"the descriptor of {missing[0]} is missing; the line may have been cut or wrapped")
    options = groups["compute"]
    a, b = (_matrix(groups[name], options.get(f"trans{name.lower()}", "OP_N") != "OP_N") for name in "AB")
    if a.dtype != b.dtype:
        raise Unsupported("the operands' dtypes differ", BAD_DTYPE, f"{a.dtype} with {b.dtype}")
    out = _matrix(groups["D"], False)
    problem = shapes.strided_product(a, b, out)
    remarks = [TF32_REMARK] * ("TF32" in options.get("computetype", ""))
    words = options.get("epilogue", "").split("_")[1:]
    for word in words:
        if word not in ("DEFAULT", "BIAS", *_ACTIVATIONS):
            remarks.append(f"the part {word[:40]} of an epilogue is left out")
    beta = found[1] if (found := _BETA.search(line)) else "0"
    if beta == "?":
        remarks.append("where beta is in device memory, the log does not show it, and it is taken as 0")
    # The bias has one number for each row of D.
    bias_dtype = _DTYPES.get(options.get("biasdatatype", ""), out.dtype)
    problem = with_epilogue(
        problem,
        packed((out.shape[1], 1), bias_dtype) if "BIAS" in words else None,
        _matrix(groups["C"], False) if beta.strip("-0.?") else None,
        next((_ACTIVATIONS[word] for word in words if word in _ACTIVATIONS), None),
    )
    if groups["D"].get("order") != "ORDER_ROW":
        problem = shapes.turned_over(problem)
    return shapes.without_unit_batch(problem), remarks


def _matrix(fields: _Fields, transposed: bool) -> Tensor:
    kind, order = fields.get("type", ""), fields.get("order", "ORDER_COL")
    if kind not in _DTYPES:
        raise Unsupported("its dtype is not supported", BAD_DTYPE, kind)
    if order not in ("ORDER_COL", "ORDER_ROW") or "groupcount" in fields:
        raise Unsupported("its layout is not supported", NOT_READ, fields.get("order", "grouped"))
    rows, columns, leading = (whole_number(key, fields.get(key, ""), 0) for key in ("rows", "cols", "ld"))
    if not rows * columns:
        raise Unsupported("it is empty", "a tensor with no elements", "")
    batch = whole_number("batchCount", fields.get("batchcount", "1"), 1)
    offset = whole_number("stridedBatchOffset", fields.get("stridedbatchoffset", "0"), 0)
    strides, stored = ((leading, 1), rows) if order == "ORDER_ROW" else ((1, leading), columns)
    matrix = Tensor((batch, rows, columns), (offset, *strides), _DTYPES[kind])
    if "POINTER" in fields.get("batchmode", ""):
        # Each matrix has its own address, so they are taken to follow one another.
        matrix = replace(matrix, strides=(leading * stored, *strides))
    return matrix.permuted((0, 2, 1)) if transposed else matrix
