"""Problems for tests, from the one-line form."""

from tuner.graphs.problem import AnyProblem
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults


def problem(words):
    (item,) = read_workloads([words], Defaults())
    return item.problem


def problems_of(schedule):
    """The distinct ones, in the order of their tasks."""
    return tuple(dict.fromkeys(task.work for task in schedule.tasks if isinstance(task.work, AnyProblem)))


def kernels_of(schedule):
    return tuple(dict.fromkeys(task.work for task in schedule.tasks if not isinstance(task.work, AnyProblem)))
