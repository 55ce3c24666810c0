"""Whole steps that go to PyTorch where lookups and plans would only slow them, on a made-up clock."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, pairwise
from random import Random
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuner
from tests.torch.layers import pair
from tests.torch.made_up_gpu import made_up_gpu
from tests.torch.models import assert_same, step
from tests.torch.oracle_plans import use_oracle
from tuner import memo
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults
from tuner.torch import adaptive, optimize, record, summary
from tuner.torch.eager import modules, rests
from tuner.torch.eager.rests import LEAST_LAYERS, PLANLESS_STEPS, SETTLING_STEPS, VISIT_STEPS
from tuner.tuning import pacing

HOST_BOUND = {"layer": ((10, 20), (11, 40)), "direct": (10, 30)}
GPU_BOUND = {"layer": ((500, 150), (900, 200)), "direct": (500, 250)}
LOSING = {"layer": (None, (100, 200)), "direct": (20, 190)}
TRIED_STEPS = SETTLING_STEPS + 48
LONG_TRIED_STEPS = TRIED_STEPS + 400
X = torch.ones(2, 3)


def stack():
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(LEAST_LAYERS)))


@pytest.fixture
def clock(monkeypatch):
    """Marks have passed on the GPU once it is `lag_s` later."""
    clock = SimpleNamespace(now_s=0.0, lag_s=0.0, marks=0)

    def mark(device):
        clock.marks, at_s = clock.marks + 1, clock.now_s
        return SimpleNamespace(
            at_s=at_s,
            query=lambda: clock.now_s >= at_s + clock.lag_s,
            elapsed_time=lambda end: 1e3 * (end.at_s - at_s),
        )

    monkeypatch.setattr(rests, "_mark", mark)
    monkeypatch.setattr(rests, "_is_timeable", torch.is_tensor)
    monkeypatch.setattr(rests, "now_s", lambda: clock.now_s)
    monkeypatch.setattr(rests.deferred, "scoped", lambda call: call)
    return clock


def planned(clock, log, run, steps, with_plans_s=0.012, noise_s=0.0, x=X):
    """For each step, whether a plan ran. Without one it takes 10 ms."""
    found, random = [], Random(0)
    for _ in range(steps):
        log.clear()
        run(x)
        found.append(bool(log))
        clock.now_s += (with_plans_s if log else 0.010) + random.uniform(0, noise_s)
    return found


def has_rested(found):
    return bytes([1] + [0] * (VISIT_STEPS - 1) + [1]) in bytes(found)


def watched(model):
    """The keys that its last layer looks up."""
    table, lookups = vars(model[-1])[modules.POLICIES], []
    table.get = lambda key: lookups.append(key) or dict.get(table, key)
    table.leaves = lambda *_: False
    return lookups


@pytest.mark.parametrize("lag_s", [0.0, 0.1])
@pytest.mark.parametrize(
    ("with_plans_s", "noise_s", "wins"),
    [(0.012, 0, False), (0.011, 0.002, False), (0.008, 0, True), (0.008, 0.003, True)],
)
def test_plans_stay_only_if_the_models_own_steps_gain(clock, monkeypatch, lag_s, with_plans_s, noise_s, wins):
    log, model, clock.lag_s = use_oracle(monkeypatch, **HOST_BOUND), optimize(stack()), lag_s
    with torch.no_grad():
        tried = planned(clock, log, model, LONG_TRIED_STEPS, with_plans_s, noise_s)
    assert all(tried[:SETTLING_STEPS]) and not all(tried)
    assert all(tried[-VISIT_STEPS:]) if wins else has_rested(tried)
    assert {(row.runs, "ms without" in row.reason) for row in summary(model)} == {
        ("tuned plan", False) if wins else ("PyTorch", True)
    }


@pytest.mark.parametrize(("calls", "phase"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (4, 0)])
@pytest.mark.parametrize("wins", [True, False])
def test_several_calls_for_one_backward_pass_do_not_sway_a_trial(clock, monkeypatch, calls, phase, wins):
    log, model, found = use_oracle(monkeypatch, **HOST_BOUND), optimize(stack()), []
    with torch.no_grad():
        planned(clock, log, model, phase)
        while len(found) < 250:
            found += planned(clock, log, model, calls, 0.008 if wins else 0.012)
            clock.now_s += 0.02
    assert has_rested(found) != wins


def test_inner_shapes_that_vary_do_not_keep_trials_going(clock, resting):
    (log, model), random = resting, Random(0)

    def run(x):
        model[1:](model[0](x).repeat(random.randrange(1, 20), 1))

    with torch.no_grad():
        assert sum(planned(clock, log, run, 800)[-300:]) < 50


def test_two_loops_keep_their_verdicts(clock, monkeypatch):
    log, model = use_oracle(monkeypatch, **HOST_BOUND), optimize(stack())
    tuner.configure(on_miss="tune")
    with torch.no_grad():
        found = [sum(planned(clock, log, part, 70)) for part in (model[:4], model[4:]) * 2]
    assert max(found[2:]) < 25


def test_summary_shows_a_plan_that_runs_at_any_size_or_is_on_trial_again(clock, resting):
    log, model = resting
    planned(clock, log, lambda x: model[1:](model[0](x)[:2]), TRIED_STEPS, 0.008, x=torch.ones(5, 3))
    assert [row.runs for row in summary(model)].count("PyTorch") == 2  # the first layer's, at the first size
    memo.forget("another problem")
    assert not any(planned(clock, log, model, 1))
    assert "PyTorch" not in {row.runs for row in summary(optimize(model))}


def test_a_model_rests_where_there_is_no_platform_to_note_it_for(clock, monkeypatch):
    def scoped(call):
        raise tuner.UnavailableError("No usable GPU")

    log, model = use_oracle(monkeypatch, **LOSING), optimize(stack())
    monkeypatch.setattr(rests.deferred, "scoped", scoped)
    lookups = watched(model)
    planned(clock, log, model, PLANLESS_STEPS + 2)
    assert len(lookups) == PLANLESS_STEPS


def test_a_frozen_part_of_a_checkpoint_never_rests(clock, monkeypatch):
    log, model = use_oracle(monkeypatch, **HOST_BOUND), optimize(stack())

    def run(x):
        checkpoint(lambda x: x.sin() * torch.no_grad()(model)(x), x, use_reentrant=False).sum().backward()

    assert all(planned(clock, log, run, TRIED_STEPS, x=X.clone().requires_grad_())) and not clock.marks


def test_a_verdict_is_tried_again_ever_more_seldom(clock, monkeypatch):
    log, model = use_oracle(monkeypatch, **HOST_BOUND), optimize(stack())
    with torch.no_grad():
        planned(clock, log, model, TRIED_STEPS)
        assert all(planned(clock, log, model, 5 * TRIED_STEPS, 0.008)[-VISIT_STEPS:])
        assert all(planned(clock, log, model, 5 * TRIED_STEPS))
    assert {row.runs for row in summary(model)} == {"tuned plan"}


def test_a_model_that_waits_for_the_gpu_has_no_trial(clock, monkeypatch):
    log = use_oracle(monkeypatch, **GPU_BOUND)
    assert all(planned(clock, log, optimize(stack()), TRIED_STEPS)) and not clock.marks


def test_a_deterministic_run_has_no_trial_and_ends_a_rest(clock, monkeypatch):
    log, model = use_oracle(monkeypatch, **HOST_BOUND), optimize(stack())
    planned(clock, log, model, TRIED_STEPS)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert all(planned(clock, log, model, TRIED_STEPS))


def test_a_model_whose_plans_all_lost_is_seldom_looked_at(clock, monkeypatch):
    log, model = use_oracle(monkeypatch, **LOSING), optimize(stack())
    lookups = watched(model)
    planned(clock, log, model, PLANLESS_STEPS + 2 * VISIT_STEPS)
    assert len(lookups) == PLANLESS_STEPS + 2 and not clock.marks


def test_resting_layers_of_every_kind_give_pytorchs_results_and_errors(clock, monkeypatch):
    def make():
        norms = nn.BatchNorm2d(3), nn.BatchNorm2d(3, momentum=None), nn.GroupNorm(1, 3), nn.InstanceNorm2d(3)
        return nn.Sequential(nn.Conv2d(3, 3, 1), nn.ConvTranspose2d(3, 3, 1), *norms, *stack()[:2])

    use_oracle(monkeypatch, **LOSING)
    (ours, theirs), x = pair(make), torch.randn(2, 3, 3, 3)
    lookups = watched(ours)
    for _ in range(PLANLESS_STEPS + 3):
        assert_same([*step(ours, x), *ours.buffers()], [*step(theirs, x), *theirs.buffers()], 0)
    assert len(lookups) == PLANLESS_STEPS
    with pytest.raises(ValueError, match="expected 4D input"):
        ours[2](ours[0](x)[0])
    with pytest.raises(TypeError):
        ours(None)


@pytest.fixture
def resting(clock, monkeypatch):
    log, model = use_oracle(monkeypatch, **HOST_BOUND), optimize(stack())
    tuner.configure(on_miss="tune")
    planned(clock, log, model, TRIED_STEPS)
    while not any(planned(clock, log, model, 1)):  # so the next visit is far off
        pass
    assert not any(planned(clock, log, model, 2))
    return log, model


def test_a_capture_takes_the_plans_and_makes_no_mark(clock, resting, monkeypatch):
    (log, model), marks = resting, clock.marks
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    model(X)
    assert len(log) == LEAST_LAYERS and clock.marks == marks


def test_other_sizes_new_settings_and_copies_do_not_rest(clock, resting):
    log, model = resting
    assert all(planned(clock, log, model, 2, x=torch.ones(5, 3))) and not any(planned(clock, log, model, 2))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all(planned(clock, log, other, 2))
    tuner.configure(on_miss="tune")
    assert all(planned(clock, log, model, 2))


def test_a_recording_sees_a_resting_models_layers_packed(resting, tmp_path):
    _, model = resting
    for name, each in (("resting", model), ("awake", copy.deepcopy(model))):
        with record(tmp_path / f"{name}.json"):
            each(torch.ones(3, 2).t())
    found = [read_workloads([str(tmp_path / f"{name}.json")], Defaults()) for name in ("resting", "awake")]
    assert found[0] == found[1]


def test_a_checkpoint_runs_the_same_way_twice_whatever_the_steps_between(clock, resting):
    log, model = resting

    def loss(model, x):
        return checkpoint(model[1:], model[0](x), use_reentrant=False).square().sum()

    pending, plain = loss(model, X), tuner.torch.undo(copy.deepcopy(model))
    assert len(log) == LEAST_LAYERS - 1
    model(torch.ones(5, 3))
    assert_same(
        torch.autograd.grad(pending, [*model.parameters()]),
        torch.autograd.grad(loss(plain, X), [*plain.parameters()]),
    )


def test_a_part_that_runs_alone_wakes_and_is_led_by_its_first_layer(clock, resting):
    log, model = resting
    model[0](X)
    assert planned(clock, log, model[3:], 3, 0.008) == [False, True, True]
    planned(clock, log, model[3:], 2 * TRIED_STEPS)
    counts = []
    for _ in range(VISIT_STEPS):
        planned(clock, log, model[3:], 1)
        counts.append(len(log))
    assert sorted(counts) == [0] * (VISIT_STEPS - 1) + [LEAST_LAYERS - 3]


def test_new_inner_shapes_get_a_trial_of_their_own(clock, resting):
    log, model = resting

    def run(x):
        model[1:](model[0](x).repeat(4, 1))

    assert all(planned(clock, log, run, VISIT_STEPS + 2 * TRIED_STEPS, 0.008)[-VISIT_STEPS:])


def test_threads_share_a_model_through_its_trials(clock, monkeypatch):
    use_oracle(monkeypatch, **HOST_BOUND)
    ours, theirs = pair(stack)
    ours(X)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ours, [X] * 4 * TRIED_STEPS))
    assert_same(results, [theirs(X)] * len(results))
    assert clock.marks


def test_pytorch_picks_its_kernels_without_searching_before_a_trial(clock, monkeypatch):
    log, flags, conv = use_oracle(monkeypatch, **HOST_BOUND), [], torch.nn.functional.conv1d
    model = optimize(nn.Sequential(*(nn.Conv1d(2, 2, 1) for _ in range(LEAST_LAYERS))))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(nn.functional, "conv1d", lambda *given: flags.append("call") or conv(*given))
    monkeypatch.setattr(
        "tuner.torch.ops.LayerOp.in_pytorch", lambda *_: flags.append(torch.backends.cudnn.benchmark)
    )
    with torch.no_grad():
        planned(clock, log, model, TRIED_STEPS, x=torch.ones(1, 2, 3))
    assert flags[: LEAST_LAYERS + 1] == [False] * LEAST_LAYERS + ["call"]


@pytest.fixture
def gpu(clock, monkeypatch):
    monkeypatch.setattr(pacing, "_HOST_US", 100.0)
    gpu = made_up_gpu(monkeypatch)
    monkeypatch.setattr(rests, "now_s", lambda: gpu.clock_s)
    with torch.no_grad():
        yield gpu


def steps_until_tuned(gpu, model, rows):
    model(X)
    for steps in range(2000):
        gpu.log.clear()
        model(torch.ones(rows, 3))
        gpu.clock_s += 0.2
        if gpu.log:
            return steps
    raise AssertionError("it was never tuned")


def test_a_resting_size_is_tuned_about_as_soon_as_any(gpu):
    lookups = watched(model := optimize(stack()))
    steps = steps_until_tuned(gpu, model, 5)
    assert len(lookups) < steps / 5
    tuner.configure()
    assert steps < steps_until_tuned(gpu, copy.deepcopy(model), 6) + 2 * VISIT_STEPS


def test_a_stream_of_new_sizes_is_seldom_looked_at_but_serves_a_later_process(gpu):
    (model := optimize(stack()))(X)
    lookups, sizes = watched(model), range(3, 3 + PLANLESS_STEPS + 2 * VISIT_STEPS)
    for rows in sizes:
        model(torch.ones(rows, 3))
    assert len(lookups) == PLANLESS_STEPS + 2
    tuner.configure(on_miss="error")
    for rows in sizes:
        model(torch.ones(rows, 3))
    with pytest.raises(tuner.CacheMissError):
        model(torch.ones(sizes.stop, 3))


def beside_another_threads_step(model):
    def other_step(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.no_grad()(model), X).result()

    hook = model[1].register_forward_hook(other_step)
    return model


@pytest.mark.parametrize(
    "use",
    [
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model[1:],
        lambda model: torch.enable_grad()(lambda x: checkpoint(model, x, use_reentrant=False)),
        beside_another_threads_step,
    ],
    ids=["loaded", "part", "checkpoint", "threads"],
)
def test_rested_new_sizes_are_no_error_however_a_later_process_runs_them(gpu, use):
    (model := optimize(stack()))(X)
    lookups = watched(model)
    for rows in range(3, 21):
        model(torch.ones(rows, 3))
    assert len(lookups) == PLANLESS_STEPS
    tuner.configure(on_miss="error")
    (later := optimize(stack()))(X)
    (run := use(later))(torch.ones(20, 3))
    with pytest.raises(tuner.CacheMissError):
        run(torch.ones(21, 3))


def test_many_like_layers_do_not_make_a_size_seem_to_recur(gpu, monkeypatch):
    monkeypatch.setattr(pacing.Payoff, "calls_to_repay", lambda *_: 2 * LEAST_LAYERS)
    (model := optimize(stack()))(X)
    for rows in range(3, 3 + 4 * VISIT_STEPS):
        model(torch.ones(rows, 3))
        gpu.clock_s += 0.2
    assert not (gpu.background or adaptive.needs_pauses())


def test_a_tuned_size_between_resting_ones_does_not_keep_their_searches_from_pauses(gpu, monkeypatch):
    monkeypatch.setattr(pacing.Payoff, "calls_to_repay", lambda *_: 10**9)
    monkeypatch.setattr(adaptive, "needs_pauses", lambda: True)
    monkeypatch.setattr(rests.Load, "waits_for_the_host", lambda _: False)
    (model := optimize(stack()))(X)
    lookups, counted_s = watched(model), []
    for rows in islice(cycle([len(X), 3, 4, 5]), 200):
        lookups.clear()
        model(torch.ones(rows, 3))
        counted_s += [gpu.clock_s] if lookups and rows != len(X) else []
        gpu.clock_s += 0.1
    assert 1 < max(b - a for a, b in pairwise(counted_s)) < 1.5


def test_among_new_sizes_a_cached_one_runs_on_its_plans_from_its_second_step(gpu):
    optimize(stack(), cached := torch.ones(99, 3))
    (model := optimize(stack()))(X)
    for rows in range(3, 9):
        model(torch.ones(rows, 3))
    assert planned(SimpleNamespace(now_s=0), gpu.log, model, 2, x=cached) == [False, True]


def test_new_sizes_do_not_hide_a_tuned_part_whose_shapes_are_fixed(gpu):
    def run(x):
        model[1:](model[0](x)[:2])

    (model := optimize(stack()))(X)
    assert all(
        planned(SimpleNamespace(now_s=0), gpu.log, run, 1, x=torch.ones(n, 3))[0] for n in range(3, 12)
    )


def test_an_inner_shape_that_recurs_among_new_sizes_is_tuned(gpu):
    (model := optimize(stack()))(X)
    gpu.log.clear()
    for rows in range(5, 600):
        model[1:](model[0](torch.ones(rows, 3))[:4])
        gpu.clock_s += 0.2
    assert len(gpu.log) > 100 * (LEAST_LAYERS - 1)


def test_inner_shapes_that_a_rest_hid_are_no_error_in_a_later_process(gpu):
    def run(model, rows, repeats):
        model[1:](model[0](torch.ones(rows, 3)).repeat(repeats, 1))

    (model := optimize(stack()))(X)
    for repeats in [1] * PLANLESS_STEPS + [2]:
        run(model, 5, repeats)
    tuner.configure(on_miss="error")
    run(later := optimize(stack()), 5, 2)
    with pytest.raises(tuner.CacheMissError):
        run(later, 2, 7)
    with pytest.raises(tuner.CacheMissError):
        optimize(nn.Sequential(nn.Linear(3, 9), *stack()[1:]))(torch.ones(5, 3))
