"""New shapes after a model's first call, on a made-up GPU and its clock."""

import copy
import gc
import io
import multiprocessing
import pickle
import shutil
import sys
import warnings
from itertools import cycle, islice

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._dynamo import lookup_backend
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import tuner
from tests.torch.made_up_gpu import TURNS, made_up_gpu
from tests.torch.models import assert_same, step
from tests.torch.oracle_plans import use_timer
from tuner.cache import Cache
from tuner.cache.pruning import removals
from tuner.cache.store import COMPARISONS
from tuner.measure.worker import WorkerStartError
from tuner.torch import adaptive, deferred, optimize, summary, undo
from tuner.torch.compile import choosing
from tuner.torch.compile.families import Family
from tuner.torch.compile.verdicts import Choice
from tuner.tuning import pacing

STEP_S = 0.05
SHARE = pacing.PAUSES_SHARE + pacing.LOOKUPS_SHARE


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(pacing, "_HOST_US", 5000.0)  # so that a shape is due after tens of calls
    with torch.no_grad():
        yield made_up_gpu(monkeypatch)


def mlp():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Softsign(), nn.Linear(6, 2, bias=False))


def started(gpu, model=None):
    model = optimize(model or mlp())
    model(torch.ones(1, 4))
    gpu.searched.clear()
    return model


def waits_s(gpu, run, sizes):
    """What tuning adds to each step."""
    found = []
    for rows in sizes:
        began_s = gpu.clock_s
        gpu.log.clear()
        run(torch.ones(rows, 4))
        found.append(gpu.clock_s - began_s)
        gpu.clock_s += STEP_S
    return found


def plans_run(gpu, run, rows):
    waits_s(gpu, run, [rows])
    return len(gpu.log)


def test_the_first_call_is_tuned_under_one_total_and_leaves_no_hook(gpu):
    model, x = optimize(theirs := mlp()), torch.randn(3, 4)
    expected = undo(copy.deepcopy(theirs))(x)
    for _ in range(2):
        assert_same([model(x)], [expected])
    assert gpu.totals_s == [25] and len(gpu.searched) == 2 and gpu.log == ["fprop"] * 2
    assert not model._forward_hooks and not model._forward_pre_hooks and not vars(model._forward_hooks)


def test_a_call_on_the_cpu_is_no_first_call_and_does_none_of_its_work(gpu, monkeypatch):
    model = optimize(mlp())
    with monkeypatch.context() as patch:
        patch.setattr("tuner.torch.eager.modules._needs", lambda *_: "it is on the CPU")
        patch.setattr("tuner.torch.eager.postponing.first_call", None)
        model(torch.ones(1, 4))
    assert [plans_run(gpu, model, 2) for _ in range(2)] == [0, 2] and gpu.totals_s == [25]


def test_a_copy_has_no_hook_of_ours_and_its_layers_share_a_total_one_by_one(gpu):
    model = optimize(mlp())
    model.register_forward_hook(print)
    assert b"postponing" not in pickle.dumps(model)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (loaded, copy.deepcopy(model), undo(model)):
        assert list(each._forward_hooks.values()) == [print] and not each._forward_pre_hooks
    assert plans_run(gpu, loaded.forward, 3) == 2 and gpu.totals_s == [25 / 8, 24 / 8]


def test_an_interrupted_first_call_goes_on_at_the_next(gpu):
    model, gpu.error = optimize(mlp()), KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(1, 4))
    gpu.error = None
    assert [plans_run(gpu, model, 1) for _ in range(2)] == [0, 2]


def test_shapes_that_do_not_recur_start_no_search(gpu):
    waits = waits_s(gpu, model := started(gpu), range(2, 202))
    assert not gpu.searched and not gpu.background and sum(waits) < 200 * STEP_S * pacing.LOOKUPS_SHARE + 0.02
    assert [row.reason for row in summary(model) if row.runs == "PyTorch"] == [adaptive.WAITING] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_recurring_shapes_are_tuned_in_short_pauses_within_the_share(gpu, ranks, monkeypatch):
    monkeypatch.setattr(adaptive, "_ranks", lambda: ranks)
    model = started(gpu)
    waits = waits_s(gpu, model, islice(cycle([2, 3]), 1700 * ranks))
    assert [plans_run(gpu, model, rows) for rows in (2, 3, 4)] == [2, 2, 0]
    assert not gpu.searched and len(gpu.background) == 4 and gpu.turns == 4 * TURNS
    assert max(waits) + STEP_S < 0.3 and sum(waits[:40]) < 0.02
    for steps in range(100, len(waits), 100):
        assert sum(waits[:steps]) < SHARE / ranks * (steps * STEP_S + sum(waits[:steps])) + max(waits)


def test_a_cache_filled_so_serves_a_process_that_may_not_tune(gpu, private_cache):
    waits_s(gpu, started(gpu), [2] * 900 + [3])
    for on_miss in ("adaptive", "error"):
        tuner.configure(on_miss=on_miss)
        model, compared = started(gpu), gpu.compared
        assert [plans_run(gpu, model, rows) for rows in (1, 2, 3)] == [2, 2, 0] and gpu.compared == compared
    with pytest.raises(tuner.CacheMissError):
        model(torch.ones(4, 4))
    assert {each.path for each in removals(private_cache, most_bytes=0)} >= set(
        map(str, private_cache.glob("torch/*"))
    )


def test_a_deterministic_run_never_changes_what_runs_a_shape(gpu, private_cache):
    tuner.configure(deterministic=True)
    model = optimize(mlp())
    assert plans_run(gpu, model, 1) == 2 and len(gpu.totals_s) == 2
    waits_s(gpu, model, [2] * 200)
    assert not gpu.background and len(Cache(private_cache).missed()) == 2
    optimize(mlp(), torch.ones(2, 4))
    assert {plans_run(gpu, model, 2) for _ in range(900)} == {0}
    optimize(mlp(), torch.ones(3, 4))
    assert plans_run(gpu, model, 3) == 2


def test_a_deterministic_shape_stays_in_pytorch_however_many_others_follow(gpu, monkeypatch):
    monkeypatch.setattr(adaptive, "_MOST_SHAPES", 8)
    tuner.configure(deterministic=True)
    waits_s(gpu, model := started(gpu), range(2, 20))
    optimize(mlp(), torch.ones(2, 4))
    assert plans_run(gpu, model, 2) == 0


def test_no_comparison_waits_for_a_search_that_has_the_gpu(gpu, private_cache):
    optimize(mlp(), torch.ones(3, 4))
    shutil.rmtree(private_cache / "torch")
    tuner.configure()
    model, gpu.overruns = started(gpu), True
    waits_s(gpu, model, [2] * 100)
    compared = gpu.compared
    waits_s(gpu, model, [3] * 100)
    assert gpu.background and gpu.compared == compared
    gpu.overruns = False
    waits_s(gpu, model, [3] * 100)
    assert plans_run(gpu, model, 3) == 2


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_waiting_norm_keeps_pytorchs_averages_and_refusals(gpu, momentum):
    plain = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, momentum=momentum))
    model = optimize(copy.deepcopy(plain))
    for side in (4, 5, 6):
        x = torch.randn(2, 2, side, side)
        assert torch.equal(model(x), plain(x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for shape, message in (((1, 2, 1, 1), "more than 1 value"), ((2, 3, 7), "expected 4D input")):
        with pytest.raises(ValueError, match=message):
            model(torch.ones(shape))


def test_new_settings_end_a_search(gpu):
    waits_s(gpu, started(gpu), [2] * 100)
    assert gpu.background and not gpu.stopped
    tuner.configure(on_miss="heuristic")
    assert gpu.stopped


def test_nothing_is_done_in_a_capture_or_without_room(gpu):
    model, gpu.capturing = started(gpu), True
    assert not any(waits_s(gpu, model, [2] * 200))
    gpu.capturing, gpu.free_bytes = False, 1 << 30
    waits_s(gpu, model, [2] * 200)
    assert not gpu.background
    gpu.free_bytes = 1 << 36
    waits_s(gpu, model, [2] * 200)
    assert gpu.turns


def test_a_plan_takes_over_between_checkpoints_and_never_inside_one(gpu):
    def two_batches(x):
        with torch.enable_grad():
            losses = [checkpoint(model, x, use_reentrant=False).sum() for _ in range(2)]
            gpu.clock_s += 10  # so that tuning goes on in both runs
            for loss in losses:
                loss.backward()

    model = optimize(mlp())
    assert plans_run(gpu, two_batches, 1)
    runs = [plans_run(gpu, two_batches, 2) for _ in range(50)]
    assert runs[0] == 0 and runs[-1] == plans_run(gpu, two_batches, 1)


def test_offloading_saved_tensors_holds_no_plan_back(gpu):
    def offloaded(x):
        with hooks:
            model(x)

    model, hooks = started(gpu), torch.autograd.graph.save_on_cpu()
    waits_s(gpu, offloaded, [2] * 900)
    assert plans_run(gpu, offloaded, 2) == 2


def test_a_pause_waits_for_no_other_stream(gpu, monkeypatch):
    model, waited = started(gpu), []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    waits_s(gpu, model, [2] * 900)
    assert plans_run(gpu, model, 2) == 2 and not waited


def test_a_models_parts_are_tuned_after_its_first_call_failed(gpu):
    model = optimize(mlp())
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(1, 5))
    assert not copy.deepcopy(model)._forward_hooks_always_called
    waits_s(gpu, model.forward, [2] * 900)
    assert plans_run(gpu, model.forward, 2) == 2


def test_seen_shapes_are_an_error_under_other_limits(gpu):
    waits_s(gpu, model := started(gpu), [7])
    tuner.configure(on_miss="error")
    assert plans_run(gpu, model, 7) == 0
    tuner.configure(max_workspace="1MiB")
    with pytest.raises(tuner.CacheMissError):
        model(torch.ones(7, 4))


def test_a_shape_that_is_seen_again_is_kept_longer(gpu, monkeypatch):
    monkeypatch.setattr(deferred, "MOST", 3)
    for calls in ("abc", "a", "d"):
        for call in calls:
            deferred.note(call)
        deferred.write()
    assert list(map(deferred.holds, "abcd")) == [True, False, True, True]


def test_a_forked_child_writes_the_shapes_that_it_saw(gpu):
    child = multiprocessing.get_context("fork").Process(target=deferred.note, args=["seen"])
    child.start()
    child.join(60)
    assert deferred.holds("seen")


@pytest.mark.parametrize("error", [WorkerStartError("no room"), KeyError("unforeseen")])
def test_a_failure_leaves_new_shapes_to_pytorch_with_one_warning(gpu, error):
    model, gpu.error = started(gpu), error
    with warnings.catch_warnings(record=True, action="always") as caught:
        waits_s(gpu, model, [2, 3] * 200)
    assert [type(error).__name__ in str(each.message) for each in caught] == [True]
    assert len(gpu.background) == 1 and [plans_run(gpu, model, rows) for rows in (1, 2)] == [2, 0]


def test_with_tune_a_new_shape_waits_as_ever(gpu):
    tuner.configure(on_miss="tune")
    assert plans_run(gpu, started(gpu), 2) == 2 and len(gpu.searched) == 2


def test_memory_levels_off_over_distinct_shapes(gpu, monkeypatch):
    monkeypatch.setattr(adaptive, "_MOST_SHAPES", 40)
    monkeypatch.setattr(deferred, "MOST", 40)
    model, blocks = started(gpu), []
    for first in range(2, 302, 100):
        waits_s(gpu, model, range(first, first + 100))
        deferred.write()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 200


@pytest.fixture
def compiled(gpu, monkeypatch):
    """Inductor's place is taken by a compiler that takes 4 s and runs a graph as it is."""

    def compile_fx(module, inputs, config_patches):
        gpu.clock_s += 4
        gpu.compiles.append(len(gpu.ahead) - len(gpu.searched))
        return gpu.compiler(module, inputs)

    def compiled(model, **arguments):
        torch.compiler.reset()
        return torch.compile(model, backend="cudnn_tuner", **arguments)

    gpu.compiler = lambda module, inputs: module.forward
    gpu.races, gpu.compiles = use_timer(monkeypatch, lambda op: -100), []
    monkeypatch.setattr(choosing.compat, "inductor", lambda: (compile_fx, config, None))
    return compiled


def test_our_compilers_work_while_inductor_compiles_the_first_trial(gpu, compiled):
    compiled(mlp())(torch.ones(2, 4))
    assert gpu.compiles == [2, 0] and gpu.totals_s == [21]


def test_a_long_compile_leaves_the_gpu_a_third_of_the_total(gpu, compiled):
    def slow(module, inputs):
        gpu.clock_s += 100
        return module.forward

    gpu.compiler = slow
    compiled(mlp())(torch.ones(2, 4))
    assert gpu.totals_s == [pytest.approx(25 / 3)]


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("order", [(3, 2, 4, 5), (3, 5, 2, 4), (4, 3, 2, 5)])
def test_a_later_process_may_meet_the_shapes_in_any_order(gpu, compiled, dynamic, order, private_cache):
    waits_s(gpu, compiled(mlp(), dynamic=dynamic), [2, 3, 5] + [4] * 900)
    tuner.configure(on_miss="error")
    waits_s(gpu, run := compiled(mlp(), dynamic=dynamic), order)
    assert [plans_run(gpu, run, rows) for rows in (2, 3, 4, 5)] == [2, 0, 2, 0]
    with pytest.raises(Exception, match="holds no plan"):
        run(torch.ones(77, 4))
    pruned = {str(each.path) for each in removals(private_cache, most_bytes=0)}
    assert {str(each) for each in (private_cache / COMPARISONS).glob("*.json")} <= pruned


def test_a_compile_reads_its_stored_precedent_once(gpu, compiled, monkeypatch):
    compiled(mlp())(torch.ones(2, 4))
    tuner.configure(on_miss="error")
    reads, read = [], Family.stored_precedent
    monkeypatch.setattr(Family, "stored_precedent", lambda family: reads.append(family) or read(family))
    assert plans_run(gpu, compiled(mlp()), 2) == 2 and len(reads) == 1


def test_a_stored_precedent_changes_nothing_for_a_shape_that_was_not_left(gpu, compiled, private_cache):
    compiled(mlp())(torch.ones(2, 4))
    tuner.configure(on_miss="error")
    other = nn.Sequential(nn.Linear(4, 6, bias=False), nn.ReLU(), nn.Linear(6, 2, bias=False), nn.ReLU())
    with pytest.raises(Exception, match="holds no plan"):
        compiled(other)(torch.ones(77, 4))
    cache = Cache(private_cache)
    cache.discard(next(iter(cache.entries())).key)
    tuner.configure(on_miss="error")
    with pytest.warns(tuner.CacheWarning, match="left to Inductor"):
        waits_s(gpu, run := compiled(mlp()), [2])
    assert plans_run(gpu, run, 2) == 1


@pytest.mark.parametrize("dynamic", [None, True, False])
def test_a_compiled_models_new_shapes_run_in_inductors_graph_until_they_are_tuned(gpu, compiled, dynamic):
    run = compiled(model := mlp(), dynamic=dynamic)
    waits_s(gpu, run, [2])
    assert [plans_run(gpu, run, rows) for rows in (2, 3, 4, 5)] == [2, 0, 0, 0]
    waits = waits_s(gpu, run, [4] * 900)
    assert [plans_run(gpu, run, rows) for rows in (2, 3, 4)] == [2, 0, 2]
    assert len(gpu.searched) == len(gpu.background) == 2 and len(gpu.races) == 1 and max(waits) < 0.25
    assert [row.runs for row in summary(model)].count("tuned plan") == 4

    tuner.configure(on_miss="error")
    run = compiled(copy.deepcopy(model), dynamic=dynamic)
    waits_s(gpu, run, [2, 3, 4, 5])
    assert [plans_run(gpu, run, rows) for rows in (2, 3, 4, 5)] == [2, 0, 2, 0]
    with pytest.raises(Exception, match="holds no plan"):
        run(torch.ones(6, 4))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_graph_that_was_left_to_inductor_raises_at_no_size_in_a_later_process(gpu, compiled, dynamic):
    gpu.plan_us = 10_000
    waits_s(gpu, compiled(mlp(), dynamic=dynamic), [2, 3, 4])
    tuner.configure(on_miss="error")
    for sizes in ([2, 4, 3], [4, 2]):
        run = compiled(mlp(), dynamic=dynamic)
        assert not any([plans_run(gpu, run, rows) for rows in sizes])


def test_a_later_graph_with_cached_plans_starts_no_search_in_its_second_layout(gpu, compiled, monkeypatch):
    def trying_both(layers, race, two_layouts):
        if two_layouts:
            race(Choice(), Choice((0,), own_layout=True))
        return search(layers, race, False)

    model, first, later = nn.Conv2d(2, 4, 3, bias=False), torch.ones(2, 2, 8, 8), torch.ones(2, 2, 9, 9)
    search = choosing.search
    optimize(copy.deepcopy(model), later.contiguous(memory_format=torch.channels_last))
    monkeypatch.setattr(choosing, "search", trying_both)
    (run := compiled(model, dynamic=False))(first)
    assert len(gpu.searched) == 3
    gpu.log.clear()
    run(later)
    assert len(gpu.searched) == 3 and gpu.log


def test_another_model_of_the_same_class_has_a_first_call_of_its_own(gpu, compiled):
    compiled(mlp(), dynamic=False)(torch.ones(2, 4))
    torch.compile(mlp(), backend="cudnn_tuner", dynamic=False)(torch.ones(3, 4))
    assert len(gpu.searched) == 4


def test_both_forms_of_a_training_graph_give_pytorchs_gradients(gpu, compiled, monkeypatch):
    gpu.compiler = lookup_backend("aot_eager")
    monkeypatch.setattr(pacing, "_HOST_US", 1e6)
    model = nn.Sequential(nn.Conv2d(2, 4, 3, 2, bias=False), nn.Conv2d(4, 2, 1, bias=False))
    run, planned = compiled(model, dynamic=True), []
    with torch.enable_grad():
        for size in [9] + [12] * 50:
            x = torch.randn(3, 2, size, size + 5)
            gpu.log.clear()
            assert_same(step(model, x, run), step(model, x))
            planned.append(len(gpu.log))
            gpu.clock_s += 10
    assert (planned[1], planned[-1]) == (0, 6) and len(gpu.background) == 6
