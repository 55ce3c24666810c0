"""Plans for CPU tensors, which read memory as an op's problem describes it and evaluate it in NumPy."""

import numpy
import torch

from tests.oracle import evaluate, evaluate_norm
from tuner.torch.comparisons import Comparison, Cost, LayerComparison
from tuner.torch.compile import choosing
from tuner.torch.compile.verdicts import Choice, Verdict
from tuner.torch.decisions import OpDecision
from tuner.torch.launches import LaunchSequence, single
from tuner.torch.norms import NormOp


class OraclePlan:
    ordinal = workspace_bytes = constant_bytes = 0

    def __init__(self, op, log):
        self.op, self.log = op, log
        if op.constants:  # it reads its weight only from the repacked copy
            self.constant_bytes = op.tensors()[1].size_bytes

    def apply_with_constants(self, repacks, runs, x, w, *rest):
        *rest, block = rest
        own = block.view(w.dtype).as_strided(w.shape, w.stride())
        if repacks:
            own.copy_(w)
            self.log.append("repack")
        if runs:
            self.apply(x, own, *rest)

    def apply(self, *tensors):
        if isinstance(self.op, NormOp):
            return self._normalise(tensors)
        *inputs, out = tensors
        problem, views = self.op.problem(), self.op.tensors()
        for view, each in zip(views, [*inputs[:: -1 if self.op.swapped else 1], out], strict=True):
            assert view.shape == each.shape and view.has_strides(each.stride())
            assert each.dtype is getattr(torch, view.dtype)
        pairs = zip(inputs, problem.inputs, strict=True)
        arrays = [each.detach().as_strided(t.shape, t.strides).double().numpy() for each, t in pairs]
        values = torch.from_numpy(numpy.ascontiguousarray(evaluate(problem, arrays)))
        out.as_strided(problem.out.shape, problem.out.strides).copy_(values)
        return self.log.append(self.op.direction)

    def _normalise(self, tensors):
        problem = self.op.problem()
        for view, each in zip(problem.tensors, tensors, strict=True):
            assert view.shape == each.shape and view.has_strides(each.stride())
            assert each.dtype is getattr(torch, view.dtype)
        inputs, outputs = tensors[: -self.op.results], tensors[-self.op.results :]
        results = evaluate_norm(problem, [each.detach().double().numpy() for each in inputs])
        for out, values in zip(outputs, results.values(), strict=True):
            out.copy_(torch.from_numpy(values))
        self.log.append(problem.op)


class OracleConversion:
    workspace_bytes = 0

    def __init__(self, source, target, counts, ordinal):
        self.dtypes, self.counts = (getattr(torch, source), getattr(torch, target)), counts

    def apply(self, *tensors):
        for source, target, count in zip(tensors[::2], tensors[1::2], self.counts, strict=True):
            assert (source.dtype, target.dtype) == self.dtypes
            target.as_strided([count], [1]).copy_(source.detach().as_strided([count], [1]))


class OracleAveraging:
    workspace_bytes = 0

    def __init__(self, channels, share, ordinal):
        self.share = share

    def apply(self, mean, variance, running_mean, running_variance, count):
        running_mean.data.lerp_(mean[0], self.share)
        running_variance.data.lerp_(variance[0], self.share)
        count.data += 1


def run_on_cpu(self, inputs):
    made = [torch.empty_strided(t.shape, t.strides, dtype=getattr(torch, t.dtype)) for t in self.made]
    tensors = [*inputs, *made]
    for code, slots in self._steps.steps:
        given = [tensors[slot] for slot in slots]
        if hasattr(code, "repacks"):
            code.plan.apply_with_constants(code.repacks, code.runs, *given)
        else:
            code.apply(*given)
    return tensors


def comparison(plan=(10, 10), pytorch=(100, 10), product=None, compiled=None):
    costs = (plan, pytorch, product or pytorch, compiled or pytorch)
    return Comparison(*(Cost(*cost) for cost in costs))


def use_oracle(
    monkeypatch,
    directions=("fprop", "dgrad", "wgrad", "bprop"),
    layer=((10, 10), (100, 10)),
    direct=None,
    winner="",
    **costs,
):
    """Have plans win in these directions. Gives the list to which each run of one is added."""
    log = []

    def decide(op, device, benchmark):
        if op.direction in directions:
            plan = OraclePlan(op, log)
            return OpDecision(op, plan, comparison(**costs), winner, alone=single(op, plan))
        return OpDecision(op, None, comparison(plan=(200, 10)))

    for module in (
        "eager.modules",
        "eager.norm_layers",
        "compile.kernels",
        "compile.norm_operators",
        "compile.scaled_operator",
        "compile.estimates",
    ):
        monkeypatch.setattr(f"tuner.torch.{module}.decide", decide)
    replayed, pytorch = layer
    measured = LayerComparison(Cost(*(direct or replayed)), Cost(*pytorch), replayed and Cost(*replayed))
    monkeypatch.setattr("tuner.torch.eager.policies.compare_layer", lambda *_: measured)
    monkeypatch.setattr("tuner.torch.eager.autograd.Conversion", OracleConversion)
    monkeypatch.setattr("tuner.torch.eager.norms.Averaging", OracleAveraging)
    for method in ("run", "run_pooled"):
        monkeypatch.setattr(LaunchSequence, method, run_on_cpu)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return log


def take_everything(monkeypatch, **plans):
    def verdict(graph, device):
        return Verdict(Choice(tuple(range(len(graph._patterns)))), 2, 1, 1)

    monkeypatch.setattr(choosing._Graph, "_verdict", verdict)
    return use_oracle(monkeypatch, **plans)


def use_timer(monkeypatch, effect_us):
    """Have a graph take 1,000 us, plus the effect of each op whose plan it runs. Gives the list of races."""
    races, ops, apply = [], [], OraclePlan.apply

    def time_us(work, reset):
        ops.clear()
        if reset:
            reset()
        work()
        return 1000 + sum(map(effect_us, ops))

    def paired_times(works, reset, device, captured):
        races.append(tuple(time_us(work, reset) for work in works))
        return races[-1:] * 8

    monkeypatch.setattr(OraclePlan, "apply", lambda plan, *given: ops.append(plan.op) or apply(plan, *given))
    monkeypatch.setattr("tuner.torch.compile.choosing.paired_times", paired_times)
    return races
