"""A matmul in the column-major terms of BLAS: `D = activation(alpha * op(A) op(B) + beta * C + bias)`.

With FP8 operands the product also takes two scales from device memory, and an FP8 result a third.
"""

from typing import NamedTuple

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES
from tuner.graphs.problem import Problem, Step
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Tensor

# cuBLASLt's GELU is the tanh form.
_ACTIVATIONS = ("relu", "gelu_tanh")
_LARGEST_SIZE = 2**31 - 1
_INT8_MULTIPLE = 4  # of the sizes and leading dimensions
_SCALE_DTYPE = "float32"
_WIDE_FLOAT8 = "float8_e5m2"  # only one operand may have it, and the result only if one does
# With FP8 operands, of a float32 result's bias and an FP8 result's unread C: 16 bits, with the full range.
_USUAL_ADDEND = next(
    name for name, row in FLOAT_DTYPES.items() if row.rounds_sums and not row.has_narrow_range
)


class Matrix(NamedTuple):
    """As it lies in memory, one column after another. Strides count elements."""

    position: int  # among the problem's tensors
    dtype: str
    rows: int
    columns: int
    column_stride: int
    batch_stride: int
    transposed: bool = False  # the product takes its transpose


class Gemm(NamedTuple):
    a: Matrix
    b: Matrix
    d: Matrix
    batch: int
    alpha: float = 1.0
    beta: float = 0.0
    c: Matrix | None = None
    bias: Matrix | None = None  # one column, which is added to each of D's
    activation: str | None = None
    # One number each, or else one for each of D's rows and one for each of its columns.
    a_scale: Matrix | None = None
    b_scale: Matrix | None = None
    d_scale: Matrix | None = None  # one number, after the activation

    @property
    def has_scale_vectors(self) -> bool:
        return any(each and each.rows * each.columns > 1 for each in (self.a_scale, self.b_scale))

    @property
    def c_dtype(self) -> str:
        """C has one even where it is not read."""
        if not DTYPES[self.d.dtype].is_8_bit:
            return self.d.dtype
        return addend.dtype if (addend := self.c or self.bias) else _USUAL_ADDEND


def as_gemm(problem: Problem) -> Gemm | None:
    """None unless one call computes the whole problem, epilogue included, on the tensors as they lie."""
    if problem.conv or problem.out.rank != 3 or not _has_types(problem):
        return None
    # A row-major result is the column-major product of the transposed operands, in the other order.
    return _gemm(problem, (0, 2, 1), 1, 0) or _gemm(problem, (0, 1, 2), 0, 1)


def fusable_steps(problem: Problem) -> int | None:
    """The most leading steps of the epilogue that one call runs; None if not even the product fits one."""
    counts = range(len(problem.epilogue), -1, -1)
    return next(
        (n for n in counts if as_gemm(replace(problem, epilogue=problem.epilogue[:n], constants=()))), None
    )


def _has_types(problem: Problem) -> bool:
    row, out = DTYPES[problem.dtype], problem.out.dtype
    if not row.is_8_bit:
        return out in (problem.dtype, row.sum_dtype)
    if row.is_integer:
        return out == row.sum_dtype
    wide = [problem.a.dtype, problem.b.dtype].count(_WIDE_FLOAT8)
    return wide < 2 and not DTYPES[out].is_integer and wide >= [out].count(_WIDE_FLOAT8)


def _gemm(problem: Problem, axes: tuple[int, ...], first: int, second: int) -> Gemm | None:
    tensors = [tensor.permuted(axes) for tensor in problem.tensors]
    is_float8 = DTYPES[problem.dtype].is_float8
    a, b = _operand(tensors[first], first), _operand(tensors[second], second)
    if is_float8:  # the tensor cores take it only with the sum along memory
        a, b = _turned(tensors[first], first), _matrix(tensors[second], second)
    d = _matrix(tensors[-1], len(tensors) - 1)
    gemm = Gemm(a, b, d, problem.out.shape[0]) if a and b and d else None
    positions = iter(range(2, len(tensors)))
    for step in problem.epilogue:
        if gemm is None or gemm.d_scale or (gemm.activation and step.kind != "mul"):
            return None
        if step.operand is None:
            gemm = _with_step(gemm, step)
            continue
        position = next(positions)
        operand = _matrix(tensors[position], position)
        if step.kind != "mul":
            gemm = _with_addend(gemm, operand, step.value)
        else:
            gemm = _with_scale(gemm, operand) if is_float8 else None
    return gemm if gemm and (not DTYPES[problem.dtype].is_8_bit or _suits_8_bits(gemm)) else None


def _suits_8_bits(gemm: Gemm) -> bool:
    is_integer = DTYPES[gemm.a.dtype].is_integer
    for matrix in filter(None, (gemm.a, gemm.b, gemm.c, gemm.d)):
        multiple = _INT8_MULTIPLE if is_integer else ALIGNMENT_BYTES // DTYPES[matrix.dtype].item_bytes
        if any(size % multiple for size in (matrix.rows, matrix.column_stride, matrix.batch_stride)):
            return False
    if not gemm.has_scale_vectors:
        return True
    sizes = [each and (each.rows, each.columns) for each in (gemm.a_scale, gemm.b_scale)]
    is_outer = sizes == [(gemm.d.rows, 1), (1, gemm.d.columns)]
    return is_outer and gemm.batch == 1 and gemm.d.dtype in FLOAT_DTYPES


def _with_scale(gemm: Gemm, scale: Matrix | None) -> Gemm | None:
    if (
        scale is None
        or scale.dtype != _SCALE_DTYPE
        or scale.batch_stride
        or scale.column_stride != scale.rows
    ):
        return None
    is_number = scale.rows * scale.columns == 1
    if not (gemm.c or gemm.bias or gemm.activation):
        # With one token its scale is a number, and has to leave A's place to the vector of the channels.
        if not gemm.b_scale and scale.rows == 1:
            return gemm._replace(b_scale=scale)
        if not gemm.a_scale and scale.columns == 1:
            return gemm._replace(a_scale=scale)
    return gemm._replace(d_scale=scale) if is_number and DTYPES[gemm.d.dtype].is_8_bit else None


def _with_addend(gemm: Gemm, addend: Matrix | None, factor: float | None) -> Gemm | None:
    if addend is None or addend.rows != gemm.d.rows:
        return None
    as_c = as_bias = addend.dtype == gemm.d.dtype
    if DTYPES[gemm.d.dtype].is_8_bit:
        other = gemm.c or gemm.bias or addend
        as_c = as_bias = DTYPES[addend.dtype].item_bytes == 2 and addend.dtype == other.dtype
    elif DTYPES[gemm.a.dtype].is_float8 and not DTYPES[gemm.d.dtype].rounds_sums:
        as_bias = addend.dtype == _USUAL_ADDEND
    if as_bias and addend.columns == 1 and not gemm.bias and factor is None:
        return gemm._replace(bias=addend)
    beta = 1.0 if factor is None else factor
    fits = as_c and addend.columns == gemm.d.columns and not gemm.c and _is_usable(beta)
    return gemm._replace(c=addend, beta=beta) if fits else None


def _with_step(gemm: Gemm, step: Step) -> Gemm | None:
    if step.kind == "gelu_tanh" and not DTYPES[gemm.d.dtype].rounds_sums:
        return None  # its approximation would show in a float32 result
    if step.kind in _ACTIVATIONS:
        return gemm._replace(activation=step.kind)
    if step.kind != "scale" or step.value is None or gemm.bias:
        return None
    alpha, beta = gemm.alpha * step.value, gemm.beta * step.value
    fits = _is_usable(alpha) and (not gemm.c or _is_usable(beta))
    return gemm._replace(alpha=alpha, beta=beta) if fits else None


def _is_usable(factor: float) -> bool:
    """A factor of zero means that its operand is not read, which would lose a NaN."""
    return DTYPES[_SCALE_DTYPE].smallest <= abs(factor) <= DTYPES[_SCALE_DTYPE].largest


def _operand(tensor: Tensor, position: int) -> Matrix | None:
    return _matrix(tensor, position) or _turned(tensor, position)


def _turned(tensor: Tensor, position: int) -> Matrix | None:
    matrix = _matrix(tensor.permuted((0, 2, 1)), position)
    return matrix and matrix._replace(transposed=True)


def _matrix(tensor: Tensor, position: int) -> Matrix | None:
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = tensor.shape, tensor.strides
    if columns == 1:
        column_stride = rows
    if (rows > 1 and row_stride != 1) or column_stride < rows:
        return None
    if max(batch, columns, column_stride) > _LARGEST_SIZE:
        return None
    return Matrix(position, tensor.dtype, rows, columns, column_stride, batch_stride if batch > 1 else 0)
