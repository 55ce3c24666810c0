"""What PyTorch's two exporters write, served as a model and held against PyTorch or onnxruntime."""

import pytest

import tuner

pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

import torch

from bench.models import networks
from bench.models.exports import export, quantise
from tuner.model.onnx_check import difference, reference_outputs

NETWORKS = {
    "resnet": lambda: (networks.resnet18((16, 16, 32)), torch.randn(3, 3, 32, 32)),
    "bert": lambda: (networks.bert(128, 1, 50), torch.randint(50, (3, 12))),
    "vae": lambda: (networks.VaeDecoder((64, 32), 1), torch.randn(3, 4, 4, 4)),
    "unet3d": lambda: (networks.UNet3d((8, 16)), torch.randn(3, 1, 8, 8, 8)),
}


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_matches_pytorch_at_every_batch(options, tmp_path, name, dynamo):
    torch.manual_seed(0)
    network, x = NETWORKS[name]()
    path = export(network, {"x": x}, tmp_path / "net.onnx", dynamo)
    expected = network(x).detach().numpy()
    for dtype, limit in ((None, 1e-4), ("float16", 1e-2)):
        with tuner.Model.from_onnx(path, dtype=dtype, batch=(1, 3), buckets=[1], **options) as model:
            for batch in (1, 2, 3):
                assert difference(model.run(x[:batch].numpy())["y"], expected[:batch]).relative < limit


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_a_quantised_export_runs_in_8_bits(options, tmp_path, dynamo):
    torch.manual_seed(0)
    network, x = NETWORKS["resnet"]()
    inputs = {"x": x.numpy()}
    path = quantise(export(network, {"x": x}, tmp_path / "net.onnx", dynamo), inputs, tmp_path / "int8.onnx")
    with tuner.Model.from_onnx(path, dtype="float16", batch=3, **options) as model:
        assert difference(model.run(inputs)["y"], reference_outputs(path, inputs)[0]).relative < 0.03
        assert {problem.dtype for problem in model._parts.entries} == {"int8"}
        assert not model.summary().notes
