"""The backend's timing of whole graphs, through real Inductor on the CPU."""

import copy
import warnings
import weakref
from itertools import pairwise

import pytest

pytest.importorskip("torch")

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tuner
from tests.torch.models import assert_same, step
from tests.torch.oracle_plans import use_oracle, use_timer
from tuner.cache.pruning import removals
from tuner.torch import summary
from tuner.torch.compile import choosing, direct, estimates, timing
from tuner.torch.compile.effects import changed_inputs, why_not_run, writes_a_moving_input

pytestmark = pytest.mark.filterwarnings("error:a graph is left to Inductor")


class Chain(nn.Sequential):
    def forward(self, x):  # Dynamo starts only at a program's own code
        return super().forward(x)


def chain(*widths):
    return Chain(*(nn.Linear(a, b, bias=False) for a, b in pairwise(widths)))


def compiled(model, **arguments):
    torch.compiler.reset()
    return torch.compile(model, backend="cudnn_tuner", **arguments)


def test_a_losing_layer_is_left_and_the_verdict_is_kept(monkeypatch, private_cache):
    log, model, x = use_oracle(monkeypatch), chain(2, 3, 4), torch.randn(5, 2)
    races = use_timer(monkeypatch, lambda op: -100 if op.w_shape == (3, 2) else 300)
    with torch.no_grad():
        for _ in range(2):
            run = compiled(model)
            assert_same([run(x)], [model(x)])
            assert len(races) == 2
        log.clear()
        run(x)
        assert log == ["fprop"]
        first, second = found = summary(run)
        assert (first.runs, second.runs) == ("tuned plan", "PyTorch") and "whole graph" in second.reason
        assert repr(found).startswith(
            "1.000 ms with Inductor alone, 0.900 ms now (1.11x), with 1 of 2 layers"
        )
        assert len(removals(private_cache, most_bytes=0)) == 1
        compiled(model)(x[:4])
        compiled(model, options={"size_asserts": False})(x)
        use_oracle(monkeypatch, winner="another")
        compiled(model)(x)
    assert len(races) == 8


@pytest.mark.parametrize("effect_us", [-100, 100])
@pytest.mark.parametrize(
    ("way", "expected"), [("plain", 2), ("training", 3), ("frozen", 3), ("misaligned", 3)]
)
def test_the_winning_trial_is_not_compiled_again_if_it_can_serve(way, expected, effect_us, monkeypatch):
    from torch._inductor import compile_fx

    def counted(module, inputs, config_patches=None, real=compile_fx.compile_fx, **others):
        compiles.extend([config_patches] if config_patches else [])  # it calls itself without them
        return real(module, inputs, config_patches=config_patches, **others)

    log, model, compiles = use_oracle(monkeypatch), chain(2, 3), []
    x = torch.randn(6, 2)[1:] if way == "misaligned" else torch.randn(5, 2)
    use_timer(monkeypatch, lambda op: effect_us)
    monkeypatch.setattr(compile_fx, "compile_fx", counted)
    with torch.set_grad_enabled(way == "training"), torch._inductor.config.patch(freezing=way == "frozen"):
        run = compiled(model, mode="reduce-overhead")
        run(x)
        log.clear()
        if way != "frozen":
            model[0].weight.data.mul_(2)
        assert_same([run(x.normal_())], [model(x)])
    assert len(compiles) == expected and compiles[-1]["triton.cudagraphs"]
    assert log == ["fprop"] * (effect_us < 0)


def test_a_later_compile_finds_the_winning_trial_in_inductors_cache(monkeypatch, tmp_path):
    from torch._dynamo.utils import counters

    use_oracle(monkeypatch), use_timer(monkeypatch, lambda op: 100)
    model, x = chain(2, 3), torch.randn(5, 2)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch.no_grad():
        compiled(model, mode="reduce-overhead")(x)
        counters.clear()
        compiled(model, mode="reduce-overhead")(x)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@pytest.mark.parametrize(("other_us", "expected"), [(1005, [1, 1, 1, 1]), (3000, [1, 1, 2, 2])])
def test_a_verdict_that_noise_decided_is_measured_once_more(other_us, expected, monkeypatch):
    use_oracle(monkeypatch)
    model, x, races, counts = chain(2, 3), torch.randn(5, 2), [], []
    pairs = [(1000, other_us), (other_us, 1000)] * 4
    monkeypatch.setattr(choosing, "paired_times", lambda *_: races.append(pairs) or pairs)
    for now_s in (0, 60, 1e5, 1e6):
        monkeypatch.setattr(choosing, "now_s", lambda now_s=now_s: now_s)
        with torch.no_grad():
            compiled(model)(x)
        counts.append(len(races))
    assert counts == expected


def test_a_trials_frozen_weights_are_freed(monkeypatch):
    def repacked(*given, real=direct.repacked):
        blocks.append(weakref.ref((block := real(*given)).untyped_storage()))
        return block

    blocks, model, x = [], chain(16, 24), torch.randn(5, 16)
    use_oracle(monkeypatch), use_timer(monkeypatch, lambda op: -100)
    monkeypatch.setattr(direct, "repacked", repacked)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        assert_same([compiled(model)(x)], [model(x)])
    assert blocks[0]() is None and sum(block() is not None for block in blocks) == 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))
        self.register_buffer("table", torch.randn(2, 4))

    def forward(self, x):
        self.position += 1  # a second run would read past the table
        return functional.dropout(self.norm(self.linear(x.mul_(2))) + self.table[self.position])


def test_a_training_step_cannot_tell_that_it_was_timed(monkeypatch):
    log, theirs, x = use_oracle(monkeypatch), Stateful(), torch.randn(6, 4)
    use_timer(monkeypatch, lambda op: -100)
    ours, results = copy.deepcopy(theirs), []
    for model, run in ((ours, compiled(ours, options={"fallback_random": True})), (theirs, theirs)):
        seen = []
        model.linear.weight.register_hook(lambda _, seen=seen: seen.append("gradient"))
        torch.manual_seed(1)
        y = run(given := x.clone())
        assert model.linear.weight.grad is None and not seen
        y.square().sum().backward()
        assert seen == ["gradient"]
        results.append([y, given, model.linear.weight.grad, *model.buffers(), torch.rand(3)])
    assert_same(*results)
    assert log.count("wgrad") > 1 and "forward and backward" in summary(ours).graphs[0].conditions


def test_a_checkpoint_round_the_first_call_sees_one_run(monkeypatch):
    use_oracle(monkeypatch)
    races, model, x = use_timer(monkeypatch, lambda op: -100), chain(2, 3), torch.randn(5, 2)
    run = compiled(model)
    assert_same(step(model, x, lambda x: checkpoint(run, x, use_reentrant=False)), step(model, x))
    assert len(races) == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_shapes_in_inference_mode(dynamic, monkeypatch):
    log, model = use_oracle(monkeypatch), nn.Sequential(nn.Linear(2, 3), nn.LeakyReLU(0.3))
    races, run = use_timer(monkeypatch, lambda op: -100), compiled(model, dynamic=dynamic)
    with torch.inference_mode():
        for x in (torch.randn(rows, 2) for rows in (5, 6, 7)):
            log.clear()
            assert_same([run(x)], [model(x)])
    assert log == ["fprop"] and len(races) == (1 if dynamic else 2)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), KeyError("unforeseen")])
def test_a_failure_leaves_the_graph_to_inductor_with_one_warning(error, monkeypatch, private_cache):
    def fail(*_):
        raise error

    log, model, x = use_oracle(monkeypatch), chain(2, 3), torch.randn(5, 2)
    monkeypatch.setattr(choosing, "paired_times", fail)
    run = compiled(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        step(model, x, run)
        log.clear()
        assert_same(step(model, x, run), step(model, x))
    assert sum("could not be timed" in str(each.message) for each in caught) == 1
    assert not log and not list(private_cache.glob("torch/*"))
    assert all(type(error).__name__ in row.reason for row in summary(model))


@pytest.fixture
def group(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    yield
    distributed.destroy_process_group()


def test_the_pieces_of_a_distributed_model_are_timed(group, monkeypatch):
    log, model, x = use_oracle(monkeypatch), chain(512, 513, 514), torch.randn(2, 512)
    races, expected = use_timer(monkeypatch, lambda op: -100), step(model, x)
    run = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    for _ in range(2):
        log.clear()
        (y := run(x)).sum().backward()
    assert_same([y], expected[:1])
    assert len(races) == len(summary(model).graphs) == 2 and log.count("wgrad") == 2
    assert {row.runs for row in summary(model)} == {"tuned plan"}


def test_pieces_that_begin_by_setting_a_mode(group, monkeypatch):
    class Net(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    log, model, x = use_oracle(monkeypatch), Net(*chain(*[320] * 7)), torch.randn(2, 320)
    use_timer(monkeypatch, lambda op: -100)
    expected = step(model, x)
    y = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))(x)
    assert_same([y], expected[:1], 0.02)
    assert len(summary(model).graphs) > 1 and "fprop" in log


@torch.library.custom_op("tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


counted.register_fake(torch.empty_like)


def captured(function, *tensors):
    found = []

    def backend(module, inputs):
        found.append((why_not_run(module, inputs), sorted(node.name for node in changed_inputs(module))))
        return module

    torch.compile(function, backend=backend, fullgraph=True)(*tensors)
    return found[0]


def test_graphs_with_effects_outside_are_not_run(group):
    def inner(x):
        return checkpoint(counted, x, use_reentrant=False)

    x = torch.ones(2)
    assert "all_reduce" in captured(lambda x: (distributed.all_reduce(x), x + 1)[1], x)[0]
    assert all("counted" in captured(each, x)[0] for each in (lambda x: counted(x), inner))
    assert not captured(lambda x: checkpoint(torch.sin, x, use_reentrant=False), x)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: functional.embedding(x.long(), w, max_norm=1.0),
        lambda x, w: torch.ops.aten.native_batch_norm.default(x, None, None, w[0], w[1], True, 0.1, 1e-5),
        lambda x, w: w[0].copy_(x[0]),
    ],
)
def test_every_write_to_an_input_is_foreseen(function):
    assert "l_w_" in captured(function, torch.zeros(2, 2), torch.ones(2, 2))[1]


def test_only_a_write_to_a_moving_input_rules_out_a_cuda_graph():
    found, norm = [], nn.BatchNorm1d(2)
    for function in (lambda x: x + 1, lambda x: norm(x), lambda x: x[0].add_(1)):
        run = torch.compile(
            function, backend=lambda module, _: found.append(writes_a_moving_input(module)) or module
        )
        run(torch.randn(4, 2)[1:].detach())
    assert found == [False, False, True]


def test_the_timer_pairs_each_work_with_its_own_time(monkeypatch):
    clock_s, resets = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock_s[0])
    works = [lambda s=s: clock_s.__setitem__(0, clock_s[0] + s) for s in (2e-3, 1e-3)]
    for reset in (None, lambda: resets.append(clock_s[0])):
        began_s = clock_s[0]
        pairs = timing.paired_times(works, reset, torch.device("cpu"), captured=False)
        assert pairs == [pytest.approx((2000, 1000))] * len(pairs)
    assert len(resets) * 1.5e-3 == pytest.approx(clock_s[0] - began_s)  # one before every run


@pytest.mark.parametrize(
    "arguments", [{"mode": "reduce-overhead"}, {"options": {"ignore_host_time": True}}, {}]
)
def test_a_graph_is_timed_as_it_will_run(arguments, monkeypatch):
    seen, layer, x = [], nn.Linear(4, 4), torch.randn(2, 4)

    def replace_patterns(module, inputs, setting):
        seen.append(setting.graphed)
        return choosing.Decision()

    monkeypatch.setattr("tuner.torch.backend.replace_patterns", replace_patterns)
    with torch.no_grad():
        assert_same([compiled(layer, **arguments)(x)], [layer(x)])
        with pytest.raises(Exception, match="ignore_host_time"):
            compiled(layer, options={"ignore_host_time": "no"})(x)
    assert seen == [None if "mode" in arguments else bool(arguments)]


def with_cached(monkeypatch, is_cached):
    """As under `on_miss="error"`."""
    log, decide = use_oracle(monkeypatch), estimates.decide
    use_timer(monkeypatch, lambda op: -100)

    def from_cache(op, *arguments):
        if not is_cached(op):
            raise tuner.CacheMissError("no plan is cached")
        return decide(op, *arguments)

    monkeypatch.setattr(estimates, "decide", from_cache)
    return log


@pytest.mark.parametrize(("later", "runs"), [([nn.Linear(3, 4)], ["fprop"]), ([], [])])
def test_a_cache_from_before_a_fusion_was_known_still_serves(later, runs, monkeypatch):
    log = with_cached(monkeypatch, lambda op: op.activation is None)
    model, x = Chain(nn.Linear(2, 3), nn.ReLU6(), *later), torch.randn(5, 2)
    with torch.no_grad():
        with pytest.warns(tuner.CacheWarning, match="left to Inductor: no plan is cached"):
            (run := compiled(model))(x)
        log.clear()
        assert_same([run(x)], [model(x)])
    assert log == runs


def test_a_cache_from_when_running_sums_were_fused_still_serves(monkeypatch):
    with_cached(monkeypatch, lambda op: op.residual)
    layer, x = nn.Linear(4, 4, dtype=torch.bfloat16), torch.randn(5, 4, dtype=torch.bfloat16)

    def blocks(x):
        for _ in range(2):
            x = x + layer(torch.layer_norm(x, [4])).mul_(layer.bias)
        return torch.layer_norm(x, [4])

    with torch.no_grad(), pytest.warns(tuner.CacheWarning, match="left to Inductor: no plan is cached"):
        assert_same([compiled(blocks)(x)], [blocks(x)], 5e-2)


def test_a_cache_from_before_upsampling_was_folded_still_serves(monkeypatch):
    with_cached(monkeypatch, lambda op: False)
    layer, x = nn.Conv1d(2, 2, 1), torch.randn(1, 2, 4)

    def merged(x):
        return layer(x) + layer(nn.functional.interpolate(x[..., :2], scale_factor=2))

    with torch.no_grad(), pytest.warns(tuner.CacheWarning, match="left to Inductor: no plan is cached"):
        assert_same([compiled(merged)(x)], [merged(x)])
    with torch.no_grad(), pytest.raises(Exception, match="CacheMissError"):
        compiled(lambda x: merged(layer(x)))(x)


def test_a_cache_with_nothing_for_a_graph_is_an_error(monkeypatch):
    with_cached(monkeypatch, lambda op: False)
    with pytest.raises(Exception, match="CacheMissError: no plan is cached"):
        compiled(chain(2, 3, 4))(torch.randn(5, 2))
