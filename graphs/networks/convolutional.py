"""Convolutional architectures."""

from tuner.graphs.networks.tracer import Tracer
from tuner.graphs.tensor import Shape

IMAGE: Shape = (3, 224, 224)
CLASSES = 1000


def resnet50(net: Tracer) -> None:
    """Version 1.5, as in torchvision: the 3x3 convolution has the stride."""
    x = _pooled(net.conv("conv1", IMAGE, 64, 7, stride=2, padding=3))
    for stage, (width, blocks) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), start=1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if block == 0 and stage > 1 else 1
            y = net.conv(f"{name}.conv1", x, width, 1)
            y = net.conv(f"{name}.conv2", y, width, 3, stride, padding=1)
            y = net.conv(f"{name}.conv3", y, 4 * width, 1)
            if block == 0:
                net.conv(f"{name}.downsample", x, 4 * width, 1, stride)
            x = y
    net.linear("fc", 1, x[0], CLASSES)


def convnext_tiny(net: Tracer) -> None:
    """The pointwise layers of each block are matmuls, as in torchvision."""
    x = net.conv("stem", IMAGE, 96, 4, stride=4)
    for stage, (width, blocks) in enumerate(((96, 3), (192, 3), (384, 9), (768, 3)), start=1):
        if stage > 1:
            x = net.conv(f"stage{stage}.downsample", x, width, 2, stride=2)
        for _ in range(blocks):
            net.conv(f"stage{stage}.depthwise", x, width, 7, padding=3, groups=width)
            net.linear(f"stage{stage}.expand", x[1] * x[2], width, 4 * width)
            net.linear(f"stage{stage}.project", x[1] * x[2], 4 * width, width)
    net.linear("head", 1, x[0], CLASSES)


def unet3d(net: Tracer) -> None:
    """The nnU-Net form on 128x128x128 patches: strided convolutions down, transposed ones up."""

    def block(name: str, x: Shape, width: int, stride: int) -> Shape:
        x = net.conv(f"{name}.conv1", x, width, 3, stride, padding=1)
        return net.conv(f"{name}.conv2", x, width, 3, padding=1)

    widths = (32, 64, 128, 256, 320, 320)
    x: Shape = (1, 128, 128, 128)
    for level, width in enumerate(widths):
        x = block(f"down{level}", x, width, stride=2 if level else 1)
    for level, width in reversed(list(enumerate(widths[:-1]))):
        x = net.conv(f"up{level}.upsample", x, width, 2, stride=2, transposed=True)
        # The skip connection doubles the channels.
        x = block(f"up{level}", (2 * width, *x[1:]), width, stride=1)
    net.conv("head", x, 3, 1)


def _pooled(x: Shape) -> Shape:
    return (x[0], *(size // 2 for size in x[1:]))
