"""Problems for tests, from the one-line form."""

from graphs.readers import read_workloads
from graphs.workload import Defaults


def problem(words):
    (item,) = read_workloads([words], Defaults())
    return item.problem
