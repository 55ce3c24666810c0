import numpy as np
import pytest

import tuner

pytest.importorskip("torch")
from tests.graphs.model.networks import Net, kinds, steps
from tuner.graphs.model.schedule import schedule


def test_a_dag_of_steps_is_one_kernel_that_does_not_round_in_between():
    g = Net()
    x = g.given(4, 8, low=300, high=400)
    square = g.mul(x, x)  # beyond float16
    planned = g.planned(g.div(g.sub(square, x), g.sqrt(square)))
    assert kinds(planned) == "fused" and np.isfinite(g.results(planned)["y0"]).all()


def test_a_cast_after_a_product_still_rounds():
    g = Net("float32")
    y = g.cast(g.cast(g.linear(g.given(4, 8), 8), "bfloat16"), "float32")
    found = g.results(g.planned(g.mul(y, 2.0)))["y0"]
    assert not (found.view(np.uint32) & 0xFFFF).any()


def test_a_residual_sum_is_a_norms_prologue_and_its_second_result():
    g = Net()
    total = g.add(g.given(2, 3, 16), g.given(2, 3, 16))
    planned = g.planned(g.add(g.linear(g.silu(g.normed(total)), 16), total))
    assert kinds(planned) == "fused matmul" and len(planned.tasks[0].work.outputs) == 2


def test_a_norm_that_is_written_out_is_one_kernel():
    g = Net()
    x = g.given(3, 16)
    centred = g.sub(x, g.mean(x, -1, True))
    assert kinds(g.planned(g.div(centred, g.sqrt(g.mean(g.mul(centred, centred), -1, True))))) == "fused"


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        (lambda g, y: g.sub(g.div(y, g.weight(8, low=0.5)), g.weight(8)), "add mul add"),
        (lambda g, y: g.div(y, 8), "add"),
        (lambda g, y: g.mul(y, 1000.0), "add scale"),
        (lambda g, y: g.minimum(g.maximum(g.add(y, 3), 0), 6), "add add relu clamp"),
        (lambda g, y: g.sub(g.given(4, 8), y), "add add"),
        (lambda g, y: g.mul(g.relu(y), g.weight(8)), "add relu mul"),
    ],
)
def test_arithmetic_after_a_product_is_folded_or_its_epilogue(tail, expected):
    g = Net()
    (task,) = g.planned(tail(g, g.linear(g.given(4, 8), 8))).tasks
    assert steps(task) == expected and task.work.inputs[2].dtype == "float16"


@pytest.mark.parametrize(
    ("x_size", "w_size", "factor"),
    [(3000, 0.02, 1e-6), (1e-3, 60, 2000), (1, 1, 0.7)],
    ids=["small", "large", "plain"],
)
@pytest.mark.parametrize(("dtype", "expected"), [("float16", "mul"), ("float32", "")])
def test_a_factor_is_folded_only_into_weights_that_it_cannot_spoil(x_size, w_size, factor, dtype, expected):
    g = Net(dtype)
    y = g.matmul(g.given(4, 64, low=0, high=x_size), g.weight(64, 8, low=-w_size, high=w_size))
    (task,) = g.planned(g.mul(y, g.weight(8, low=factor, high=factor, dtype="float32"))).tasks
    assert steps(task) == expected


def test_a_mask_on_logits_is_not_merged_into_their_bias():
    g = Net()
    mask = g.literal(np.float32([0, -1e9, 0, 0]))
    g.planned(g.softmax(g.add(g.mul(g.linear(g.given(4, 8), 4), 0.5), mask)))


def test_a_division_by_zero_stays_infinite():
    g = Net("float32")
    y = g.tanh(g.div(g.linear(g.given(4, 8), 2), g.literal(np.float32([0, 1]))))
    assert (abs(g.results(g.planned(y, check=False))["y0"][:, 0]) == 1).all()


def test_a_gate_is_the_epilogue_of_the_other_projection():
    g = Net()
    x = g.given(2, 3, 8)
    planned = g.planned(g.mul(g.silu(g.linear(x, 16, False)), g.linear(x, 16, False)))
    assert list(map(steps, planned.tasks)) == ["silu", "mul"]


def test_pointwise_convolutions_of_one_image_are_merged():
    g = Net()
    x = g.given(1, 8, 3, 3, layout="nhwc")
    planned = g.planned(g.div(g.convolved(x, 8), g.exp(g.convolved(x, 8, bias=False))))
    assert kinds(planned) == "conv_fprop fused" and planned.tasks[0].work.w.shape[0] == 16


def test_zero_padding_is_folded_into_a_convolution_and_no_other_is():
    g = Net()
    x, padding = g.given(1, 8, 5, 5, layout="nhwc"), [(0, 1), (2, 1)]
    padded = g.pad(x, padding), g.pad(x, padding, value=1), g.pad(x, [(1, 0), *padding])
    planned = g.planned(*(g.convolved(each, 8, 3, stride=2) for each in padded))
    assert kinds(planned) == "fused fused conv_fprop conv_fprop conv_fprop"
    assert planned.tasks[2].work.conv.pre_padding == (1, 3)


@pytest.mark.parametrize(("scales", "padding"), [((2, 2), 1), ((1, 3), [(0, 2), (1, 0)]), ((2,), 0)])
def test_upsampling_and_its_convolution_are_one_transposed_convolution(scales, padding):
    g = Net()
    x = g.resize(g.given(2, 8, *[3] * len(scales), layout="nhwc"), scales=scales)
    assert kinds(g.planned(g.relu(g.batch_normed(g.convolved(x, 16, 3, padding=padding))))) == "conv_dgrad"


def test_whatever_depends_on_constants_alone_is_computed_on_the_host():
    g = Net()
    image = g.group_norm(g.convolved(g.weight(2, 4, 6, 6), 4, 3, groups=2, dilation=2), 2, g.weight(4))
    filters = g.conv_wgrad(image, g.max_pool(image, 2, 1, dilation=2), (4, 2, 3, 3), groups=2)
    image = g.conv_transpose(g.avg_pool(image, 3, 2, 1, True, False), filters, 2, 1, groups=2)
    table = g.softmax(g.linear(g.sin(g.flatten(image)), 8))
    planned = g.planned(g.add(g.given(3, 2, 8), table))
    (weight,) = planned.weights
    assert kinds(planned) == "fused" and set(weight.names) == set(g.arrays) - set(planned.inputs)


def test_a_table_that_is_also_a_matrix_is_kept_once():
    g = Net()
    table = g.weight(10, 8)
    x = g.embedding(table, g.given(2, 3, dtype="int32", low=0, high=9))
    assert len(g.planned(g.matmul(x, g.transpose(table))).weights) == 1


def test_repeated_heads_are_read_once():
    g = Net()
    k, v = (g.reshape(g.expand(g.given(2, 2, 1, 5, 8), (2, 2, 3, 5, 8)), (2, 6, 5, 8)) for _ in range(2))
    (task,) = g.planned(g.attention(g.given(2, 6, 4, 8), k, v, g.weight(4, 5), causal=True)).tasks
    assert task.work.k.shape[1] == 2


@pytest.mark.parametrize(
    ("dtype", "fuses", "reason"), [("float32", None, "only float16"), ("float16", False, "this card")]
)
def test_an_attention_that_cudnn_does_not_fuse_keeps_float32_scores_and_says_so(dtype, fuses, reason):
    g = Net(dtype)
    y = g.attention(
        g.given(2, 4, 3, 8),
        g.given(2, 2, 5, 8),
        g.given(2, 2, 5, 8),
        g.given(3, 5, dtype="bool", low=0),
        True,
    )
    planned = g.planned(y, **{} if fuses is None else {"fuses": lambda _: fuses})
    assert kinds(planned) == "matmul fused matmul" and planned.tasks[0].work.out.dtype == "float32"
    assert reason in planned.notes[0]


def test_an_attention_that_is_refused_for_its_strides_gets_packed_copies():
    g = Net()
    x = g.heads(g.given(2, 4, 16), 2)
    planned = g.planned(g.attention(x, x, x), fuses=lambda work: work.q.order == (0, 1, 2, 3))
    assert kinds(planned) == "gather attention gather"


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("size", "last"), [(6, "matmul"), (2, "conv_fprop")])
def test_a_gate_scales_the_filter_where_that_is_smaller_than_the_image(batch, size, last):
    g = Net()
    x = g.convolved(g.given(batch, 3, size, size), 8)
    wide = g.silu(g.convolved(x, 16))
    gate = g.sigmoid(g.convolved(g.global_avg_pool(wide), 16))
    y = g.add(g.batch_normed(g.convolved(g.mul(gate, wide), 8)), x)
    planned = g.planned(g.convolved(y, 8, 3))
    assert kinds(planned) == f"conv_fprop conv_fprop fused conv_fprop fused {last} conv_fprop"
    assert steps(planned.tasks[-2]) == "add add"


def test_only_the_tokens_that_the_head_reads_are_computed():
    g = Net()
    x = g.given(2, 7, 16)
    x = g.add(x, g.linear(g.gelu(g.linear(g.normed(x), 32)), 16))
    head, pair = g.take(g.normed(x), g.literal(np.int64(-1)), 1), g.slice(x, 1, 5)
    rows = [task.work.out.shape[0] for task in g.planned(head, pair).tasks if hasattr(task.work, "op")]
    assert rows == [4, 4]


@pytest.mark.parametrize(("size", "padding"), [(5, 1), (6, 0)])
def test_one_window_over_the_whole_image_is_a_reduction(size, padding):
    g = Net()
    x = g.given(2, 8, 3, 4)
    planned = g.planned(*(pool(x, size, 6, padding, ceil_mode=True) for pool in (g.avg_pool, g.max_pool)))
    assert [task.work.axes for task in planned.tasks] == [(2, 3)] * 2


def test_steps_that_change_nothing_and_literals_that_repeat_cost_nothing():
    g = Net()
    x, keep = g.heads(g.div(g.add(g.given(2, 4, 16), 0), 1), 2), g.given(2, 4, dtype="int64", low=0)
    mask = g.logical_and(
        g.literal(np.ones((1, 1, 4, 4), bool)), g.reshape(g.cast(keep, "bool"), (2, 1, 1, 4))
    )
    planned = g.planned(g.attention(x, x, x, mask))
    assert kinds(planned) == "fused attention" and planned.tasks[1].work.mask.shape == (2, 1, 1, 4)


def test_long_chains_are_cut_into_kernels_of_bounded_size():
    g = tuner.Graph()
    y = g.input("x", (2, 8), "float32")
    w = g.input("w", (8,), "float32", constant=True)
    for _ in range(1500):
        w = g.sin(w)
        y = g.add(y, w)
    g.output("y", y)
    planned = schedule(g)
    assert max(len(task.locations) for task in planned.tasks) <= 32
    assert planned.weights[-1].values({"w": np.ones(8, np.float32)}).max() < 0.1
