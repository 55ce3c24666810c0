"""The `torch.compile` backend: our operators where they measured faster, and Inductor for the rest."""

import warnings
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch.fx import GraphModule, Node

from tuner.graphs.arguments import flag
from tuner.providers.platform import live_platform
from tuner.runtime.replays import will_replay
from tuner.torch import recording
from tuner.torch.attention import open_attention
from tuner.torch.decisions import Choice, choose
from tuner.torch.estimates import Balance, Estimate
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
        name: str | None = None,
        **unknown: Any,
    ) -> Callable[..., Any]:
        """`mode` and `options` are Inductor's, but for the option `ignore_host_time`.

        PyTorch passes on those of `torch.compile`'s arguments that were set, and releases add to them.
        """
        from torch._inductor.compile_fx import compile_fx

        if unknown:
            warnings.warn(
                f"the cudnn_tuner backend ignores {', '.join(unknown)}", RuntimeWarning, stacklevel=2
            )
        patches = dict(list_mode_options(mode)) if mode else {}
        patches |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
        graphed = flag("triton.cudagraphs", patches.get("triton.cudagraphs", config.triton.cudagraphs))
        ignores_host = flag("ignore_host_time", patches.pop("ignore_host_time", graphed))
        replace_patterns(module, example_inputs, host_counts=not ignores_host)
        named: dict[str, Any] = {"compile_region_name": name} if name else {}
        return compile_fx(module, example_inputs, config_patches=patches, **named)  # type: ignore[return-value]

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


backend = _Backend()


def replace_patterns(module: GraphModule, example_inputs: Sequence[Any], host_counts: bool) -> None:
    graph = module.graph
    if any(name_of(node) in _RESHAPING or _starts_forward_mode(node) for node in graph.nodes):
        return
    # A recording takes every pattern, so that the workload holds all that a later run will ask for.
    records = recording.is_active()
    if records or any(isinstance(each, torch.Tensor) and each.is_cuda for each in example_inputs):
        for node in list(graph.nodes):
            open_attention(graph, node)
    patterns = find_patterns(graph)
    if not records:
        real = dict(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=False))
        judged = _judged(patterns, host_counts)
        for pattern, verdicts in judged.items():
            if pattern.w in real:
                note_compiled(real[pattern.w], verdicts)
        patterns = [pattern for pattern, verdicts in judged.items() if _any_planned(verdicts)]
    rewrite(graph, patterns)
    module.recompile()


def _starts_forward_mode(node: Node) -> bool:
    """Dual tensors look like plain ones in a graph, and our operators would drop their tangents."""
    return getattr(node.target, "__name__", None) == "_enter_dual_level"


def _judged(patterns: Sequence[Pattern], host_counts: bool) -> dict[Pattern, list[Verdict]]:
    """The layers that gain the most for their host time come first, and shortcuts last."""
    estimates = {pattern: _estimate(pattern) for pattern in patterns if not pattern.shortcut_of}
    balance = Balance(estimates.values()) if host_counts else None
    best_first = sorted(estimates, key=lambda pattern: -estimates[pattern].worth)
    judged = {pattern: estimates[pattern].verdicts(balance) for pattern in best_first}
    for pattern in patterns:
        if pattern.shortcut_of is None:
            continue
        if _any_planned(judged.get(pattern.shortcut_of, ())):
            estimate = _estimate(pattern)
            if balance:
                balance.add(estimate)
            judged[pattern] = estimate.verdicts(balance)
        else:
            left = Choice(pattern.task, reason="it is the shortcut of a layer that was left to Inductor")
            judged[pattern] = [Verdict.of(left, False, None, "Inductor")]
    return judged


def _any_planned(verdicts: Sequence[Verdict]) -> bool:
    return any(verdict.planned for verdict in verdicts)


def _estimate(pattern: Pattern) -> Estimate:
    device = value_of(pattern.nodes[0]).device
    choices = [
        choose(task, device, torch.backends.cudnn.benchmark) for task in (pattern.task, *pattern.gradients)
    ]
    fold_us = 0.0
    if pattern.norm and choices[0].alone:
        gpu = live_platform(device.index).device
        bytes_per_us = 2 * gpu.memory_clock_khz * gpu.memory_bus_bits / 8 / 1000
        fold_us = 2 * prod(pattern.task.w_shape) * pattern.task.dtype.itemsize / bytes_per_us
    # Sizes that change move the tensors' addresses, and only launches whose addresses repeat are replayed.
    replays = will_replay() and all(isinstance(size, int) for size in value_of(pattern.x).shape)
    return Estimate.of(choices, pattern.absorbed and bool(pattern.residual), fold_us, replays)
