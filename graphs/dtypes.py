"""The dtypes, one row each. Other code asks a row for the property that it means."""

from collections.abc import Collection
from functools import cache
from typing import Literal

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from tuner.graphs.errors import InputError


class Dtype(Struct, frozen=True):
    """Its key in `DTYPES` is its name in NumPy, CuPy, PyTorch and common.cuh."""

    item_bytes: int
    roundoff: float  # of a value's own size; 0 for integers
    smallest: float  # what underflow may lose. Engines flush the subnormals of the dtypes with a wide range
    largest: float
    tensor_core_rate: float  # as a multiple of float16's; 0 if it is no operand of products
    tensor_cores_since: int  # the first architecture that has them for it
    spellings: tuple[str, ...]  # what else users call it, the short label first
    cudnn_name: str  # in the frontend's `data_type`
    cudnn_code: int  # in cudnnDataType_t
    kernel_code: int | None = None  # in the enum of verify.cu; None until that can read and write it
    onnx_code: int | None = None  # in TensorProto.DataType
    miopen_verb: str | None = None  # of MIOpenDriver's convolutions
    cuda_name: str | None = None  # in cudaDataType_t, less CUDA_
    torch_code: int | None = None  # in c10::ScalarType
    needs_tf32: bool = False  # tensor cores take it only by dropping bits
    kind: Literal["float", "integer", "bool"] = "float"
    signed: bool = True
    sum_dtype: str = "float32"  # in which products of it are added up

    @property
    def is_integer(self) -> bool:
        return self.kind != "float"

    @property
    def is_8_bit(self) -> bool:
        """Whether it is one of the 8-bit operands of products. A value rounded to one of them saturates."""
        return self.item_bytes == 1 and self.tensor_core_rate > 0

    @property
    def is_float8(self) -> bool:
        return self.is_8_bit and not self.is_integer

    @property
    def is_signed_byte(self) -> bool:
        return self.is_8_bit and self.is_integer and self.signed

    @property
    def least(self) -> float:
        return -self.largest - self.is_integer if self.signed else 0

    @property
    def rounds_sums(self) -> bool:
        """Whether a 32-bit sum loses bits when it is stored in this dtype."""
        return self.item_bytes < DTYPES["float32"].item_bytes

    @property
    def has_narrow_range(self) -> bool:
        """Whether it has fewer exponents than a float32 sum."""
        return self.largest < DTYPES["float32"].largest / 2


DTYPES = {
    "float16": Dtype(
        2, 2**-11, 2**-25, 65504.0, 1, 70, ("fp16", "f16", "half"),
        cudnn_name="HALF", cudnn_code=2, kernel_code=0, onnx_code=10, miopen_verb="convfp16",
        cuda_name="R_16F", torch_code=5,
    ),
    "bfloat16": Dtype(
        2, 2**-8, 2**-126, (2 - 2**-7) * 2**127, 1, 80, ("bf16", "bfp16"),
        cudnn_name="BFLOAT16", cudnn_code=9, kernel_code=1, onnx_code=16, miopen_verb="convbfp16",
        cuda_name="R_16BF", torch_code=15,
    ),
    "float32": Dtype(
        4, 2**-24, 2**-126, (2 - 2**-23) * 2**127, 0.5, 80, ("fp32", "f32", "float", "single"),
        cudnn_name="FLOAT", cudnn_code=0, kernel_code=2, onnx_code=1, miopen_verb="conv", needs_tf32=True,
        cuda_name="R_32F", torch_code=6,
    ),
    "int8": Dtype(
        1, 0, 0.5, 127, 2, 75, ("int8", "i8", "s8"),
        cudnn_name="INT8", cudnn_code=3, kernel_code=4, onnx_code=3, miopen_verb="convint8",
        cuda_name="R_8I", torch_code=1, kind="integer", sum_dtype="int32",
    ),
    "float8_e4m3fn": Dtype(
        1, 2**-4, 2**-10, 448.0, 2, 89, ("e4m3", "fp8", "f8", "e4m3fn", "fp8_e4m3", "f8_e4m3"),
        cudnn_name="FP8_E4M3", cudnn_code=12, kernel_code=5,
        onnx_code=17, cuda_name="R_8F_E4M3", torch_code=24,
    ),
    "float8_e5m2": Dtype(
        1, 2**-3, 2**-17, 57344.0, 2, 89, ("e5m2", "bf8", "fp8_e5m2", "f8_e5m2"),
        cudnn_name="FP8_E5M2", cudnn_code=13, kernel_code=6,
        onnx_code=19, cuda_name="R_8F_E5M2", torch_code=23,
    ),
    "int32": Dtype(
        4, 0, 0.5, 2**31 - 1, 0, 0, ("int32", "i32", "s32"),
        cudnn_name="INT32", cudnn_code=4, kernel_code=7, onnx_code=6,
        cuda_name="R_32I", torch_code=3, kind="integer",
    ),
    "int64": Dtype(
        8, 0, 0.5, 2**63 - 1, 0, 0, ("int64", "i64", "s64"),
        cudnn_name="INT64", cudnn_code=10, onnx_code=7, cuda_name="R_64I", torch_code=4, kind="integer",
    ),
    "uint8": Dtype(
        1, 0, 0.5, 255, 0, 0, ("uint8", "u8"),
        cudnn_name="UINT8", cudnn_code=6, onnx_code=2, cuda_name="R_8U", torch_code=0, kind="integer",
        signed=False,
    ),
    "bool": Dtype(
        1, 0, 0.5, 1, 0, 0, ("bool",),
        cudnn_name="BOOLEAN", cudnn_code=11, onnx_code=9, torch_code=11, kind="bool", signed=False,
    ),
}  # fmt: skip

# The operands of forward convolutions and matmuls.
OPERAND_DTYPES = {name: row for name, row in DTYPES.items() if row.tensor_core_rate}
# Those that gradients and norms take too.
FLOAT_DTYPES = {name: row for name, row in OPERAND_DTYPES.items() if not row.is_8_bit}
# The results of products, and the operands of their epilogues.
RESULT_DTYPES = OPERAND_DTYPES | {row.sum_dtype: DTYPES[row.sum_dtype] for row in OPERAND_DTYPES.values()}


def product_dtype(operand_dtype: str) -> str:
    """The dtype of a product's result unless another is asked for. Eight bits would hold no sum."""
    row = DTYPES[operand_dtype]
    return row.sum_dtype if row.is_8_bit else operand_dtype


def can_multiply(a_dtype: str, b_dtype: str) -> bool:
    return a_dtype == b_dtype or (DTYPES[a_dtype].is_float8 and DTYPES[b_dtype].is_float8)


def dtype_choices(among: Collection[str] = DTYPES) -> str:
    """Such as "float16, bfloat16 or float32", for messages."""
    *others, last = among
    return f"{', '.join(others)} or {last}"


def checked_dtype(name: str, dtype: str, among: Collection[str] = DTYPES) -> str:
    if dtype not in among:
        raise InputError(f"{name} has dtype {dtype}; convert it to one of {', '.join(among)}")
    return dtype


@cache
def numpy_dtype(name: str) -> np.dtype:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def rounded(values: npt.ArrayLike, dtype: str) -> np.ndarray:
    """As a result is stored: to nearest, ties to even. Integers and 8-bit floats saturate.

    NaN gives 0 in an integer.
    """
    row, array = DTYPES[dtype], np.asarray(values)
    if row.kind == "bool" or array.dtype == numpy_dtype(dtype):
        return array.astype(numpy_dtype(dtype))
    if row.is_integer or row.is_8_bit:
        # The largest int64 is no float64, and would round up to one that is out of range.
        top = row.largest if float(row.largest) == row.largest else np.nextafter(float(row.largest), 0)
        array = np.clip(array.astype(np.float64), row.least, top)
        if row.is_integer:
            array = np.rint(np.nan_to_num(array))
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(numpy_dtype(dtype))
