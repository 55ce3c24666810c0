"""The provider, and the launch of one of its configs."""

from ctypes import addressof
from functools import lru_cache
from typing import Any

from tuner.cuda.driver import on_device
from tuner.errors import UnsupportedError
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.gemm import as_gemm
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CublasLtStage
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Binary
from tuner.providers.cublaslt import api
from tuner.providers.cublaslt.algorithms import RELAXED_ENGINES, Algorithms
from tuner.providers.cublaslt.descriptors import Matmul
from tuner.providers.cublaslt.space import space_of
from tuner.providers.protocol import Provider


class CublasLtPlan:
    """It owns `matmul`, as the addresses of the bias and the scales are set there.

    A launch copies them, so a capture keeps its own.
    """

    def __init__(self, handle: int, matmul: Matmul, algo: api.Algo, workspace_bytes: int) -> None:
        self.workspace_bytes = workspace_bytes
        self._matmul, self._algo, self._call = matmul, algo, api.function("cublasLtMatmul")
        self._positions = [matrix.position for matrix in matmul.matrices]
        # An unread C shares D's address, which cuBLASLt refuses where their dtypes differ.
        self._has_c = bool(matmul.gemm.c) or matmul.gemm.c_dtype == matmul.gemm.d.dtype
        self._pointed, self._addresses = matmul.pointed, {position: 0 for _, position in matmul.pointed}
        descriptors = (each._as_parameter_ for each in (matmul.operation, *matmul.layouts))
        self._fixed = (handle, *descriptors, *map(addressof, (matmul.alpha, matmul.beta, algo)))

    def launch(self, pointers: list[int], workspace: int, stream: int, handle: Any = None) -> None:
        for attribute, position in self._pointed:
            if (address := pointers[position]) != self._addresses[position]:
                self._matmul.operation.set(attribute, address)
                self._addresses[position] = address
        own, operation, a_layout, b_layout, c_layout, d_layout, alpha, beta, algo = self._fixed
        a, b, c, d = self._positions
        status = self._call(
            own, operation, alpha, pointers[a], a_layout, pointers[b], b_layout,
            beta, pointers[c] if self._has_c else None, c_layout, pointers[d], d_layout,
            algo, workspace if self.workspace_bytes else None, self.workspace_bytes, stream,
        )  # fmt: skip
        if status:
            raise api.failure("cublasLtMatmul", status)


class CublasLtProvider(Provider):
    """cuBLASLt names no algorithm without a device, so from a profile every stage is declined."""

    def space(self, stage: CublasLtStage, leaders: int | None = None) -> KnobSpace:
        if self.ordinal is None or not as_gemm(stage.problem):
            return KnobSpace(0, ())
        ways = (True, False) if _can_relax(stage) else (False,)
        with on_device(self.ordinal):
            try:
                computes = [_shared_algorithms(stage.problem, relaxed, self.ordinal) for relaxed in ways]
            except UnsupportedError:  # an attribute that this release lacks, such as vectors of scales
                return KnobSpace(0, ())
            return space_of(computes, self.platform.device, retiled=leaders is None)

    def screen(self, stage: CublasLtStage, config: EngineConfig) -> int:
        with on_device(ordinal := self._device()):
            return _shared_algorithms(stage.problem, _is_relaxed(stage, config), ordinal).build(config)[1]

    def compile(self, stage: CublasLtStage, config: EngineConfig) -> Binary:
        raise UnsupportedError("compiling", "cuBLASLt's algorithms are rebuilt from their knobs")

    def load(self, stage: CublasLtStage, config: EngineConfig, binary: Binary | None) -> CublasLtPlan:
        with on_device(ordinal := self._device()):
            algorithms = _algorithms(stage.problem, _is_relaxed(stage, config), ordinal)
            return CublasLtPlan(algorithms.handle, algorithms.matmul, *algorithms.build(config))

    def _device(self) -> int:
        if self.ordinal is None:
            raise UnsupportedError("configuring cuBLASLt", "it needs a GPU")
        return self.ordinal


def _can_relax(stage: CublasLtStage) -> bool:
    row = DTYPES[stage.problem.dtype]
    return row.needs_tf32 or row.is_float8


def _is_relaxed(stage: CublasLtStage, config: EngineConfig) -> bool:
    return _can_relax(stage) and config.engine >= RELAXED_ENGINES


def _algorithms(problem: Problem, relaxed: bool, ordinal: int) -> Algorithms:
    if not (gemm := as_gemm(problem)):
        raise UnsupportedError("configuring cuBLASLt", "one call cannot compute this problem")
    return Algorithms(api.handle(ordinal), Matmul(gemm, relaxed))


_shared_algorithms = lru_cache(16)(_algorithms)  # for questions, which change no descriptor
