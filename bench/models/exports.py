"""PyTorch models as ONNX files, written as their users write them."""

import warnings
from pathlib import Path

import numpy as np
import torch

from bench.models.cases import FirstOutput


class Bert(FirstOutput):
    """BERT-base as transformers has it, on token ids and their mask."""

    def __init__(self, tiny: bool) -> None:
        from transformers import BertConfig, BertModel

        small = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2}
        super().__init__(BertModel(BertConfig(**small if tiny else {}), add_pooling_layer=False))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(ids, attention_mask=mask)[0]


def export(model: torch.nn.Module, inputs: dict[str, torch.Tensor], path: Path, dynamo: bool = True) -> Path:
    """With a symbolic batch. Dynamo takes a size of 1 for fixed, so the examples need more items."""
    batch = torch.export.Dim("batch")
    sizes = (
        {"dynamic_shapes": [{0: batch} for _ in inputs]}
        if dynamo
        else {"dynamic_axes": {name: {0: "batch"} for name in inputs}, "opset_version": 17}
    )
    names = {"input_names": list(inputs), "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), tuple(inputs.values()), path, dynamo=dynamo, verbose=False, **names, **sizes
        )
    return path


def quantise(source: Path, inputs: dict[str, np.ndarray], path: Path) -> Path:
    """By onnxruntime's quantiser: int8, symmetric, with a scale for each output channel."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter([inputs])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.samples, None)

    quantization.quantize_static(
        source, path, Reader(), per_channel=True, extra_options={"ActivationSymmetric": True}
    )
    return path
