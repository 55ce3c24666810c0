"""Against unmodified models. Untuned plans always run, so most tests use them and start no search."""

import copy
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuner
from tests.torch.layers import LAYERS, pair
from tests.torch.models import Encoder, Inverted, Residual, assert_same, randomised, step
from tuner.cache import Cache
from tuner.torch import optimize, summary
from tuner.torch.comparisons import Comparison, LayerComparison
from tuner.torch.compile import direct, kernels
from tuner.torch.compile.operators import fprop
from tuner.torch.eager import rests
from tuner.torch.eager.modules import POLICIES
from tuner.torch.eager.policies import REVIEW_CALLS, LayerPolicy, Load
from tuner.torch.launches import LaunchSequence
from tuner.torch.ops import conv_geometry
from tuner.tuning import pacing

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def on_gpu(thing, dtype=torch.float16):
    return thing.to("cuda", dtype, memory_format=torch.channels_last)


def test_eager_layers_under_autocast_on_a_stream_and_in_a_graph(private_cache):
    tuner.configure(on_miss="heuristic")
    convs = (
        nn.Conv2d(8, 16, 3, padding=1, bias=False),
        nn.Tanh(),
        nn.ConvTranspose2d(16, 8, 2, 2, bias=False),
    )
    theirs = on_gpu(nn.Sequential(*convs, nn.Linear(16, 8, bias=False)), torch.float32)
    ours, x = optimize(copy.deepcopy(theirs)), on_gpu(torch.randn(4, 8, 8, 8), torch.float32)

    def run(model):
        return step(model, x, torch.autocast("cuda", torch.float16, cache_enabled=False)(model.forward))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_same(run(ours), run(theirs), 1e-2)
    with torch.cuda.graph(graph, stream=stream):
        captured = run(ours)
    for model in (ours, theirs):
        model[0].weight.data.neg_()
    x.normal_()
    graph.replay()
    assert_same(captured, run(theirs), 1e-2)
    assert [row.runs for row in summary(ours)] == ["untuned plan"] * 9
    assert len(Cache(private_cache).missed()) == 9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_replayed_training_steps_follow_the_weights_and_inputs(dtype):
    tuner.configure(on_miss="heuristic")
    layers = (
        nn.Conv2d(8, 24, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(24, 8, 1, bias=False),  # the norm would cancel a bias, and leave its gradient as rounding
        nn.LayerNorm(16),
        nn.Linear(16, 8),
    )
    theirs = on_gpu(nn.Sequential(*layers), torch.float32)
    ours, x = optimize(copy.deepcopy(theirs)), on_gpu(torch.randn(4, 8, 16, 16), torch.float32)

    def run(model):
        given = x.detach().requires_grad_()
        with torch.autocast("cuda", dtype):
            y = model(given)
        gradients = torch.autograd.grad(y.float().square().sum(), [given, *model.parameters()])
        return [each.detach().cpu() for each in (y, *gradients)]

    def penalty(model):
        given = x.detach().requires_grad_()
        with torch.autocast("cuda", dtype):
            (dx,) = torch.autograd.grad(model(given).float().square().sum(), given, create_graph=True)
        return torch.autograd.grad(dx.square().mean(), [model[0].weight, model[-1].weight])

    for _ in range(12):
        x.normal_()
        for model in (ours, theirs):
            model[0].weight.data.neg_()
            model[-1].bias.data.add_(0.1)
        assert_same(run(ours), run(theirs), 5e-2)
    (policy,) = ours[0].__dict__[POLICIES].values()
    assert any(lane.graphs.ready for lane in policy.eager.sequences[0]._launcher._local.lanes.values())
    assert_same(penalty(ours), penalty(theirs), 5e-2)


@pytest.mark.parametrize("kept_bytes", [-1, 1 << 28])
def test_heavy_weights_and_gradients_without_memory_under_a_grad_scaler(kept_bytes, monkeypatch):
    monkeypatch.setattr("tuner.torch.launches.MOST_KEPT_WORKSPACE_BYTES", kept_bytes)
    tuner.configure(on_miss="heuristic")
    theirs, x = nn.Linear(64, 64).cuda(), torch.randn(8, 64, device="cuda", requires_grad=True)
    results = []
    for model in (optimize(copy.deepcopy(theirs)), theirs):
        scaler, optimizer = torch.amp.GradScaler(init_scale=64), torch.optim.SGD(model.parameters(), lr=1.0)
        x.grad = None
        with torch.autocast("cuda", torch.float16):
            loss = model(model(x)).float().square().mean() + model(x).sgn().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        results.append([x.grad, model.weight.grad * 64, *model.parameters()])
    assert_same(*results, 1e-2)


def test_a_layer_can_be_compared_from_inside_a_backward_pass():
    tuner.configure(on_miss="tune", budget=0.05)
    theirs, x = nn.Linear(64, 32, bias=False).cuda(), torch.randn(128, 64).cuda()
    ours = optimize(copy.deepcopy(theirs))
    for model in (ours, theirs):
        with torch.autocast("cuda", torch.float16):
            checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
    assert_same([ours.weight.grad], [theirs.weight.grad], 1e-2)
    assert {row.direction for row in summary(ours) if row.plan_gpu_us} == {"fprop", "dgrad", "wgrad"}


def test_a_tuned_layer_is_compared_with_pytorch_once(private_cache):
    tuner.configure(budget=0.05)
    theirs, x = nn.Conv2d(16, 16, 3, bias=False).cuda().half(), torch.randn(8, 16, 16, 16).cuda().half()
    with torch.no_grad():
        ours = optimize(copy.deepcopy(theirs), x)
        assert_same([ours(x)], [theirs(x)], 1e-2)
        (row,) = summary(ours)
        assert min(row.plan_gpu_us, row.plan_host_us, row.pytorch_gpu_us, row.pytorch_host_us) > 0
        stored = {path: path.read_bytes() for path in private_cache.glob("torch/*.json")}
        assert len(stored) in (1, 2)  # the plan's, and the layer's unless the plan lost

        tuner.configure(on_miss="error")  # which also empties what this process remembers
        assert summary(optimize(copy.deepcopy(theirs), x)) == (row,)
        assert {path: path.read_bytes() for path in private_cache.glob("torch/*.json")} == stored
        with pytest.raises(tuner.CacheMissError):
            ours(x[:4])


def test_a_new_shape_waits_for_no_search_and_is_tuned_once_it_recurs(monkeypatch, private_cache):
    monkeypatch.setattr(pacing, "PAUSES_SHARE", 0.8)
    monkeypatch.setattr(pacing, "_HOST_US", 1e3)
    tuner.configure(budget=0.2)
    theirs, x = on_gpu(nn.Conv2d(16, 16, 3, bias=False)), on_gpu(torch.randn(8, 16, 16, 16))
    ours, until_s = optimize(copy.deepcopy(theirs)), time.monotonic() + 120
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "new shapes are left")
        ours(x[:4]), ours(x)
        assert len(list(Cache(private_cache).entries())) == 1
        while sum(bool(row.plan_gpu_us) for row in summary(ours)) < 2:
            assert time.monotonic() < until_s
            assert_same([ours(x)], [theirs(x)], 1e-2)
        ours(x[:2])
        tuner.configure(on_miss="error")
        for given in (x[:4], x, x[:2]):
            assert_same([ours(given)], [theirs(given)], 1e-2)


def test_a_layer_goes_back_to_pytorch_only_if_its_addresses_do_not_repeat(monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "always")
    monkeypatch.setattr(Comparison, "may_serve", lambda *_, **__: True)
    monkeypatch.setattr(LayerComparison, "wins_replayed", lambda found: found.replayed is not None)
    monkeypatch.setattr(LayerComparison, "wins_directly", lambda _: False)
    tuner.configure(budget=0.05)
    theirs, x = nn.Linear(64, 32, bias=False).cuda().half(), torch.randn(128, 64).cuda().half()
    with torch.no_grad():
        steady, scattered = (optimize(copy.deepcopy(theirs), x) for _ in range(2))
        for _ in range(2 * REVIEW_CALLS):
            steady(x)
        kept = [scattered(x) for _ in range(REVIEW_CALLS + 1)]
        assert_same(kept, [theirs(x)] * len(kept), 1e-2)
    assert [row.runs for layer in (steady, scattered) for row in summary(layer)] == ["tuned plan", "PyTorch"]


@pytest.mark.parametrize("plans_are_slow", [True, False])
def test_a_models_own_steps_decide_whether_its_plans_run(plans_are_slow, monkeypatch):
    monkeypatch.setattr(Comparison, "may_serve", lambda *_, **__: True)
    monkeypatch.setattr(LayerComparison, "wins_directly", lambda _: True)
    monkeypatch.setattr(LayerPolicy, "_follow_the_load", lambda _: None)
    monkeypatch.setattr(Load, "waits_for_the_host", lambda _: True)
    tuner.configure(budget=0.05)
    layers = (nn.Linear(64, 64, bias=False) for _ in range(rests.LEAST_LAYERS))
    theirs, x = nn.Sequential(*layers).cuda().half(), torch.randn(128, 64).cuda().half()
    launches, graph = [], torch.cuda.CUDAGraph()
    run, pooled = LaunchSequence.run, LaunchSequence.run_pooled
    monkeypatch.setattr(LaunchSequence, "run_pooled", lambda *given: launches.append(1) or pooled(*given))
    monkeypatch.setattr(LaunchSequence, "run", lambda *given: launches.append(1) or run(*given))
    with torch.no_grad():
        ours, expected = optimize(copy.deepcopy(theirs), x), theirs(x)
        for _ in range(rests.SETTLING_STEPS + 48):
            launches.clear()
            assert_same([ours(x)], [expected], 1e-2)
            time.sleep(0.1 * (bool(launches) == plans_are_slow))
        assert {row.runs for row in summary(ours)} == {"PyTorch" if plans_are_slow else "tuned plan"}
        launches.clear()
        with torch.cuda.graph(graph):
            captured = ours(x)
    graph.replay()
    assert_same([captured], [expected], 1e-2)
    assert len(launches) == rests.LEAST_LAYERS


def test_worker_threads_get_replays_when_asked(monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "always")
    tuner.configure(on_miss="heuristic")
    theirs = on_gpu(nn.Conv2d(8, 16, 3, bias=False)).requires_grad_(False)
    ours = optimize(copy.deepcopy(theirs), on_gpu(torch.randn(4, 8, 8, 8)))
    threads, calls = 4, 50
    images = on_gpu(torch.randn(4 * calls, 8, 8, 8)).split(4)
    expected = [theirs(image).cpu() for image in images]

    def serve(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.empty_like(images[0])
            return [ours(x.copy_(image)).cpu() for image in images]

    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(serve, range(threads)):
            assert_same(results, expected, 1e-2)
    (policy,) = ours.__dict__[POLICIES].values()
    assert policy.eager.sequences[0].counts[0] < threads * calls / 2


def test_the_backend_under_inductors_cuda_graphs_sees_changed_weights():
    tuner.configure(on_miss="heuristic")
    model, x = on_gpu(randomised(Residual(16)).eval()), on_gpu(torch.randn(4, 16, 8, 8))
    # Starting Inductor's pool of compilers would take longer than the few kernels do.
    with torch.no_grad(), torch._inductor.config.patch(compile_threads=1):
        compiled = torch.compile(model, backend="cudnn_tuner", mode="reduce-overhead")
        for _ in range(4):  # the warm-up, the capture and two replays
            assert_same([compiled(x)], [model(x)], 1e-2)
            model.conv1.weight.data.neg_()
            model.norm2.running_mean.data.add_(1)
    assert [row.runs for row in summary(compiled)] == ["untuned plan"] * 3
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()


def test_the_backends_replays_see_changed_weights_and_keep_no_memory(monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "always")
    tuner.configure(on_miss="heuristic")
    model, x = on_gpu(randomised(Residual(16)).eval()), on_gpu(torch.randn(4, 16, 8, 8))
    with torch.no_grad(), torch._inductor.config.patch(compile_threads=1):
        model(x)
        compiled, before_bytes = torch.compile(model, backend="cudnn_tuner"), torch.cuda.memory_allocated()
        for _ in range(20):
            x.normal_()
            model.conv1.weight.data.neg_()
            assert_same([compiled(x).cpu()], [model(x).cpu()], 1e-2)
    assert torch.cuda.memory_allocated() <= before_bytes
    launched, replays = map(sum, zip(*(call.plan.counts for call in direct._calls.values()), strict=True))
    assert replays >= 3 and launched < 3 * 10
    torch.compiler.reset()


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_backend_in_a_users_own_cuda_graph(layout):
    tuner.configure(on_miss="heuristic")
    model, x = randomised(Residual(16)).eval(), torch.randn(4, 16, 8, 8)
    model, x = (each.to("cuda", torch.float16, memory_format=layout) for each in (model, x))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch._inductor.config.patch(compile_threads=1):
        compiled = torch.compile(model, backend="cudnn_tuner", options={"ignore_host_time": True})
        with torch.cuda.stream(stream):
            for _ in range(8):  # until the launches are replayed
                compiled(x)
        with torch.cuda.graph(graph, stream=stream):
            captured = compiled(x)
        for _ in range(2):
            x.normal_()
            model.conv1.weight.data.neg_()
            graph.replay()
            assert_same([captured, compiled(x)], [model(x)] * 2, 1e-2)
    assert [row.runs for row in summary(compiled)] == ["untuned plan"] * 3
    torch.compiler.reset()


def test_an_operators_workspace_is_replayed_and_goes_back_to_the_allocator(monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "always")
    tuner.configure(on_miss="heuristic")
    geometry = conv_geometry((3, 3), 1, 1, 1, 1)  # cuDNN transposes contiguous tensors in its workspace
    x, w = torch.randn(8, 64, 16, 16).cuda().half(), torch.randn(64, 64, 3, 3).cuda().half()
    before_bytes = torch.cuda.memory_allocated()
    for _ in range(8):
        y = fprop(x.normal_(), w, None, None, None, None, 0.0, *geometry).cpu()
        assert_same([y], [torch.conv2d(x, w, padding=1).cpu()], 1e-2)
    (call,) = kernels._calls.values()
    assert len(call.plan.made) == 2 and call.plan.counts[1] >= 1
    assert torch.cuda.memory_allocated() <= before_bytes


@pytest.mark.parametrize("make", [Residual, Inverted, Encoder])
def test_the_backends_gradients_are_pytorchs(make):
    tuner.configure(on_miss="heuristic")
    model = randomised(make(16)).cuda()
    x = torch.randn((4, 8, 16) if make is Encoder else (4, 16, 8, 8)).cuda()
    # In true float32, since rounding that flips a ReLU changes a gradient by a whole term.
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with exact, torch._inductor.config.patch(compile_threads=1):
        compiled = torch.compile(model, backend="cudnn_tuner")
        assert_same(step(model, x, compiled), step(model, x), 1e-3)
    planned = {row.direction for row in summary(compiled) if row.runs == "untuned plan"}
    assert planned - {"bprop"} == {"fprop", "dgrad", "wgrad"}
    torch.compiler.reset()


@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_eager_layer_on_contiguous_tensors(name):
    tuner.configure(on_miss="heuristic")
    make, shape = LAYERS[name]
    (ours, theirs), x = pair(lambda: make().cuda().half()), torch.randn(shape).cuda().half()
    assert_same(step(ours, x), step(theirs, x), 1e-2)
    assert [row.runs for row in summary(ours)] == ["untuned plan"] * 3
