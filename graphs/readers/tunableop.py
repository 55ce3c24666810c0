"""The GEMM signatures in PyTorch's TunableOp files, untuned or with results."""

import re
from functools import lru_cache

from tuner.graphs.errors import InputError
from tuner.graphs.problem import Problem
from tuner.graphs.readers import shapes
from tuner.graphs.readers.line import content_lines
from tuner.graphs.readers.quantised import built_as, float_dtype, forward_only, in_dtypes
from tuner.graphs.readers.reading import BAD_DTYPE, NO_PRODUCT, Reading, Unsupported
from tuner.graphs.readers.spellings import TF32_REMARK, listed_dtype, whole_number
from tuner.graphs.workload import Item, in_direction

SIGNATURE = re.compile(r'^[ "]{0,8}(?:\w{0,40}TunableOp_|Validator"?[,;\t])', re.MULTILINE)

_OPERATOR = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched)TunableOp_(.+)_([NT]{2})")
_SIZES = re.compile(r"([nt])([nt])_(-?\d+)_(-?\d+)_(-?\d+)(?:_B_(-?\d+))?(?:_ld_(\d+)_(\d+)_(\d+))?")
_SCALED_OPERATOR = re.compile(
    r"ScaledGemmTunableOp_(Float\d_\w+?)_(Float\d_\w+?)_((?:Float\d_\w+?)|[^_]+)_([NT]{2})"
)
_SCALED_TAIL = re.compile(r"(.*?)(?:_rw_([01]))?(?:_bias_(\w+))?")


def read_tunableop(text: str, reading: Reading) -> None:
    for number, line in content_lines(text):
        operator, signature, *_ = (cell.strip('" ') for cell in [*re.split("[,;\t]", line, maxsplit=2), ""])
        if operator.startswith("ScaledGemm"):
            reading.take(number, _scaled_items, operator, signature, number, reading)
        elif operator.startswith("Gemm"):
            reading.take(number, _items, operator, signature, number, reading)
        # Validator rows are the file's header: the versions that wrote it.
        elif operator != "Validator" and line.strip(',;\t" '):
            reading.skip(number, NO_PRODUCT)


def _items(operator: str, signature: str, number: int, reading: Reading) -> list[Item]:
    if "_tf32_" in operator:
        reading.remark(TF32_REMARK)
    return in_direction(
        Item(f"{reading.name}:{number}", _problem(operator, signature)), reading.defaults.direction
    )


def _scaled_items(operator: str, signature: str, number: int, reading: Reading) -> list[Item]:
    """A call of `torch._scaled_mm`. Older releases say nothing of its scales or its bias."""
    kind, tail = _SCALED_OPERATOR.fullmatch(operator[:200]), _SCALED_TAIL.fullmatch(signature[:200])
    if not kind or not tail:
        raise Unsupported("its dtypes are not supported", BAD_DTYPE, "ScaledGemm")
    operands, out_dtype = (listed_dtype(kind[2]), listed_dtype(kind[1])), listed_dtype(kind[3])
    forward_only(operands[0], [reading.defaults.direction], reading)
    bias_dtype = None if tail[3] in (None, "None") else listed_dtype(tail[3])
    layer = _problem(
        f"Gemm{'AndBias' * bool(bias_dtype)}TunableOp_{built_as(operands[0])}_{kind[4]}", tail[1]
    )
    scales = ("row", "channel") if tail[2] == "1" else ("tensor", "tensor")
    return [Item(f"{reading.name}:{number}", in_dtypes(layer, operands, out_dtype, scales, (), bias_dtype))]


@lru_cache(maxsize=4096)
def _problem(operator: str, signature: str) -> Problem:
    kind, sizes = _OPERATOR.fullmatch(operator), _SIZES.fullmatch(signature)
    if not kind or not sizes:
        raise InputError(
            f"{operator[:60]},{signature[:60]} is no signature that PyTorch writes; "
            "one is GemmTunableOp_Half_TN,tn_M_N_K_ld_LDA_LDB_LDC"
        )
    dtype = float_dtype(kind[2])
    if kind[3].lower() != sizes[1] + sizes[2] or (kind[1] == "GemmStridedBatched") != bool(sizes[6]):
        raise InputError(f"{operator[:60]} and {signature[:60]} disagree on the transposes or the batch")
    # BLAS is column-major, so PyTorch asks it for the transposed product: the operands change places.
    n, m, k, batch, ldb, lda, ldc = (
        whole_number(name, text or "1", 1)
        for name, text in zip(("m", "n", "k", "B", "lda", "ldb", "ldc"), sizes.groups()[2:], strict=True)
    )
    lead = (batch,) if batch > 1 else ()
    return shapes.product(
        (*lead, m, k),
        (*lead, k, n),
        dtype,
        (sizes[2] == "t", sizes[1] == "t"),
        (lda, ldb, ldc) if sizes[7] else (None, None, None),
        has_bias=kind[1] == "GemmAndBias",
    )
