import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("torch")
from tests.graphs.model.networks import Net, kinds, steps
from tuner.graphs.model.views import reshaped
from tuner.graphs.tensor import Tensor, channels_last


@given(st.permutations([1, 2, 2, 3, 4]), st.permutations(range(5)), st.integers(1, 2), st.data())
def test_a_reshape_is_a_view_exactly_where_numpys_is(sizes, axes, step, data):
    array = np.arange(48 * step, dtype=np.int32)[::step].reshape(sizes).transpose(axes)
    shape = data.draw(
        st.permutations(data.draw(st.sampled_from([(2, 4, 6), (12, 4, 1), (2, 2, 2, 6), (48,)])))
    )
    found = reshaped(Tensor(array.shape, tuple(n // 4 for n in array.strides), "int32"), shape)
    expected = array.reshape(shape)
    assert (found is not None) == np.shares_memory(array, expected)
    assert found is None or found.has_strides([n // 4 for n in expected.strides])


def test_channels_first_convolutions_run_channels_last_and_are_converted_once():
    g = Net()
    x = g.given(2, 8, 6, 6)
    inner = g.relu(g.batch_normed(g.convolved(x, 8, 3)))
    block = g.relu(g.add(g.batch_normed(g.convolved(inner, 8, 3, bias=False)), x))
    planned = g.planned(g.convolved(g.max_pool(block, 2), 8))
    assert kinds(planned) == "gather conv_fprop conv_fprop maxpooling conv_fprop"
    for task in planned.tasks[1:3]:
        assert all(tensor.is_packed(channels_last(4)) for tensor in task.work.tensors)
    assert planned.tasks[-1].work.out == planned.outputs["y0"]


def test_a_thin_image_is_left_to_the_formulations_and_a_step_before_a_wide_one_converts_it():
    g = Net()
    thin, wide = g.given(1, 3, 8, 8), g.tanh(g.given(1, 8, 8, 8))
    planned = g.planned(g.add(g.convolved(thin, 8, 3), g.convolved(wide, 8, 3)))
    assert kinds(planned) == "fused conv_fprop conv_fprop"
    assert planned.tasks[1].work.x.order == (0, 1, 2, 3)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_convnext_block_is_four_tasks(batch):
    g = Net()
    x = g.convolved(g.given(batch, 3, 8, 8), 16, 2, stride=2, padding=0)
    for _ in range(2):
        y = g.normed(g.transpose(g.convolved(x, 16, 3, groups=16), (0, 2, 3, 1)))
        y = g.transpose(g.linear(g.gelu(g.linear(y, 32)), 16), (0, 3, 1, 2))
        x = g.add(g.mul(g.weight(16, 1, 1), y), x)
    planned = g.planned(g.flatten(g.normed(g.transpose(g.global_avg_pool(x), (0, 2, 3, 1)))))
    assert kinds(planned) == "conv_fprop" + " conv_fprop fused matmul matmul" * 2 + " fused fused"
    assert steps(planned.tasks[4]) == "add add" and planned.tasks[4].work.out.rank == 2


@pytest.mark.parametrize("batch", [1, 3])
def test_an_encoder_layer_is_seven_tasks_and_its_mask_is_made_once(batch):
    g = Net()
    ids, keep = g.given(batch, 5, dtype="int64", low=0, high=9), g.given(batch, 5, dtype="int64", low=0)
    types = g.expand(g.literal(np.zeros((1, 5), np.int64)), (batch, 5))
    x = g.add(g.embedding(g.weight(10, 32), ids), g.embedding(g.weight(2, 32), types))
    x = g.normed(g.add(x, g.slice(g.weight(1, 9, 32), 1, 0, 5)))
    mask = g.cast(g.expand(g.reshape(keep, (batch, 1, 1, 5)), (batch, 1, 5, 5)), "float16")
    mask = g.mul(g.sub(1, mask), -10000.0)
    for _ in range(2):
        q, k, v = g.mul(g.linear(x, 32), 0.3), g.linear(x, 32, bias=False), g.linear(x, 32)
        y = g.attention(*(g.heads(each, 2) for each in (q, k, v)), mask)
        x = g.normed(g.add(g.linear(g.flatten(g.transpose(y, (0, 2, 1, 3)), 2), 32), x))
        x = g.normed(g.add(g.linear(g.gelu(g.linear(x, 64)), 32), x))
    planned = g.planned(x, g.tanh(g.linear(g.take(x, g.literal(np.int64(0)), 1), 32)))
    layer = "attention matmul fused matmul matmul fused"
    assert (
        kinds(planned).replace("matmul fused attention", "matmul attention", 1)
        == f"fused matmul {layer} matmul {layer} matmul"
    )
    assert [task.work.mask.shape for task in planned.tasks if hasattr(task.work, "mask")] == [
        (batch, 1, 1, 5)
    ] * 2
    assert planned.notes == ()


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_attention_with_the_sequence_first_needs_no_copy(batch_first):
    g = Net()
    patches = g.transpose(
        g.flatten(g.convolved(g.given(3, 3, 4, 4), 16, 2, stride=2, padding=0), 2), (0, 2, 1)
    )
    x = g.add(g.concat([g.expand(g.weight(1, 1, 16), (3, 1, 16)), patches], 1), g.weight(1, 5, 16))
    turned = (lambda y: g.transpose(y, (1, 0, 2))) if batch_first else (lambda y: y)
    x = x if batch_first else g.transpose(x, (1, 0, 2))
    for _ in range(2):
        packed = g.transpose(g.reshape(g.linear(turned(g.normed(x)), 48), (1, 5, 3, 3, 16)), (3, 1, 2, 0, 4))
        parts = (g.reshape(g.take(packed, g.literal(np.int64(n))), (5, 6, 8)) for n in range(3))
        y = g.attention(*(g.reshape(g.transpose(part, (1, 0, 2)), (3, 2, 5, 8)) for part in parts))
        y = g.linear(g.reshape(g.transpose(y, (2, 0, 1, 3)), (15, 16)), 16)
        x = g.add(turned(g.reshape(y, (5, 3, 16))), x)
        x = g.add(x, g.linear(g.gelu(g.linear(g.normed(x), 32)), 16))
    layer = " fused matmul attention matmul fused matmul matmul"
    assert kinds(g.planned(x)) == "conv_fprop" + " fused" * (not batch_first) + layer * 2


def test_a_concatenation_is_written_in_place_by_its_producers():
    g = Net()
    x = g.convolved(g.given(2, 3, 4, 4), 8)
    skip = g.relu(g.convolved(x, 8, 3))
    joined = g.concat([skip, g.resize(g.max_pool(skip, 2), scales=2), g.max_pool(x, 3, 1, 1)])
    assert "gather" not in kinds(g.planned(g.convolved(joined, 8, 3)))


def test_a_dense_block_fills_one_buffer():
    g = Net()
    features = [g.convolved(g.given(2, 3, 4, 4), 8)]
    for _ in range(4):
        features.append(g.convolved(g.relu(g.batch_normed(g.concat(features))), 8, 3))
    planned = g.planned(g.global_avg_pool(g.concat(features)))
    assert kinds(planned) == "conv_fprop fused " * 4 + "conv_fprop fused"
    assert len({task.locations[-1] for task in planned.tasks[::2]}) == 1


def test_plans_never_get_a_misaligned_slot_or_slice():
    g = Net()
    x = g.given(2, 3, 4, 4)
    joined = g.concat([g.convolved(x, 3), g.convolved(x, 8, 3)])
    planned = g.planned(g.convolved(joined, 8), g.linear(g.slice(g.given(4, 16), 1, 1, 9), 8))
    assert kinds(planned).count("gather") == 3


def test_a_view_keeps_its_buffer_alive():
    g = Net()
    x = g.linear(g.given(8, 16), 32)
    early, late = g.split(x, 2, 1)
    for _ in range(3):
        early = g.linear(g.relu(g.linear(early, 32)), 16)
    assert kinds(g.planned(g.add(early, late))) == " ".join(["matmul"] * 7)


def test_a_pixel_shuffle_between_convolutions_is_one_copy():
    g = Net()
    y = g.reshape(g.convolved(g.given(2, 3, 3, 5), 32), (2, 8, 2, 2, 3, 5))
    y = g.reshape(g.transpose(y, (0, 1, 4, 2, 5, 3)), (2, 8, 6, 10))
    assert kinds(g.planned(g.convolved(y, 8, 3))) == "conv_fprop gather conv_fprop"
