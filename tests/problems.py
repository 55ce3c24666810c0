"""Problems for tests, from the one-line form."""

from tuner.graphs.problem import AnyProblem, Step
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults


def problem(words):
    (item,) = read_workloads([words], Defaults())
    return item.problem


def step_named(kind):
    """An activation, with a slope or bounds if it needs them."""
    return Step(kind, None, 0.1 if kind == "leaky_relu" else None, (-0.3, 1.5) if kind == "clamp" else None)


def problems_of(schedule):
    """The distinct ones, in the order of their tasks."""
    return tuple(dict.fromkeys(task.work for task in schedule.tasks if isinstance(task.work, AnyProblem)))


def kernels_of(schedule):
    return tuple(dict.fromkeys(task.work for task in schedule.tasks if not isinstance(task.work, AnyProblem)))
