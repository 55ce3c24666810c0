"""How an eager layer runs at one signature: which directions take a plan, and its autograd rule."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tuner.torch.choices import Choice
from tuner.torch.flags import cudnn_benchmark, intercepted
from tuner.torch.tasks import Task

Run = Callable[[Sequence[torch.Tensor]], torch.Tensor]


class Runs(NamedTuple):
    """What computes each direction, for a layer that has a plan in at least one."""

    task: Task
    memory_format: torch.memory_format
    fprop: Run
    dgrad: Run
    wgrad: Run


def planned(choices: Sequence[Choice], trains: bool, host_counts: bool) -> set[str]:
    """The directions that take their plan. Together they must pay for the layer's autograd rule."""
    directions, total_us, rule_us, untuned = set(), 0.0, 0.0, False
    for choice in choices:
        if choice.plan is None:
            continue
        if choice.comparison is None:
            untuned = True
        elif (gain_us := choice.comparison.eager_gain_us(host_counts)) > 0:
            total_us += gain_us
            rule_us = choice.comparison.python_us if trains and host_counts else 0.0
        else:
            continue
        directions.add(choice.task.direction)
    return directions if untuned or total_us > rule_us else set()


class Route:
    """`choices` has the forward task first, then the gradients that are needed."""

    def __init__(self, choices: Sequence[Choice], trains: bool) -> None:
        self.choices = choices
        self.trains = trains
        self.eager_directions = planned(choices, trains, host_counts=True)
        # A CUDA graph replays kernels without the host, so there only GPU time counts.
        self.captured_directions = planned(choices, trains, host_counts=False)
        self.eager = self._runs(self.eager_directions, "run")
        self.captured = self._runs(self.captured_directions, "run_pooled")
        self.unprimed = [
            choice.task
            for choice in choices
            if choice.comparison
            and choice.task.geometry.stride
            and choice.task.direction not in self.eager_directions
        ]

    def prime(self, device: torch.device, forward: bool) -> None:
        """Spare the directions left to PyTorch the search that `cudnn.benchmark` would start.

        They were compared with the kernel that PyTorch picks without searching. It keeps its first pick for
        each thread, so one run with the flag off settles it.
        """
        tasks = [task for task in self.unprimed if (task.direction == "fprop") == forward]
        self.unprimed = [task for task in self.unprimed if task not in tasks]
        with cudnn_benchmark(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            for task in tasks:
                task.in_pytorch(task.empty_inputs(device))

    def _runs(self, directions: set[str], method: str) -> Runs | None:
        if not directions:
            return None
        task = self.choices[0].task
        runs: dict[str, Run] = {
            # A view made inside an autograd rule could not be changed in place afterwards.
            "fprop": lambda inputs: task.in_pytorch(inputs).detach(),
            "dgrad": task.bare("dgrad").in_pytorch,
            "wgrad": task.bare("wgrad").in_pytorch,
        }
        for choice in self.choices:
            if choice.task.direction in directions:
                runs[choice.task.direction] = getattr(choice.plan, method)
        return Runs(task, task.geometry.memory_format, **runs)


class TunedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runs: Runs, *inputs: torch.Tensor) -> torch.Tensor:
        needs = ctx.needs_input_grad
        ctx.runs = runs
        ctx.save_for_backward(inputs[0] if needs[2] else None, inputs[1] if needs[1] else None)
        return runs.fprop(inputs)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        task, memory_format, _, dgrad, wgrad = ctx.runs
        x, w = ctx.saved_tensors
        # Double backward and batched gradients need PyTorch's own operators.
        if torch.is_grad_enabled() or type(dy) is not torch.Tensor or intercepted() or not _has_storage(dy):
            dgrad, wgrad = task.bare("dgrad").in_pytorch, task.bare("wgrad").in_pytorch
        else:
            dy = dy.contiguous(memory_format=memory_format)
        # Saved-tensor hooks may hand a tensor back in another layout.
        dx = None if w is None else dgrad((dy, w.contiguous(memory_format=memory_format)))
        dw = None if x is None else wgrad((x.contiguous(memory_format=memory_format), dy))
        if not task.bias:
            return None, dx, dw
        return None, dx, dw, task.geometry.channel_sums(dy) if ctx.needs_input_grad[3] else None


_has_storage = torch._C._has_storage
# `Function.apply` first looks for functorch's transforms in Python, which the layers have ruled out.
_apply = super(torch.autograd.Function, TunedLayer).apply  # type: ignore[misc]


def run_layer(
    runs: Runs, trains: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    dtype, memory_format = runs.task.dtype, runs.memory_format
    if x.dtype is not dtype:
        x = x.to(dtype, memory_format=memory_format)
    if w.dtype is not dtype:
        w = w.to(dtype, memory_format=memory_format)
    inputs = [x.contiguous(memory_format=memory_format), w.contiguous(memory_format=memory_format)]
    if bias is not None:
        inputs.append((bias if bias.dtype is dtype else bias.to(dtype)).contiguous())
    return _apply(runs, *inputs) if trains else runs.fprop(inputs)
