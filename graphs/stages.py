"""Formulations as data: the stages that compute a problem, and the buffers between them.

Buffers are numbered: first the problem's `tensors` (inputs, then outputs), then the scratch buffers.
Every buffer starts at a multiple of `ALIGNMENT_BYTES`.
"""

from math import prod
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.norm import Norm
from tuner.graphs.problem import Problem, Step
from tuner.graphs.tensor import Shape, Tensor

ALIGNMENT_BYTES = 16
AS_GIVEN = "as_given"


class Ref(Struct, frozen=True, array_like=True):
    """Where a stage's tensor starts."""

    buffer: int
    offset_bytes: int = 0


class Traits(Struct, frozen=True):
    """What is known of a kind of stage without importing its provider."""

    provider: str  # its name in the registry
    title: str  # as the subject of a sentence
    compiles: Literal["nowhere", "in_thread", "in_process"]  # a process for a compiler that holds the GIL
    precompiled: bool = False  # a vendor's engines, of which only those noted RUNTIME_COMPILATION compile
    needs_device: bool = False  # to list, screen and compile, so a search asks for those in other processes
    tensor_cores: bool = False  # and so it may compute float32 in TF32
    notes_tf32: bool = False  # only its engines noted TENSOR_CORE do that; otherwise all are taken to
    only_listed: bool = False  # no config may run but those of the heuristics
    library: str | None = None  # an optional package that it needs, whose version is not in the cache key


class ProblemStage(Struct, frozen=True):
    """A stage that computes a problem. `refs` follows `problem.tensors`, and each is aligned."""

    problem: Problem
    refs: tuple[Ref, ...]


class CudnnStage(ProblemStage, frozen=True, tag="cudnn"):
    traits: ClassVar = Traits(
        "cudnn",
        "cuDNN",
        "in_process",
        precompiled=True,
        needs_device=True,
        tensor_cores=True,
        notes_tf32=True,
    )


class CublasLtStage(ProblemStage, frozen=True, tag="cublaslt"):
    """A matmul that `as_gemm` accepts.

    It is not marked precompiled, or untuned plans would prefer it, and nothing verifies their epilogues.
    """

    traits: ClassVar = Traits(
        "cublaslt", "cuBLASLt", "nowhere", needs_device=True, tensor_cores=True, notes_tf32=True
    )


class Axis(Struct, frozen=True, array_like=True):
    """How an index along one axis of a gather's target becomes variables.

    `index + shift` is written in the mixed radix `split`, outermost digit first, and each digit is a
    variable. Where `index + shift` is outside `range(prod(split))`, the sum is empty.
    """

    split: Shape
    shift: int = 0


class Coordinate(Struct, frozen=True, array_like=True):
    """`offset + sum(factor * variables[number] for number, factor in terms)`."""

    terms: tuple[tuple[int, int], ...]
    offset: int = 0


class Gather(Struct, frozen=True, tag="gather"):
    """Our copy kernel: `target[i] = epilogue(sum(source[coordinates(variables)]))` for every index `i`.

    The variables are the digits of `axes` (one Axis for each target axis), in order, followed by one
    for each extent in `sums`, over which the sum runs in float32. There is one coordinate for each
    source axis; a term with a coordinate outside the source's shape is zero. Epilogue operands have the
    target's rank and are indexed by `i`. `refs` is the source, the epilogue's operands, then the target;
    their offsets need only be multiples of the element size. The dtypes may differ.
    """

    traits: ClassVar = Traits("kernels", "Our copy kernel", "in_thread")
    problem: ClassVar[None] = None  # it only moves data

    source: Tensor
    target: Tensor
    axes: tuple[Axis, ...]
    coordinates: tuple[Coordinate, ...]
    refs: tuple[Ref, ...]
    sums: Shape = ()
    epilogue: tuple[Step, ...] = ()

    @property
    def traffic_bytes(self) -> int:
        read = min(self.source.elements, self.target.elements * prod(self.sums))
        return read * self.source.item_bytes + self.target.size_bytes


class Depthwise(ProblemStage, frozen=True, tag="depthwise"):
    """A convolution with one filter for each channel, run by our own kernel.

    A weight gradient writes `parts` tensors like its output, one after another, whose sum is the result.
    """

    traits: ClassVar = Traits("kernels", "Our depthwise kernel", "in_thread")

    parts: int = 1


class Halo(ProblemStage, frozen=True, tag="halo"):
    """A 16-bit convolution, run on tensor cores from tiles staged with their halo in shared memory."""

    traits: ClassVar = Traits("halo", "Our halo kernel", "in_thread", tensor_cores=True)


class TritonStage(ProblemStage, frozen=True, tag="triton"):
    """Any convolution or matmul, with any strides and epilogue, as an implicit matrix product."""

    traits: ClassVar = Traits(
        "triton", "Our Triton kernel", "in_process", tensor_cores=True, notes_tf32=True, library="triton"
    )


class NormStage(Struct, frozen=True):
    """As a ProblemStage, for a norm."""

    problem: Norm
    refs: tuple[Ref, ...]


class KernelNorm(NormStage, frozen=True, tag="norm"):
    traits: ClassVar = Traits("norms", "Our norm kernel", "in_thread")


class CudnnNorm(NormStage, frozen=True, tag="cudnn_norm"):
    # Some of these engines' blocks wait for each other, and knobs decide how many can be resident at once.
    traits: ClassVar = replace(CudnnStage.traits, tensor_cores=False, only_listed=True)


Stage = CudnnStage | CublasLtStage | Gather | Depthwise | Halo | TritonStage | KernelNorm | CudnnNorm


def written_refs(stage: Stage) -> tuple[Ref, ...]:
    return stage.refs[-1:] if stage.problem is None else stage.refs[len(stage.problem.inputs) :]


def stage_key(stage: Stage) -> Stage:
    """Equal for stages that do the same work on different buffers, and so share code and behave alike."""
    return replace(stage, refs=tuple(Ref(0, ref.offset_bytes % ALIGNMENT_BYTES) for ref in stage.refs))


class Formulation(Struct, frozen=True):
    """One way to compute a problem. Its name is unique among that problem's formulations.

    A stage writes only through its `written_refs`. No stage may rely on what a buffer held before the run.
    """

    name: str
    stages: tuple[Stage, ...]
    scratch_bytes: tuple[int, ...] = ()
