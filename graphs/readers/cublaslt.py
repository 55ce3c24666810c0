"""The matmuls in the log that CUBLASLT_LOG_LEVEL=2 or more writes. It leaves out what has its default."""

import re
from functools import lru_cache

from msgspec.structs import replace

from tuner.graphs.dtypes import FLOAT_DTYPES, OPERAND_DTYPES, RESULT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import with_epilogue
from tuner.graphs.problem import Problem
from tuner.graphs.readers import shapes
from tuner.graphs.readers.line import content_lines
from tuner.graphs.readers.quantised import (
    FAST_REMARK,
    SUMS_REMARK,
    built_as,
    check_operands,
    in_dtypes,
    takes_float_sums,
)
from tuner.graphs.readers.reading import BAD_DTYPE, NOT_READ, Reading, Unsupported
from tuner.graphs.readers.spellings import TF32_REMARK, whole_number
from tuner.graphs.tensor import Tensor, packed
from tuner.graphs.workload import Item

SIGNATURE = re.compile(r"Adesc=\[type=")

# cuBLAS's own functions come through others, such as cublasLtHSHMatmul.
_CALL = re.compile(r"\[Trace\]\[\w+[mM]atmul\]")
_RECORD_START = re.compile(r"\[cublasLt\]")  # ranks that share a stream can put several on one line
_GROUP = re.compile(r"\b([ABCD]|compute)[dD]esc=\[([^][]*)\]")
# Addresses differ from call to call, and would make every line a new one to parse.
_ADDRESS = re.compile(r" \w+=0[xX]\w+")
_SCALE_ADDRESS = re.compile(r"(?<=ScalePointer=)0[xX]0*+\w+")
_BETA = re.compile(r" beta=([^\s[]+)")
_DTYPES = {row.cuda_name: name for name, row in RESULT_DTYPES.items() if row.cuda_name}
_ACTIVATIONS = {"RELU": "relu", "GELU": "gelu_tanh"}

_Fields = dict[str, str]


def read_cublaslt(text: str, reading: Reading) -> None:
    records = ((number, each) for number, line in content_lines(text) for each in _RECORD_START.split(line))
    lines = [(number, line) for number, line in records if "Adesc=[" in line]
    calls = [(number, line) for number, line in lines if _CALL.search(line)]
    if lines and not calls:
        reading.remark("the log has no calls, so its searches for kernels are read; they show no residual")
    for number, line in calls or lines:
        reading.take(number, _items, line, f"{reading.name}:{number}", reading)


def _items(line: str, name: str, reading: Reading) -> list[Item]:
    problem, remarks = _parsed(_ADDRESS.sub("", _SCALE_ADDRESS.sub("set", line[line.index("Adesc=[") :])))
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
    check_operands((a.dtype, b.dtype))
    if a.dtype not in OPERAND_DTYPES:
        raise Unsupported("its dtype is not supported", BAD_DTYPE, groups["A"]["type"])
    out = _matrix(groups["D"], False)
    in_8_bits = a.dtype not in FLOAT_DTYPES
    problem = shapes.strided_product(*(replace(each, dtype=built_as(each.dtype)) for each in (a, b, out)))
    remarks = [TF32_REMARK] * ("TF32" in options.get("computetype", ""))
    remarks += [FAST_REMARK] * (options.get("fastaccumulationflag", "0") not in ("0", "false"))
    words = options.get("epilogue", "").split("_")[1:]
    for word in words:
        if word not in ("DEFAULT", "BIAS", *_ACTIVATIONS):
            remarks.append(f"the part {word[:40]} of an epilogue is left out")
    beta = found[1] if (found := _BETA.search(line)) else "0"
    if beta == "?":
        remarks.append("where beta is in device memory, the log does not show it, and it is taken as 0")
    # The bias has one number for each row of D.
    addend_dtype = _DTYPES.get(groups["C"].get("type", ""), out.dtype) if in_8_bits else out.dtype
    bias_dtype = _DTYPES.get(options.get("biasdatatype", ""), built_as(addend_dtype))
    problem = with_epilogue(
        problem,
        packed((out.shape[1], 1), bias_dtype) if "BIAS" in words else None,
        _matrix(groups["C"], False) if beta.strip("-0.?") else None,
        next((_ACTIVATIONS[word] for word in words if word in _ACTIVATIONS), None),
    )
    operands = (a.dtype, b.dtype)
    if is_turned := groups["D"].get("order") != "ORDER_ROW":
        problem, operands = shapes.turned_over(problem), operands[::-1]
    problem = shapes.without_unit_batch(problem)
    if not in_8_bits:
        return problem, remarks
    sides = zip("ba" if is_turned else "ab", ("row", "channel"), strict=True)
    scales = tuple(kind for name, vector in sides for kind in _scale(options, name, vector))
    out_scales = _scale(options, "d", "tensor") if RESULT_DTYPES[out.dtype].is_8_bit else ()
    as_floats = takes_float_sums(problem, out.dtype, scales)
    bare = in_dtypes(
        replace(problem, epilogue=()),
        operands,
        built_as(out.dtype) if as_floats else out.dtype,
        scales,
        out_scales,
    )
    # The addends keep the dtypes that the log gives them.
    steps = (*bare.epilogue[: len(scales)], *problem.epilogue, *bare.epilogue[len(scales) :])
    return replace(bare, epilogue=steps), remarks + [SUMS_REMARK] * as_floats


def _scale(options: _Fields, name: str, vector: str) -> tuple[str, ...]:
    """The kind of a matrix's scale, if it has one."""
    mode = options.get(f"{name}scalemode", "SCALAR_32F")
    if mode not in ("SCALAR_32F", "OUTER_VEC_32F"):
        raise Unsupported("its scales are not supported", NOT_READ, f"scales {mode}")
    return ("tensor" if mode == "SCALAR_32F" else vector,) * (f"{name}scalepointer" in options)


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
