"""Rules that hand a matmul to cuBLASLt."""

from collections.abc import Iterator
from itertools import takewhile

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.rounding import unrounded_steps
from tuner.graphs.formulations.sketch import NO_EPILOGUE, Epilogue, Indices, Place, Sketch
from tuner.graphs.gemm import as_gemm, fusable_steps
from tuner.graphs.problem import Problem, Step
from tuner.graphs.stages import CublasLtStage, Formulation


def cublaslt(problem: Problem) -> Iterator[Formulation]:
    """The product with as much of the epilogue as cuBLASLt fuses, and then the rest as one kernel."""
    if DTYPES[problem.dtype].is_8_bit or DTYPES[problem.out.dtype].is_8_bit:
        yield from _in_8_bits(problem)
        return
    if (count := fusable_steps(problem)) is None:
        return
    sketch = Sketch(problem)
    product, (head, tail) = sketch.out, sketch.epilogue.cut(count)
    if count < unrounded_steps(problem):
        product, head, tail = sketch.result(problem.out.shape, problem.layout), NO_EPILOGUE, sketch.epilogue
    sketch.add(_stage(sketch, head, product))
    if tail.steps:
        sketch.copy(sketch.out, product, tail)
    yield sketch.formulation("cublaslt")


def cublaslt_alone(problem: Problem) -> Iterator[Formulation]:
    """For the matmul that another rule leaves, where one more kernel would seldom pay for its trials."""
    # cuDNN has no FP8 matmul that comes near.
    if as_gemm(problem) or DTYPES[problem.dtype].is_float8:
        yield from cublaslt(problem)


def _stage(sketch: Sketch, epilogue: Epilogue, out: Place) -> CublasLtStage:
    problem = Problem("matmul", sketch.a.tensor, sketch.b.tensor, out.tensor, None, epilogue.steps)
    return CublasLtStage(problem, (sketch.a.ref, sketch.b.ref, *epilogue.refs, out.ref))


def _in_8_bits(problem: Problem) -> Iterator[Formulation]:
    """The result is rounded once, so cuBLASLt runs the whole epilogue or none of it."""
    if problem.conv:
        return
    for epilogue_of in (lambda sketch: sketch.epilogue, _with_scale_vectors):
        sketch = Sketch(problem)
        stage = _stage(sketch, epilogue_of(sketch), sketch.out)
        if as_gemm(stage.problem):
            sketch.add(stage)
            yield sketch.formulation("cublaslt")
            return
    sketch = Sketch(problem)
    sums = sketch.scratch(problem.out.shape, problem.layout, DTYPES[problem.dtype].sum_dtype)
    if as_gemm((stage := _stage(sketch, NO_EPILOGUE, sums)).problem):
        sketch.add(stage)
        sketch.finish(sums)
        yield sketch.formulation("cublaslt")


def _with_scale_vectors(sketch: Sketch) -> Epilogue:
    """The epilogue with its first scales as one vector for the rows and one for the columns.

    cuBLASLt takes a vector only with the other, so a number is repeated, and a missing one is all ones.
    """
    count = len(list(takewhile(lambda step: step.kind == "mul", sketch.epilogue.steps)))
    head, tail = sketch.epilogue.cut(count)
    *batch, rows, columns = sketch.out.shape
    of_rows = [place for place in head.places if place.shape[-1] == 1]
    of_columns = [place for place in head.places if place.shape[-1] > 1]
    is_outer = all(place.tensor.elements == place.shape[-1] for place in of_columns)
    if not count or batch != [1] or not is_outer:
        return sketch.epilogue

    def vector(factors: list[Place], shape: tuple[int, ...]) -> Place:
        if len(factors) == 1 and factors[0].shape == shape:
            return sketch.packed(factors[0], (0, 1, 2), dtype="float32")
        indices = Indices()
        for size in shape:
            indices.axis(size)
        # Nothing lies at these coordinates, and the clamp makes ones of the zeros.
        steps = (Step("clamp", bounds=(1, 1)), *(Step("mul", place.tensor) for place in factors))
        ones_times = Epilogue(steps, tuple(place.ref for place in factors))
        source = (factors or head.places)[0]
        return sketch.gather(sketch.scratch(shape, dtype="float32"), indices, source, (0, 0, -1), ones_times)

    vectors = vector(of_rows, (1, rows, 1)), vector(of_columns, (1, 1, columns))
    steps = tuple(Step("mul", place.tensor) for place in vectors)
    return Epilogue(steps + tail.steps, tuple(place.ref for place in vectors) + tail.refs)
