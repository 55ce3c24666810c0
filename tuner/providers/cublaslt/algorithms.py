"""cuBLASLt's algorithms as engine configs, and what it says of them on a device."""

from ctypes import byref, c_int, c_size_t, sizeof

from tuner.errors import UnsupportedError
from tuner.graphs.dtypes import DTYPES
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.cublaslt import api
from tuner.providers.cublaslt.descriptors import Matmul, preference

RELAXED_ENGINES = 1000  # an engine is an algorithm's id, plus this with TF32 or fast accumulation
IN_FLOAT32 = api.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE

# An undivided sum has no reduction. Its config holds IN_FLOAT32 even so, or no one change could divide it.
KNOBS = {
    "CLUSTER_SHAPE": api.CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID,
    "CUSTOM_OPTION": api.CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION,
    "INNER_SHAPE": api.CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID,
    "REDUCTION_SCHEME": api.CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
    "SPLIT_K": api.CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
    "STAGES": api.CUBLASLT_ALGO_CONFIG_STAGES_ID,
    "SWIZZLE": api.CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING,
    "TILE": api.CUBLASLT_ALGO_CONFIG_TILE_ID,
}
_UNDIVIDED = (0, 1)


def config_of(algo: api.Algo, matmul: Matmul) -> EngineConfig:
    """One that would round partial sums comes out as its twin that keeps them in float32."""
    knobs = {name: _setting(algo, attribute) for name, attribute in KNOBS.items()}
    if knobs["SPLIT_K"] in _UNDIVIDED or _rounds(matmul, knobs["REDUCTION_SCHEME"]):
        knobs["REDUCTION_SCHEME"] = IN_FLOAT32
    return EngineConfig.of(
        _setting(algo, api.CUBLASLT_ALGO_CONFIG_ID) + RELAXED_ENGINES * matmul.relaxed, knobs
    )


def configure(algo: api.Algo, config: EngineConfig, matmul: Matmul) -> None:
    knobs = dict(config.knobs)
    scheme = knobs.setdefault("REDUCTION_SCHEME", IN_FLOAT32)
    if _rounds(matmul, scheme):
        raise _declined(f"REDUCTION_SCHEME={scheme} rounds partial sums to {matmul.gemm.d.dtype}")
    if knobs.get("SPLIT_K", 1) in _UNDIVIDED:
        if scheme != IN_FLOAT32:
            raise _declined(f"REDUCTION_SCHEME={scheme} needs a SPLIT_K above 1")
        knobs["REDUCTION_SCHEME"] = api.CUBLASLT_REDUCTION_SCHEME_NONE
    for name, value in knobs.items():
        if name not in KNOBS:
            raise _declined(f"there is no knob {name}; the knobs are {', '.join(KNOBS)}")
        if KNOBS[name][1](value).value != value:
            raise _declined(f"{name}={value} is out of range")
        api.set_attribute("MatmulAlgoConfig", byref(algo), KNOBS[name], value)


class Algorithms:
    """Those of one matmul. Call it with the handle's device current."""

    def __init__(self, handle: int, matmul: Matmul) -> None:
        self.handle, self.matmul = handle, matmul
        self._descriptors = (handle, matmul.operation, *matmul.layouts)

    def heuristics(self, workspace_bytes: int, reduction_schemes: int, count: int) -> list[api.Algo]:
        results, found = (api.HeuristicResult * count)(), c_int()
        wanted = preference(workspace_bytes, reduction_schemes)
        try:
            api.call(
                "cublasLtMatmulAlgoGetHeuristic", *self._descriptors, wanted, count, results, byref(found)
            )
        except UnsupportedError:
            return []
        return [result.algo for result in results[: found.value] if not result.state]

    def build(self, config: EngineConfig) -> tuple[api.Algo, int]:
        """With its bytes of workspace. Raises UnsupportedError unless it passes cuBLASLt's check."""
        algo, result = self._initial(config.engine), api.HeuristicResult()
        configure(algo, config, self.matmul)
        api.call("cublasLtMatmulAlgoCheck", *self._descriptors, byref(algo), byref(result))
        return algo, result.workspaceSize

    def capability(self, engine: int, attribute: api.Attribute) -> list[int]:
        """Its one value or its many; none where the algorithm does not say."""
        ask, (number, kind) = api.function("cublasLtMatmulAlgoCapGetAttribute"), attribute
        algo, size = self._initial(engine), c_size_t(sizeof(kind))
        if attribute in (api.CUBLASLT_ALGO_CAP_TILE_IDS, api.CUBLASLT_ALGO_CAP_STAGES_IDS):
            size.value = 0
            ask(byref(algo), number, None, 0, byref(size))
        values = (kind * (size.value // sizeof(kind)))()
        failed = not values or ask(byref(algo), number, values, sizeof(values), byref(size))
        return [] if failed else list(values)

    def _initial(self, engine: int) -> api.Algo:
        algo, number = api.Algo(), engine - RELAXED_ENGINES * self.matmul.relaxed
        if not 0 <= number < RELAXED_ENGINES:
            raise _declined(f"there is no engine {engine}")
        types = (api.DATA_TYPES[matrix.dtype] for matrix in self.matmul.matrices)
        compute = (self.matmul.compute_type, self.matmul.scale_type)
        api.call("cublasLtMatmulAlgoInit", self.handle, *compute, *types, number, byref(algo))
        return algo


def _setting(algo: api.Algo, attribute: api.Attribute) -> int:
    number, kind = attribute
    value, written = kind(), c_size_t()
    api.call(
        "cublasLtMatmulAlgoConfigGetAttribute",
        byref(algo),
        number,
        byref(value),
        sizeof(kind),
        byref(written),
    )
    return int(value.value)


def _rounds(matmul: Matmul, scheme: int) -> bool:
    """The other schemes keep partial sums in the result's dtype."""
    exact = scheme in (api.CUBLASLT_REDUCTION_SCHEME_NONE, IN_FLOAT32)
    return not exact and DTYPES[matmul.gemm.d.dtype].rounds_sums


def _declined(reason: str) -> UnsupportedError:
    return UnsupportedError("configuring cuBLASLt", reason)
