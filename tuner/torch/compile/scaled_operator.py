"""The operator `cudnn_tuner::scaled_mm`: an 8-bit matmul and its steps, with no gradient.

It takes tensors of any strides, and gives a row-major one.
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
from tuner.torch.scaled import ScaledOp

_library = torch.library.Library("cudnn_tuner", "FRAGMENT")
_library.define(
    "scaled_mm(Tensor[] inputs, bool by_columns, ScalarType dtype, str steps, float[] numbers, bool fast)"
    " -> Tensor",
    tags=[torch.Tag.needs_exact_strides],
)
scaled_mm = torch.ops.cudnn_tuner.scaled_mm.default

_calls = memo.Memo(1024)


def _run(
    inputs: list[torch.Tensor], by_columns: bool, dtype: Any, steps: str, numbers: Sequence[float], fast: bool
) -> torch.Tensor:
    key = (
        (by_columns, dtype, steps, *numbers, fast, read_flags(False, inputs[0].dtype)),
        *[(each.shape, each.stride(), each.dtype, each.device) for each in inputs],
    )
    call = None if recording.is_active() else _calls.get(key)
    if call is None:
        shapes, dtypes = zip(*[(tuple(each.shape), each.dtype) for each in inputs], strict=True)
        op = ScaledOp(shapes, dtypes, by_columns, dtype, tuple(steps.split()), tuple(numbers), fast)
        call = _new_call(key, op, inputs)
    op, plan, unpacked = call
    for n in unpacked:
        inputs[n] = inputs[n].t().contiguous().t() if n == 1 and by_columns else inputs[n].contiguous()
    if plan:
        return plan.run(inputs)[-1]
    with compat.no_autocast():
        return op.in_pytorch(inputs).contiguous()


def _new_call(key: Any, op: ScaledOp, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """The op, its plan, and the places of the inputs that must be copied into its layout."""
    # A plan sees only pointers, so anything else is PyTorch's to compute or refuse.
    if not op.problems() or any(each.device != inputs[0].device for each in inputs):
        return op, None, ()
    pairs = enumerate(zip(inputs, op.tensors(), strict=False))
    unpacked = [n for n, (each, wanted) in pairs if not wanted.has_strides(each.stride())]
    if recording.is_active():
        recording.note_op(op)
        return op, None, unpacked
    since = memo.now()
    decision = decide(op, inputs[0].device, False)
    call = op, decision.alone or (decision.plan and single(op, decision.plan)), unpacked
    if decision.lasting:
        _calls.keep(key, call, since, op.problems())
    return call


def _fake(inputs: list[torch.Tensor], by_columns: bool, dtype: torch.dtype, *_: Any) -> torch.Tensor:
    return inputs[0].new_empty((inputs[0].shape[0], inputs[1].shape[1]), dtype=dtype)


_library.impl(scaled_mm, _run, "CompositeExplicitAutograd")
torch.library.register_fake(scaled_mm, _fake, lib=_library)
