"""A Model without a GPU: its memory is the host's, and each task is run by its meaning."""

import ctypes
from collections import Counter

import numpy as np
from cuda.bindings import driver as bindings
from msgspec.structs import replace

from tests.cache import samples
from tests.model.twin import run_work
from tests.runtime.simulated import OK
from tuner.errors import UnsupportedError
from tuner.graphs.model.work import Fused
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.stages import Gather
from tuner.model import host, parts, runtimes, transfer, untuned
from tuner.program import CompiledKernel
from tuner.providers.cudnn.attention import AttentionPlanner
from tuner.providers.platform import OnDevice
from tuner.runtime.arrays import torch_library


class Meaning:
    workspace_bytes = constant_bytes = 0

    def __init__(self, work):
        self._work = work
        if isinstance(work, Fused):
            self._tensors = [each.tensor for each in work.inputs + work.outputs]
        elif isinstance(work, Gather | MaxPooling):
            operands = [step.operand for step in getattr(work, "epilogue", ()) if step.operand]
            self._tensors = [work.source, *operands, work.target]
        else:
            self._tensors = work.tensors

    def launch(self, pointers, *rest):
        places = zip(pointers, self._tensors, strict=True)
        memory = [(ctypes.c_uint8 * tensor.span_bytes).from_address(at) for at, tensor in places]
        run_work(self._work, list(map(np.ctypeslib.as_array, memory)))


class Simulation:
    """`made` counts what was tuned and compiled. cuDNN declines the attentions that `declines` names."""

    def __init__(self, machine, monkeypatch):
        self.allocator, self.made, self.declines = machine, Counter(), lambda work: False
        self.platform = AttentionPlanner.for_profile("h100").platform
        answers = {
            "cuCtxGetDevice": lambda: (OK, 0),
            "cuStreamCreate": lambda flags: (OK, 0),
            "cuStreamSynchronize": lambda stream: (OK,),
            "cuEventSynchronize": lambda event: (OK,),
            "cuMemcpyAsync": lambda target, source, size, _: (ctypes.memmove(target, source, size) and OK,),
            "cuMemsetD8Async": lambda target, value, size, _: (ctypes.memset(target, value, size) and OK,),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(bindings, name, answer)
        for owner, name, value in [
            (OnDevice, "for_device", classmethod(lambda kind, ordinal: kind(self.platform, None, None))),
            (AttentionPlanner, "compile_attention", lambda _, work: self._attention(work)),
            (untuned, "compile_work", self._kernel),
            (
                untuned.Untuned,
                "load",
                lambda own, work, *_: own.binaries[untuned.digest(work)] and Meaning(work),
            ),
            (parts, "live_platform", lambda ordinal: self.platform),
            (parts, "tune_missing", lambda *_: []),
            (parts, "find", self._plan),
            (parts, "_rebuilt", lambda entry, ordinal: entry),
            (parts, "Executable", lambda problem, *_: Meaning(problem)),
            (runtimes, "Handle", lambda ordinal: None),
            (transfer, "cupy_library", torch_library),
            (transfer, "host_empty", lambda tensor, pinned=False: host.host_empty(tensor)),
        ]:
            monkeypatch.setattr(owner, name, value)
        monkeypatch.setattr(runtimes, "_spare_handles", type(runtimes._spare_handles)(list))

    def _attention(self, work):
        self.made["attention"] += 1
        if self.declines(work):
            raise UnsupportedError("building fused attention", "no engine")
        return b"attention"

    def _kernel(self, work, device):
        self.made["kernel"] += 1
        return CompiledKernel(b"kernel", "kernel", (1, 1, 1), (1, 1, 1))

    def _plan(self, problem, settings, ordinal):
        self.made["plan"] += 1
        entry = samples.on(self.platform, samples.entry(problem, limits=settings.limits))
        return replace(entry, winner=replace(entry.winner, hard_checked=True)), Meaning(problem)
