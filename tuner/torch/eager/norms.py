"""An eager group, instance or training-mode batch norm's passes on plans."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tuner import torch_compat as compat
from tuner.execution.executable import Executable
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.torch.eager.chores import Averaging
from tuner.torch.launches import LaunchSequence, Step
from tuner.torch.measuring import Work, random_filled
from tuner.torch.norms import NormOp
from tuner.torch.ops import Geometry, Signature


def norm_ops(signature: Signature) -> list[NormOp]:
    """The forward one, and the backward one if any gradient is needed."""
    op: Any = signature.op
    return [op, op.backward()] if any(signature.needs) else [op]


def layout_of_operand(geometry: Geometry, operand: int) -> torch.memory_format:
    return torch.contiguous_format if operand else geometry.memory_format


class Running(NamedTuple):
    """What a call updates: no averages or both, by `share`, and perhaps a count of batches."""

    averages: Sequence[torch.Tensor] = ()
    share: float = 0.0
    batches: torch.Tensor | None = None


class NormAutograd:
    """A norm whose every direction takes a plan. `pooled` is for the capture of a CUDA graph.

    With the signature's `share`, a kernel of ours updates the buffers, which spares three of PyTorch's calls.
    """

    def __init__(self, signature: Signature, plans: Mapping[str, Executable], pooled: bool) -> None:
        self.signature, self.plans = signature, plans
        self.op: Any = signature.op
        self.memory_format = self.op.geometry.memory_format
        self.trains = any(signature.needs)
        self.run = LaunchSequence.run_pooled if pooled else LaunchSequence.run
        self.sequences: list[LaunchSequence] = []
        for op in norm_ops(signature):
            plan, tensors = plans[op.direction], op.tensors()
            step = Step(plan, range(len(tensors)))
            self.sequences.append(LaunchSequence([step], tensors[-op.results :], plan.ordinal))
        self._plain = self.sequences[0]
        if signature.share is not None:
            self.sequences[0] = self._with_averaging(signature.share)

    def __call__(self, inputs: list[Any], running: Running) -> torch.Tensor:
        """`inputs` are x, and the weight and the bias if it has them."""
        for n in self.signature.unfit:
            inputs[n] = inputs[n].contiguous(memory_format=layout_of_operand(self.op.geometry, n))
        if self.trains:
            return _apply(self, running, *inputs)
        return self.forward(inputs, running)[0]

    def forward(self, inputs: Sequence[Any], running: Running) -> list[Any]:
        averages, share, count = running
        if count is not None and share == self.signature.share:
            mean, variance = averages
            # A misaligned buffer would be copied, and its update lost.
            if not (mean.data_ptr() | variance.data_ptr() | count.data_ptr()) % ALIGNMENT_BYTES:
                return self.run(self.sequences[0], [*inputs, mean, variance, count])[len(inputs) + 3 :]
        if count is not None:
            count.add_(1)
        results = self.run(self._plain, inputs)[len(inputs) :]
        for average, values in zip(averages, results[1::2]):  # noqa: B905 (the keyword is slow)
            # As in PyTorch, the version stays: another call of this layer may have saved the averages.
            average, new = average.data, values[0] if len(values) == 1 else values.mean(0)
            if average.dtype is torch.float32:
                average.lerp_(new, share)
            else:
                average.copy_(average.float().lerp_(new, share))
        return results

    def _with_averaging(self, share: float) -> LaunchSequence:
        """It takes the three buffers after the inputs."""
        plan, made = self.plans["fprop"], self._plain.made
        given = len(self.op.tensors()) - len(made)
        buffers, results = range(given, given + 3), range(given + 3, given + 3 + len(made))
        averaging = Averaging(self.op.x_shape[1], share, plan.ordinal)
        steps = [Step(plan, (*range(given), *results)), Step(averaging, (*results[1::2], *buffers))]
        return LaunchSequence(steps, made, plan.ordinal)


class TunedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, autograd: NormAutograd, running: Running, *inputs: torch.Tensor) -> Any:
        y, mean, rstd, *_ = autograd.forward(inputs, running)
        ctx.autograd = autograd
        ctx.save_for_backward(mean, rstd, *inputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[torch.Tensor | None, ...]:
        autograd: NormAutograd = ctx.autograd
        mean, rstd, *inputs = ctx.saved_tensors
        needs, again = autograd.signature.needs, torch.is_grad_enabled()
        # Double backward and batched gradients need PyTorch's own operators.
        if again or type(dy) is not torch.Tensor or compat.intercepted() or not compat.has_storage(dy):
            with torch.enable_grad(), compat.no_autocast():
                y = autograd.op.layer(*inputs)
            wanted = [each for each, needed in zip(inputs, needs, strict=True) if needed]
            found = iter(torch.autograd.grad(y, wanted, dy, create_graph=again))
            return None, None, *(next(found) if needed else None for needed in needs)
        # Saved-tensor hooks may hand a tensor back in another layout.
        x, dy = (each.contiguous(memory_format=autograd.memory_format) for each in (inputs[0], dy))
        given = [x, dy, *[each.contiguous() for each in (mean, rstd, *inputs[1:])]]
        return None, None, *autograd.run(autograd.sequences[1], given)[len(given) :]


# `Function.apply` first looks for functorch's transforms in Python, which the layers have ruled out.
_apply = super(torch.autograd.Function, TunedNorm).apply  # type: ignore[misc]


def norm_rivals(autograds: dict[str, NormAutograd], device: torch.device) -> dict[str, Work]:
    """A layer's result or, if it trains, its gradients. Every side updates the running averages."""
    first = next(iter(autograds.values()))
    op, share = first.op, first.signature.share
    count = None if share is None else torch.zeros((), dtype=torch.int64, device=device)
    running = Running(op.new_running(device), 0.1 if share is None else share, count)
    pairs = zip(random_filled(op.empty_inputs(device)), first.signature.needs, strict=True)
    operands = [each.requires_grad_(needed) for each, needed in pairs]
    wanted = [each for each in operands if each.requires_grad]
    dy = random_filled(op.backward().empty_inputs(device)[1:2]) if wanted else []

    def step(forward: Any) -> object:
        return torch.autograd.grad(forward(), wanted, dy) if wanted else forward()

    def in_pytorch() -> torch.Tensor:
        if count is not None:
            count.add_(1)
        return op.layer(*operands, running=running.averages)

    forwards: dict[str, Work] = {
        name: partial(autograd, operands, running) for name, autograd in autograds.items()
    }
    forwards["pytorch"] = in_pytorch
    return {name: partial(step, forward) for name, forward in forwards.items()}
