"""The `torch.compile` backend: our operators where they measured faster, and Inductor for the rest."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from tuner import torch_compat as compat
from tuner.graphs.arguments import flag
from tuner.torch import recording
from tuner.torch.compile.attention import open_attention
from tuner.torch.compile.estimates import any_planned, judge
from tuner.torch.compile.matching import find_patterns
from tuner.torch.compile.nodes import name_of
from tuner.torch.compile.rewriting import rewrite
from tuner.torch.summaries import note_compiled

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
        if (inductor := compat.inductor()) is None:
            return module.forward
        compile_fx, config, list_mode_options = inductor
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
        return compile_fx(module, example_inputs, config_patches=patches, **named)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        compat.reset_inductors_graphs()


backend = _Backend()


def replace_patterns(module: GraphModule, example_inputs: Sequence[Any], host_counts: bool) -> None:
    graph = module.graph
    if not compat.CAN_REWRITE:
        return
    # Dual tensors look like plain ones in a graph, and our operators would drop their tangents.
    if any(name_of(node) in _RESHAPING or compat.starts_forward_mode(node.target) for node in graph.nodes):
        return
    # A recording takes every pattern, so that the workload holds all that a later run will ask for.
    records = recording.is_active()
    if records or any(isinstance(each, torch.Tensor) and each.is_cuda for each in example_inputs):
        for node in list(graph.nodes):
            open_attention(graph, node)
    patterns = find_patterns(graph)
    if not records:
        real = dict(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=False))
        judged = judge(patterns, host_counts)
        for pattern, rows in judged.items():
            if pattern.w in real:
                note_compiled(real[pattern.w], rows)
        patterns = [pattern for pattern, rows in judged.items() if any_planned(rows)]
    rewrite(graph, patterns)
    module.recompile()
