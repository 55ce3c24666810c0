"""Noticing other work on the GPU. It needs no process ids, which containers hide."""

import cupy
import numpy as np

from tuner.measure.launch import allocate, download, load_kernels

_SPAN_NS = 5_000_000  # a process keeps a contended GPU for about 2 ms at a time
_LEAST_GAP_NS = 50_000  # above the coarsest tick of the GPU's clock
_MOST_LOST = 0.02


class Watch:
    """Make and use it with the device current. Its work goes on CuPy's current stream."""

    def __init__(self) -> None:
        self._kernel = load_kernels(cupy.cuda.runtime.getDevice(), "watch.cu").get_function("watch")
        self._lost_ns = allocate(8)

    def lost_share(self) -> float:
        """The time that other processes took from a short kernel, over the time it was meant to run."""
        arguments = tuple(map(np.uint64, (self._lost_ns.ptr, _SPAN_NS, _LEAST_GAP_NS)))
        self._kernel((1,), (1,), arguments)
        return int(download(self._lost_ns.ptr, 1, np.uint64)[0]) / _SPAN_NS

    def alone(self) -> bool:
        return self.lost_share() <= _MOST_LOST
