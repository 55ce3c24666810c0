"""cuBLASLt's C interface. The constants are those of its headers, under the same names."""

import ctypes
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from tuner.cuda.driver import on_device
from tuner.errors import CudaError, OutOfMemoryError, UnsupportedError
from tuner.graphs.dtypes import RESULT_DTYPES
from tuner.providers.cudnn.library import cublaslt, frontend

CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF = 0, 2, 14
CUDA_R_8I, CUDA_R_32I, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2 = 3, 10, 28, 29
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32I, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 72, 77
CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F = 3

CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_RELU = 1, 2
CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_GELU = 4, 32

CUBLASLT_REDUCTION_SCHEME_NONE, CUBLASLT_REDUCTION_SCHEME_INPLACE = 0, 1
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_MASK = 2, 7

CUBLASLT_CLUSTER_SHAPE_AUTO, CUBLASLT_CLUSTER_SHAPE_1x1x1 = 0, 2
CUBLASLT_CLUSTER_SHAPE_2x1x1, CUBLASLT_CLUSTER_SHAPE_4x1x1 = 3, 4
CUBLASLT_CLUSTER_SHAPE_1x2x1, CUBLASLT_CLUSTER_SHAPE_2x2x1, CUBLASLT_CLUSTER_SHAPE_1x4x1 = 5, 6, 8

CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK = 0xFE
CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F = 0x100

DATA_TYPES: dict[str, int] = {name: globals()[f"CUDA_{row.cuda_name}"] for name, row in RESULT_DTYPES.items()}


class Status(IntEnum):
    CUBLAS_STATUS_NOT_INITIALIZED = 1
    CUBLAS_STATUS_ALLOC_FAILED = 3
    CUBLAS_STATUS_INVALID_VALUE = 7
    CUBLAS_STATUS_ARCH_MISMATCH = 8
    CUBLAS_STATUS_EXECUTION_FAILED = 13
    CUBLAS_STATUS_INTERNAL_ERROR = 14
    CUBLAS_STATUS_NOT_SUPPORTED = 15


# Each attribute is its number and its C type.
Attribute = tuple[int, Any]

CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5, ctypes.c_int32
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6, c_int64

CUBLASLT_MATMUL_DESC_TRANSA = 3, ctypes.c_int32
CUBLASLT_MATMUL_DESC_TRANSB = 4, ctypes.c_int32
CUBLASLT_MATMUL_DESC_EPILOGUE = 7, ctypes.c_uint32
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8, c_void_p
CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE = 10, c_int64
CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17, c_void_p
CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18, c_void_p
CUBLASLT_MATMUL_DESC_D_SCALE_POINTER = 20, c_void_p
CUBLASLT_MATMUL_DESC_FAST_ACCUM = 25, ctypes.c_int8
CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE = 26, ctypes.c_int32
CUBLASLT_MATMUL_DESC_A_SCALE_MODE = 31, ctypes.c_int32
CUBLASLT_MATMUL_DESC_B_SCALE_MODE = 32, ctypes.c_int32

CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1, c_uint64
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3, ctypes.c_uint32
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5, ctypes.c_uint32
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6, ctypes.c_uint32
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7, ctypes.c_uint32
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8, ctypes.c_uint32

CUBLASLT_ALGO_CAP_SPLITK_SUPPORT = 0, ctypes.c_int32
CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK = 1, ctypes.c_uint32
CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT = 2, ctypes.c_uint32
CUBLASLT_ALGO_CAP_TILE_IDS = 6, ctypes.c_uint32
CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX = 7, ctypes.c_int32
CUBLASLT_ALGO_CAP_STAGES_IDS = 13, ctypes.c_uint32
CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS = 15, c_uint64

CUBLASLT_ALGO_CONFIG_ID = 0, ctypes.c_int32
CUBLASLT_ALGO_CONFIG_TILE_ID = 1, ctypes.c_uint32
CUBLASLT_ALGO_CONFIG_SPLITK_NUM = 2, ctypes.c_int32
CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME = 3, ctypes.c_uint32
CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING = 4, ctypes.c_uint32
CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION = 5, ctypes.c_uint32
CUBLASLT_ALGO_CONFIG_STAGES_ID = 6, ctypes.c_uint32
CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID = 7, ctypes.c_uint16
CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID = 8, ctypes.c_uint16


class Algo(ctypes.Structure):
    _fields_ = (("data", c_uint64 * 8),)


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", Algo),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


_SETS = (c_void_p, c_int, c_void_p, c_size_t)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (c_void_p,),
    "cublasLtMatrixLayoutCreate": (c_void_p, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": _SETS,
    "cublasLtMatrixLayoutDestroy": (c_void_p,),
    "cublasLtMatmulDescCreate": (c_void_p, c_int, c_int),
    "cublasLtMatmulDescSetAttribute": _SETS,
    "cublasLtMatmulDescDestroy": (c_void_p,),
    "cublasLtMatmulPreferenceCreate": (c_void_p,),
    "cublasLtMatmulPreferenceSetAttribute": _SETS,
    "cublasLtMatmulPreferenceDestroy": (c_void_p,),
    "cublasLtMatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, c_void_p, c_void_p),
    "cublasLtMatmulAlgoInit": (c_void_p, *[c_int] * 7, c_void_p),
    "cublasLtMatmulAlgoCheck": (c_void_p,) * 8,
    "cublasLtMatmulAlgoCapGetAttribute": (*_SETS, c_void_p),
    "cublasLtMatmulAlgoConfigSetAttribute": _SETS,
    "cublasLtMatmulAlgoConfigGetAttribute": (*_SETS, c_void_p),
    "cublasLtMatmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}


@cache
def function(name: str) -> Any:
    """From the file that cuDNN calls, whose version is in the cache key."""
    frontend()
    return ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])((name, cublaslt()))


def call(name: str, *arguments: Any) -> None:
    if status := function(name)(*arguments):
        raise failure(name, status)


def failure(name: str, status: int) -> CudaError:
    text = next((each.name for each in Status if each == status), f"cuBLAS status {status}")
    if status == Status.CUBLAS_STATUS_ALLOC_FAILED:
        return OutOfMemoryError(name, text)
    declined = text.endswith(("NOT_SUPPORTED", "INVALID_VALUE", "ARCH_MISMATCH"))
    return (UnsupportedError if declined else CudaError)(name, text)


def set_attribute(owner: str, target: Any, attribute: Attribute, value: int) -> None:
    number, kind = attribute
    call(f"cublasLt{owner}SetAttribute", target, number, byref(kind(value)), ctypes.sizeof(kind))


@cache
def handle(ordinal: int) -> int:
    """It holds no stream and no workspace, so all threads share it. It is never destroyed."""
    made = c_void_p()
    with on_device(ordinal):
        call("cublasLtCreate", byref(made))
    return made.value or 0
