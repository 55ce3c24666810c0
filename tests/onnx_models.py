"""ONNX files from text, and their results on the CPU twin and in onnxruntime."""

from collections import Counter

import numpy as np
import pytest

from tuner.graphs.model.schedule import schedule

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx.parser")


def written(path, signature, body, opset=20, functions="", **weights):
    """A weight is an array, or the shape of a random one."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1, "com.microsoft": 1]>'
    model, random = (
        onnx.parser.parse_model(f"{header} g {signature} {{ {body} }} {functions}"),
        np.random.default_rng(0),
    )
    for name, given in weights.items():
        if isinstance(given, tuple):
            array = random.normal(0, 0.3, given).astype(np.float32)
        else:
            array = np.asarray(given, np.float32 if isinstance(given, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    path.write_bytes(model.SerializeToString())
    return path


def on_twin(imported, inputs):
    pytest.importorskip("torch")
    from tests.model.twin import run_schedule

    graph = imported.graph
    if graph.batch_sizes:
        graph = graph.with_batch(len(next(iter(inputs.values()))))
    return list(run_schedule(schedule(graph), inputs, imported.constants).values())


def compare(path, imported, limit=1e-5, batch=None, **given):
    """Against onnxruntime, on the sample inputs but for those that are `given`."""
    pytest.importorskip("onnxruntime")
    from tuner.model.onnx_check import difference, reference_outputs
    from tuner.model.samples import sample_inputs

    samples = sample_inputs(imported.graph)
    inputs = {
        name: 6 * x - 3 if x.dtype.kind == "f" and "mask" not in name else x for name, x in samples.items()
    }
    inputs = {name: x[:batch] if batch else x for name, x in (inputs | given).items()}
    for found, expected in zip(on_twin(imported, inputs), reference_outputs(path, inputs), strict=True):
        assert found.dtype == expected.dtype
        assert difference(found, expected).relative <= limit


def operations(imported):
    """What the graph computes, less what only moves or states elements."""
    names = (getattr(node, "function", node.op) for node in imported.graph._document().nodes)
    return Counter(
        name for name in names if name not in ("literal", "reshape", "transpose", "expand", "slice")
    )
