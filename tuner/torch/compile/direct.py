"""What Inductor's generated code calls. Its tensors come packed in the op's layout.

A site is an op as text, since the code is stored and runs in later processes too.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tuner import memo
from tuner import torch_compat as compat
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.torch import recording
from tuner.torch.compile import kernels
from tuner.torch.decisions import OpDecision
from tuner.torch.flags import read_flags
from tuner.torch.launches import LaunchSequence, repacked, single
from tuner.torch.ops import Geometry, LayerOp


class _Call(NamedTuple):
    op: LayerOp
    taken: int  # of the tensors, how many the plan or PyTorch takes
    plan: LaunchSequence | None  # it takes the output after those


_calls = memo.Memo(4096)
_unfilled: set[str] = set()  # sites with a block that was made while their winner was away


def site_of(op: LayerOp, winner: str = "") -> str:
    """Only an op with constants keeps its shapes. `winner` is the plan for which they were repacked."""
    fields = op._replace(x_shape=(), w_shape=()) if not op.constants else op
    return json.dumps([winner, *fields], separators=(",", ":"), default=str)


def parsed(site: str) -> tuple[LayerOp, str]:
    winner, *fields = json.loads(site)
    fields = [tuple(each) if isinstance(each, list) else each for each in fields]
    op = LayerOp(*fields)
    dtype = getattr(torch, str(op.dtype).removeprefix("torch."))
    return op._replace(geometry=Geometry.of(*op.geometry), dtype=dtype), winner


def run_into(*tensors: torch.Tensor, site: str, out: torch.Tensor) -> None:
    op, taken, plan = _call(site, tensors, out.shape)
    if plan is None:
        out.copy_(_in_pytorch(op, tensors[:taken]))
    elif out.data_ptr() % ALIGNMENT_BYTES:
        plan.run([*tensors[:taken], aligned := torch.empty_like(out)])
        out.copy_(aligned)
    else:
        plan.run([*tensors[:taken], out])


def run(*tensors: torch.Tensor, site: str, shape: Sequence[int]) -> torch.Tensor:
    op, taken, plan = _call(site, tensors, shape)
    if plan is None:
        return _in_pytorch(op, tensors[:taken])
    out = op.geometry.empty(tensors[0], shape)
    plan.run([*tensors[:taken], out])
    return out


def repack(constants: Sequence[torch.Tensor], site: str, size_bytes: int) -> torch.Tensor:
    """Under freezing, Inductor runs this once and keeps the result."""
    op, winner = parsed(site)
    decision = kernels.decide(op, constants[0].device, compat.cudnn_benchmark())
    if decision.plan and _takes(decision, winner, size_bytes):
        return repacked(op, decision.plan, [kernels.packed(op, each) for each in constants])
    _unfilled.add(site)
    return constants[0].new_zeros(size_bytes, dtype=torch.uint8)


def frozen_fprop(inputs: Sequence[torch.Tensor], block: torch.Tensor | None, site: str) -> torch.Tensor:
    op, _ = parsed(site)
    tensors = [kernels.packed(op, each) for each in inputs] + ([] if block is None else [block])
    return run(*tensors, site=site, shape=op.tensors()[-1].shape)


def _in_pytorch(op: LayerOp, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    if not recording.is_active():
        return kernels.in_pytorch(op, inputs)
    with compat.no_dispatch_modes():  # or its parts would be recorded too
        return kernels.in_pytorch(op, inputs)


def _call(site: str, tensors: Sequence[torch.Tensor], shape: Sequence[int]) -> _Call:
    first = tensors[0]
    dtype, benchmark = first.dtype, compat.cudnn_benchmark()
    flags = read_flags(True, dtype), read_flags(False, dtype) if dtype is torch.float32 else None
    key = (site, shape, first.get_device(), benchmark, flags, *[each.shape for each in tensors])
    if not recording.is_active() and (call := _calls.get(key)):
        return call
    op, winner = parsed(site)
    x_shape = shape if op.direction == "dgrad" else first.shape
    w_shape = shape if op.direction == "wgrad" else tensors[1].shape
    op = op._replace(x_shape=tuple(x_shape), w_shape=tuple(w_shape))
    taken = 2 + op.bias + op.scale + op.residual
    if recording.is_active():
        recording.note_op(op)
        return _Call(op, taken, None)
    since, call = memo.now(), _Call(op, taken, None)
    decision = kernels.decide(op, first.device, benchmark)
    if decision.alone and decision.plan and kernels.fits(op, tensors[:taken]):
        # A later winner lays its constants out in another way, and repacks them on every run.
        is_filled = len(tensors) > taken and site not in _unfilled
        has_block = is_filled and _takes(decision, winner, tensors[taken].numel())
        call = _Call(op, taken + has_block, single(op, decision.plan, has_block, given_output=True))
    if decision.lasting:
        _calls.keep(key, call, since, op.problems())
    return call


def _takes(decision: OpDecision, winner: str, size_bytes: int) -> bool:
    return decision.plan is not None and (decision.winner, decision.plan.constant_bytes) == (
        winner,
        size_bytes,
    )
