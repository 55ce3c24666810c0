import numpy as np
import pytest

import tuner
from tuner.graphs.model.schedule import schedule

pytest.importorskip("torch")
from tests.graphs.meaning import evaluate
from tests.graphs.model.networks import Net, kinds, steps


class Quantized(Net):
    """As onnxruntime's quantiser writes networks: a pair of nodes after every operation."""

    def __init__(self, narrow="int8"):
        super().__init__("float32")
        self.narrow = narrow

    def pair(self, x, scale):
        return self.dequantize(self.quantize(x, scale, self.narrow), scale)

    def filters(self, *shape, axis=0):
        w = self.weight(*shape, dtype=self.narrow, low=-100, high=100)
        reach = 0.02 * (shape[axis] / np.prod(shape)) ** 0.5
        return self.dequantize(w, self.weight(shape[axis], low=reach / 2, high=reach), axis=axis)

    def offsets(self, count):
        return self.dequantize(self.weight(count, dtype="int32", low=-999, high=999), 2e-4)

    def layer(self, x, channels, size, scale):
        w = self.filters(channels, x.shape[1], size, size)
        return self.pair(self.bias(self.conv(x, w, padding=size // 2), self.offsets(channels)), scale)

    def steps_off(self, y, scale):
        planned = self.planned(y, check=False)
        return planned, abs(self.results(planned)["y0"] - evaluate(self, self.arrays)["y0"]) / scale


@pytest.mark.parametrize("narrow", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("known", [True, False], ids=["literal scales", "constant scales"])
def test_activations_stay_in_8_bits_through_pooling_and_views(narrow, known):
    g = Quantized(narrow)
    scale = 0.0123 if known else g.weight(low=0.012, high=0.013)
    x = g.pair(g.relu(g.layer(g.pair(g.given(2, 3, 8, 8), 0.008), 16, 3, scale)), scale)
    x = g.layer(g.pad(g.pair(g.max_pool(x, 2), scale), [(0, 1), (0, 1)]), 16, 3, scale)
    x = g.pair(g.transpose(g.flatten(x, 2), (0, 2, 1)), scale)
    planned, off = g.steps_off(g.add(g.matmul(x, g.transpose(g.filters(8, 16))), g.offsets(8)), 1)
    assert kinds(planned) == "fused conv_fprop maxpooling conv_fprop matmul" and planned.notes == ()
    first, _, second, last = (task.work for task in planned.tasks[1:])
    assert {first.dtype, first.out.dtype, second.dtype, second.out.dtype, last.dtype} == {narrow}
    assert [steps(planned.tasks[n]) for n in (1, 3, 4)] == ["mul add relu", "mul add", "mul add"]
    assert last.b.strides[0] == 1 and off.max() < 1e-5


@pytest.mark.parametrize("shortcut", [False, True])
def test_a_residual_block_is_one_problem_for_each_convolution(shortcut):
    g = Quantized()
    x = g.pair(g.given(2, 16, 5, 5), 0.008)
    y = g.layer(g.pair(g.relu(g.layer(x, 16, 3, 0.01)), 0.01), 16, 3, 0.004)  # which saturates
    total = g.pair(g.add(y, g.layer(x, 16, 1, 0.01) if shortcut else x), 0.011)
    planned, off = g.steps_off(g.pair(g.relu(total), 0.011), 0.011)
    assert kinds(planned) == "fused" + " conv_fprop" * (2 + shortcut) + " fused"
    last = planned.tasks[-2].work
    assert last.out.dtype == "int8" and [each.dtype for each in last.inputs].count("int8") == 3
    assert steps(planned.tasks[-2]) == "mul add clamp round mul add mul relu"
    assert off.max() < 1.001 and off.mean() < 0.002  # float32 may take a tie either way


def test_a_clamp_between_two_scales_is_part_of_the_convolution():
    g = Quantized()
    y = g.layer(g.pair(g.given(2, 16, 5, 5), 0.008), 16, 1, 0.015)
    planned, off = g.steps_off(g.pair(g.clamp(y, 0, 1), 0.01), 0.01)
    assert kinds(planned) == "fused conv_fprop fused" and off.max() < 1.001 and off.mean() < 0.2


@pytest.mark.parametrize("narrow", ["int8", "float8_e4m3fn"])
def test_a_rounding_before_a_residual_is_kept(narrow):
    g = Quantized(narrow)
    x = g.pair(g.given(2, 16, 5, 5), 0.008)
    planned, off = g.steps_off(g.add(g.layer(x, 16, 1, 0.1), x), 1)
    assert off.max() < 1e-5 and planned.notes == ()


def test_a_concatenation_is_made_in_8_bits():
    g = Quantized()
    x = g.pair(g.given(2, 16, 5, 5), 0.008)
    joined = g.pair(g.concat([g.layer(x, 16, 1, 0.01), g.layer(x, 16, 3, 0.02)]), 0.02)
    planned, off = g.steps_off(joined, 0.02)
    assert kinds(planned) == "fused conv_fprop conv_fprop fused" and off.max() < 1.001


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (lambda g, x: g.conv(x, g.filters(8, 8, 1, 1)), "first operand is not quantised"),
        (lambda g, x: g.conv(g.pair(x, 0.01), g.weight(8, 8, 1, 1)), "second operand is not quantised"),
        (lambda g, x: g.conv(g.pair(x, 0.01), g.filters(8, 8, 1, 1, axis=1)), "axis that is summed"),
        (lambda g, x: g.conv_transpose(g.pair(x, 0.01), g.filters(8, 8, 1, 1)), "only forward"),
        (
            lambda g, x: g.matmul(g.dequantize(g.cast(x, "float8_e5m2"), 1.0), g.filters(4, 8, axis=1)),
            "dtype",
        ),
    ],
)
def test_what_cannot_run_in_8_bits_runs_dequantised_and_says_why(product, reason):
    g = Quantized()
    planned = g.planned(product(g, g.given(2, 8, 4, 4)))
    assert planned.tasks[-1].work.dtype == "float32"
    (note,) = planned.notes
    assert "runs dequantised" in note and reason in note


def test_a_scale_that_would_turn_the_order_of_values_round_is_refused():
    g = Quantized()
    planned = g.planned(g.max_pool(g.pair(g.given(1, 2, 4, 4), g.weight(low=0.01, high=0.02)), 2))
    g.arrays["x1"] *= -1
    with pytest.raises(tuner.InputError, match=r"x1 is the scale .* above 0"):
        g.results(planned)


@pytest.mark.parametrize("source", ["float32", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("int8", [1, -2, 2, 4, 127]), ("uint8", [1, 0, 2, 4, 255]), ("int32", [1, -2, 2, 4, 320])],
)
@pytest.mark.parametrize("constant", [False, True])
def test_an_output_in_an_integer_dtype_is_rounded(source, dtype, expected, constant):
    g = Net(source)
    g.output("y", g.flip(g.given(5, constant=constant), 0), dtype=dtype)
    g.arrays["x0"][::-1] = [0.75, -1.75, 2.5, 3.5, 320]
    assert g.results(schedule(g))["y"].tolist() == expected


@pytest.mark.parametrize(("scale", "expected"), [(None, [3, -7, 127, -128]), (0.25, [1, -2, 75, -75])])
def test_an_int8_output_of_a_product_is_that_of_its_problem(scale, expected):
    g = Net("int8")
    g.output("y", g.matmul(g.given(1, 2), g.weight(2, 4), scale), dtype="int8")
    g.arrays["x0"][...], g.arrays["x1"][...] = [1, 2], [[1, -1, 100, -100], [1, -3, 100, -100]]
    planned = schedule(g)
    assert kinds(planned) == "matmul" and g.results(planned)["y"].tolist() == [expected]
