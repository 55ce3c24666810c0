"""A driver with streams and events but no GPU, and a plan that copies its constant on the host."""

import ctypes
from itertools import count
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as bindings

import tuner
from tests.interpreter import run_stage
from tuner.cuda import driver, successions
from tuner.graphs.formulations import first_formulation
from tuner.runtime import allocators
from tuner.runtime.arrays import torch_library

OK, NOT_READY = bindings.CUresult.CUDA_SUCCESS, bindings.CUresult.CUDA_ERROR_NOT_READY
HANDLE, SIZE_BYTES = 1 << 20, 64


class OnGpu(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return 0


def filled(value):
    return torch.full((4, 4), float(value)).as_subclass(OnGpu)


def find_on_host(problem, settings, ordinal):
    def launch(pointers, workspace, constants, stream):
        pairs = zip(pointers, problem.tensors, strict=True)
        memory = [np.ctypeslib.as_array((ctypes.c_uint8 * t.span_bytes).from_address(at)) for at, t in pairs]
        run_stage(*first_formulation(problem).stages, memory)

    return None, SimpleNamespace(ordinal=0, workspace_bytes=0, constant_bytes=0, launch=launch)


class Machine:
    """Launches are numbered, and a stream or an event is the set of those that it comes after."""

    ordinal, workspace_bytes = 0, SIZE_BYTES

    def __init__(self, monkeypatch):
        self.current, self.ids, self.after, self.finished = 0, {}, {0: set()}, set()
        self.events, self.buffers, self.launches, self.id_queries = {}, {}, 0, 0
        self._numbers = count(1)
        answers = {
            "cuInit": lambda flags: (OK,),
            "cuDeviceGetCount": lambda: (OK, 1),
            "cuDeviceGet": lambda ordinal: (OK, 0),
            "cuDevicePrimaryCtxRetain": lambda device: (OK, 1),
            "cuCtxGetCurrent": lambda: (OK, 1),
            "cuCtxPushCurrent": lambda context: (OK,),
            "cuCtxPopCurrent": lambda: (OK, 1),
            "cuThreadExchangeStreamCaptureMode": lambda mode: (OK, mode),
            "cuPointerGetAttribute": lambda attribute, pointer: (OK, 0),
            "cuStreamIsCapturing": lambda stream: (OK, 0),
            "cuMemsetD32Async": lambda pointer, bits, count, stream: (
                ctypes.memmove(pointer, (ctypes.c_uint32 * count)(*[bits] * count), 4 * count) and OK,
            ),
            "cuStreamGetId": self._read_id,
            "cuStreamWaitEvent": lambda stream, event, _: (
                self.after[stream].update(self.events[event]) or OK,
            ),
            "cuEventCreate": lambda flags: (OK, next(self._numbers)),
            "cuEventRecord": lambda event, stream: (
                self.events.update({event: {*self.after[stream]}}) or OK,
            ),
            "cuEventQuery": lambda event: (OK if self.events[event] <= self.finished else NOT_READY,),
            "cuEventDestroy": lambda event: (OK,),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(bindings, name, answer)
        monkeypatch.setenv("CUDNN_TUNER_REPLAY", "0")
        monkeypatch.setattr(torch_library(), "stream", lambda ordinal: self.current)
        monkeypatch.setattr(successions, "_successions", {})
        monkeypatch.setattr(allocators, "_waiting", [])
        monkeypatch.setattr("tuner.runtime.launcher.is_stream_ordered", lambda allocator: True)

    @staticmethod
    def forget():
        for cached in (driver.driver, driver.device_handle, driver.primary_context):
            cached.cache_clear()

    def new_stream(self):
        """It becomes the current one, under the handle of the last."""
        self.current, self.ids[HANDLE], self.after[HANDLE] = HANDLE, next(self._numbers), set()

    def plan(self, repacks=False):
        g = tuner.Graph()
        x, w = g.input("x", (4, 4), "float32"), g.input("w", (4, 4), "float32", constant=True)
        g.output("y", g.matmul(x, w))
        self.constant_bytes = SIZE_BYTES * repacks
        entry = SimpleNamespace(key=SimpleNamespace(problem=g.problem()), winner=None)
        return tuner.Plan(g, entry, self, self)

    def prepare(self, pointers, workspace, constants, stream):
        ctypes.memmove(constants, pointers[1], SIZE_BYTES)

    def launch(self, pointers, workspace, constants, stream):
        ctypes.memmove(pointers[2], constants or pointers[1], SIZE_BYTES)
        self.launches += 1
        self.after[stream].add(self.launches)

    def allocate(self, size_bytes, device, stream):
        buffer = ctypes.create_string_buffer(size_bytes + 256)
        pointer = -(-ctypes.addressof(buffer) // 256) * 256
        self.buffers[pointer] = buffer
        return pointer

    def free(self, pointer, device):
        del self.buffers[pointer]

    def _read_id(self, stream):
        self.id_queries += 1
        return OK, self.ids[stream]
