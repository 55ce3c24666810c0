"""A layer of each kind with the shape of its input, and optimized copies of models."""

import copy

from torch import nn

from tuner.torch import optimize

LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1), (2, 4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), dilation=2, groups=2, padding="same"), (2, 4, 6, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, bias=False), (2, 2, 3, 4, 3)),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 2, 3, bias=False), (2, 4, 5)),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 3, 4)),
    "linear": (lambda: nn.Linear(5, 3), (2, 4, 5)),
    "vector": (lambda: nn.Linear(5, 1), (5,)),
}


def pair(make):
    model = make()
    return optimize(copy.deepcopy(model)), model
