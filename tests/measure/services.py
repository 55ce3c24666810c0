"""Things for a worker process to serve."""

import ctypes
import os

import cupy

from tuner.errors import CudaError
from tuner.graphs.problem import Problem
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.measurer import Measurer
from tuner.program import Program
from tuner.providers.registry import Providers


class Unruly:
    def __init__(self, base: int) -> None:
        self.base = base

    def add(self, number: int) -> int:
        print("noise on standard output")
        return self.base + number

    def abort(self) -> None:
        os.write(2, b"last words\n")
        os.abort()

    def sleep(self, seconds: int) -> None:
        ctypes.PyDLL(None).sleep(seconds)  # holds the GIL, as a hung cuDNN call does

    def fail(self, ours: bool) -> None:
        raise CudaError("cuInit", "CUDA_ERROR_UNKNOWN") if ours else KeyError("oops")


_MISCHIEF = r"""
extern "C" __global__ void fault() { __trap(); }
extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 6000000000LL;) {}  // three seconds or so
}
"""


class Sabotaged(Measurer):
    """A real measurer that runs a kernel which faults for a cutoff of -1, and one which is late for -2."""

    def run(self, program: Program, cutoff_us: float | None) -> Trial:
        if cutoff_us in (-1, -2):
            cupy.RawKernel(_MISCHIEF, "fault" if cutoff_us == -1 else "spin")((1,), (1,), ())
        return super().run(program, cutoff_us)


class Deviceless(Measurer):
    """A measurer that lists and screens from a profile, and runs nothing."""

    def __init__(self, ordinal: int) -> None:
        self._providers = Providers.for_profile("h100")

    def free_bytes(self) -> int:
        return 0

    def open(self, problem: Problem, limits: Limits) -> int:
        return limits.max_workspace_bytes


class Pretending(Deviceless):
    """Gives made-up times, by which our depthwise kernel is the fastest."""

    def open(self, problem: Problem, limits: Limits, keep_warm: bool = False) -> int:
        return 2**30

    def close(self) -> None:
        pass

    def run(self, program: Program, cutoff_us: float | None) -> Trial:
        name = program.formulation.name
        return Trial(
            Candidate(name, program.configs), Outcome.TIMED, time_us=50.0 if name == "depthwise" else 900.0
        )

    def finals(self, programs: list[Program], seed: int) -> list[Trial]:
        return [self.run(program, None) for program in programs]
