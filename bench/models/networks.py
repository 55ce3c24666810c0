"""The networks of the model benchmarks that need no library but PyTorch."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


class VaeBlock(nn.Module):
    def __init__(self, given, width):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.GroupNorm(32, given, eps=1e-6), nn.SiLU(), nn.Conv2d(given, width, 3, padding=1)),
            *(nn.GroupNorm(32, width, eps=1e-6), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)),
        )
        self.shortcut = nn.Identity() if given == width else nn.Conv2d(given, width, 1)

    def forward(self, x):
        return self.shortcut(x) + self.body(x)


class VaeAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2).unsqueeze(1)
        mixed = functional.scaled_dot_product_attention(
            self.query(tokens), self.key(tokens), self.value(tokens)
        )
        return x + self.out(mixed.squeeze(1)).transpose(1, 2).reshape(x.shape)


class VaeDecoder(nn.Module):
    """Stable Diffusion's, from 4 latent channels to an image 8 times as wide."""

    def __init__(self, widths=(512, 512, 256, 128), blocks=3):
        super().__init__()
        given = widths[0]
        layers = [nn.Conv2d(4, 4, 1), nn.Conv2d(4, given, 3, padding=1)]
        layers += [VaeBlock(given, given), VaeAttention(given), VaeBlock(given, given)]
        for level, width in enumerate(widths):
            if level:
                layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(given, given, 3, padding=1)]
            layers += [VaeBlock(width if number else given, width) for number in range(blocks)]
            given = width
        layers += [nn.GroupNorm(32, given, eps=1e-6), nn.SiLU(), nn.Conv2d(given, 3, 3, padding=1)]
        self.layers = nn.Sequential(*layers)

    def forward(self, latents):
        return self.layers(latents)


def _stage(given, width, stride=1):
    def layer(given, stride):
        conv = nn.Conv3d(given, width, 3, stride, 1, bias=False)
        return conv, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(0.01, inplace=True)

    return nn.Sequential(*layer(given, stride), *layer(width, 1))


class UNet3d(nn.Module):
    """As in medical segmentation: strided convolutions down, transposed ones up, and instance norms."""

    def __init__(self, widths=(32, 64, 128, 256), classes=3):
        super().__init__()
        pairs = list(pairwise(widths))
        self.down = nn.ModuleList([_stage(1, widths[0]), *(_stage(a, b, 2) for a, b in pairs)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.merge = nn.ModuleList(_stage(2 * a, a) for a, _ in pairs[::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


class BertLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        heads = [
            each(x).unflatten(2, (-1, 64)).transpose(1, 2) for each in (self.query, self.key, self.value)
        ]
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.out(mixed))
        return self.second_norm(x + self.mlp(x))


def bert(width=768, layers=12, vocabulary=30522):
    """BERT-base's encoder, without the embeddings of positions."""
    return nn.Sequential(nn.Embedding(vocabulary, width), *(BertLayer(width) for _ in range(layers)))


def normed_conv(given, width, taps, stride):
    return nn.Conv2d(given, width, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(width)


class BasicBlock(nn.Module):
    def __init__(self, given, width):
        super().__init__()
        stride = 1 if given == width else 2
        self.body = nn.Sequential(
            *normed_conv(given, width, 3, stride), nn.ReLU(True), *normed_conv(width, width, 3, 1)
        )
        self.shortcut = nn.Sequential(*(normed_conv(given, width, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet18(widths=(64, 64, 128, 128, 256, 256, 512, 512)):
    return nn.Sequential(
        *(*normed_conv(3, widths[0], 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        *(BasicBlock(*pair) for pair in pairwise((widths[0], *widths))),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)),
    )
