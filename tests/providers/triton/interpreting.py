"""Running generated kernels in Triton's interpreter, with every access checked against the buffers.

Triton chooses to interpret when it is imported, so this happens in a process of its own.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np

from tuner.providers.triton.compiler import python_function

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
