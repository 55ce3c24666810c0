"""The networks of `bench.models.compiled` that no installed library has."""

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
