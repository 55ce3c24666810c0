from tuner.graphs.describe import describe
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults


def read_and_warnings(*sources, **defaults):
    warnings = []
    items = read_workloads([str(source) for source in sources], Defaults(**defaults), warnings.append)
    return items, "\n".join(warnings)


def read(*sources, **defaults):
    return read_and_warnings(*sources, **defaults)[0]


def labels(*sources, **defaults):
    return [describe(item.problem) for item in read(*sources, **defaults)]


def rows(items):
    return [(item.name, describe(item.problem), item.count) for item in items]
