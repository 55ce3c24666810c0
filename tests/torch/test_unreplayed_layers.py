"""A layer that wins only as a replay goes back to PyTorch if its launches turn out not to be replayed."""

import itertools

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuner
from tests.cache.samples import entry
from tests.runtime.capturing import captures
from tests.torch.layers import pair
from tests.torch.models import assert_same, randomised, step
from tests.torch.oracle_plans import use_oracle
from tuner import memo
from tuner.knob_spaces.limits import Limits
from tuner.runtime.cached_graphs import GraphCache
from tuner.torch import optimize, summary, undo
from tuner.torch.comparisons import Cost, LayerComparison
from tuner.torch.eager import modules
from tuner.torch.eager.policies import REVIEW_CALLS
from tuner.torch.launches import LaunchSequence

CALLS = 6
HOST_BOUND = {"layer": ((90, 150), (100, 200)), "direct": (90, 250)}
UNREPLAYED = {"layer": (None, (100, 200)), "direct": (20, 190)}
GPU_BOUND = {"layer": ((500, 150), (900, 200)), "direct": (500, 250)}


def prepared(monkeypatch, counts=None, costs=HOST_BOUND):
    """`counts` gives the direct launches and captures of a pass, from the number of its runs."""
    log, counts = use_oracle(monkeypatch, **costs), counts or (lambda runs: (runs, 0))
    monkeypatch.setattr("tuner.torch.eager.policies.REVIEW_CALLS", CALLS)
    monkeypatch.setattr(LaunchSequence, "counts", property(lambda _: counts(log.count("fprop"))))
    return log, *pair(lambda: nn.Conv2d(2, 2, 1)), torch.randn(1, 2, 3, 3)


@pytest.mark.parametrize(
    ("counts", "costs", "planned_calls"),
    [
        (lambda runs: (runs // 3, 0), HOST_BOUND, 4 * CALLS),
        (lambda runs: (runs, 0), HOST_BOUND, CALLS - 1),
        (lambda runs: (runs, 0), GPU_BOUND, 4 * CALLS),
        (lambda runs: (runs, 1), HOST_BOUND, 2 * CALLS - 1),  # one replay was made, and then no more
        (lambda runs: (runs, runs), HOST_BOUND, 3 * CALLS - 1),  # they were made, but never served
        (lambda runs: (max(0, runs - 2 * CALLS), 0), HOST_BOUND, 3 * CALLS - 1),  # they stopped repeating
    ],
)
def test_plans_that_are_seldom_replayed_must_win_without(counts, costs, planned_calls, monkeypatch):
    log, ours, theirs, x = prepared(monkeypatch, counts, costs)
    monkeypatch.setattr("tuner.torch.eager.policies.MOST_WAITS", 2)
    for _ in range(4 * CALLS):
        assert_same(step(ours, x), step(theirs, x))
    assert log.count("fprop") == planned_calls
    assert {(row.runs, "only when replayed" in row.reason, row.plan_host_us) for row in summary(ours)} == {
        ("tuned plan", False, 150) if planned_calls == 4 * CALLS else ("PyTorch", True, 250)
    }


@pytest.mark.parametrize("cycle", [1, 11, 64])
def test_a_long_cycle_of_addresses_has_time_to_be_captured(cycle, monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "always")
    table, addresses, missed = GraphCache(), itertools.cycle(range(cycle)), []
    _, ours, _, x = prepared(monkeypatch, lambda _: (len(missed), len(table.ready)))
    monkeypatch.setattr("tuner.torch.eager.policies.REVIEW_CALLS", REVIEW_CALLS)
    ours(x)
    (policy,) = vars(ours)[modules.POLICIES].values()
    for address in itertools.islice(addresses, 40 * cycle + 2 * REVIEW_CALLS):
        assert policy.autograd_now()
        if address not in table.ready:
            missed.append(address)
            captures(table, [address])


def test_a_program_without_replays_is_told_so(monkeypatch):
    log, ours, _, x = prepared(monkeypatch, costs=UNREPLAYED)
    ours(x)
    assert not log and all("CUDNN_TUNER_REPLAY" in row.reason for row in summary(ours))


LAYERS = [
    lambda: nn.Conv2d(3, 2, 1),
    lambda: nn.ConvTranspose2d(3, 2, 2),
    lambda: nn.Linear(3, 2),
    lambda: nn.BatchNorm2d(3),
    lambda: nn.BatchNorm2d(3, momentum=None),
    lambda: nn.GroupNorm(1, 3),
]


@pytest.mark.parametrize("make", LAYERS)
def test_a_layer_whose_plans_lost_is_not_looked_up_again_but_is_captured_on_them(make, monkeypatch):
    log, (ours, theirs), x = use_oracle(monkeypatch, **UNREPLAYED), pair(make), torch.randn(2, 3, 3, 3)
    table, lookups = vars(ours)[modules.POLICIES], []
    table.get = lambda key: lookups.append(key) or dict.get(table, key)
    for _ in range(3):
        assert_same([*step(ours, x), *ours.buffers()], [*step(theirs, x), *theirs.buffers()])
    assert len(lookups) == 1 and not log
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert_same(step(ours, x), step(theirs, x))
    assert log


def test_other_shapes_and_new_winners_are_looked_up_after_a_loss(monkeypatch):
    _, ours, _, x = prepared(monkeypatch, costs=UNREPLAYED)
    tuner.configure(on_miss="tune")
    ours(x)
    log = use_oracle(monkeypatch, **GPU_BOUND)
    ours(x), ours(torch.randn(2, 2, 3, 3))
    assert log == ["fprop"]
    memo.forget()
    ours(x)
    assert log == ["fprop"] * 2


def test_a_layer_that_lost_counts_towards_the_load_at_its_latest_size(monkeypatch):
    _, ours, _, x = prepared(monkeypatch, costs=UNREPLAYED)
    tuner.configure(on_miss="tune")
    monkeypatch.setattr(
        "tuner.torch.eager.policies.compare_layer",
        lambda signature, _: LayerComparison(Cost(900, 900), Cost(signature.op.x_shape[0], 200)),
    )
    for batch in (1, 1, 1, 2, 1, 2, 2, 2, 1):
        ours(x.repeat(batch, 1, 1, 1))
        assert list(vars(ours)[modules.POLICIES].load.values()) == [Cost(batch, 200)]


def test_other_gradients_are_looked_up_after_a_loss(monkeypatch):
    _, ours, _, x = prepared(monkeypatch, costs=UNREPLAYED)
    tuner.configure(on_miss="tune")
    ours(x), ours(x.requires_grad_()), ours.requires_grad_(False)(x)
    assert len(vars(ours)[modules.POLICIES]) == 3


def test_a_loss_takes_no_plan_from_a_call_that_looks_alike(monkeypatch):
    log, ours, _, x = prepared(monkeypatch, costs=GPU_BOUND)
    tuner.configure(on_miss="tune")
    ours(x)
    use_oracle(monkeypatch, **UNREPLAYED)
    ours.bias.requires_grad_(False)
    ours(x)
    ours.bias.requires_grad_(True)
    ours(x)
    assert log == ["fprop"] * 2


def test_a_plan_at_another_size_does_not_change_a_checkpoint_that_began_after_a_loss(monkeypatch):
    use_oracle(monkeypatch, **UNREPLAYED)
    tuner.configure(on_miss="tune")
    (ours, theirs), x = pair(lambda: nn.Linear(3, 3)), torch.randn(3, 3, requires_grad=True)
    ours(x)
    log = use_oracle(monkeypatch, **GPU_BOUND)

    def gradients(layer):
        layer.bias.requires_grad_(False)
        y = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)
        return torch.autograd.grad(y.sum() + layer(torch.ones(9, 3)).sum(), [x, layer.weight])

    assert_same(gradients(ours), gradients(theirs))
    assert log.count("fprop") == 1


def test_a_batch_norm_in_inference_gives_pytorchs_results_and_errors():
    ours, theirs = (each.eval() for each in pair(lambda: randomised(nn.BatchNorm2d(3))))
    x = torch.randn(2, 3, 4, 4)
    assert_same([*step(ours, x), *ours.buffers()], [*step(theirs, x), *theirs.buffers()], 0)
    with pytest.raises(ValueError, match="expected 4D input"):
        ours(x[0])
    ours.eps = -1.0
    with pytest.raises(ValueError, match="eps"):
        ours(x)


def heavy_and_light(monkeypatch, light_layers):
    """The heavy layer wins without replays, and takes 700 us more on the GPU than on the host."""
    log = use_oracle(monkeypatch)

    def compare_layer(signature, decisions):
        is_heavy = bool(signature.op.geometry.stride)
        pytorch_us = 900 if is_heavy else 10 * signature.op.x_shape[0]
        return LayerComparison(Cost(500, 250), Cost(pytorch_us, 200))

    monkeypatch.setattr("tuner.torch.eager.policies.compare_layer", compare_layer)
    tuner.configure(on_miss="tune")
    return log, *pair(
        lambda: nn.Sequential(nn.Conv1d(2, 2, 1), *[nn.Linear(3, 3) for _ in range(light_layers)])
    )


@pytest.mark.parametrize(("light_layers", "planned_calls"), [(3, 5), (4, 1)])
def test_direct_launches_stop_in_a_model_that_waits_for_the_host(light_layers, planned_calls, monkeypatch):
    (log, ours, theirs), x = heavy_and_light(monkeypatch, light_layers), torch.randn(1, 2, 3)
    for _ in range(5):
        assert_same(step(ours, x), step(theirs, x))
    assert log.count("fprop") == planned_calls
    assert ("waits for the host" in summary(ours)[0].reason) == (planned_calls == 1)


def test_a_layer_whose_launches_stopped_is_not_looked_up_again(monkeypatch):
    (_, ours, theirs), x = heavy_and_light(monkeypatch, 4), torch.randn(1, 2, 3)
    table, lookups = vars(ours[0])[modules.POLICIES], []
    table.get = lambda key: lookups.append(key) or dict.get(table, key)
    for _ in range(9):
        assert_same(step(ours, x), step(theirs, x))
    assert len(lookups) == 2
    torch.use_deterministic_algorithms(True)
    try:
        ours(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(lookups) == 3 and lookups[2] != lookups[0]


def test_they_resume_at_a_size_at_which_it_waits_for_the_gpu(monkeypatch):
    log, ours, _ = heavy_and_light(monkeypatch, 4)
    ours(torch.randn(1, 2, 3))
    for _ in range(3):  # at its first call, the light layers are known only at the small size
        ours(torch.randn(15, 2, 3))
    assert log == ["fprop"] * 3


def test_one_small_batch_does_not_stop_them_for_good(monkeypatch):
    log, ours, _ = heavy_and_light(monkeypatch, 4)
    for batch in (15, 15, 1, 15):
        ours(torch.randn(batch, 2, 3))
    log.clear()
    for _ in range(6):
        ours(torch.randn(15, 2, 3))
    assert log == ["fprop"] * 6


def test_the_load_is_of_the_layers_that_are_optimized_now(monkeypatch):
    (log, ours, _), x = heavy_and_light(monkeypatch, 4), torch.randn(1, 2, 3)
    for part in ours:
        optimize(part)(x)
    optimize(ours)(x)
    assert log == ["fprop"]
    undo(ours[4])
    ours(x), ours(x)
    assert log == ["fprop"] * 2


def test_a_checkpoint_keeps_its_plan_when_direct_launches_stop(monkeypatch):
    (_, ours, theirs), x = heavy_and_light(monkeypatch, 4), torch.randn(1, 2, 3, requires_grad=True)
    losses = [checkpoint(model, x, use_reentrant=False).square().sum() for model in (ours, theirs)]
    assert_same(*(torch.autograd.grad(loss, x) for loss in losses))


def test_a_layer_that_could_not_be_compared_says_so(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("no room")

    log, ours, theirs, x = prepared(monkeypatch)
    monkeypatch.setattr("tuner.torch.eager.policies.compare_layer", no_room)
    with pytest.warns(RuntimeWarning, match="no room"):
        assert_same(step(ours, x), step(theirs, x))
    assert not log and all("no room" in row.reason for row in summary(ours))


def test_a_checkpoint_that_spans_the_change_runs_the_same_way_twice(monkeypatch):
    log, ours, theirs, x = prepared(monkeypatch)
    x.requires_grad_()
    pending = [checkpoint(model, x, use_reentrant=False).square().sum() for model in (ours, theirs)]
    for _ in range(CALLS):
        ours(x)
    assert {row.runs for row in summary(ours)} == {"PyTorch"}
    log.clear()
    assert_same(*(torch.autograd.grad(loss, x) for loss in pending))
    assert log == ["fprop", "dgrad", "wgrad"]


def test_a_deterministic_layer_keeps_its_plans(monkeypatch):
    log, ours, _, x = prepared(monkeypatch)
    decide, stored = modules.decide, (entry(limits=Limits(deterministic=True)).key, "")
    monkeypatch.setattr(
        modules, "decide", lambda *given, **named: decide(*given, **named)._replace(stored=stored)
    )
    for _ in range(CALLS):
        ours(x)
    assert log == ["fprop"] * CALLS
