"""What all readers do with 8-bit entries. One that no problem can express is skipped, not an error."""

from collections.abc import Sequence
from functools import lru_cache

from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, OPERAND_DTYPES, can_multiply, dtype_choices
from tuner.graphs.errors import InputError
from tuner.graphs.precisions import STAND_IN, retyped
from tuner.graphs.problem import Problem
from tuner.graphs.readers.reading import BAD_DTYPE, Reading, Unsupported
from tuner.graphs.readers.spellings import listed_dtype

NOT_FORWARD = "8 bits are only for forward convolutions and matmuls"
FAST_REMARK = "some calls accumulate fast; pass --fast-accumulation to let their plans do so too"
SUMS_REMARK = "an int32 result with a scale, bias, residual or activation is read as float32"


def check_operands(dtypes: Sequence[str]) -> None:
    if not can_multiply(dtypes[0], dtypes[-1]):
        message = f"the operands' dtypes differ ({dtypes[0]} and {dtypes[-1]}); only FP8 can be mixed"
        raise Unsupported(message, BAD_DTYPE, f"{dtypes[0]} with {dtypes[-1]}")


def float_dtype(text: str) -> str:
    """For what has no form in 8 bits."""
    if (dtype := listed_dtype(text)) not in FLOAT_DTYPES:
        raise Unsupported(f"{NOT_FORWARD}; use {dtype_choices(FLOAT_DTYPES)}", BAD_DTYPE, text)
    return dtype


def built_as(dtype: str) -> str:
    """The dtype in which to build a layer, before `in_dtypes`."""
    return dtype if dtype in FLOAT_DTYPES else STAND_IN


def forward_only(dtype: str, directions: Sequence[str], reading: Reading) -> Sequence[str]:
    """Those of the directions that operands of this dtype have."""
    if not DTYPES[dtype].is_8_bit or list(directions) == ["fprop"]:
        return directions
    if "fprop" not in directions and "all" not in directions:
        raise Unsupported(f"{NOT_FORWARD}, not for {directions[0]}", NOT_FORWARD, "gradient")
    reading.remark(f"{NOT_FORWARD}, so their gradients are left out")
    return ["fprop"]


def takes_float_sums(layer: Problem, out_dtype: str, scales: Sequence[str] = ()) -> bool:
    """Whether another library's int32 result has to be read as float32. See SUMS_REMARK."""
    return out_dtype not in OPERAND_DTYPES and bool(layer.epilogue or scales)


@lru_cache(maxsize=4096)
def in_dtypes(
    layer: Problem,
    operands: tuple[str, ...],
    out_dtype: str | None,
    scales: tuple[str, ...] = (),
    out_scales: tuple[str, ...] = (),
    bias_dtype: str | None = None,
) -> Problem:
    """As `retyped`."""
    check_operands(operands)
    if DTYPES[operands[0]].is_8_bit and layer.op == "conv_dgrad":
        raise Unsupported(f"{NOT_FORWARD}, not for transposed ones", NOT_FORWARD, "transposed convolution")
    try:
        return retyped(layer, operands, out_dtype, scales, out_scales, bias_dtype)
    except InputError as error:
        kind = ">".join(filter(None, (operands[0], out_dtype)))
        raise Unsupported(str(error), "scales or dtypes that no problem can have", kind) from None
