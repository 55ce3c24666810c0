"""The ways to compute a problem. A rule gives the formulations that apply to a problem, often none."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.convolutions import as_matmul, shift_add
from tuner.graphs.formulations.cublaslt import cublaslt, cublaslt_alone
from tuner.graphs.formulations.depthwise import channels_last_depthwise, depthwise
from tuner.graphs.formulations.folds import folded, padded_channels, patches, phases
from tuner.graphs.formulations.halo import halo
from tuner.graphs.formulations.implicit_gemm import triton
from tuner.graphs.formulations.layout import as_given, converted, relayout, unfused, widened
from tuner.graphs.formulations.norms import norm_formulations
from tuner.graphs.formulations.products import as_convolution, padded_sizes, repacked
from tuner.graphs.formulations.sketch import Sketch
from tuner.graphs.formulations.splitting import split_batch, split_k
from tuner.graphs.formulations.views import simplified
from tuner.graphs.norm import NORM_OPS
from tuner.graphs.problem import PRODUCT_OPS, AnyProblem, ByOp, Problem, Step, SumTooLongError
from tuner.graphs.stages import CudnnStage, Formulation, Stage

Rule = Callable[[Problem], Iterable[Formulation]]


def _widens(problem: Problem) -> bool:
    """Whether it is a plain convolution from 16 bits to float32, for which cuDNN has no engine."""
    keeps_sums = problem.dtype != problem.out.dtype and not DTYPES[problem.out.dtype].rounds_sums
    return bool(problem.conv) and not problem.epilogue and keeps_sums and not problem.is_quantised


def _quantised(rule: Rule) -> Rule:
    return lambda problem: rule(problem) if problem.is_quantised else ()


def _widening_as_matmul(problem: Problem) -> Iterable[Formulation]:
    """Matmuls do have precompiled engines with a float32 result."""
    return as_matmul(problem) if _widens(problem) else ()


# Each chain rewrites the problem by its first rule, then the cuDNN stage that this leaves by the next.
# The first ones serve whatever cuDNN has no engine for, so they also supply the baseline.
_CHAINS: tuple[tuple[Rule, ...], ...] = (
    (unfused,),
    (relayout,),
    (repacked,),
    (as_convolution,),
    (split_batch,),
    (depthwise,),
    (relayout, channels_last_depthwise),
    (halo,),
    (patches,),
    (patches, as_matmul),
    (patches, as_matmul, split_k),
    (patches, unfused),
    (phases,),
    (folded,),
    (folded, unfused),
    (folded, _widening_as_matmul),
    (folded, _widening_as_matmul, split_k),
    (shift_add,),
    (shift_add, _widening_as_matmul),
    (padded_channels,),
    (as_matmul,),
    (as_matmul, split_k),
    (padded_sizes,),
    (padded_sizes, unfused),
    (cublaslt,),
    (as_matmul, cublaslt_alone),
    (patches, as_matmul, cublaslt_alone),
    (padded_sizes, cublaslt_alone),
    (split_k,),
    (widened,),
    (triton,),
    # For results of another dtype than the operands', and for 8 bits, whose engines take fewer layouts.
    (converted,),
    (converted, relayout),
    (converted, repacked),
    (converted, as_convolution),
    (repacked, _quantised(padded_sizes)),
    (repacked, _quantised(cublaslt_alone)),
)


def formulations(problem: AnyProblem) -> tuple[Formulation, ...]:
    """The graph as given, then the others on offer, no two with the same stages."""
    distinct: dict[tuple[Stage, ...], Formulation] = {}
    for each in RULES[problem.op](problem):
        distinct.setdefault(each.stages, each)
    return tuple(distinct.values())


def first_formulation(problem: AnyProblem) -> Formulation:
    """The graph as given, without the cost of making the others."""
    return next(RULES[problem.op](problem))


def _of_product(problem: Problem) -> Iterator[Formulation]:
    problem = simplified(problem)
    made: dict[tuple[Rule, ...], list[Formulation]] = {}

    def apply(chain: tuple[Rule, ...]) -> list[Formulation]:
        if chain not in made:
            *earlier, rule = chain
            made[chain] = []
            with suppress(SumTooLongError):  # padding lengthens a sum
                if not earlier:
                    made[chain] += rule(problem)
                for outer in apply(tuple(earlier)) if earlier else ():
                    made[chain] += _refined(problem, outer, rule)
        return made[chain]

    yield as_given(problem)
    # Shorter chains first, so that equal formulations go by the simplest name.
    for each in (each for chain in sorted(_CHAINS, key=len) for each in apply(chain)):
        yield replace(each, stages=tuple(map(_served, each.stages)))


RULES = ByOp[Callable[[Any], Iterator[Formulation]]](
    "formulation rules", dict.fromkeys(PRODUCT_OPS, _of_product) | dict.fromkeys(NORM_OPS, norm_formulations)
)


def _served(stage: Stage) -> Stage:
    """The engines of fused graphs write any dtype, and a step that does nothing reaches them."""
    if isinstance(stage, CudnnStage) and _widens(stage.problem):
        return replace(stage, problem=replace(stage.problem, epilogue=(Step("scale", value=1.0),)))
    return stage


def _refined(problem: Problem, outer: Formulation, rule: Rule) -> Iterator[Formulation]:
    """`outer` with its one cuDNN stage rewritten by `rule`."""
    contractions = [stage for stage in outer.stages if isinstance(stage, CudnnStage)]
    if len(contractions) != 1:
        return
    (main,) = contractions
    for inner in rule(simplified(main.problem)):
        sketch = Sketch(problem, outer.scratch_bytes)
        for stage in outer.stages:
            if stage is main:
                sketch.include(inner, main.refs)
            else:
                sketch.add(stage)
        yield sketch.formulation(f"{outer.name}+{inner.name}")
