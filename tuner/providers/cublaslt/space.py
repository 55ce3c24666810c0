"""The knob space of a matmul: cuBLASLt's heuristic lists, and the neighbours of their entries."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest

from tuner.errors import CudaError
from tuner.graphs.dtypes import DTYPES
from tuner.knob_spaces.deny import FAST_ACCUMULATION
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.cublaslt import api
from tuner.providers.cublaslt.algorithms import IN_FLOAT32, KNOBS, Algorithms, config_of
from tuner.providers.cublaslt.tiles import ranked_tilings

# What PyTorch gives cuBLAS from Hopper on, before Hopper, and for a product with a bias; and none at all.
_WORKSPACES_BYTES = (32 << 20, (8 << 20) + (128 << 10), 1 << 20, 0)
_HEURISTIC_ENTRIES = 16
_RETILED_ENTRIES, _MOST_CHECKS = 24, 600
_RETILED_SHARE = 3  # the first engine's, for each one of the second's
_UNLISTED_TILES = 32
_MOST_CUSTOM_OPTIONS = 16  # a longer range numbers whole kernels, of which few fit a shape
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 44, 64, 96, 128, 192, 256)
_SHORTEST_PART = 128
# Larger clusters may not fit a device, or a part of one.
_CLUSTERS = (
    api.CUBLASLT_CLUSTER_SHAPE_2x1x1,
    api.CUBLASLT_CLUSTER_SHAPE_1x2x1,
    api.CUBLASLT_CLUSTER_SHAPE_1x1x1,
    api.CUBLASLT_CLUSTER_SHAPE_2x2x1,
    api.CUBLASLT_CLUSTER_SHAPE_4x1x1,
    api.CUBLASLT_CLUSTER_SHAPE_1x4x1,
)


def space_of(computes: Sequence[Algorithms], device: Device, retiled: bool) -> KnobSpace:
    """`computes` has one member for each compute type. Their lists take turns, as a limit may deny one."""
    engines: list[Engine] = []
    lists = []
    for algorithms in computes:
        listed = _listed(algorithms)
        more: list[EngineConfig] = []
        for place, number in enumerate(dict.fromkeys(config.engine for config in listed)):
            family = _Family(algorithms, [config for config in listed if config.engine == number], device)
            if retiled and place < 2:
                more += islice(family.retiled(), _RETILED_ENTRIES // _RETILED_SHARE**place)
            engines.append(family.engine())
        lists.append([*listed, *more])
    heuristics = dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*lists))))
    engines.sort(key=lambda engine: engine.id)
    return KnobSpace(engines[-1].id + 1 if engines else 0, tuple(engines), tuple(heuristics))


def _listed(algorithms: Algorithms) -> list[EngineConfig]:
    """What PyTorch would run, and then the best of those that keep partial sums in float32."""
    algos = [
        *(
            algo
            for size_bytes in _WORKSPACES_BYTES
            for algo in algorithms.heuristics(size_bytes, api.CUBLASLT_REDUCTION_SCHEME_MASK, 1)
        ),
        *algorithms.heuristics(_WORKSPACES_BYTES[0], IN_FLOAT32, _HEURISTIC_ENTRIES),
    ]
    configs = dict.fromkeys(config_of(algo, algorithms.matmul) for algo in algos)
    return [config for config in configs if _builds(algorithms, config)]


def _builds(algorithms: Algorithms, config: EngineConfig) -> bool:
    try:
        algorithms.build(config)
    except CudaError:
        return False
    return True


class _Family:
    """One algorithm. Only those that the heuristics name are offered, as only they suit the alignment."""

    def __init__(self, algorithms: Algorithms, listed: list[EngineConfig], device: Device) -> None:
        self._algorithms, self._listed, self._id = algorithms, listed, listed[0].engine
        gemm = algorithms.matmul.gemm
        length = gemm.a.rows if gemm.a.transposed else gemm.a.columns
        self._schemes = self._first(api.CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK)
        divides = self._first(api.CUBLASLT_ALGO_CAP_SPLITK_SUPPORT) and self._schemes & IN_FLOAT32
        self._splits = [n for n in _SPLITS if n == 1 or (divides and n * _SHORTEST_PART <= length)]
        tiles = algorithms.capability(self._id, api.CUBLASLT_ALGO_CAP_TILE_IDS)
        self._tilings = ranked_tilings(gemm, tiles, self._splits, device, algorithms.matmul.tf32)
        self._built_tiles: list[int] = []
        has_clusters = self._used("CLUSTER_SHAPE") != {api.CUBLASLT_CLUSTER_SHAPE_AUTO}
        self._clusters = _CLUSTERS if has_clusters else ()
        options = self._first(api.CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX) + 1
        self._options = range(options if options <= _MOST_CUSTOM_OPTIONS else 0)

    def retiled(self) -> Iterator[EngineConfig]:
        """For each promising tile and split that is not listed, the nearest config that builds."""
        known = {(config.get("TILE"), config.get("SPLIT_K") or 1) for config in self._listed}
        first = self._listed[0]
        patterns = [*self._listed, *(first.changed("CLUSTER_SHAPE", each) for each in self._clusters[:3])]
        patterns += [first.changed("CUSTOM_OPTION", option) for option in self._options[:4]]
        checks = 0
        for tile, split in (tiling for tiling in self._tilings if tiling not in known):
            tiling = {"TILE": tile, "SPLIT_K": split, "REDUCTION_SCHEME": IN_FLOAT32}
            for config in dict.fromkeys(EngineConfig.of(self._id, dict(p.knobs) | tiling) for p in patterns):
                if (checks := checks + 1) > _MOST_CHECKS:
                    return
                if _builds(self._algorithms, config):
                    self._built_tiles.append(tile)
                    yield config
                    break

    def engine(self) -> Engine:
        matmul = self._algorithms.matmul
        tiles = dict.fromkeys([*self._built_tiles, *(tile for tile, _ in self._tilings)])
        in_place = 0 if DTYPES[matmul.gemm.d.dtype].rounds_sums else api.CUBLASLT_REDUCTION_SCHEME_INPLACE
        others: dict[str, Iterable[int]] = {
            "CLUSTER_SHAPE": self._clusters,
            "CUSTOM_OPTION": self._options,
            "STAGES": self._algorithms.capability(self._id, api.CUBLASLT_ALGO_CAP_STAGES_IDS),
            "SWIZZLE": (0, 1) if self._first(api.CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT) == 1 else (),
            "TILE": islice(tiles, _UNLISTED_TILES),
        }
        values = {name: {*self._used(name), *others.get(name, ())} for name in KNOBS}
        # A split below 1, or one with no reduction, is safe only where the heuristics chose it.
        values["SPLIT_K"] = {n for n in values["SPLIT_K"] if n > 0} | {*self._splits}
        values["REDUCTION_SCHEME"] = {IN_FLOAT32, in_place & self._schemes or IN_FLOAT32}
        knobs = (Knob(name, min(each), max(each), 1, tuple(sorted(each))) for name, each in values.items())
        flags = self._first(api.CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS)
        notes = {
            "TENSOR_CORE": matmul.tf32 or flags & api.CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK,
            "REDUCED_PRECISION_REDUCTION": flags & api.CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F,
            FAST_ACCUMULATION: matmul.fast_accumulation,
        }
        return Engine(self._id, tuple(knobs), tuple(note for note, applies in notes.items() if applies))

    def _used(self, knob: str) -> set[int]:
        return {dict(config.knobs)[knob] for config in self._listed}

    def _first(self, capability: api.Attribute) -> int:
        return next(iter(self._algorithms.capability(self._id, capability)), 0)
