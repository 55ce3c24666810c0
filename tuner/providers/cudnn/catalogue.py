"""The engines of an operation graph, asked of cuDNN's C interface.

The frontend gives no numerical notes, and drops the device profile when it asks for knobs. So the same
operations are described to the backend once more here. Plans are still built by the frontend.
"""

from collections.abc import Iterable
from functools import cache

from tuner.errors import UnsupportedError
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.norm import Norm
from tuner.graphs.problem import Problem
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.providers.cudnn.descriptors import Attribute, Descriptor, Kind, Type
from tuner.providers.cudnn.lowering import Gate, Lowered, Operand, Pointwise

# Each list is in the order of cuDNN's enum.
_KNOBS = """
    SPLIT_K SWIZZLE TILE_SIZE USE_TEX EDGE KBLOCK LDGA LDGB CHUNK_K SPLIT_H WINO_TILE MULTIPLY SPLIT_K_BUF
    TILEK STAGES REDUCTION_MODE CTA_SPLIT_K_MODE SPLIT_K_SLC IDX_MODE SLICED SPLIT_RS SINGLEBUFFER LDGC
    SPECFILT KERNEL_CFG WORKSPACE TILE_CGA TILE_CGA_M TILE_CGA_N BLOCK_SIZE OCCUPANCY ARRAY_SIZE_PER_THREAD
    NUM_C_PER_BLOCK SPLIT_COLS TILE_ROWS TILE_COLS LOAD_SIZE CTA_COUNT STREAM_K SPLIT_P_SLC TILE_M TILE_N
    WARP_SPEC_CFG SWAP_AB INPUT_TMA_ENABLE OUTPUT_TMA_ENABLE FULL_PRECISION_MATH
""".split()  # noqa: SIM905
_NUMERICAL_NOTES = """
    TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD
    WINOGRAD_TILE_4x4 WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13 STRICT_NAN_PROP FULL_PRECISION_MATH
""".split()  # noqa: SIM905
_BEHAVIOR_NOTES = """
    RUNTIME_COMPILATION REQUIRES_FILTER_INT8x32_REORDER REQUIRES_BIAS_INT8x32_REORDER
    SUPPORTS_CUDA_GRAPH_NATIVE_API CUBLASLT_DEPENDENCY
""".split()  # noqa: SIM905
_COMPUTE_TYPE = DTYPES["float32"].cudnn_code
_MODES = {
    "add": 0,
    "mul": 1,
    "relu": 100,
    "leaky_relu": 100,
    "tanh": 101,
    "sigmoid": 102,
    "gelu": 104,
    "swish": 106,
    "gelu_approx_tanh": 107,
}
_OPTIONS = {"lower_clip": 3, "upper_clip": 4, "negative_slope": 5}
# The kind of operation, then the attributes for its geometry, a, b and the product.
_CONTRACTIONS = {
    "conv_fprop": (Kind.OPERATION_FPROP, 702, 704, 703, 705),
    "conv_dgrad": (Kind.OPERATION_DGRAD, 708, 711, 709, 710),
    "conv_wgrad": (Kind.OPERATION_WGRAD, 714, 716, 717, 715),
    "matmul": (Kind.OPERATION_MATMUL, 1523, 1520, 1521, 1522),
}
# The attribute for each of `Lowered.roles`.
_NORM_FORWARD = {"x": 2002, "mean": 2003, "rstd": 2004, "weight": 2005, "bias": 2006, "eps": 2007, "y": 2013}
_NORM_FORWARD |= {
    "momentum": 2008,
    "old_mean": 2009,
    "old_variance": 2010,
    "new_mean": 2011,
    "variance": 2012,
}
_NORM_BACKWARD = {"x": 2101, "mean": 2102, "rstd": 2103, "dy": 2104, "weight": 2105}
_NORM_BACKWARD |= {"dweight": 2107, "dbias": 2108, "dx": 2109}
_INSTANCE_NORM, _BATCH_NORM = 1, 2
_INFERENCE, _TRAINING = 0, 1
_RELU_BACKWARD = 200


class Catalogue:
    """The engines of one graph, on the device behind `handle` or on the one that `profile` describes."""

    def __init__(self, lowered: Lowered, handle: int | None, profile: str | None) -> None:
        self._tensors: dict[int, Descriptor] = {}
        problem = lowered.problem
        first = (
            self._norm(problem, lowered) if isinstance(problem, Norm) else self._contraction(problem, lowered)
        )
        operations, source = (
            [*(self._gate(lowered.gate, lowered.inputs[0]) if lowered.gate else ()), first],
            lowered.results[0],
        )
        for step in lowered.pointwise:
            operations.append(self._pointwise(step.source or source, step))
            source = step.result
        on_handle: list[Attribute] = [] if handle is None else [(800, Type.HANDLE, handle)]
        graph = Descriptor(Kind.OPERATION_GRAPH, (801, Type.DESCRIPTOR, operations), *on_handle)
        (self.engine_count,) = graph.get(802, Type.INT64)
        self._target: list[Attribute] = [(1300, Type.DESCRIPTOR, graph)]
        if profile is not None:
            self._target.append((1307, Type.DESCRIPTOR, _device_properties(profile)))
        self._engines: dict[int, Descriptor] = {}

    def engines(self, numbers: Iterable[int]) -> tuple[Engine, ...]:
        """Those of them that apply."""
        found = []
        blanks = [Descriptor(Kind.KNOB_INFO) for _ in range(16)]
        for number in numbers:
            try:
                engine = self._engine(number)
            except UnsupportedError:
                continue
            knobs = [_knob(info) for info in engine.fill(1302, blanks)]
            numerical = _names(engine.get(1303, Type.NUMERICAL_NOTE, len(_NUMERICAL_NOTES)), _NUMERICAL_NOTES)
            behavior = _names(engine.get(1305, Type.BEHAVIOR_NOTE, len(_BEHAVIOR_NOTES)), _BEHAVIOR_NOTES)
            found.append(Engine(number, tuple(knob for knob in knobs if knob), numerical, behavior))
        return tuple(found)

    def workspace_bytes(self, config: EngineConfig) -> int:
        """Raises UnsupportedError for a config that cuDNN declines. Nothing is compiled."""
        attributes: list[Attribute] = [(300, Type.DESCRIPTOR, self._engine(config.engine))]
        if config.knobs:
            attributes.append((302, Type.DESCRIPTOR, [_choice(*knob) for knob in config.knobs]))
        return Descriptor(Kind.ENGINE_CONFIG, *attributes).get(303, Type.INT64)[0]

    def _engine(self, number: int) -> Descriptor:
        if number not in self._engines:
            self._engines[number] = Descriptor(Kind.ENGINE, *self._target, (1301, Type.INT64, number))
        return self._engines[number]

    def _tensor(self, name: int, operand: Operand) -> Attribute:
        if operand.uid not in self._tensors:
            self._tensors[operand.uid] = Descriptor(
                Kind.TENSOR,
                (901, Type.DATA_TYPE, DTYPES[operand.tensor.dtype].cudnn_code),
                (902, Type.INT64, operand.tensor.shape),
                (903, Type.INT64, operand.tensor.strides),
                (906, Type.INT64, operand.uid),
                (900, Type.INT64, 16),  # alignment
                (907, Type.BOOLEAN, operand.virtual),
                (908, Type.BOOLEAN, operand.by_value),
            )
        return name, Type.DESCRIPTOR, self._tensors[operand.uid]

    def _norm(self, problem: Norm, lowered: Lowered) -> Descriptor:
        mode = _BATCH_NORM if problem.over_batch else _INSTANCE_NORM
        names = map((_NORM_BACKWARD if problem.dy else _NORM_FORWARD).__getitem__, lowered.roles)
        operands = list(map(self._tensor, names, lowered.inputs + lowered.results))
        if problem.dy:
            return Descriptor(Kind.OPERATION_NORM_BACKWARD, (2100, Type.NORM_MODE, mode), *operands)
        phase = (2001, Type.NORM_PHASE, _TRAINING)
        return Descriptor(Kind.OPERATION_NORM_FORWARD, (2000, Type.NORM_MODE, mode), phase, *operands)

    def _gate(self, gate: Gate, dz: Operand) -> tuple[Descriptor, Descriptor]:
        operands = (
            self._tensor(_NORM_FORWARD[role], each) for role, each in (gate.inputs | {"y": gate.z}).items()
        )
        mode, phase = (2000, Type.NORM_MODE, _BATCH_NORM), (2001, Type.NORM_PHASE, _INFERENCE)
        relu = Descriptor(
            Kind.POINTWISE, (0, Type.POINTWISE_MODE, _RELU_BACKWARD), (1, Type.DATA_TYPE, _COMPUTE_TYPE)
        )
        gradients = map(self._tensor, (751, 757, 756), (gate.z, gate.dy, dz))
        return (
            Descriptor(Kind.OPERATION_NORM_FORWARD, mode, phase, *operands),
            Descriptor(Kind.OPERATION_POINTWISE, (750, Type.DESCRIPTOR, relu), *gradients),
        )

    def _contraction(self, problem: Problem, lowered: Lowered) -> Descriptor:
        kind, geometry, *names = _CONTRACTIONS[problem.op]
        operands = list(map(self._tensor, names, lowered.inputs + lowered.results))
        conv = problem.conv
        if conv is None:
            matmul = Descriptor(Kind.MATMUL, (1500, Type.DATA_TYPE, lowered.compute_type.code))
            return Descriptor(kind, *operands, (geometry, Type.DESCRIPTOR, matmul))
        convolution = Descriptor(
            Kind.CONVOLUTION,
            (100, Type.DATA_TYPE, lowered.compute_type.code),
            (101, Type.CONVOLUTION_MODE, 1),  # cross-correlation
            (106, Type.INT64, len(conv.stride)),
            (105, Type.INT64, conv.pre_padding),
            (104, Type.INT64, conv.post_padding),
            (102, Type.INT64, conv.dilation),
            (103, Type.INT64, conv.stride),
        )
        alpha, beta = (geometry - 2, Type.FLOAT, 1.0), (geometry - 1, Type.FLOAT, 0.0)
        return Descriptor(kind, *operands, (geometry, Type.DESCRIPTOR, convolution), alpha, beta)

    def _pointwise(self, source: Operand, step: Pointwise) -> Descriptor:
        mode = Descriptor(
            Kind.POINTWISE,
            (0, Type.POINTWISE_MODE, _MODES[step.method]),
            (1, Type.DATA_TYPE, _COMPUTE_TYPE),
            *((_OPTIONS[name], Type.DOUBLE, value) for name, value in step.options.items()),
        )
        second = [self._tensor(752, step.operand)] if step.operand else []
        operands = self._tensor(751, source), *second, self._tensor(753, step.result)
        return Descriptor(Kind.OPERATION_POINTWISE, (750, Type.DESCRIPTOR, mode), *operands)


@cache
def _device_properties(profile: str) -> Descriptor:
    return Descriptor(Kind.DEVICE_PROPERTIES, (2702, Type.CHAR, profile.encode() + b"\0"))


@cache
def _choice(name: str, value: int) -> Descriptor:
    if name not in _KNOBS:
        raise UnsupportedError("cudnnBackendSetAttribute", f"there is no knob {name}")
    return Descriptor(Kind.KNOB_CHOICE, (600, Type.KNOB_TYPE, _KNOBS.index(name)), (601, Type.INT64, value))


def _knob(info: Descriptor) -> Knob | None:
    """None for a knob newer than our list, which then keeps its default."""
    (number,) = info.get(1200, Type.KNOB_TYPE)
    maximum, minimum, stride = (info.get(name, Type.INT64)[0] for name in (1201, 1202, 1203))
    return Knob(_KNOBS[number], minimum, maximum, stride) if number < len(_KNOBS) else None


def _names(numbers: list[int], names: list[str]) -> tuple[str, ...]:
    return tuple(names[number] if number < len(names) else f"NOTE_{number}" for number in numbers)
