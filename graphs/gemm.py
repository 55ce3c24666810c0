"""A matmul in the column-major terms of BLAS: `D = activation(alpha * op(A) op(B) + beta * C + bias)`."""

from typing import NamedTuple

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import Problem, Step
from tuner.graphs.tensor import Tensor

# cuBLASLt's GELU is the tanh form.
_ACTIVATIONS = ("relu", "gelu_tanh")
_LARGEST_SIZE = 2**31 - 1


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


def as_gemm(problem: Problem) -> Gemm | None:
    """None unless one call computes the whole problem, epilogue included, on the tensors as they lie."""
    if problem.conv or problem.out.rank != 3 or problem.out.dtype not in (problem.dtype, "float32"):
        return None
    # A row-major result is the column-major product of the transposed operands, in the other order.
    return _gemm(problem, (0, 2, 1), 1, 0) or _gemm(problem, (0, 1, 2), 0, 1)


def fusable_steps(problem: Problem) -> int | None:
    """The most leading steps of the epilogue that one call runs; None if not even the product fits one."""
    counts = range(len(problem.epilogue), -1, -1)
    return next(
        (n for n in counts if as_gemm(replace(problem, epilogue=problem.epilogue[:n], constants=()))), None
    )


def _gemm(problem: Problem, axes: tuple[int, ...], first: int, second: int) -> Gemm | None:
    tensors = [tensor.permuted(axes) for tensor in problem.tensors]
    a, b = _operand(tensors[first], first), _operand(tensors[second], second)
    d = _matrix(tensors[-1], len(tensors) - 1)
    gemm = Gemm(a, b, d, problem.out.shape[0]) if a and b and d else None
    positions = iter(range(2, len(tensors)))
    for step in problem.epilogue:
        if gemm is None or gemm.activation:
            return None
        if step.kind == "add":
            position = next(positions)
            gemm = _with_addend(gemm, _matrix(tensors[position], position))
        else:
            gemm = _with_step(gemm, step)
    return gemm


def _with_addend(gemm: Gemm, addend: Matrix | None) -> Gemm | None:
    if addend is None or (addend.dtype, addend.rows) != (gemm.d.dtype, gemm.d.rows):
        return None
    if addend.columns == 1 and not gemm.bias:
        return gemm._replace(bias=addend)
    return gemm._replace(c=addend, beta=1.0) if addend.columns == gemm.d.columns and not gemm.c else None


def _with_step(gemm: Gemm, step: Step) -> Gemm | None:
    if step.kind == "gelu_tanh" and not DTYPES[gemm.d.dtype].rounds_sums:
        return None  # its approximation would show in a float32 result
    if step.kind in _ACTIVATIONS:
        return gemm._replace(activation=step.kind)
    if step.kind != "scale" or step.value is None or gemm.bias:
        return None
    alpha, beta, single = gemm.alpha * step.value, gemm.beta * step.value, DTYPES["float32"]
    # A factor of zero means that its operand is not read, which would lose a NaN.
    fit = (single.smallest <= abs(factor) <= single.largest for factor in (alpha, beta if gemm.c else 1))
    return gemm._replace(alpha=alpha, beta=beta) if all(fit) else None


def _operand(tensor: Tensor, position: int) -> Matrix | None:
    turned = _matrix(tensor.permuted((0, 2, 1)), position)
    return _matrix(tensor, position) or (turned and turned._replace(transposed=True))


def _matrix(tensor: Tensor, position: int) -> Matrix | None:
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = tensor.shape, tensor.strides
    if columns == 1:
        column_stride = rows
    if (rows > 1 and row_stride != 1) or column_stride < rows:
        return None
    if max(batch, columns, column_stride) > _LARGEST_SIZE:
        return None
    return Matrix(position, tensor.dtype, rows, columns, column_stride, batch_stride if batch > 1 else 0)
