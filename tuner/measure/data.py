"""Random inputs on the device, in buffers that show a stray read or write."""

from math import prod, sqrt

from graphs.problem import Problem
from graphs.tensor import Tensor
from tuner.measure.launch import DTYPE_CODES, allocate, blocks_for, launch, pack, pack_layout, set_bytes

GUARD_BYTES = 64 * 1024
POISON = 0xFF  # repeated, it is NaN in every dtype; as in verify.cu

# Large enough that a lost addend shows, and small enough not to hide the contraction's errors.
_ADDEND_SCALE = 0.5


class GuardedBuffer:
    """`size_bytes` at a 256-byte aligned `pointer`, between two guards. All of it starts as poison."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._memory = allocate(guarded_bytes(size_bytes))
        self.pointer: int = self._memory.ptr + GUARD_BYTES
        self.poison()

    def poison(self, size_bytes: int | None = None) -> None:
        """Poison the buffer and its guards, or as much as a buffer of only `size_bytes` would have."""
        size_bytes = self.size_bytes if size_bytes is None else size_bytes
        set_bytes(self.pointer - GUARD_BYTES, POISON, guarded_bytes(size_bytes))


def guarded_bytes(size_bytes: int) -> int:
    """What a `GuardedBuffer` allocates: a whole number of 8-byte words, so that it can be hashed."""
    return -(-size_bytes // 8) * 8 + 2 * GUARD_BYTES


def fill_random(pointer: int, tensor: Tensor, seed: int, scale: float) -> None:
    """Write uniform values of mean 0 and standard deviation `scale`, leaving any gaps alone."""
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    job = pack(pointer, DTYPE_CODES[tensor.dtype], prod(shape), seed % 2**63, scale * sqrt(3))
    launch("fill_random", blocks_for(prod(shape)), job + pack_layout(shape, tensor.strides, tensor.order))


def fill_inputs(problem: Problem, buffers: list[GuardedBuffer], seed: int) -> None:
    """Fill a buffer for each input so that the contraction's result has about unit variance."""
    # Both operands take half of the shrinking, which keeps float16 clear of its subnormals.
    scales = [problem.sum_length**-0.25] * 2
    scales += [_ADDEND_SCALE if step.kind == "add" else 1.0 for step in problem.epilogue if step.operand]
    for position, (buffer, tensor, scale) in enumerate(zip(buffers, problem.inputs, scales, strict=True)):
        fill_random(buffer.pointer, tensor, seed * len(buffers) + position, scale)


def random_inputs(problem: Problem, seed: int = 0) -> list[GuardedBuffer]:
    """A buffer for each of `problem.inputs`, with NaN in its guards and gaps."""
    buffers = [GuardedBuffer(tensor.span_bytes) for tensor in problem.inputs]
    fill_inputs(problem, buffers, seed)
    return buffers
