"""Models with integer inputs, generated kernels and attention, on a simulated GPU and on a real one."""

import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

import tuner
from tests.graphs.meaning import evaluate
from tuner.model.file import read_model

torch = pytest.importorskip("torch")


def encoder(dtype="float16", batch=4, tokens=13, width=32, heads=2):
    g = tuner.Graph()
    ids = g.input("ids", (batch, tokens), "int64", min_batch=1)
    keep = g.input("keep", (batch, tokens), "bool", min_batch=1)
    words = g.input("words", (50, width), dtype, constant=True)
    w = g.input("w", (width, 3 * width), dtype, constant=True)
    first = g.input("first", (), "int32", constant=True)
    x = g.layer_norm(g.embedding(words, g.add(ids, first)))
    qkv = g.transpose(g.reshape(g.matmul(x, w), (batch, tokens, 3 * heads, -1)), (0, 2, 1, 3))
    attended = g.attention(*g.split(qkv, 3), g.unsqueeze(keep, (1, 2)))
    g.output("y", g.add(x, g.flatten(g.transpose(attended, (0, 2, 1, 3)), 2)))
    g.output("longest", g.argmax(g.cumsum(keep, 1), 1))
    g.output("odd", g.logical_and(keep, g.apply("mod", ids, 2)))
    return g


_random = np.random.default_rng(0)
CONSTANTS = {
    "words": _random.normal(size=(50, 32)).astype(np.float16),
    "w": _random.normal(0, 0.2, (32, 96)).astype(np.float16),
    "first": np.int32(2),
}
# The last item has every key masked.
INPUTS = {"ids": _random.integers(0, 48, (4, 13)), "keep": np.arange(13) < np.array([[13], [5], [1], [0]])}


def check(model, rows=slice(None), convert=np.asarray, **options):
    expected = evaluate(encoder(), {name: np.asarray(a) for name, a in (INPUTS | CONSTANTS).items()})
    run = model.run_with_outputs_on_host({name: convert(a[rows]) for name, a in INPUTS.items()}, **options)
    assert [array.dtype.name for array in run.values()] == ["float16", "int64", "bool"]
    for name, array in run.items():
        np.testing.assert_allclose(array.astype(float), expected[name][rows], atol=0.01, rtol=0.01)


@pytest.fixture
def gpu(machine, monkeypatch):
    from tests.model.simulated import Simulation

    return Simulation(machine, monkeypatch)


def built(allocator=None, **options):
    model = tuner.Model(encoder(), allocator=allocator, buckets=[2], **options)
    model.set_constants(CONSTANTS)
    return model


def runs_of(summary):
    return {row.runs for row in summary}


def test_integers_and_truth_values_go_in_and_come_out(gpu):
    with built(gpu.allocator) as model:
        check(model)
        check(model, slice(1, 4), torch.from_numpy)
        model.set_constant("first", torch.tensor(2, dtype=torch.int32))
        check(model, slice(3, 4))
        with pytest.raises(tuner.InputError, match="ids has dtype int32, but the model needs int64"):
            model.run(INPUTS | {"ids": INPUTS["ids"].astype(np.int32)})


def test_a_saved_model_makes_only_what_it_cannot_trust_or_use(gpu, tmp_path):
    with built(gpu.allocator) as model:
        model.save(tmp_path / "a.model")
    first = dict(gpu.made)
    assert read_model(tmp_path / "a.model").version == 2 and first["attention"] == 2

    def made_by_loading(**options):
        gpu.made.clear()
        with tuner.Model.load(tmp_path / "a.model", allocator=gpu.allocator, **options) as model:
            check(model)
        return set(gpu.made)

    assert made_by_loading() == set()
    assert made_by_loading(trust=False) == {"kernel", "attention"}
    gpu.platform = replace(gpu.platform, libraries=replace(gpu.platform.libraries, cudnn="9.99.0"))
    assert made_by_loading() == {"plan", "attention"}
    gpu.platform = replace(gpu.platform, device=replace(gpu.platform.device, architecture=89))
    assert made_by_loading() == {"plan", "attention", "kernel"}


def test_an_attention_that_cudnn_declines_runs_unfused_and_is_not_tried_again(gpu, tmp_path):
    gpu.declines = lambda work: work.q.shape[0] == 4
    with built(gpu.allocator) as model:
        check(model)
        check(model, slice(2))
        assert gpu.made["attention"] == 2
        assert "fused attention" in runs_of(model.summary(1)) - runs_of(model.summary())
        assert "no engine" in repr(model.summary()) and not model.summary(2).notes
        model.save(tmp_path / "a.model")
    gpu.made.clear()
    tuner.Model.load(tmp_path / "a.model", allocator=gpu.allocator).close()
    assert not gpu.made


def test_the_summary_names_each_kind_of_work_and_the_limit_that_kept_attention_unfused(gpu):
    with built(gpu.allocator) as model:
        assert runs_of(model.summary()) == {"tuned plan", "fused attention", "generated kernel"}
        assert "masked attention float16 4x2x13x16 on 13 keys" in repr(model.summary())
        with pytest.raises(tuner.InputError, match="from 1 to 4"):
            model.summary(5)
    with built(gpu.allocator, max_shared_memory=48 * 1024) as model:
        assert "max_shared_memory" in model.summary().notes[-1]


def test_a_model_that_the_first_release_can_run_keeps_its_version(gpu, tmp_path):
    g = tuner.Graph()
    g.output("y", g.max_pool(g.input("x", (1, 8, 6, 6), "float16", layout="nhwc"), 2))
    with tuner.Model(g, allocator=gpu.allocator) as model:
        model.save(tmp_path / "a.model")
    assert read_model(tmp_path / "a.model").version == 1


@pytest.mark.gpu
def test_an_encoder_runs_on_each_librarys_arrays_and_loads_without_a_compiler(tmp_path):
    import cupy

    with built(budget=0.05) as model:
        assert "fused attention" in runs_of(model.summary()) or model.summary().notes
        for graph_mode in (False, True, True):
            check(model, slice(4), lambda array: torch.from_numpy(array).cuda(), graph_mode=graph_mode)
            check(model, slice(1, 4), cupy.asarray, graph_mode=graph_mode)
        on_device = model.run({name: torch.from_numpy(array).cuda() for name, array in INPUTS.items()})
        assert (on_device["longest"].dtype, on_device["odd"].dtype) == (torch.int64, torch.bool)
        model.save(tmp_path / "a.model")
    for trust in (True, False):
        with tuner.Model.load(tmp_path / "a.model", trust=trust, on_miss="error") as model:
            check(model)
    code = f"""
import sys, numpy as np, tuner
model = tuner.Model.load({str(tmp_path / "a.model")!r}, on_miss="error")
model.run([np.zeros((4, 13), np.int64), np.ones((4, 13), bool)])
print([name for name in ("torch", "onnx", "triton", "tuner.providers.kernels.fused") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[]\n"
