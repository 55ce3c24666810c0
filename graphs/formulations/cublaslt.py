"""Rules that hand a matmul to cuBLASLt."""

from collections.abc import Iterator

from tuner.graphs.formulations.rounding import unrounded_steps
from tuner.graphs.formulations.sketch import NO_EPILOGUE, Sketch
from tuner.graphs.gemm import as_gemm, fusable_steps
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CublasLtStage, Formulation


def cublaslt(problem: Problem) -> Iterator[Formulation]:
    """The product with as much of the epilogue as cuBLASLt fuses, and then the rest as one kernel."""
    if (count := fusable_steps(problem)) is None:
        return
    sketch = Sketch(problem)
    product, (head, tail) = sketch.out, sketch.epilogue.cut(count)
    if count < unrounded_steps(problem):
        product, head, tail = sketch.result(problem.out.shape, problem.layout), NO_EPILOGUE, sketch.epilogue
    fused = Problem("matmul", problem.a, problem.b, product.tensor, None, head.steps)
    sketch.add(CublasLtStage(fused, (sketch.a.ref, sketch.b.ref, *head.refs, product.ref)))
    if tail.steps:
        sketch.copy(sketch.out, product, tail)
    yield sketch.formulation("cublaslt")


def cublaslt_alone(problem: Problem) -> Iterator[Formulation]:
    """For the matmul that another rule leaves, where one more kernel would seldom pay for its trials."""
    if as_gemm(problem):
        yield from cublaslt(problem)
