"""Problems for tests, from the one-line form."""

from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults


def problem(words):
    (item,) = read_workloads([words], Defaults())
    return item.problem
