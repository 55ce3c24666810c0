"""A model whose worker cannot start. The process is real, and fails because it is shown no GPU."""

import copy
import warnings

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tuner
from tuner.cache import Cache
from tuner.measure import gpu_runner
from tuner.measure.worker import _BOOT, Worker
from tuner.providers.cudnn.planner import Planner
from tuner.torch import decisions, optimize, summary

BLIND = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("PyTorch has no GPU")
        torch.zeros(1, device="cuda")
    else:
        tuner.configure(on_miss="tune")  # a call on the CPU does not count as a model's first
        platform = Planner.for_profile("h200").platform
        for module in ("torch.decisions", "tuning.lookup", "providers.platform", "measure.gpu_runner"):
            monkeypatch.setattr(f"tuner.{module}.live_platform", lambda ordinal: platform)

        def decide(op, device, benchmark):
            with monkeypatch.context() as patch:
                patch.setattr(torch.version, "cuda", "13.0")
                patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
                return decisions.decide(op, torch.device("cuda", 0), benchmark)

        for module in ("eager.modules", "compile.estimates"):
            monkeypatch.setattr(f"tuner.torch.{module}.decide", decide)
    return request.param


@pytest.mark.parametrize("mode", ["EXCLUSIVE_PROCESS", "DEFAULT"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_model_runs_on_after_one_start_and_one_warning(
    compiled, mode, device, monkeypatch, private_cache
):
    workers = []

    def counted(*arguments):
        workers.append(worker := Worker(*arguments))
        return worker

    # Not through this process's environment, which Inductor's processes and background threads share.
    monkeypatch.setattr("tuner.measure.worker._BOOT", f"{BLIND}; {_BOOT}")
    monkeypatch.setattr(gpu_runner, "Worker", counted)
    monkeypatch.setattr(gpu_runner, "_shared", {})
    monkeypatch.setattr("tuner.cuda.driver.compute_mode", lambda ordinal: mode)
    theirs = nn.Sequential(*(nn.Linear(8 * n, 8 * n + 8, bias=False) for n in (1, 2, 3))).to(device)
    ours, x = copy.deepcopy(theirs), torch.randn(4, 8, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        run = torch.compile(ours, backend="cudnn_tuner") if compiled else optimize(ours)
        torch.testing.assert_close(run(x), theirs(x))
    (message,) = (str(each.message) for each in caught if "left to PyTorch" in str(each.message))
    assert "did not start" in message and ("nvidia-smi" in message) == (mode != "DEFAULT")
    assert 1 <= len(workers) <= (1 if device == "cpu" else 3)  # compiling ahead tries too, in the background
    assert ["did not start" in row.reason for row in summary(ours)] == [True] * 3
    assert len(Cache(private_cache).missed()) == 3
