"""Running a compiled kernel on a GPU."""

import numpy as np


def launch(cupy, kernel, buffers, refs):
    module = cupy.cuda.function.Module()
    module.load(kernel.code)
    pointers = tuple(np.uint64(buffers[ref.buffer].data.ptr + ref.offset_bytes) for ref in refs)
    module.get_function(kernel.name)(kernel.grid, kernel.block, pointers, kernel.shared_memory_bytes)
    cupy.cuda.Device().synchronize()
