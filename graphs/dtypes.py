"""The dtypes, one row each. Other code asks a row for the property that it means."""

from functools import cache

import numpy as np
from msgspec import Struct

from tuner.graphs.errors import InputError


class Dtype(Struct, frozen=True):
    """Its key in `DTYPES` is its name in NumPy, CuPy, PyTorch and common.cuh."""

    item_bytes: int
    roundoff: float
    smallest: float  # what underflow may lose. Engines flush the subnormals of the dtypes with a wide range
    largest: float
    tensor_core_rate: float  # as a multiple of float16's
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

    @property
    def rounds_sums(self) -> bool:
        """Whether a float32 sum loses bits when it is stored in this dtype."""
        return self.roundoff > DTYPES["float32"].roundoff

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
}  # fmt: skip


def dtype_choices() -> str:
    """Such as "float16, bfloat16 or float32", for messages."""
    *others, last = DTYPES
    return f"{', '.join(others)} or {last}"


def checked_dtype(name: str, dtype: str) -> str:
    if dtype not in DTYPES:
        raise InputError(f"{name} has dtype {dtype}; convert it to one of {', '.join(DTYPES)}")
    return dtype


@cache
def numpy_dtype(name: str) -> np.dtype:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))
