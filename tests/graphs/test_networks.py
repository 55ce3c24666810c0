import pytest

from tuner.graphs.networks import NETWORKS
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults


def read(name, **defaults):
    return read_workloads([name], Defaults(**defaults))


def flops(items):
    return sum(item.count * item.problem.flops for item in items)


def weights(items):
    """The elements of all filters and fully connected layers; attention's batched products have none."""
    return sum(
        item.count * item.problem.b.elements
        for item in items
        if item.problem.conv or item.problem.b.rank == 2
    )


# torchvision's figures for one image: multiply-adds in billions and parameters in millions.
@pytest.mark.parametrize(
    ("name", "billions", "millions"),
    [("resnet50", 4.09, 25.6), ("convnext-tiny", 4.46, 28.6), ("vit-b16", 17.56, 86.6)],
)
def test_image_networks_have_their_known_size(name, billions, millions):
    items = read(name, batch=1)
    assert flops(items) / 2e9 == pytest.approx(billions, abs=0.005)
    assert weights(items) / 1e6 == pytest.approx(millions, rel=0.005)


def test_language_models_have_their_known_size():
    # All parameters but those of the embeddings, biases and norms.
    assert weights(read("bert-base")) == 109_482_240 - 23_837_184 - 12 * 9984 - 768
    assert weights(read("llama3-8b")) == 8_030_261_248 - 128_256 * 4096 - 65 * 4096


def test_unet3d_returns_to_the_size_of_its_input():
    items = read("unet3d")
    assert items[-1].problem.out.shape == (1, 3, 128, 128, 128)
    assert sum(item.problem.op == "conv_dgrad" for item in items) == 5


def test_equal_layers_merge():
    items = read("resnet50")
    assert (len(items), sum(item.count for item in items)) == (24, 54)
    assert (items[0].name, items[0].problem.x.shape) == ("resnet50/conv1", (32, 3, 224, 224))


@pytest.mark.parametrize("name", NETWORKS)
def test_batch_and_direction_scale_the_work(name):
    one = flops(read(name, batch=1))
    assert flops(read(name, batch=3, direction="dgrad")) == 3 * one
    assert flops(read(name, batch=1, direction="all")) == 3 * one


@pytest.mark.parametrize("name", NETWORKS)
def test_dtype_and_layout_reach_every_tensor(name):
    for item in read(name, dtype="bf16", layout="nchw", direction="all"):
        assert {tensor.dtype for tensor in item.problem.tensors} == {"bfloat16"}
        for tensor in item.problem.tensors if item.problem.conv else [item.problem.out]:
            assert tensor.is_packed(range(tensor.rank))
