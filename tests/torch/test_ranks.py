"""Real DistributedDataParallel. NCCL refuses two ranks on one GPU, so those go through gloo."""

import copy
from datetime import timedelta

import pytest

pytest.importorskip("torch")

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import tuner
from tests.torch.models import assert_same
from tuner.cache import Cache
from tuner.torch import optimize, summary
from tuner.tuning import live

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def train(rank, backend, ranks, folder):
    measure = live.measure

    def noted(*arguments):
        with (folder / "searches").open("a") as file:
            print(rank, file=file)
        return measure(*arguments)

    live.measure = noted
    tuner.configure(budget=0.05)
    meeting = f"file://{folder}/meeting"
    distributed.init_process_group(backend, meeting, timedelta(seconds=90), ranks, rank)
    torch.manual_seed(0)
    theirs = nn.Conv2d(16, 16, 3, bias=False).to("cuda", memory_format=torch.channels_last)
    models = [DistributedDataParallel(each) for each in (optimize(copy.deepcopy(theirs)), theirs)]
    torch.manual_seed(rank)
    for _ in range(6):
        x = torch.randn(8, 16, 16, 16, device="cuda").contiguous(memory_format=torch.channels_last)
        for model in models:
            model.zero_grad()
            with torch.autocast("cuda", torch.float16):
                model(x).float().square().sum().backward()
        assert_same(*([model.module.weight.grad] for model in models), 1e-2)
    torch.save([repr(row) for row in summary(models[0])], folder / f"rows{rank}")
    distributed.destroy_process_group()


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", 1)])
def test_ranks_tune_each_problem_once_and_choose_alike(backend, ranks, private_cache, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    torch.multiprocessing.spawn(train, (backend, ranks, tmp_path), ranks)
    assert len((tmp_path / "searches").read_text().split()) == len(list(Cache(private_cache).entries())) == 2
    first, *others = (torch.load(tmp_path / f"rows{rank}") for rank in range(ranks))
    assert len(first) == 2 and others == [first] * (ranks - 1)
