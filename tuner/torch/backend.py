"""The `torch.compile` backend: our operators where they measured faster, and Inductor for the rest."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch.fx import GraphModule

from tuner.backend.platform import live_platform
from tuner.torch import recording
from tuner.torch.attention import open_attention
from tuner.torch.choices import Choice, choose
from tuner.torch.matching import Pattern, find_patterns
from tuner.torch.nodes import name_of, value_of
from tuner.torch.rewriting import rewrite
from tuner.torch.summaries import Verdict, note_compiled

# These change a fake tensor's shape or storage after the nodes that gave it were traced.
_RESHAPING = {"squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "resize_", "as_strided_", "set_"}


class _Backend:
    __name__ = "cudnn_tuner"

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """`mode` and `options` are Inductor's."""
        from torch._inductor.compile_fx import compile_fx

        patches = dict(list_mode_options(mode)) if mode else {}
        patches |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
        replace_patterns(
            module, example_inputs, not patches.get("triton.cudagraphs", config.triton.cudagraphs)
        )
        return compile_fx(module, example_inputs, config_patches=patches)  # type: ignore[return-value]

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


backend = _Backend()


def replace_patterns(module: GraphModule, example_inputs: Sequence[Any], host_counts: bool) -> None:
    graph = module.graph
    if any(name_of(node) in _RESHAPING for node in graph.nodes):
        return
    # A recording takes every pattern, so that the workload holds all that a later run will ask for.
    records = recording.is_active()
    if records or any(isinstance(each, torch.Tensor) and each.is_cuda for each in example_inputs):
        for node in list(graph.nodes):
            open_attention(graph, node)
    real = dict(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=False))
    taken: list[Pattern] = []
    for pattern in sorted(find_patterns(graph), key=lambda pattern: pattern.shortcut_of is not None):
        if records:
            taken.append(pattern)
            continue
        if pattern.shortcut_of and pattern.shortcut_of not in taken:
            left = Choice(pattern.task, reason="it is the shortcut of a layer that was left to Inductor")
            verdicts = [Verdict.of(left, False, None, "Inductor")]
        else:
            verdicts = _verdicts(pattern, host_counts)
        if any(verdict.planned for verdict in verdicts):
            taken.append(pattern)
        if pattern.w in real:
            note_compiled(real[pattern.w], verdicts)
    rewrite(graph, taken)
    module.recompile()


def _verdicts(pattern: Pattern, host_counts: bool) -> list[Verdict]:
    device = value_of(pattern.nodes[0]).device
    choices = [
        choose(task, device, torch.backends.cudnn.benchmark) for task in (pattern.task, *pattern.gradients)
    ]
    fold_us = 0.0
    if pattern.norm and choices[0].alone:
        gpu = live_platform(device.index).device
        bytes_per_us = 2 * gpu.memory_clock_khz * gpu.memory_bus_bits / 8 / 1000
        fold_us = 2 * prod(pattern.task.w_shape) * pattern.task.dtype.itemsize / bytes_per_us
    return judged(choices, pattern.absorbed and bool(pattern.residual), host_counts, fold_us)


def judged(choices: Sequence[Choice], absorbed: bool, host_counts: bool, fold_us: float) -> list[Verdict]:
    """A layer is replaced whole or not at all. In our operators, each direction runs its faster way."""
    gain_us, rivals = -fold_us, []
    for choice in choices:
        comparison, is_absorbed = choice.comparison, absorbed and choice.task.direction == "fprop"
        rivals.append(comparison.compiled_rival(is_absorbed) if comparison else None)
        if comparison and choice.alone:
            gain_us += comparison.compiled_gain_us(is_absorbed, host_counts)
        elif comparison:
            gain_us -= comparison.pytorch.gpu_us - comparison.compiled_rival(is_absorbed).gpu_us
            gain_us -= comparison.operator_us if host_counts else 0.0
    replaced = gain_us > 0 or any(choice.alone and not choice.comparison for choice in choices)
    return [
        Verdict.of(choice, replaced and choice.alone is not None, rival, "Inductor")
        for choice, rival in zip(choices, rivals, strict=True)
    ]
