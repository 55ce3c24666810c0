"""Pooling, norms, reductions, softmax and attention."""

from collections.abc import Callable

from tuner.graphs import nodes
from tuner.graphs.arguments import axes_of, axis_of, flag, integer, real
from tuner.graphs.building.movement import flip, pad, reshape, slice_axes, squeeze, unsqueeze
from tuner.graphs.core import GraphCore, Value
from tuner.graphs.errors import InputError
from tuner.graphs.nodes import Source
from tuner.graphs.nodes.reductions import Reduction
from tuner.graphs.operations import PerAxis
from tuner.graphs.pooling import window_for


def max_pool(
    self: GraphCore,
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The largest element of each window, as in PyTorch. `stride` is `kernel_size` by default."""
    window = window_for(self._tensor("x", x).shape, kernel_size, stride, padding, dilation, ceil_mode)
    return self._append(nodes.MaxPool((x.source,), window))


def avg_pool(
    self: GraphCore,
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window, as in PyTorch. `stride` is `kernel_size` by default."""
    window = window_for(self._tensor("x", x).shape, kernel_size, stride, padding, 1, ceil_mode)
    return self._append(nodes.AvgPool((x.source,), window, flag("count_include_pad", count_include_pad)))


def global_max_pool(self: GraphCore, x: Value) -> Value:
    """The largest element over all spatial axes, which stay with size 1."""
    return max_pool(self, x, self._tensor("x", x).shape[2:])


def global_avg_pool(self: GraphCore, x: Value) -> Value:
    """The mean over all spatial axes, which stay with size 1."""
    return avg_pool(self, x, self._tensor("x", x).shape[2:])


def batch_norm(
    self: GraphCore,
    x: Value,
    mean: Value,
    variance: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along axis 1, from constant inputs."""
    sources = _sources(self, {"x": x, "mean": mean, "variance": variance}, weight=weight, bias=bias)
    return self._append(nodes.BatchNorm(sources, real("eps", eps), weight is not None, bias is not None))


def group_norm(
    self: GraphCore,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    """Normalise each item of `x` [N, C, ...] within `groups` groups of channels, as in PyTorch.

    `weight` and `bias` are [C]. With as many groups as channels this is instance norm.
    """
    sources, count = _sources(self, {"x": x}, weight=weight, bias=bias), integer("groups", groups, least=1)
    return self._append(
        nodes.GroupNorm(sources, count, real("eps", eps), weight is not None, bias is not None)
    )


def instance_norm(
    self: GraphCore, x: Value, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    """Normalise each channel of each item of `x` [N, C, ...]. `weight` and `bias` are [C]."""
    if self._tensor("x", x).rank < 3:
        raise InputError(f"x {x.shape} must have 3, 4 or 5 axes: N, C and the spatial ones")
    return group_norm(self, x, x.shape[1], weight, bias, eps)


def layer_norm(
    self: GraphCore,
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    axis: int = -1,
) -> Value:
    """Normalise over the axes from `axis` on. `weight` and `bias` have the sizes of those axes."""
    sources, first = _sources(self, {"x": x}, weight=weight, bias=bias), axis_of("axis", axis, len(x.shape))
    has = weight is not None, bias is not None
    return self._append(nodes.LayerNorm(sources, first, real("eps", eps), False, *has))


def rms_norm(
    self: GraphCore, x: Value, weight: Value | None = None, eps: float = 1e-6, axis: int = -1
) -> Value:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the axes from `axis` on."""
    sources, first = _sources(self, {"x": x}, weight=weight), axis_of("axis", axis, len(x.shape))
    return self._append(nodes.LayerNorm(sources, first, real("eps", eps), True, weight is not None, False))


def over_axes(function: Reduction) -> Callable[..., Value]:
    def method(self: GraphCore, x: Value, axes: PerAxis | None = None, keepdims: bool = False) -> Value:
        """Reduce `axes`, by default all. With `keepdims` they stay, with size 1."""
        rank = self._tensor("x", x).rank
        return _reduce(
            self, function, x, tuple(range(rank)) if axes is None else axes_of("axes", axes, rank), keepdims
        )

    method.__name__, method.__qualname__ = function, f"Graph.{function}"
    return method


def argmax(self: GraphCore, x: Value, axis: int, keepdims: bool = False) -> Value:
    """The index along `axis` of the first largest element, in int64."""
    return _reduce(self, "argmax", x, (axis_of("axis", axis, self._tensor("x", x).rank),), keepdims)


def argmin(self: GraphCore, x: Value, axis: int, keepdims: bool = False) -> Value:
    """The index along `axis` of the first smallest element, in int64."""
    return _reduce(self, "argmin", x, (axis_of("axis", axis, self._tensor("x", x).rank),), keepdims)


def cumsum(self: GraphCore, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """Running sums along `axis`. `exclusive` leaves out each element itself; `reverse` starts at the end."""
    rank = self._tensor("x", x).rank
    axis = axis_of("axis", axis, rank)
    if flag("reverse", reverse):
        return flip(self, cumsum(self, flip(self, x, axis), axis, exclusive), axis)
    if flag("exclusive", exclusive):
        x = slice_axes(self, pad(self, x, [(1, 0), *[0] * (rank - axis - 1)]), axis, stop=-1)
    return self._append(nodes.CumSum((x.source,), axis))


def softmax(self: GraphCore, x: Value, axis: int = -1) -> Value:
    axis = axis_of("axis", axis, self._tensor("x", x).rank)
    return self._append(nodes.Softmax((x.source,), axis))


def log_softmax(self: GraphCore, x: Value, axis: int = -1) -> Value:
    axis = axis_of("axis", axis, self._tensor("x", x).rank)
    return self._append(nodes.Softmax((x.source,), axis, log=True))


def attention(
    self: GraphCore,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Value:
    """As PyTorch's `scaled_dot_product_attention`, of [batch, heads, tokens, size] or [batch, tokens, size].

    A bool `mask` is True where a query attends; a float one is added. `k` and `v` may have fewer heads.
    """
    _sources(self, {"q": q, "k": k, "v": v}, mask=mask)
    rank = len(q.shape)
    if rank not in (3, 4) or {len(k.shape), len(v.shape)} != {rank}:
        raise InputError(f"q {q.shape}, k {k.shape} and v {v.shape} must all have 3 axes, or all 4")
    factor = q.shape[-1] ** -0.5 if scale is None else real("scale", scale)
    operands = [q, k, v]
    if mask is not None:
        if (missing := rank - len(mask.shape)) < 0:
            raise InputError(f"mask {mask.shape} must have at most the {rank} axes of q {q.shape}")
        operands.append(reshape(self, mask, (1,) * missing + mask.shape) if missing else mask)
    if rank == 3:
        operands = [unsqueeze(self, each, 1) for each in operands]
    result = self._append(nodes.Attention(tuple(v.source for v in operands), factor, flag("causal", causal)))
    return squeeze(self, result, 1) if rank == 3 else result


def _reduce(self: GraphCore, function: Reduction, x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    drop = not flag("keepdims", keepdims)
    if not axes:  # each element stands alone, as along a new axis
        x, axes, drop = unsqueeze(self, x, -1), (len(x.shape),), True
    result = self._append(nodes.Reduce((x.source,), function, tuple(sorted(axes))))
    return squeeze(self, result, axes) if drop else result


def _sources(self: GraphCore, needed: dict[str, Value], **optional: Value | None) -> tuple[Source, ...]:
    given = needed | {name: value for name, value in optional.items() if value is not None}
    for name, value in given.items():
        self._tensor(name, value)
    return tuple(value.source for value in given.values())
