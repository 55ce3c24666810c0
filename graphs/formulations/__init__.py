"""The ways to compute a problem."""

from graphs.formulations.layout import as_given, relayout, unfused
from graphs.formulations.products import as_convolution, repacked
from graphs.formulations.views import simplified
from graphs.problem import Problem
from graphs.stages import Formulation


def formulations(problem: Problem) -> tuple[Formulation, ...]:
    """The graph as given, then those that serve where cuDNN has no engine for it."""
    problem = simplified(problem)
    return (
        as_given(problem),
        *unfused(problem),
        *relayout(problem),
        *repacked(problem),
        *as_convolution(problem),
    )
