"""Build ResNet-50, give it torchvision's weights, and check its output against torchvision's."""

import argparse
from typing import Any

import tuner

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # the width and the number of blocks
TOLERANCE = 0.02  # float16 through 54 layers, relative to the norm of each image's scores


def resnet50(batch: int, min_batch: int | None = None, size: int = 224) -> tuner.Graph:
    """The constants are named as in torchvision's state dict."""
    g = tuner.Graph()

    def conv_norm(x: Any, conv: str, norm: str, channels: int, taps: int, stride: int = 1) -> Any:
        w = g.input(f"{conv}.weight", (channels, x.shape[1], taps, taps), "float16", constant=True)
        parts = ("running_mean", "running_var", "weight", "bias")
        statistics = (g.input(f"{norm}.{part}", (channels,), "float32", constant=True) for part in parts)
        return g.batch_norm(g.conv(x, w, stride, padding=taps // 2), *statistics)

    def bottleneck(x: Any, name: str, width: int, stride: int) -> Any:
        shortcut = x
        if x.shape[1] != 4 * width:
            shortcut = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 4 * width, 1, stride)
        x = g.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", width, 1))
        x = g.relu(conv_norm(x, f"{name}.conv2", f"{name}.bn2", width, 3, stride))
        return g.relu(g.add(conv_norm(x, f"{name}.conv3", f"{name}.bn3", 4 * width, 1), shortcut))

    x = g.input("images", (batch, 3, size, size), "float16", layout="nhwc", min_batch=min_batch)
    x = g.max_pool(g.relu(conv_norm(x, "conv1", "bn1", 64, 7, stride=2)), 3, stride=2, padding=1)
    for stage, (width, blocks) in enumerate(STAGES, 1):
        for block in range(blocks):
            x = bottleneck(x, f"layer{stage}.{block}", width, stride=2 if stage > 1 and block == 0 else 1)
    w = g.input("fc.weight", (2048, 1000), "float16", layout="column_major", constant=True)
    bias = g.input("fc.bias", (1000,), "float16", constant=True)
    g.output("scores", g.bias(g.matmul(g.flatten(g.global_avg_pool(x)), w), bias))
    return g


def constants_of(network: Any, graph: tuner.Graph) -> dict[str, Any]:
    """A PyTorch module's weights, in the graph's dtypes."""
    import torch

    state = network.state_dict()
    state["fc.weight"] = state["fc.weight"].T
    tensors = graph.input_tensors
    return {name: state[name].to(getattr(torch, t.dtype)) for name, t in tensors.items() if name in state}


def random_images(batch: int, size: int = 224) -> Any:
    """Noise whose colour and contrast differ between images, so that their scores do too."""
    import torch

    noise = torch.randn(batch, 3, size, size) * (0.5 + torch.rand(batch, 1, 1, 1)) + torch.randn(
        batch, 3, 1, 1
    )
    return noise.half().contiguous(memory_format=torch.channels_last)


def random_network() -> Any:
    """torchvision's ResNet-50 on the GPU, with random weights and the statistics that they lead to."""
    import torch
    import torchvision

    torch.manual_seed(0)
    network = torchvision.models.resnet50().cuda().requires_grad_(False)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # As in a trained network, a branch is small beside its shortcut; else rounding errors explode.
            module.weight.uniform_(0.5, 1.5).mul_(0.1 if name.endswith("bn3") else 1)
            module.bias.normal_(0, 0.2)
            module.momentum = 1.0
    network.train()(random_images(16).cuda().float())
    return network.eval()


def relative_error(found: Any, expected: Any) -> float:
    """That of the worst image."""
    return float(((found.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    batch = parser.parse_args().batch

    graph, network, images = resnet50(batch), random_network(), random_images(batch).cuda()
    with tuner.Model(graph) as model:  # tunes each distinct layer that is not cached yet
        model.set_constants(constants_of(network, graph))
        error = relative_error(model.run(images)["scores"], network(images.float()))
        print(f"relative error against torchvision: {error:.1e}")
        if not error < TOLERANCE:
            raise SystemExit(f"that is above {TOLERANCE}")
        print(f"median latency in graph mode: {model.benchmark(images, graph_mode=True).median_us:.0f} us")


if __name__ == "__main__":
    main()
