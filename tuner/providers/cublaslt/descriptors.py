"""A matmul as cuBLASLt's descriptors. Making them needs no device."""

import weakref
from ctypes import byref, c_float, c_int32, c_void_p

from tuner.graphs.dtypes import DTYPES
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
    """The descriptors of one call. If `relaxed`, float32 is cut to TF32, and FP8 accumulates fast."""

    def __init__(self, gemm: Gemm, relaxed: bool) -> None:
        row = DTYPES[gemm.a.dtype]
        self.gemm, self.relaxed = gemm, relaxed
        self.tf32, self.fast_accumulation = relaxed and row.needs_tf32, relaxed and row.is_float8
        self.compute_type = api.CUBLAS_COMPUTE_32F_FAST_TF32 if self.tf32 else api.CUBLAS_COMPUTE_32F
        self.scale_type = api.DATA_TYPES[row.sum_dtype]
        self.alpha: c_float | c_int32 = c_float(gemm.alpha)
        self.beta: c_float | c_int32 = c_float(gemm.beta)
        if row.is_integer:
            self.compute_type, self.alpha, self.beta = api.CUBLAS_COMPUTE_32I, c_int32(1), c_int32(0)
        unread = gemm.d._replace(dtype=gemm.c_dtype)  # with a beta of 0
        self.matrices = (gemm.a, gemm.b, gemm.c or unread, gemm.d)
        self.layouts = tuple(_layout(matrix, gemm.batch) for matrix in self.matrices)
        self.operation = operation = Descriptor("MatmulDesc", self.compute_type, self.scale_type)
        for attribute, matrix in (
            (api.CUBLASLT_MATMUL_DESC_TRANSA, gemm.a),
            (api.CUBLASLT_MATMUL_DESC_TRANSB, gemm.b),
        ):
            operation.set(attribute, api.CUBLAS_OP_T if matrix.transposed else api.CUBLAS_OP_N)
        epilogue = _ACTIVATIONS[gemm.activation] | (api.CUBLASLT_EPILOGUE_BIAS if gemm.bias else 0)
        operation.set(api.CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue or api.CUBLASLT_EPILOGUE_DEFAULT)
        pointed = (
            (api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias),
            (api.CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.a_scale),
            (api.CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.b_scale),
            (api.CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, gemm.d_scale),
        )
        # The attributes that hold a tensor's address, with its position.
        self.pointed = [(address, matrix.position) for address, matrix in pointed if matrix]
        for address, _ in self.pointed:
            # Until a launch sets the real one, it only tells the heuristics and the check its alignment.
            operation.set(address, ALIGNMENT_BYTES)
        if gemm.bias:
            operation.set(api.CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, gemm.bias.batch_stride)
            if row.is_float8:
                operation.set(api.CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, api.DATA_TYPES[gemm.bias.dtype])
        if gemm.has_scale_vectors:
            for attribute in (api.CUBLASLT_MATMUL_DESC_A_SCALE_MODE, api.CUBLASLT_MATMUL_DESC_B_SCALE_MODE):
                operation.set(attribute, api.CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F)
        if self.fast_accumulation:
            operation.set(api.CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1)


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
