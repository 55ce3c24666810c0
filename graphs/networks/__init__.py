"""Built-in workloads: the convolutions and matmuls of well-known architectures, without epilogues.

In 8 bits each has its scales, without which it would be no layer of a real model.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, OPERAND_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.networks import convolutional, transformers
from tuner.graphs.networks.tracer import Tracer
from tuner.graphs.precisions import retyped, scale_kinds
from tuner.graphs.problem import AnyProblem, Problem
from tuner.graphs.workload import Defaults, Item, in_direction, merged


class Network(Struct, frozen=True):
    trace: Callable[[Tracer], None]
    default_batch: int


NETWORKS = {
    "resnet50": Network(convolutional.resnet50, 32),
    "convnext-tiny": Network(convolutional.convnext_tiny, 32),
    "unet3d": Network(convolutional.unet3d, 1),
    "vit-b16": Network(transformers.vit_b16, 32),
    "bert-base": Network(transformers.bert_base, 32),
    "llama3-8b": Network(transformers.llama3_8b, 1),
}

_USUAL_DTYPE = Defaults().dtype
# What language models keep between their 8-bit matmuls: 16 bits, with the full range.
_BETWEEN_MATMULS = next(
    name for name, row in FLOAT_DTYPES.items() if row.rounds_sums and not row.has_narrow_range
)


def network_items(name: str, defaults: Defaults) -> list[Item]:
    network, in_8_bits = NETWORKS[name], DTYPES[defaults.dtype].is_8_bit
    if in_8_bits and defaults.direction != "fprop":
        raise InputError(f"{defaults.dtype} is only for the forward pass; leave --direction out")
    dtype = _USUAL_DTYPE if in_8_bits else defaults.dtype
    tracer = Tracer(name, defaults.batch or network.default_batch, dtype, defaults.layout)
    network.trace(tracer)
    if in_8_bits:
        return merged(
            replace(item, problem=_in_8_bits(item.problem, defaults)) for item in merged(tracer.layers)
        )
    items = (item for layer in merged(tracer.layers) for item in in_direction(layer, defaults.direction))
    return merged(replace(item, problem=_with_result(item.problem, defaults.out_dtype)) for item in items)


def _with_result(layer: AnyProblem, out_dtype: str | None) -> AnyProblem:
    return retyped(layer, [layer.dtype], out_dtype) if out_dtype and isinstance(layer, Problem) else layer


def _in_8_bits(layer: AnyProblem, defaults: Defaults) -> AnyProblem:
    """A transposed convolution has no such form, and stays as it is."""
    if not isinstance(layer, Problem) or layer.op == "conv_dgrad":
        return layer
    out_dtype = defaults.out_dtype or (defaults.dtype if layer.conv else _BETWEEN_MATMULS)
    if out_dtype not in OPERAND_DTYPES:  # the sums themselves
        usual = "none"
    elif layer.conv:
        usual = "channel"
    else:
        usual = "row+channel" if DTYPES[defaults.dtype].is_integer else "tensor+tensor"
    return retyped(layer, [defaults.dtype], out_dtype, scale_kinds("scale", defaults.scale or usual))
