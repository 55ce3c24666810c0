import os
import threading
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from msgspec.structs import replace

import tuner
from tests.cache.samples import elsewhere, entry
from tests.torch.oracle_plans import comparison
from tuner.cache import Cache
from tuner.cache.pruning import removals
from tuner.knob_spaces.limits import Limits
from tuner.torch.comparisons import (
    Comparison,
    Cost,
    LayerComparison,
    file_name,
    layer_file_name,
    read_comparison,
    write_comparison,
)
from tuner.torch.compile.estimates import Estimate
from tuner.torch.decisions import OpDecision, cached, measured_once
from tuner.torch.eager.policies import planned
from tuner.torch.flags import Flags, read_flags
from tuner.torch.measuring import rivals
from tuner.torch.ops import LINEAR, LayerOp, Signature, conv_geometry

OP = LayerOp("fprop", LINEAR, (4, 8), (2, 8), torch.float32)
PLAN = object()


def decision(direction="fprop", **costs):
    return OpDecision(OP.bare(direction), PLAN, comparison(**costs), alone=PLAN)


def test_host_time_buys_a_little_gpu_time_except_in_a_cuda_graph():
    times_us = {"fprop": 101, "dgrad": 106, "wgrad": 110}
    decisions = [decision(name, plan=(us, 50), pytorch=(100, 60)) for name, us in times_us.items()]
    assert planned(decisions, host_counts=True) == {"fprop", "dgrad"}
    assert planned(decisions, host_counts=False) == {"fprop"}


@pytest.mark.parametrize(
    ("plan", "wins"),
    [((100, 150), True), ((60, 230), True), ((80, 230), False), ((105, 100), True), ((120, 100), False)],
)
def test_a_layer_is_judged_on_gpu_and_host_time_together(plan, wins):
    assert LayerComparison(Cost(100, 900), Cost(100, 200), Cost(*plan)).wins_replayed() is wins


@pytest.mark.parametrize(
    ("plan", "pytorch", "wins"),
    [
        ((300, 250), (500, 200), True),
        ((480, 250), (500, 200), False),  # it adds more host time than it saves on the GPU
        ((510, 100), (500, 300), False),
        ((20, 210), (100, 200), False),  # the layer waits for the host either way
        ((20, 190), (100, 200), False),
    ],
)
def test_without_replays_a_plan_serves_only_a_layer_that_waits_for_the_gpu(plan, pytorch, wins):
    measured = LayerComparison(Cost(*plan), Cost(*pytorch))
    assert (measured.wins_directly(), measured.wins_replayed()) == (wins, False)


def test_a_layers_comparison_is_kept_for_one_way_of_running_it():
    signature = Signature(OP, (), (False, True), (True, True))
    ways = [
        (["a"], signature, True),
        (["a"], signature, False),
        (["a", "b"], signature, True),
        (["a"], signature._replace(wide=(True, True)), True),
        (["a"], signature._replace(needs=(False, True)), True),
    ]
    assert len({layer_file_name(entry().key, *way) for way in ways}) == len(ways)


def test_an_untuned_plan_runs():
    untuned = OpDecision(OP, PLAN, alone=PLAN)
    assert planned([untuned], host_counts=True) == {"fprop"}
    (row,) = Estimate.of([untuned], absorbed=False, fold_us=9).rows()
    assert row.runs == "untuned plan"


@pytest.mark.parametrize(
    ("absorbed", "fold_us", "expected"), [(False, 0, True), (True, 0, False), (False, 20, False)]
)
def test_a_fused_plan_must_beat_what_inductor_would_run(absorbed, fold_us, expected):
    fused = decision(plan=(130, 40), pytorch=(200, 60), product=(100, 20), compiled=(140, 30))
    assert Estimate.of([fused], absorbed, fold_us).rows()[0].runs == ("tuned plan" if expected else "PyTorch")


def test_inductors_rival_has_one_pointwise_kernel():
    geometry = conv_geometry((1,), 1, 0, 1, 1)
    op = LayerOp("fprop", geometry, (1, 2, 3), (2, 2, 1), torch.float32, True, False, True, "relu")
    x, w, bias, residual = inputs = [each.normal_() for each in op.empty_inputs("cpu")]
    got = {name: work() for name, work in rivals(op, inputs).items()}
    product = torch.conv1d(x, w)
    full = (product + bias[:, None] + residual).relu()
    torch.testing.assert_close(got, {"pytorch": full, "product": product, "compiled": product + residual})
    assert list(rivals(op.bare("dgrad"), [])) == ["pytorch"]


def test_a_comparison_is_kept_for_one_winner_and_one_pytorch(tmp_path, monkeypatch):
    stored, cache = entry(), Cache(tmp_path / "first")
    name = file_name(stored, OP, False)
    assert read_comparison(cache, name, Comparison) is None
    write_comparison(cache, name, comparison())
    assert read_comparison(Cache(tmp_path / "other", [cache.folder]), name, Comparison) == comparison()
    (cache.folder / name).write_bytes(b'{"plan": \xff')
    assert read_comparison(cache, name, Comparison) is None

    winner = replace(stored.winner, candidate=replace(stored.winner.candidate, formulation="other"))
    names = {name, file_name(stored, OP, True), file_name(replace(stored, winner=winner), OP, False)}
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    assert len(names | {file_name(stored, OP, False)}) == 4
    with pytest.warns(tuner.CacheWarning, match="not stored"):
        write_comparison(Cache(cache.folder / name), name, comparison())


def test_a_rank_that_waits_for_its_gpu_holds_up_no_other(tmp_path, monkeypatch):
    """The first rank's queued work ends only once the second has gone on, as a collective's does."""
    waiting, second_done, measured = threading.Event(), threading.Event(), []

    def synchronize(ordinal):
        if ordinal == 0:
            waiting.set()
            second_done.wait(20)

    def rank(ordinal):
        def measure():
            synchronize(ordinal)
            measured.append(ordinal)
            return comparison()

        measured_once(Cache(tmp_path), entry().key, "torch/times.json", Comparison, ordinal, measure)

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    (first := threading.Thread(target=rank, args=[0])).start()
    waiting.wait(20)
    rank(1)
    second_done.set()
    first.join()
    assert measured == [1]


def test_comparisons_are_pruned_with_their_entries_or_else_by_themselves(tmp_path):
    cache, ours, baked = Cache(tmp_path), elsewhere(entry(), cudnn="9.1.0"), entry()
    cache.put(ours)
    own, other = (tmp_path / file_name(each, OP, False) for each in (ours, baked))
    for path in (own, other):
        write_comparison(cache, f"torch/{path.name}", comparison())
    other.with_stem(f"{'a' * 32}-{'b' * 16}").write_text("named like ours, but not ours")
    with_entry = {cache.path(ours.key), own}

    def chosen(**autograds):
        return {Path(removal.path) for removal in removals(tmp_path, **autograds)}

    size_bytes = sum(path.stat().st_size for path in (*with_entry, other))
    assert chosen(most_bytes=size_bytes, older_than_s=3600) == set()
    assert chosen(libraries=baked.key.platform.libraries) == with_entry
    assert chosen(most_bytes=0) == with_entry | {other}
    (abandoned := other.with_name(f".{other.stem}.{'0' * 16}.tmp")).touch()
    for path in (other, abandoned):
        os.utime(path, (0, 0))
    assert chosen(most_bytes=size_bytes - 1) == chosen(older_than_s=3600) == {other, abandoned}


@pytest.mark.parametrize("times", [comparison(), LayerComparison(Cost(1, 2), Cost(3, 4), Cost(5, 6))])
def test_prune_knows_every_kind_of_comparison(times, tmp_path):
    name = file_name(entry(), OP, False)
    write_comparison(Cache(tmp_path), name, times)
    assert [each.path for each in removals(tmp_path, most_bytes=0)] == [str(tmp_path / name)]


def test_tf32_in_a_key_matters_for_float32_alone(tmp_path):
    cache = Cache(tmp_path)
    half, single = (
        entry(OP._replace(dtype=dtype).problem(), limits=Limits(allow_tf32=True))
        for dtype in (torch.float16, torch.float32)
    )
    assert cache.put(half) and cache.put(single)
    assert cached(cache, replace(half.key, limits=Limits())) == half
    assert cached(cache, replace(half.key, limits=Limits(deterministic=True))) is None
    assert cached(cache, replace(single.key, limits=Limits())) is None
    assert cached(cache, single.key) == single


def test_the_limits_follow_pytorchs_flags():
    def limits(is_conv, dtype=torch.float32):
        return Flags(*read_flags(is_conv, dtype)).applied(Limits(max_workspace_bytes=1))

    assert limits(True) == Limits(1, allow_tf32=True)
    assert limits(False) == limits(True, torch.float16) == Limits(1)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            assert limits(True) == Limits(1, deterministic=True)
            assert limits(False) == Limits(1, deterministic=True, allow_tf32=True)
    finally:
        torch.set_float32_matmul_precision("highest")
