"""The rule that gives a convolution or matmul to our Triton kernel, where that has a chance against cuDNN."""

from collections.abc import Iterator

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import Place, Sketch, aligned
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.stages import Formulation, TritonStage
from tuner.graphs.tensor import Tensor, channels_last

_NARROWEST_GROUP = 32  # narrower ones leave most of a tile empty
_FEW_CHANNELS = 4  # reading these one by one costs less than a copy that pads them

# cuDNN's main loop is the faster one, so it wins where arithmetic takes the time. The FLOPs are float16's.
_SHORT_FLOPS = 8e9  # up to here, starting up and filling the device matter as much
_MEMORY_BOUND_FLOPS_PER_BYTE = 300
_UNALIGNED_HANDICAP = 2  # such loads are not pipelined
_STRIDED_GRADIENT_ALLOWANCE = 2  # cuDNN multiplies zeros there, or needs a second pass
_LONGEST_SUM_WORTH_A_COPY = 2500  # below it, transposing cuDNN's result costs more than our slower loop


def triton(problem: Problem) -> Iterator[Formulation]:
    """On the operands as they lie, and on channels-last copies of them. Both write the output in place."""
    conv = problem.conv
    if DTYPES[problem.dtype].is_8_bit:
        yield from _in_8_bits(problem)
        return
    if conv is None:
        in_vectors = _is_aligned(problem.a) and _is_aligned(problem.b)
        if _has_a_chance(problem, 1 if in_vectors else 1 / _UNALIGNED_HANDICAP):
            yield _as_it_lies(problem)
        return
    if conv.groups > 1 and min(problem.w.shape[1], problem.w.shape[0] // conv.groups) < _NARROWEST_GROUP:
        return

    allowance = _STRIDED_GRADIENT_ALLOWANCE if problem.op == "conv_dgrad" and max(conv.stride) > 1 else 1
    images = (problem.a, problem.b) if problem.op == "conv_wgrad" else (problem.a,)
    is_thin = problem.a.shape[1] <= _FEW_CHANNELS
    in_vectors = all(_is_read_in_vectors(problem, conv, image) for image in images)
    # Where the windows of a channels-first image overlap, each tap would read all of it again, unaligned.
    overlaps = any(taps > stride for taps, stride in zip(problem.w.shape[2:], conv.stride, strict=True))
    is_readable = is_thin or not overlaps or all(image.strides[1] == 1 for image in images)
    if is_readable and _has_a_chance(problem, allowance / (1 if in_vectors else _UNALIGNED_HANDICAP)):
        yield _as_it_lies(problem)

    filter_in_vectors = problem.op == "conv_wgrad" or not overlaps or _has_channel_vectors(problem.w)
    if is_thin or (in_vectors and filter_in_vectors):
        return
    saves_a_copy = problem.op != "conv_wgrad" and problem.out.strides[1] != 1
    if _has_a_chance(problem, allowance) or (
        saves_a_copy and problem.sum_length <= _LONGEST_SUM_WORTH_A_COPY
    ):
        yield from _on_copies(problem, conv)


def _in_8_bits(problem: Problem) -> Iterator[Formulation]:
    """At any size, as few other engines fuse these epilogues.

    The tensor cores take 8 bits only with the sum along memory. Any other operand passes through registers.
    """
    conv, sketch, rank = problem.conv, Sketch(problem), problem.out.rank
    if conv and conv.groups > 1 and problem.w.shape[1] == 1:
        return
    summed = (1, 1) if conv else (rank - 1, rank - 2)
    length = problem.b.shape[summed[1]]
    is_thin = bool(conv) and length <= _FEW_CHANNELS
    padded = (
        length if conv and conv.groups > 1 else _FEW_CHANNELS if is_thin else aligned(length, problem.dtype)
    )
    operands = []
    for place, axis in zip((sketch.a, sketch.b), summed, strict=True):
        if padded == length and place.tensor.strides[axis] == 1 and _is_aligned(place.tensor):
            operands.append(place)
            continue
        shape = [size + (padded - length) * (each == axis) for each, size in enumerate(place.shape)]
        operands.append(sketch.packed(place, (*(each for each in range(rank) if each != axis), axis), shape))
    is_copied = operands != [sketch.a, sketch.b]
    if not is_copied or is_thin or _has_a_chance(problem, 1 / _UNALIGNED_HANDICAP):
        yield _as_it_lies(problem)
    if is_copied:
        _add_product(sketch, *operands)
        yield sketch.formulation("triton_packed")


def _has_a_chance(problem: Problem, allowance: float) -> bool:
    flops = problem.flops / DTYPES[problem.dtype].tensor_core_rate
    return flops <= allowance * max(_SHORT_FLOPS, _MEMORY_BOUND_FLOPS_PER_BYTE * problem.traffic_bytes)


def _is_aligned(tensor: Tensor) -> bool:
    """Whether its contiguous pieces are whole vectors."""
    *outer, inner = [axis for axis in tensor.order if tensor.shape[axis] > 1] or [0]
    steps = [tensor.shape[inner], *(tensor.strides[axis] for axis in outer)]
    return tensor.strides[inner] == 1 and all(aligned(step, tensor.dtype) == step for step in steps)


def _has_channel_vectors(tensor: Tensor) -> bool:
    return tensor.strides[1] == 1 and _is_aligned(tensor)


def _is_read_in_vectors(problem: Problem, conv: Conv, image: Tensor) -> bool:
    """Along its channels, or along its pixels if every one is met once and in order."""
    if _has_channel_vectors(image):
        return True
    is_tiled = problem.w.shape[2:] == conv.stride and not any(conv.pre_padding + conv.post_padding)
    flat = image.merged([0], [1], range(2, image.rank))
    return is_tiled and flat is not None and _is_aligned(flat)


def _as_it_lies(problem: Problem) -> Formulation:
    sketch = Sketch(problem)
    _add_product(sketch, sketch.a, sketch.b)
    return sketch.formulation("triton")


def _on_copies(problem: Problem, conv: Conv) -> Iterator[Formulation]:
    """The channels that are summed over are padded to whole vectors, unless they have groups."""
    sketch, order = Sketch(problem), channels_last(problem.out.rank)
    if problem.op == "conv_wgrad":
        a, b = sketch.packed(sketch.a, order), sketch.packed(sketch.b, order)
    else:
        images, channels, *pixels = problem.a.shape
        extra = aligned(channels, problem.dtype) - channels if conv.groups == 1 else 0
        a, b = sketch.packed(sketch.a, order, (images, channels + extra, *pixels)), sketch.b
        if extra or not _has_channel_vectors(b.tensor):
            summed, kept = (1, 0) if problem.op == "conv_fprop" else (0, 1)
            shape = [size + extra * (axis == summed) for axis, size in enumerate(b.shape)]
            b = sketch.packed(b, (kept, *range(2, len(shape)), summed), shape)
    if (a, b) != (sketch.a, sketch.b):
        _add_product(sketch, a, b)
        yield sketch.formulation("triton_packed")


def _add_product(sketch: Sketch, a: Place, b: Place) -> None:
    problem = sketch.problem
    inner = Problem(problem.op, a.tensor, b.tensor, problem.out, problem.conv, problem.epilogue)
    sketch.add(TritonStage(inner, (a.ref, b.ref, *sketch.epilogue.refs, sketch.out.ref)))
