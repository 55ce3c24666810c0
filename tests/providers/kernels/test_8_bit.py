"""The copy and depthwise kernels on tensors of 8 bits and on integers, run on the CPU."""

import numpy as np
import pytest

from tests.emulator import emulate
from tests.interpreter import run_gather, view
from tests.providers.kernels.depthwises import valid_configs
from tests.quantised import E4M3, E5M2, assert_rounded, filled_buffers, scaled
from tuner.graphs.dtypes import rounded
from tuner.graphs.formulations.depthwise import depthwise
from tuner.graphs.formulations.sketch import Indices
from tuner.graphs.problem import Step
from tuner.graphs.stages import Ref
from tuner.graphs.tensor import channels_last, packed
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.kernels import compile_kernel, kernel_source
from tuner.providers.kernels.gather import DIRECT, TILED

FIRST, LAST = (0, 1, 2), channels_last(3)
REQUANTISE = (
    Step("mul", packed((1, 48, 1), "float32")),
    Step("round"),
    Step("add_scaled", packed((2, 48, 20), "int8", LAST), 0.5),
    Step("add", packed((1, 48, 1), E4M3)),
)


@pytest.mark.parametrize(
    ("source", "order", "channels", "target", "steps", "engine"),
    [
        ("int8", LAST, 3, "int8", (), DIRECT),  # loads of 1 byte, packed into stores of 16
        ("int8", LAST, 6, "int8", (), DIRECT),
        (E4M3, FIRST, 48, E4M3, (), TILED),
        ("int64", FIRST, 48, "int64", (), TILED),
        ("int64", LAST, 6, "int64", (), DIRECT),
        ("int32", LAST, 48, "int8", REQUANTISE, DIRECT),
        ("float32", FIRST, 48, E5M2, REQUANTISE, TILED),
        (E5M2, LAST, 48, "float16", (), DIRECT),
        ("uint8", LAST, 6, "bool", (), DIRECT),
        ("bool", LAST, 48, "int32", (), DIRECT),
    ],
)
def test_a_copy_pads_turns_and_converts(source, order, channels, target, steps, engine):
    tensors = [packed((2, channels, 20), source, order), *(s.operand for s in steps if s.operand)]
    tensors.append(packed((2, 48, 20), target, LAST))
    indices, refs = Indices(), [Ref(number) for number in range(len(tensors))]
    stage = indices.stage(tensors[-1], tensors[0], [indices.axis(n) for n in (2, 48, 20)], steps, *refs)
    rng = np.random.default_rng(0)
    buffers = [rng.integers(0, 256, tensor.span_bytes, np.uint8) for tensor in tensors]
    for ref, tensor in zip(refs, tensors, strict=True) if source != target else ():
        values = (
            rng.integers(-3, 4, tensor.shape) / 4
            if tensor.shape[0] == 1
            else rng.integers(-300, 300, tensor.shape)
        )
        view(buffers, ref, tensor)[...] = rounded(values * rng.integers(0, 2, tensor.shape), tensor.dtype)
    expected = [buffer.copy() for buffer in buffers]
    run_gather(stage, expected)
    kernel = kernel_source(stage, EngineConfig(engine))
    emulate(kernel, buffers, refs)
    np.testing.assert_array_equal(buffers[-1], expected[-1])
    assert compile_kernel(kernel, 90).code


@pytest.mark.parametrize(
    ("channels", "dtypes", "steps"),
    [
        (32, ("int8",) * 3, ("mul:channel:float32", "add:channel:float32", "add_scaled:all:int8", "relu")),
        (6, ("int8", "int8", "int32"), ()),
        (3, (E4M3, E4M3, "bfloat16"), ("mul:one:float32",)),
        (16, ("float16", "float16", E4M3), ("mul:channel:float32",)),
    ],
)
def test_a_depthwise_layer_is_one_kernel(channels, dtypes, steps):
    given = scaled(
        f"conv n=2 c={channels} h=9 w=9 k={channels} r=3 s=3 pad=1 groups={channels}", dtypes, *steps
    )
    ((stage,),) = (each.stages for each in depthwise(given))
    widest = max(valid_configs(stage), key=lambda config: config.get("CHANNELS") or 0)
    before = filled_buffers(given)
    after = [buffer.copy() for buffer in before]
    emulate(kernel_source(stage, widest), after, stage.refs)
    assert_rounded(given, before, after)
    assert compile_kernel(kernel_source(stage, EngineConfig(0)), 90).code
