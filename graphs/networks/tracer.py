"""Collects an architecture's layers as its description walks through them."""

from typing import Any

from tuner.graphs.layers import conv_layer, matmul_layer
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Shape
from tuner.graphs.workload import Item


class Tracer:
    """Shapes and row counts are those of one sample: the tracer adds the batch."""

    def __init__(self, network: str, batch: int, dtype: str, layout: str) -> None:
        self._network, self._batch, self._dtype, self._layout = network, batch, dtype, layout
        self.layers: list[Item] = []

    def conv(self, name: str, x: Shape, channels: int, size: int, stride: int = 1, **geometry: Any) -> Shape:
        """Add a convolution of `x` [C, ...] with `conv_layer`'s `geometry`, and give its result's shape."""
        shape, taps = (self._batch, *x), (size,) * (len(x) - 1)
        problem = conv_layer(shape, channels, taps, self._dtype, self._layout, stride=stride, **geometry)
        self._add(name, problem)
        return problem.out.shape[1:]

    def linear(self, name: str, rows: int, features_in: int, features_out: int) -> None:
        """Add a fully connected layer, whose weight is stored [out, in] as in PyTorch."""
        self._add(
            name, matmul_layer(self._batch * rows, features_out, features_in, self._dtype, trans_b=True)
        )

    def attention(self, name: str, tokens: int, heads: int, head_size: int) -> None:
        """Add the two batched products of self-attention."""
        batch, dtype = self._batch * heads, self._dtype
        self._add(f"{name}.scores", matmul_layer(tokens, tokens, head_size, dtype, batch=batch, trans_b=True))
        self._add(f"{name}.context", matmul_layer(tokens, head_size, tokens, dtype, batch=batch))

    def _add(self, name: str, problem: Problem) -> None:
        self.layers.append(Item(f"{self._network}/{name}", problem))
