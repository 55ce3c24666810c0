"""What verification needs of each kind of problem: its test data and its reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.graphs.norm import NORM_OPS
from tuner.graphs.problem import PRODUCT_OPS, AnyProblem, ByOp, Problem
from tuner.measure.data import Data, GuardedBuffer, fill_product, hard_for_product
from tuner.measure.norms import NormReference, fill_norm, hard_for_norm
from tuner.measure.quantised import fill_quantised, hard_for_quantised
from tuner.measure.reference import ProductReference, Reference


class Checks(NamedTuple):
    fill: Callable[[Any, list[GuardedBuffer], int, Data], None]
    hard_data: Callable[[Any], list[Data]]  # what a winner must pass on, besides the usual data
    reference: Callable[[Any], Reference]


def _fill_product(problem: Problem, buffers: list[GuardedBuffer], seed: int, data: Data) -> None:
    (fill_quantised if problem.is_quantised else fill_product)(problem, buffers, seed, data)


def _hard_for_product(problem: Problem) -> list[Data]:
    return (hard_for_quantised if problem.is_quantised else hard_for_product)(problem)


CHECKS = ByOp(
    "test data or reference",
    dict.fromkeys(PRODUCT_OPS, Checks(_fill_product, _hard_for_product, ProductReference))
    | dict.fromkeys(NORM_OPS, Checks(fill_norm, hard_for_norm, NormReference)),
)


def hard_data(problem: AnyProblem) -> list[Data]:
    return CHECKS[problem.op].hard_data(problem)


def random_inputs(problem: AnyProblem, seed: int = 0) -> list[GuardedBuffer]:
    """A buffer for each of `problem.inputs`, with NaN in its guards and gaps."""
    buffers = [GuardedBuffer(tensor.span_bytes) for tensor in problem.inputs]
    CHECKS[problem.op].fill(problem, buffers, seed, Data.USUAL)
    return buffers
