"""What verification needs of each kind of problem: its test data and its reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.graphs.norm import NORM_OPS
from tuner.graphs.problem import PRODUCT_OPS, AnyProblem, ByOp
from tuner.measure.data import Data, GuardedBuffer, fill_product, hard_for_product
from tuner.measure.norms import NormReference, fill_norm, hard_for_norm
from tuner.measure.reference import ProductReference, Reference


class Checks(NamedTuple):
    fill: Callable[[Any, list[GuardedBuffer], int, Data], None]
    hard_data: Callable[[Any], list[Data]]  # what a winner must pass on, besides the usual data
    reference: Callable[[Any], Reference]


CHECKS = ByOp(
    "test data or reference",
    dict.fromkeys(PRODUCT_OPS, Checks(fill_product, hard_for_product, ProductReference))
    | dict.fromkeys(NORM_OPS, Checks(fill_norm, hard_for_norm, NormReference)),
)


def hard_data(problem: AnyProblem) -> list[Data]:
    return CHECKS[problem.op].hard_data(problem)


def random_inputs(problem: AnyProblem, seed: int = 0) -> list[GuardedBuffer]:
    """A buffer for each of `problem.inputs`, with NaN in its guards and gaps."""
    buffers = [GuardedBuffer(tensor.span_bytes) for tensor in problem.inputs]
    CHECKS[problem.op].fill(problem, buffers, seed, Data.USUAL)
    return buffers
