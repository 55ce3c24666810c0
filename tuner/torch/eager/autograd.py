"""An eager layer's forward and backward passes, given the directions that take a plan.

Autocast's conversions happen inside the passes, which saves their own calls and autograd nodes.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from msgspec.structs import replace

from tuner.execution.executable import Executable
from tuner.graphs.tensor import Tensor
from tuner.torch.eager.chores import Conversion
from tuner.torch.launches import LaunchSequence, Step, plan_step
from tuner.torch.ops import Signature
from tuner.torch_compat import has_storage, intercepted

_GRADIENTS = ("dgrad", "wgrad")  # of the operands 0 and 1


class TunedAutograd:
    """`pooled` is for the capture of a CUDA graph."""

    def __init__(self, signature: Signature, plans: Mapping[str, Executable], pooled: bool) -> None:
        self.signature = signature
        self.op = op = signature.op
        self.memory_format = op.geometry.memory_format
        self.trains = any(signature.needs)
        self.plans = plans
        # The gradient of x reads w, and that of w reads x.
        self.saves_w, self.saves_x = signature.needs[:2]
        both = self.saves_x and self.saves_w
        # Each call converts w anew. A layer that is called many times on small inputs would fill the memory
        # with those copies, so a w that outweighs the activations is saved as it came.
        x, w, *_, y = (prod(each.shape) for each in op.tensors())
        self.converts_again = self.saves_w and signature.wide[1] and w > x + y
        copied = (0,) if self.converts_again else (0, 1)
        self.exposed = [operand for operand in copied if both and signature.wide[operand]]
        self.sequences: list[LaunchSequence] = []
        self._run = LaunchSequence.run_pooled if pooled else LaunchSequence.run
        self._forward = self._forward_pass() if "fprop" in plans else None
        self._backward = self._backward_pass() if plans.keys() - {"fprop"} else None
        self._unplanned = [
            operand for operand in (0, 1) if signature.needs[operand] and _GRADIENTS[operand] not in plans
        ]

    def __call__(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        inputs = [x, w] if bias is None else [x, w, bias]
        for operand in self.signature.unfit:
            layout = self.memory_format if operand < 2 else torch.contiguous_format
            inputs[operand] = inputs[operand].to(self.op.dtype, memory_format=layout)
            inputs[operand] = inputs[operand].contiguous(memory_format=layout)
        if not self.trains:
            return self.forward(inputs)[0]
        return _apply(self, *inputs)[0] if self.exposed else _apply(self, *inputs)

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The result, and x and w in the op's dtype."""
        if self._forward is None:
            inputs = [each.to(self.op.dtype) for each in inputs]
            # A view made inside an autograd rule could not be changed in place afterwards.
            return self.op.in_pytorch(inputs).detach(), inputs[0], inputs[1]
        tensors = self._run(self._forward, inputs)
        return tensors[-1], tensors[self._operands[0]], tensors[self._operands[1]]

    def backward(self, dy: torch.Tensor, x: Any, w: Any) -> list[Any]:
        """The gradients of x and w. Autograd converts any that lacks its operand's dtype."""
        layout = self.memory_format
        # Saved-tensor hooks may hand a tensor back in another layout.
        dy = dy.contiguous(memory_format=layout)
        x = dy if x is None else x.contiguous(memory_format=layout)
        w = dy if w is None else w.contiguous(memory_format=layout)
        gradients: list[Any] = [None, None]
        if self._backward:
            tensors = self._run(self._backward, (dy, x, w))
            for operand, slot in self._results:
                gradients[operand] = tensors[slot]
        for operand in self._unplanned:
            gradients[operand] = self.in_pytorch(operand, dy, x, w)
        return gradients

    def in_pytorch(self, operand: int, dy: torch.Tensor, x: Any, w: Any) -> torch.Tensor:
        return self.op.bare(_GRADIENTS[operand]).in_pytorch((x, dy) if operand else (dy, w))

    def _forward_pass(self) -> LaunchSequence:
        *given, out = self.op.tensors()
        plan, wide = self.plans["fprop"], [n for n in range(len(given)) if self.signature.wide[n]]
        self._operands = [len(given) + wide.index(n) if n in wide else n for n in range(len(given))]
        made = [given[operand] for operand in wide]
        steps = [plan_step(self.op, plan, self._operands, len(given) + len(made))]
        if wide:
            slots = [slot for operand in wide for slot in (operand, self._operands[operand])]
            narrow = Conversion("float32", out.dtype, [prod(each.shape) for each in made], plan.ordinal)
            steps.insert(0, Step(narrow, slots))
        self.sequences.append(LaunchSequence(steps, [*made, out], plan.ordinal))
        return self.sequences[-1]

    def _backward_pass(self) -> LaunchSequence:
        dy, x, w, first_made = range(4)
        made: list[Tensor] = []
        steps, self._results = [], []
        for operand, inputs in enumerate(((dy, w), (x, dy))):
            if _GRADIENTS[operand] not in self.plans:
                continue
            op, plan = self.op.bare(_GRADIENTS[operand]), self.plans[_GRADIENTS[operand]]
            out, slot = op.tensors()[-1], first_made + len(made)
            made.append(out)
            steps.append(plan_step(op, plan, inputs, slot))
            if self.signature.wide[operand]:
                made.append(replace(out, dtype="float32"))
                widen = Conversion(out.dtype, "float32", [prod(out.shape)], plan.ordinal)
                steps.append(Step(widen, (slot, slot + 1)))
            self._results.append((operand, first_made + len(made) - 1))
        self.sequences.append(LaunchSequence(steps, made, plan.ordinal))
        return self.sequences[-1]


class TunedLayer(torch.autograd.Function):
    """The converted copies of x and w are results too, so that a double backward reaches their sources."""

    @staticmethod
    def forward(ctx: Any, autograd: TunedAutograd, *inputs: torch.Tensor) -> Any:
        y, *operands = autograd.forward(inputs)
        ctx.autograd = autograd
        w = inputs[1] if autograd.converts_again else operands[1]
        ctx.save_for_backward(operands[0] if autograd.saves_x else None, w if autograd.saves_w else None)
        if not autograd.exposed:
            return y
        ctx.set_materialize_grads(False)
        return y, *[operands[operand] for operand in autograd.exposed]

    @staticmethod
    def backward(ctx: Any, dy: Any, *of_copies: Any) -> tuple[torch.Tensor | None, ...]:
        autograd: TunedAutograd = ctx.autograd
        needs = autograd.signature.needs
        x, w = ctx.saved_tensors
        if autograd.converts_again:
            w = w.to(autograd.op.dtype)
        if dy is None:
            gradients: list[Any] = [None, None]
        # Double backward and batched gradients need PyTorch's own operators.
        elif torch.is_grad_enabled() or type(dy) is not torch.Tensor or intercepted() or not has_storage(dy):
            gradients = [autograd.in_pytorch(n, dy, x, w) if needs[n] else None for n in (0, 1)]
        else:
            gradients = autograd.backward(dy, x, w)
        for operand, extra in zip(autograd.exposed, of_copies):  # noqa: B905 (the keyword is slow)
            if extra is not None:
                gradients[operand] = extra if gradients[operand] is None else gradients[operand] + extra
        if not autograd.op.bias:
            return None, *gradients
        if dy is None or not needs[2]:
            return None, *gradients, None
        dtype = torch.float32 if autograd.signature.wide[2] else None
        return None, *gradients, autograd.op.geometry.channel_sums(dy, dtype)


# `Function.apply` first looks for functorch's transforms in Python, which the layers have ruled out.
_apply = super(torch.autograd.Function, TunedLayer).apply  # type: ignore[misc]
