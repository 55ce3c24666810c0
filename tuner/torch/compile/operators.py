"""The operators that the compile backend puts in a graph: `cudnn_tuner::fprop`, `dgrad` and `wgrad`.

Each takes tensors of any strides and gives a packed one in the geometry's layout, whatever computes it.
`planned` names the directions that had a plan at compile time. It is an argument so that Inductor's caches
tell the graphs apart.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tuner import torch_compat as compat
from tuner.torch.activations import through_activation
from tuner.torch.compile import direct, kernels
from tuner.torch.ops import Geometry, LayerOp

_GEOMETRY = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, "
    "bool channels_last"
)
_STEPS = "Tensor? bias, Tensor? scale, Tensor? residual, str? activation, float slope"
_SCHEMAS = {
    "fprop": f"Tensor x, Tensor w, {_STEPS}",
    "dgrad": "Tensor dy, Tensor w, SymInt[] x_shape",
    "wgrad": "Tensor x, Tensor dy, SymInt[] w_shape",
}
ALL = "fprop dgrad wgrad"
_NO_GRADIENTS = (None,) * len(Geometry._fields)

_library = torch.library.Library("cudnn_tuner", "DEF")
for _name, _schema in _SCHEMAS.items():
    _planned = f', *, str planned="{ALL}"' if _name == "fprop" else ""
    _library.define(f"{_name}({_schema}, {_GEOMETRY}{_planned}) -> Tensor", tags=[torch.Tag.flexible_layout])

fprop = torch.ops.cudnn_tuner.fprop.default
dgrad = torch.ops.cudnn_tuner.dgrad.default
wgrad = torch.ops.cudnn_tuner.wgrad.default


def _fake_fprop(x: torch.Tensor, w: torch.Tensor, *rest: Any, planned: str = ALL) -> torch.Tensor:
    geometry = Geometry.of(*rest[5:])
    return geometry.empty(x, geometry.output_shape(x.shape, w.shape))


def _fake_gradient(a: torch.Tensor, b: torch.Tensor, shape: Sequence[Any], *fields: Any) -> torch.Tensor:
    return Geometry.of(*fields).empty(a, shape)


def _save_fprop(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: torch.Tensor) -> None:
    ctx.planned = keyword_only_inputs["planned"]
    x, w, bias, scale, residual, ctx.activation, ctx.slope, *ctx.fields = inputs
    # ReLU's gradient needs only its result. The others' input is computed again.
    again = ctx.activation not in (None, "relu")
    ctx.save_for_backward(
        x, w, bias, scale, residual if again else None, output if ctx.activation == "relu" else None
    )


def _fprop_backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    x, w, bias, scale, residual, y = ctx.saved_tensors
    needs, geometry = ctx.needs_input_grad, Geometry.of(*ctx.fields)
    if ctx.activation:
        if y is None:
            y = fprop(x, w, bias, scale, residual, None, 0.0, *geometry)
        dy = through_activation(dy, y, ctx.activation, ctx.slope)
    d_residual, d_scale = dy if needs[4] else None, None
    if scale is not None:
        if needs[3]:
            d_scale = geometry.channel_sums(dy * fprop(x, w, bias, None, None, None, 0.0, *geometry))
        dy = dy * geometry.per_channel(scale)
    d_bias = geometry.channel_sums(dy) if needs[2] else None
    dy = geometry.packed(dy)

    def gradient(
        name: str, operator: Any, a: torch.Tensor, b: torch.Tensor, of: torch.Tensor
    ) -> torch.Tensor:
        if name in ctx.planned:
            return operator(a, b, of.shape, *geometry)
        with compat.no_autocast():  # Inductor then compiles this direction as it would without us
            return LayerOp(name, geometry, tuple(x.shape), tuple(w.shape), x.dtype).in_pytorch([a, b])

    dx = gradient("dgrad", dgrad, dy, w, x) if needs[0] else None
    dw = gradient("wgrad", wgrad, x, dy, w) if needs[1] else None
    return dx, dw, d_bias, d_scale, d_residual, None, None, *_NO_GRADIENTS


def _save_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, _, *ctx.fields = inputs
    ctx.save_for_backward(a, b)


def _dgrad_backward(ctx: Any, g: torch.Tensor) -> tuple[Any, ...]:
    dy, w = ctx.saved_tensors
    d_dy = fprop(g, w, None, None, None, None, 0.0, *ctx.fields) if ctx.needs_input_grad[0] else None
    dw = wgrad(g, dy, w.shape, *ctx.fields) if ctx.needs_input_grad[1] else None
    return d_dy, dw, None, *_NO_GRADIENTS


def _wgrad_backward(ctx: Any, g: torch.Tensor) -> tuple[Any, ...]:
    x, dy = ctx.saved_tensors
    dx = dgrad(dy, g, x.shape, *ctx.fields) if ctx.needs_input_grad[0] else None
    d_dy = fprop(x, g, None, None, None, None, 0.0, *ctx.fields) if ctx.needs_input_grad[1] else None
    return dx, d_dy, None, *_NO_GRADIENTS


_RULES: tuple[tuple[Any, ...], ...] = (
    (fprop, kernels.fprop, _fake_fprop, _save_fprop, _fprop_backward),
    (dgrad, kernels.dgrad, _fake_gradient, _save_gradient, _dgrad_backward),
    (wgrad, kernels.wgrad, _fake_gradient, _save_gradient, _wgrad_backward),
)
for _operator, _kernel, _fake, _save, _backward in _RULES:
    _library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_autograd(_operator, _backward, setup_context=_save, lib=_library)

# Under freezing there are no gradients, and no symbolic sizes where these are used.
_library.define("repack(Tensor[] constants, str site, int size_bytes) -> Tensor")
_library.define(
    "frozen_fprop(Tensor[] inputs, Tensor? repacked, str site) -> Tensor", tags=[torch.Tag.flexible_layout]
)
repack = torch.ops.cudnn_tuner.repack.default
frozen_fprop = torch.ops.cudnn_tuner.frozen_fprop.default


def _fake_repack(constants: Sequence[torch.Tensor], site: str, size_bytes: int) -> torch.Tensor:
    return constants[0].new_empty(size_bytes, dtype=torch.uint8)


def _fake_frozen(inputs: Sequence[torch.Tensor], repacked: Any, site: str) -> torch.Tensor:
    op, _ = direct.parsed(site)
    return op.geometry.empty(inputs[0], op.tensors()[-1].shape)


for _operator, _kernel, _fake in (
    (repack, direct.repack, _fake_repack),
    (frozen_fprop, direct.frozen_fprop, _fake_frozen),
):
    _library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
