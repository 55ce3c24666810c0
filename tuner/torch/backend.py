"""The `torch.compile` backend: our operators where they measured faster, and Inductor for the rest."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from tuner import torch_compat as compat
from tuner.graphs.arguments import flag
from tuner.torch.compile import lowering
from tuner.torch.compile.choosing import Setting, replace_patterns
from tuner.torch.compile.families import forget_families
from tuner.torch.first_calls import first_call, forget_total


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
        lowering.register()
        if unknown:
            warnings.warn(
                f"the cudnn_tuner backend ignores {', '.join(unknown)}", RuntimeWarning, stacklevel=2
            )
        patches = dict(list_mode_options(mode)) if mode else {}
        patches |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
        graphed = flag("triton.cudagraphs", patches.get("triton.cudagraphs", config.triton.cudagraphs))
        own_graph = flag("ignore_host_time", patches.pop("ignore_host_time", False))
        named: dict[str, Any] = {"compile_region_name": name} if name else {}

        def compiler(module: GraphModule, patches: dict[str, Any]) -> Callable[..., Any]:
            return compile_fx(module, example_inputs, config_patches=patches, **named)

        with config.patch(patches):  # which refuses a wrong option before anything is tuned
            frozen = config.freezing and not torch.is_grad_enabled()
        setting = Setting(compiler, patches, own_graph or (None if graphed else False), frozen)
        with first_call(is_whole=False):
            finish, compiled = replace_patterns(module, example_inputs, setting)
            return finish(compiled or compiler(module, patches))

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        forget_total()
        forget_families()
        compat.reset_inductors_graphs()


backend = _Backend()
