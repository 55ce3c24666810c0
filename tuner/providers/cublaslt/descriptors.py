"""A matmul as cuBLASLt's descriptors. Making them needs no device."""

import weakref
from ctypes import byref, c_float, c_void_p

from tuner.graphs.gemm import Gemm, Matrix
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.providers.cublaslt import api

_ACTIVATIONS = {None: 0, "relu": api.CUBLASLT_EPILOGUE_RELU, "gelu_tanh": api.CUBLASLT_EPILOGUE_GELU}


class Descriptor:
    """`kind` is the middle of its functions' names. ctypes passes it as its pointer."""

    def __init__(self, kind: str, *arguments: int) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        api.call(f"cublasLt{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, api.function(f"cublasLt{kind}Destroy"), self._as_parameter_).atexit = False

    def set(self, attribute: api.Attribute, value: int) -> None:
        api.set_attribute(self._kind, self, attribute, value)


class Matmul:
    """The descriptors of one call. With `tf32`, float32 operands may be cut to TF32."""

    def __init__(self, gemm: Gemm, tf32: bool) -> None:
        self.gemm, self.tf32 = gemm, tf32
        self.compute_type = api.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else api.CUBLAS_COMPUTE_32F
        self.matrices = (gemm.a, gemm.b, gemm.c or gemm.d, gemm.d)  # with a beta of 0, C is not read
        self.layouts = tuple(_layout(matrix, gemm.batch) for matrix in self.matrices)
        self.alpha, self.beta = c_float(gemm.alpha), c_float(gemm.beta)
        self.operation = operation = Descriptor("MatmulDesc", self.compute_type, api.CUDA_R_32F)
        for attribute, matrix in (
            (api.CUBLASLT_MATMUL_DESC_TRANSA, gemm.a),
            (api.CUBLASLT_MATMUL_DESC_TRANSB, gemm.b),
        ):
            operation.set(attribute, api.CUBLAS_OP_T if matrix.transposed else api.CUBLAS_OP_N)
        epilogue = _ACTIVATIONS[gemm.activation] | (api.CUBLASLT_EPILOGUE_BIAS if gemm.bias else 0)
        operation.set(api.CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue or api.CUBLASLT_EPILOGUE_DEFAULT)
        if gemm.bias:
            # Until a launch sets the real one, it only tells the heuristics and the check its alignment.
            operation.set(api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, ALIGNMENT_BYTES)
            operation.set(api.CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, gemm.bias.batch_stride)


def preference(workspace_bytes: int, reduction_schemes: int) -> Descriptor:
    made = Descriptor("MatmulPreference")
    made.set(api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes)
    made.set(api.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction_schemes)
    for attribute in (
        api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
        api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    ):
        made.set(attribute, ALIGNMENT_BYTES)
    return made


def _layout(matrix: Matrix, batch: int) -> Descriptor:
    sizes = (matrix.rows, matrix.columns, matrix.column_stride)
    layout = Descriptor("MatrixLayout", api.DATA_TYPES[matrix.dtype], *sizes)
    layout.set(api.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)
    layout.set(api.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride)
    return layout
