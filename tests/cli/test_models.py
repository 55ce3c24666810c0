"""`build`, `run` and Model.from_onnx, on a simulated GPU."""

import json
import sys
from functools import partial

import numpy as np
import pytest

import tuner
from tests.graphs.readers.sources import read
from tests.onnx_models import written
from tuner.cli import models
from tuner.cli.app import main
from tuner.model import model as container

SIZES = ("--batch", "1:4", "--dim", "tokens=6")


@pytest.fixture
def path(tmp_path):
    body = """e = Gather(words, ids) h = MatMul(e, w) a = Add(h, b) k = Transpose<perm=[0,2,1]>(a)
    s = MatMul(a, k) f = Cast<to=1>(mask) u = Unsqueeze(f, axis) m = Log(u) t = Add(s, m) p = Softmax(t)
    o = MatMul(p, a) q = QuantizeLinear(o, step) d = DequantizeLinear(q, step)
    i = Transpose<perm=[0,2,1]>(d) y = Conv(i, filter)"""
    weights = {"words": (9, 8), "w": (8, 8), "b": (8,), "filter": (8, 8, 3), "axis": [1], "step": 0.002}
    signature = "(int64[batch,tokens] ids, int64[batch,tokens] mask) => (float[batch,8,?] y)"
    return written(tmp_path / "net.onnx", signature, body, **weights)


@pytest.fixture
def gpu(machine, monkeypatch):
    from tests.model.simulated import Simulation

    pytest.importorskip("onnxruntime")
    simulation, benchmark = Simulation(machine, monkeypatch), tuner.Model.benchmark
    monkeypatch.setattr(container, "resolve_allocator", lambda _: machine)
    monkeypatch.setattr(models, "require_gpu", lambda: None)
    monkeypatch.setattr(models, "_on_gpu", np.asarray)
    # The simulated driver captures nothing.
    monkeypatch.setattr(tuner.Model, "benchmark", lambda model, inputs, *_, **__: benchmark(model, inputs, 1))
    return simulation


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return call


def test_a_file_is_built_checked_saved_and_run(gpu, command, path):
    built, saved = command("build", path, *SIZES, "--dtype", "fp16").out, path.with_suffix(".model")
    assert "Input ids: int64 [1:4, 6]" in built and "Output y: float32 [1:4, 8, 4]" in built
    assert "Difference from onnxruntime in y: 0.00" in built and f"Saved {saved}" in built
    gpu.made.clear()
    ran = json.loads(command("run", saved, "--json").out)
    assert [row["batch"] for row in ran["latencies"]] == [1, 2, 4] and not gpu.made
    assert any("uint8 runs dequantised" in note for note in ran["notes"])
    assert "\n3 " in command("run", saved, "--batch", 3).out
    assert "give one from 1 to 4" in command("run", saved, "--batch", 5, status=2).err


def test_a_plan_that_is_wrong_in_one_bucket_is_loud_and_is_not_saved(gpu, command, path, monkeypatch):
    from tests.model.simulated import Meaning

    def launch(own, pointers, *rest, right=Meaning.launch):
        if not (getattr(own._work, "conv", None) and own._work.out.shape[0] == 2):
            right(own, pointers)

    monkeypatch.setattr(Meaning, "launch", launch)
    assert "THE RESULT IS WRONG" in command("build", path, *SIZES, status=1).err
    assert not path.with_suffix(".model").exists()


def test_a_build_without_onnxruntime_says_that_it_is_unchecked(gpu, command, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert (
        "NOT CHECKED"
        in command("build", path, "--batch", 2, "--dim", "tokens=6", "-o", path.parent / "a").err
    )
    assert "fixed" in command("run", path.parent / "a").out


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_the_listed_problems_are_those_that_the_model_tunes(gpu, command, path, dtype):
    with tuner.Model.from_onnx(
        path, {"batch": (1, 4), "tokens": 6}, dtype, buckets=[1], num_runtimes=2
    ) as model:
        assert (model.buckets, model.num_runtimes) == ((1, 4), 2)
        assert model.input_dtypes == {"ids": "int64", "mask": "int64"} and model.max_input_shapes["ids"] == (
            4,
            6,
        )
        tuned = set(model._parts.entries)
    listed = set()
    for batch in (1, 4):
        options = ("--dim", "tokens=6", "--batch", batch, *(("--dtype", dtype) if dtype else ()))
        command("problems", path, *options, "-o", path.with_suffix(".json"))
        listed |= {item.problem for item in read(path.with_suffix(".json"))}
    assert listed == tuned


def test_checking_and_refusing_need_no_gpu(cli, path):
    assert cli.json("build", path, *SIZES, "--check")["problems"] > 0
    refused = partial(cli, "build", status=2)
    assert "--batch 1:32" in refused(path, "--batch", "many").stderr
    assert "the ONNX file itself" in refused(path, *SIZES, "-o", path).stderr
    cli("build", path, *SIZES, status=3)
    written(path, "(float[2,2] x) => (y)", "a = Det(x) y = Hardmax(x)")
    assert "1 x Hardmax" in refused(path).stderr
