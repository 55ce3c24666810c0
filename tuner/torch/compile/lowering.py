"""Having Inductor's generated code call our plans itself, on its own buffers and with no dispatcher."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from tuner import torch_compat as compat
from tuner.torch.compile import direct, operators, resizing
from tuner.torch.ops import Geometry, LayerOp


@cache
def register() -> None:
    """Before any graph is compiled or loaded from Inductor's caches, whose code calls `direct` by name."""
    if (inductor := compat.lowering()) is None:
        return
    into = inductor.extern_kernel(direct.run_into, name="cudnn_tuner_into")
    allocating = inductor.extern_kernel(direct.run, name="cudnn_tuner", has_out_variant=False)

    def call(
        op: LayerOp, inputs: Sequence[Any], planned: bool, repacked: Any = None, winner: str = ""
    ) -> Any:
        """A producer whose layout is still open writes the plan's, so it takes no copy."""
        result = inductor.current_value()
        layouts = [op.geometry.strides(each.get_size(), len(op.w_shape)) for each in inputs]
        given = [inductor.with_strides(*pair) for pair in zip(inputs, layouts, strict=True)]
        if repacked is not None:
            given.append(inductor.with_strides(repacked, [1]))
        shape = inductor.sizes(result.shape)
        strides = op.geometry.strides(shape, len(op.w_shape))
        layout = inductor.layout(result.device, result.dtype, shape, strides)
        site = direct.site_of(op, winner)
        # PyTorch's kernels allocate their results, and would have to copy them into a buffer. With symbolic
        # sizes, they may run some later shape.
        if planned and all(isinstance(size, int) for size in result.shape):
            return into.bind(given, layout, site=site).output_node()
        return allocating.bind(given, layout, site=site, shape=tuple(shape)).output_node()

    def fprop(x: Any, w: Any, *rest: Any, planned: str = operators.ALL) -> Any:
        operands, (activation, slope), fields = rest[:3], rest[3:5], rest[5:]
        steps: tuple[Any, ...] = (*(each is not None for each in operands), activation, slope)
        op = LayerOp("fprop", Geometry.of(*fields), (), w.get_size(), x.get_dtype(), *steps)
        return call(op, [x, w, *(each for each in operands if each is not None)], "fprop" in planned)

    def gradient(direction: str, a: Any, b: Any, shape: Sequence[Any], *fields: Any) -> Any:
        w_shape = b.get_size() if direction == "dgrad" else tuple(shape)
        return call(LayerOp(direction, Geometry.of(*fields), (), w_shape, a.get_dtype()), [a, b], True)

    def frozen_fprop(inputs: Sequence[Any], repacked: Any, site: str) -> Any:
        op, winner = direct.parsed(site)
        return call(op, inputs, True, repacked, winner)

    inductor.register(operators.fprop, fprop)
    inductor.register(operators.dgrad, partial(gradient, "dgrad"))
    inductor.register(operators.wgrad, partial(gradient, "wgrad"))
    inductor.register(operators.frozen_fprop, frozen_fprop)
    inductor.register(resizing.resize, partial(resizing.lowered, inductor))
