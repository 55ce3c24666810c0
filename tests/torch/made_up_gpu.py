"""The real deciding, collecting, pacing and caching on CPU tensors, with made-up searches and a clock."""

from types import SimpleNamespace

import torch
from msgspec.structs import replace

from tests.cache.samples import entry, running
from tests.search.synthetic import PLATFORM, SyntheticRunner, conv_graph
from tests.torch.oracle_plans import OraclePlan, comparison, use_oracle
from tuner.cache import Key, open_cache
from tuner.graphs.workload import Item
from tuner.search.request import run_search
from tuner.torch import adaptive, budgets, decisions, first_calls, recording
from tuner.torch.comparisons import Cost, LayerComparison
from tuner.torch.eager import comparing
from tuner.tuning import live, lookup
from tuner.tuning.background import Report

GPU = torch.device("cuda", 0)
TURNS = 3  # that a background search takes


def made_up_gpu(monkeypatch):
    """A search that is waited for takes a second, a comparison 30 ms and a look in the cache 0.3 ms."""
    gpu = SimpleNamespace(searched=[], totals_s=[], ahead=[], background=[], turns=0, compared=0, clock_s=0.0)
    gpu.error = gpu.capturing = gpu.overruns = gpu.stopped = None
    gpu.free_bytes, gpu.plan_us, gpu.log = 1 << 36, 10, use_oracle(monkeypatch)
    tune_missing, missing, results, deciding = budgets.tune_missing, budgets.missing, [], []

    def search_on(ordinal, item, request, tape):
        if not request.earlier:  # a later visit finds nothing to try
            gpu.searched.append(item)
            gpu.clock_s += 1
        if gpu.error:
            raise gpu.error
        if not results:
            results.append(
                run_search(SyntheticRunner(), Item("", conv_graph().problem()), request, "searched")
            )
        result = replace(results[0], problem=item.problem, count=item.count, limits=request.limits)
        result = replace(result, elapsed_s=0.0) if request.earlier else result
        return result, running(entry(), configs=result.winner.candidate.configs).program

    class Background:
        def __init__(self, idle_s):
            self.left = 0

        @property
        def is_at_work(self):
            return gpu.overruns

        def begin(self, ordinal, item, settings):
            gpu.background.append(item.problem)
            self.key, self.cache = Key(item.problem, PLATFORM, settings.limits), open_cache(settings)
            self.left = TURNS

        def report(self):
            if gpu.error:
                raise gpu.error
            return None if self.is_at_work else Report("paused" if self.left else "stored")

        def give_turn(self, turn_s, longest_s):
            assert not gpu.capturing
            gpu.clock_s, gpu.turns, self.left = gpu.clock_s + longest_s, gpu.turns + 1, self.left - 1
            if not self.left:  # as by another process
                self.cache.write(replace(entry(self.key.problem), key=self.key), for_here=False)

        def stop(self):
            self.left, gpu.stopped = None, True

    def noted(counts, settings, ordinal):
        gpu.totals_s.append(settings.total_budget_s)
        return tune_missing(counts, settings, ordinal)

    def looked(ops, device):
        gpu.clock_s += 0.0003
        return missing(ops, GPU)

    def decide(op, device, benchmark):
        deciding[:] = [op]
        with monkeypatch.context() as patch:
            patch.setattr(torch.version, "cuda", "13.0")
            return decisions.decide(op, GPU, benchmark)

    def timed(times):
        gpu.clock_s, gpu.compared = gpu.clock_s + 0.03, gpu.compared + 1
        return times

    layer_wins = LayerComparison(Cost(10, 10), Cost(100, 10))
    for module in ("eager.modules", "eager.norm_layers", "compile.kernels", "compile.norm_operators"):
        monkeypatch.setattr(f"tuner.torch.{module}.decide", decide)
    monkeypatch.setattr("tuner.torch.compile.estimates.decide", decide)
    monkeypatch.setattr("tuner.torch.eager.policies.compare_layer", comparing.compare_layer)
    monkeypatch.setattr(comparing, "compare_autograd", lambda *_: timed(layer_wins))
    monkeypatch.setattr(decisions, "compare", lambda *_: timed(comparison(plan=(gpu.plan_us, 10))))
    monkeypatch.setattr(lookup, "load_entry", lambda found, *_: (found, OraclePlan(deciding[0], gpu.log)))
    monkeypatch.setattr(live, "search_on", search_on)
    monkeypatch.setattr(live, "platform_of", lambda ordinal: PLATFORM)
    monkeypatch.setattr(budgets, "tune_missing", noted)
    monkeypatch.setattr(budgets, "missing", looked)
    monkeypatch.setattr(budgets, "compile_ahead", lambda counts, *_: gpu.ahead.extend(counts))
    monkeypatch.setattr(budgets, "can_search_on", lambda _: not (recording.is_active() or gpu.capturing))
    monkeypatch.setattr("tuner.tuning.ahead.start", lambda *_: None)
    monkeypatch.setattr(adaptive, "BackgroundSearch", Background)
    monkeypatch.setattr(adaptive, "becomes_idle", lambda device: True)
    monkeypatch.setattr(adaptive, "free_bytes", lambda ordinal: gpu.free_bytes)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda ordinal: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(gpu.capturing))
    for module in ("torch.budgets", "torch.decisions", "torch.deferred", "tuning.models", "tuning.lookup"):
        monkeypatch.setattr(f"tuner.{module}.live_platform", lambda ordinal: PLATFORM)
    for module in (adaptive, budgets, decisions, first_calls):
        monkeypatch.setattr(module, "now_s", lambda: gpu.clock_s)
    return gpu
