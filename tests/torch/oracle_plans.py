"""Plans for CPU tensors, which read memory as a task's problem describes it and evaluate it in NumPy."""

import numpy
import torch

from tests.oracle import evaluate
from tuner.torch.choices import Choice
from tuner.torch.comparisons import Comparison, Cost


class OraclePlan:
    def __init__(self, task, log):
        self.task, self.log = task, log

    def run(self, inputs):
        problem, (*views, out) = self.task.problem(), self.task.tensors()
        assert all(view.has_strides(each.stride()) for view, each in zip(views, inputs, strict=True))
        ordered = zip(inputs[:: -1 if self.task.swapped else 1], problem.inputs, strict=True)
        arrays = [each.detach().as_strided(t.shape, t.strides).double().numpy() for each, t in ordered]
        result = torch.empty_strided(out.shape, out.strides, dtype=self.task.dtype)
        values = torch.from_numpy(numpy.ascontiguousarray(evaluate(problem, arrays)))
        result.as_strided(problem.out.shape, problem.out.strides).copy_(values)
        self.log.append(self.task.direction)
        return result

    run_pooled = run


def comparison(plan=(10, 10), pytorch=(100, 10), product=None, compiled=None, python_us=5):
    costs = (plan, pytorch, product or pytorch, compiled or pytorch)
    return Comparison(*(Cost(*cost) for cost in costs), python_us)


def use_oracle(monkeypatch, directions=("fprop", "dgrad", "wgrad")):
    """Have plans win in these directions. Gives the list to which each run of one is added."""
    log = []

    def choose(task, device, benchmark):
        if task.direction in directions:
            return Choice(task, OraclePlan(task, log), comparison())
        return Choice(task, None, comparison(plan=(200, 10)))

    for module in ("modules", "operators"):
        monkeypatch.setattr(f"tuner.torch.{module}.choose", choose)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return log
