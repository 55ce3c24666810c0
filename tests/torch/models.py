"""Small models with the patterns of the well-known ones, and ways to compare two runs."""

import torch
from torch import nn
from torch.nn import functional


def randomised(model):
    """With norms that are far from the identity, so that leaving one out shows."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                for tensor in (module.running_mean, module.running_var, *module.parameters()):
                    tensor.uniform_(0.5, 1.5)
    return model


class Residual(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 1, bias=False)
        self.shortcut = nn.Conv2d(channels, channels, 1, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        self.norm3 = nn.BatchNorm2d(channels, affine=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        y += self.norm3(self.shortcut(x))
        return self.relu(y)


class Inverted(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.norm = nn.LayerNorm(channels)
        self.up, self.down = nn.Linear(channels, 2 * channels), nn.Linear(2 * channels, channels)
        self.scale = nn.Parameter(torch.rand(channels, 1, 1))

    def forward(self, x):
        y = self.down(functional.gelu(self.up(self.norm(self.depthwise(x).permute(0, 2, 3, 1)))))
        y = self.scale * y.permute(0, 3, 1, 2)
        torch._C._log_api_usage_once("tests")  # as torchvision's stochastic depth does
        y += x
        return y


class Encoder(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.0)
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        y = self.norm(x)
        y = self.dropout(self.attention(y, y, y, need_weights=False)[0]) + x
        return y + self.dropout(self.linear(self.norm(y)))


def step(model, x, call=None):
    """The output, and the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    weights = torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape)
    wanted = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return [y.detach(), *torch.autograd.grad((y * weights).sum(), wanted)]


def assert_same(got, expected, tolerance=1e-4):
    """Relative to each tensor's largest element."""
    for a, b in zip(got, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * max(1.0, b.abs().max().item()))
