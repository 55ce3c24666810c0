"""Built-in workloads: the convolutions and matmuls of well-known architectures, without epilogues."""

from collections.abc import Callable

from msgspec import Struct

from tuner.graphs.networks import convolutional, transformers
from tuner.graphs.networks.tracer import Tracer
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


def network_items(name: str, defaults: Defaults) -> list[Item]:
    network = NETWORKS[name]
    tracer = Tracer(name, defaults.batch or network.default_batch, defaults.dtype, defaults.layout)
    network.trace(tracer)
    return merged(item for layer in merged(tracer.layers) for item in in_direction(layer, defaults.direction))
