"""Running generated kernels in Triton's interpreter, with every access checked against the buffers.

Triton chooses to interpret when it is imported, so this happens in a process of its own.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np

from tuner.graphs.dtypes import numpy_dtype, rounded
from tuner.providers.triton.compiler import python_function
from tuner.providers.triton.source import TO_INT8
from tuner.providers.triton.steps import EXP2, FROM_INT32, RECIPROCAL, ROUND

_FLOAT8 = {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
# What the PTX manual says of each piece of assembly. Only a GPU runs the instructions themselves.
_ASSEMBLY = {
    TO_INT8: lambda x: rounded(x, "int8"),
    ROUND: np.rint,
    EXP2: np.exp2,
    RECIPROCAL: np.reciprocal,
    FROM_INT32: lambda x: x.astype(np.float32),
}
_ranges = []  # of addresses, for each argument of the kernel that is running


def interpreter_process():
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=_start)


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    builder, patch_tensor = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor
    load, store = builder.create_masked_load, builder.create_masked_store

    def checked_load(self, pointers, mask, *rest):
        _check(pointers, mask, _ranges)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, values, mask, *rest):
        _check(pointers, mask, _ranges[-2:])
        return store(self, pointers, values, mask, *rest)

    def patch_with_loop_bounds(tensor, scope):
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def assembly(self, text, constraints, values, kinds, *rest):
        result = interpreter.TensorHandle(_ASSEMBLY[text](values[0].data), kinds[0].scalar)
        return SimpleNamespace(get_result=lambda number: result)

    def converted(data, source, target, rounding):
        """The interpreter's own FP8 neither saturates nor rounds ties to even, as the hardware does."""
        if target.name in _FLOAT8:
            return rounded(data, _FLOAT8[target.name]).view(np.uint8)
        if source.name in _FLOAT8:
            return data.view(numpy_dtype(_FLOAT8[source.name])).astype(f"f{target.primitive_bitwidth // 8}")
        if target.name == "bf16":  # and it truncates these
            return rounded(data, "bfloat16").view(np.uint16)
        return convert(data, source, target, rounding)

    convert, interpreter._convert_float = interpreter._convert_float, converted
    builder.create_inline_asm = assembly
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=False)  # as when compiled
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    interpreter._patch_lang_tensor = patch_with_loop_bounds


def _check(pointers, mask, ranges):
    mask.data = mask.data.astype(bool)  # the interpreter gives a comparison of scalars their dtype
    touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    if touched.size and not any(start <= touched.min() and touched.max() < end for start, end in ranges):
        raise IndexError("an access leaves its buffer")


def interpret(sources, buffers):
    """The buffers after the kernels have run. The last two are the output and the workspace."""
    import triton

    _ranges[:] = [(each.ctypes.data, each.ctypes.data + each.size) for each in buffers]
    for source in sources:
        # The interpreter takes pointers only from PyTorch's tensors, so these come as integers.
        head, body = source.code.split("\n", 1)
        casts = (
            f"    {name} = {name}.to(tl.pointer_type(tl.{kind}))" for name, kind in source.dtypes.items()
        )
        with (
            python_function(source.name, "\n".join([head, *casts, body])) as function,
            np.errstate(all="ignore"),
        ):
            triton.jit(function)[(source.programs,)](*(start for start, _ in _ranges))
    return buffers
