"""What a stage means, in plain NumPy. Buffers are arrays of uint8."""

import math
from itertools import product

import numpy as np

from tests.oracle import evaluate_all
from tuner.graphs import dtypes
from tuner.graphs.stages import ALIGNMENT_BYTES, Gather, Ref

DTYPES = {name: dtypes.numpy_dtype(name).type for name in dtypes.DTYPES}

_erf = np.vectorize(math.erf, otypes=[np.float64])


def view(buffers, ref, tensor):
    """The tensor at `ref`, sharing the buffer's memory. NumPy refuses one that does not fit."""
    strides = [stride * tensor.item_bytes for stride in tensor.strides]
    return np.ndarray(tensor.shape, DTYPES[tensor.dtype], buffers[ref.buffer], ref.offset_bytes, strides)


def apply_epilogue(x, epilogue, operands):
    """Run the steps in float64, given an array for each step that has an operand."""
    x, operands = np.asarray(x, np.float64), iter(operands)
    with np.errstate(all="ignore"):
        for step in epilogue:
            match step.kind:
                case "add":
                    x = x + next(operands).astype(np.float64)
                case "add_scaled":
                    x = x + next(operands).astype(np.float64) * step.value
                case "round":
                    x = np.rint(x)
                case "mul":
                    x = x * next(operands).astype(np.float64)
                case "scale":
                    x = x * step.value
                case "relu":
                    x = np.maximum(x, 0)
                case "leaky_relu":
                    x = np.where(x > 0, x, x * step.value)
                case "gelu":
                    x = x / 2 * (1 + _erf(x / math.sqrt(2)))
                case "gelu_tanh":
                    x = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
                case "silu":
                    x = x / (1 + np.exp(-x))
                case "sigmoid":
                    x = 1 / (1 + np.exp(-x))
                case "tanh":
                    x = np.tanh(x)
                case "clamp" | "relu6":
                    x = np.clip(x, *(step.bounds or (0, 6)))
                case "hardsigmoid" | "hardswish":
                    x = np.clip(x + 3, 0, 6) / 6 * (x if step.kind == "hardswish" else 1)
                case _:
                    raise ValueError(f"unknown step {step.kind!r}")
    return x


def _terms(stage, source):
    """For each choice of the summed variables, the term of every target element."""
    shape = stage.target.shape
    variables, in_split = [], np.ones(shape, bool)
    for index, axis in zip(np.indices(shape, sparse=True), stage.axes, strict=True):
        number = index + axis.shift
        in_split &= (number >= 0) & (number < math.prod(axis.split))
        for digit, radix in enumerate(axis.split):
            variables.append(number // math.prod(axis.split[digit + 1 :]) % radix)
    for summed in product(*map(range, stage.sums)):
        values, inside, where = [*variables, *summed], in_split, []
        for coordinate, size in zip(stage.coordinates, source.shape, strict=True):
            position = coordinate.offset + sum(factor * values[number] for number, factor in coordinate.terms)
            inside = inside & (position >= 0) & (position < size)
            where.append(np.clip(position, 0, size - 1))
        yield np.where(inside, source[tuple(where)], np.zeros((), source.dtype))


def run_gather(stage, buffers):
    source = view(buffers, stage.refs[0], stage.source)
    target = view(buffers, stage.refs[-1], stage.target)
    if not stage.sums and not stage.epilogue and source.dtype == target.dtype:
        (target[...],) = _terms(stage, source)
        return
    tensors = [step.operand for step in stage.epilogue if step.operand]
    operands = [view(buffers, ref, tensor) for ref, tensor in zip(stage.refs[1:-1], tensors, strict=True)]
    with np.errstate(all="ignore"):
        total = sum(term.astype(np.float64) for term in _terms(stage, source))
        values = apply_epilogue(total, stage.epilogue, operands).astype(np.float32)
        target[...] = dtypes.rounded(values, stage.target.dtype)


def run_stage(stage, buffers):
    if isinstance(stage, Gather):
        run_gather(stage, buffers)
        return
    assert all(ref.offset_bytes % ALIGNMENT_BYTES == 0 for ref in stage.refs)
    arrays = [view(buffers, *each) for each in zip(stage.refs, stage.problem.tensors, strict=True)]
    count = len(stage.problem.inputs)
    for part in range(1, getattr(stage, "parts", 1)):
        view(buffers, Ref(stage.refs[-1].buffer, part * arrays[-1].nbytes), stage.problem.out)[...] = 0
    with np.errstate(all="ignore"):
        for out, values in zip(arrays[count:], evaluate_all(stage.problem, arrays[:count]), strict=True):
            out[...] = dtypes.rounded(values, out.dtype.name)
