"""Searches whose candidates can take far longer than their budget."""

import time
from typing import Any

import tuner
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults

_BUDGET_S, _MOST_BUDGETS = 2.0, 3
CASES = (
    "conv n=8 c=128 h=128 w=128 k=128 kernel=3 pad=1 groups=128 layout=nchw direction=dgrad",
    "matmul batch=77000000 m=3 n=3 k=3",
)


def budget() -> dict[str, Any]:
    seconds = {}
    for words, item in zip(CASES, read_workloads(CASES, Defaults()), strict=True):
        began_s = time.perf_counter()
        tuner.tune(tuner.Graph.from_problem(item.problem), _BUDGET_S)
        seconds[words] = round(time.perf_counter() - began_s, 2)
    return {"passed": max(seconds.values()) <= _MOST_BUDGETS * _BUDGET_S, "seconds": seconds}
