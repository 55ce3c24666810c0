"""The operators that are read, each as a function that writes it into a draft.

A function takes the draft, the node's inputs by position and its attributes by name. Its signature is all
that is supported: a node with another attribute is refused. `outputs` is given the number of outputs.
"""

from collections.abc import Callable
from typing import Any

from tuner.graphs.importer.operators import (
    arithmetic,
    fused,
    indexing,
    layers,
    movement,
    norms,
    quantization,
)
from tuner.graphs.importer.operators.norms import UseDefinition

__all__ = ["AS_FUNCTIONS", "NEVER_FOLDED", "OPERATORS", "UseDefinition"]

OPERATORS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (arithmetic, movement, indexing, layers, norms, quantization, fused)
    for name, function in module.OPERATORS.items()
}
# These run as the simpler operators that ONNX defines them by.
AS_FUNCTIONS = {"Shrink", "Softsign", "ThresholdedRelu", "Swish", "RotaryEmbedding"}
AS_FUNCTIONS |= {"MeanVarianceNormalization", "CenterCropPad"}
# Their functions take constants too. They copy nothing, or keep 8 bits, or know the older opsets better.
NEVER_FOLDED = {"Constant", "ConstantOfShape", "Shape", "Size", "Identity", "Dropout", "Expand"}
NEVER_FOLDED |= {"DequantizeLinear", "Softmax", "LogSoftmax", "BatchNormalization", "Resize", "Upsample"}
# ONNX's evaluator misplaces their windows with uneven padding or ceil_mode.
NEVER_FOLDED |= {"MaxPool", "AveragePool"}
