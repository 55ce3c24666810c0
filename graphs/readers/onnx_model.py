"""An ONNX model as a workload: the problems that a Model of it runs, or else its layers one by one."""

from pathlib import Path
from typing import Any

from tuner.graphs.arguments import layout_name
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.importer.files import Tensors, parse
from tuner.graphs.importer.interpreter import Interpreter
from tuner.graphs.importer.sizes import Sizes
from tuner.graphs.importer.whole import finish
from tuner.graphs.model.schedule import schedule
from tuner.graphs.model.work import Attention
from tuner.graphs.problem import AnyProblem
from tuner.graphs.readers.onnx_nodes import Nodes
from tuner.graphs.readers.reading import NO_PRODUCT, Reading
from tuner.graphs.workload import Item


def read_onnx(data: bytes, path: Path | None, reading: Reading) -> None:
    model, defaults = parse(data), reading.defaults
    sizes = Sizes(model.graph, defaults.dim_sizes, defaults.batch)
    for name in sizes.unknown:
        reading.remark(f"--dim {name} changes nothing, as the model has no symbolic size of that name")
    if defaults.batch and not sizes.has_batch:
        reading.remark("--batch changes nothing, as the model's batch size is fixed")
    interpreter = Interpreter(model, sizes, Tensors(path, stand_ins=True))
    # Gradients, another layout and a file without its weights are for a framework, which runs single layers.
    is_served = defaults.direction == "fprop" and layout_name(defaults.layout) == "channels_last"
    if defaults.model_dtype and defaults.model_dtype not in FLOAT_DTYPES:
        reading.remark(f"--dtype {defaults.model_dtype} changes nothing; quantise the file with onnxruntime")
    if is_served and interpreter.draft.arrays:
        if defaults.by_layer:
            reading.remark("it is listed layer by layer, as only JSON holds the problems that `build` tunes")
        elif _read_tasks(model, interpreter, reading):
            return
    if any(node.op_type == "DequantizeLinear" for node in model.graph.node):
        reading.remark("layer by layer, its quantised products are listed in floating point")
    reading.unit = "node"
    Nodes(model, interpreter, sizes.options, reading).read()


def _read_tasks(model: Any, interpreter: Interpreter, reading: Reading) -> bool:
    """Whether the whole model imports."""
    dtype = reading.defaults.model_dtype
    try:
        imported = finish(model, interpreter, dtype if dtype in FLOAT_DTYPES else None)
        planned = schedule(imported.graph)
    except InputError:
        reading.remark(
            "it is listed layer by layer, as `cudnn-tuner build --check` finds that it cannot be built"
        )
        return False
    reading.unit = "step"
    for number, task in enumerate(planned.tasks, start=1):
        if isinstance(task.work, AnyProblem):
            weights = (name for at in task.locations if not isinstance(at, int) for name in at.names)
            reading.add(Item(next(weights, f"{reading.name}:{number}"), task.work))
        else:
            reading.skip(
                number, "fused attention needs no tuning" if isinstance(task.work, Attention) else NO_PRODUCT
            )
    for text in imported.notes:
        reading.remark(text)
    return True
