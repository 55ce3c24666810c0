"""The operators `cudnn_tuner::norm` and `norm_backward`, which give the outputs of a norm's problems.

They take tensors of any strides and give packed ones in the layout that is asked for. Neither changes an
input: the running averages are updated by ordinary operators after them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tuner import memo
from tuner import torch_compat as compat
from tuner.torch import recording
from tuner.torch.decisions import decide
from tuner.torch.flags import read_flags
from tuner.torch.launches import single
from tuner.torch.norms import NormOp, norm_geometry

_OPERANDS = "Tensor? weight, Tensor? bias, Tensor? residual"
# `groups` is 0 where each channel is one, as their number may be symbolic.
_OPTIONS = "str kind, int groups, str? activation, float slope, bool channels_last"
_SCHEMAS = {
    "norm": f"Tensor x, {_OPERANDS}, {_OPTIONS}, float eps, int statistics, ScalarType dtype",
    "norm_backward": f"Tensor x, Tensor dy, Tensor mean, Tensor rstd, {_OPERANDS}, {_OPTIONS}",
}

_library = torch.library.Library("cudnn_tuner", "FRAGMENT")
for _name, _schema in _SCHEMAS.items():
    _library.define(f"{_name}({_schema}) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])

norm = torch.ops.cudnn_tuner.norm.default
norm_backward = torch.ops.cudnn_tuner.norm_backward.default

_calls = memo.Memo(1024)


def _norm(x: Any, weight: Any, bias: Any, residual: Any, *options: Any) -> list[torch.Tensor]:
    return _run([x], (weight, bias, residual), options)


def _norm_backward(x: Any, dy: Any, mean: Any, rstd: Any, *rest: Any) -> list[torch.Tensor]:
    return _run([x, dy, mean, rstd], rest[:3], (*rest[3:], 0.0, 0, dy.dtype))


def _run(first: list[Any], operands: Sequence[Any], options: tuple[Any, ...]) -> list[torch.Tensor]:
    x, inputs = first[0], first + [each for each in operands if each is not None]
    key = (
        options,
        read_flags(x.dim() > 2, x.dtype),
        *[
            each is None or (each.shape, each.stride(), each.dtype, each.device)
            for each in (*first, *operands)
        ],
    )
    call = None if recording.is_active() else _calls.get(key)
    if call is None:
        kind, groups, activation, slope, channels_last, eps, statistics, y_dtype = options
        direction, geometry = "fprop" if len(first) == 1 else "bprop", norm_geometry(x.dim(), channels_last)
        weight, bias, residual = (None if each is None else each.dtype for each in operands)
        op = NormOp(direction, kind, geometry, tuple(x.shape), groups or x.shape[1], eps, x.dtype, y_dtype)
        op = op._replace(weight=weight, bias=bias, residual=residual)
        op = op._replace(activation=activation, slope=slope, statistics=statistics)
        call = _new_call(key, op, inputs)
    op, plan, unpacked = call
    for n in unpacked:
        inputs[n] = op.geometry.packed(inputs[n]) if inputs[n].dim() > 2 else inputs[n].contiguous()
    if plan:
        return plan.run(inputs)[-op.results :]
    with compat.no_autocast():
        return op.in_pytorch(inputs)


def _new_call(key: Any, op: NormOp, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """The op, its plan, and the places of the inputs that must be copied into its layout."""
    # A plan sees only pointers.
    pairs = list(zip(inputs, op.tensors()[: -op.results], strict=True))
    for each, wanted in pairs:
        if (each.shape, each.dtype, each.device) != (
            wanted.shape,
            getattr(torch, wanted.dtype),
            inputs[0].device,
        ):
            raise ValueError(
                f"a {op.kind} on {inputs[0].device} needs a {wanted.dtype} tensor of shape {wanted.shape}, "
                f"not one of {each.dtype} and {tuple(each.shape)} on {each.device}"
            )
    unpacked = [n for n, (each, wanted) in enumerate(pairs) if not wanted.has_strides(each.stride())]
    if recording.is_active():
        recording.note_op(op)
        return op, None, unpacked
    since = memo.now()
    decision = decide(op, inputs[0].device, False)
    # Without a plan it takes more kernels than the rival had, so even a plan that ties is better.
    call = op, decision.alone or (decision.plan and single(op, decision.plan)), unpacked
    if decision.lasting:
        _calls.keep(key, call, since, op.problems())
    return call


def _like(x: torch.Tensor, dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    strides = norm_geometry(x.dim(), channels_last and x.dim() > 2).strides(x.shape, x.dim())
    return x.new_empty_strided(x.shape, strides, dtype=dtype)


def _fake_norm(x: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    kind, groups, _, _, channels_last, _, statistics, dtype = rest[3:]
    shape = (1 if kind == "batch_norm" else x.shape[0], groups or x.shape[1])
    return [
        _like(x, dtype, channels_last),
        *(x.new_empty(shape, dtype=torch.float32) for _ in range(statistics)),
    ]


def _fake_backward(x: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    return [_like(each, each.dtype, rest[-1]) for each in (x, *rest[3:6]) if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, weight, bias, residual, *ctx.options = inputs[:9]
    if len(output) < 3:
        raise ValueError("a norm that needs gradients must keep its statistics; ask for 2 or 3")
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, *output[1:3], weight, bias, residual if ctx.options[2] else None)


def _backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
    x, mean, rstd, *operands = ctx.saved_tensors
    # The copy is spelt out, so that Inductor fuses it with the source.
    dy = norm_geometry(x.dim(), ctx.options[-1]).packed(gradients[0])
    found = iter(norm_backward(x, dy, mean, rstd, *operands, *ctx.options))
    dx, d_weight, d_bias, d_residual = (None if each is None else next(found) for each in (x, *operands))
    if d_residual is None and ctx.needs_input_grad[3]:
        d_residual = dy
    return dx, d_weight, d_bias, d_residual, *[None] * 8


for _operator, _kernel, _fake in ((norm, _norm, _fake_norm), (norm_backward, _norm_backward, _fake_backward)):
    _library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(norm, _backward, setup_context=_save, lib=_library)
