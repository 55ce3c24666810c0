"""Weights, sizes, names, control flow and refusals."""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.onnx_models import compare, on_twin, onnx, operations, written
from tuner.errors import InputError
from tuner.graphs.importer import import_file

PLACES = """count = Squeeze(n) items = Range(first, count, step) places = Unsqueeze(items, one)
most = ReduceMax<keepdims=0>(x, two) at = ArgMax<axis=1>(most)"""
INDEX = {"zero": [0], "one": [1], "two": [2], "rest": [-1], "first": 0, "step": 1}


@pytest.fixture
def net(tmp_path):
    (tmp_path / "model").mkdir()
    return lambda *text, **weights: written(tmp_path / "model" / "net.onnx", *text, **weights)


def with_external(path, location, **more):
    model = onnx.load(path, load_external_data=False)
    (tensor,) = model.graph.initializer
    data = tensor.raw_data
    onnx.external_data_helper.set_external_data(tensor, location, **more)
    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return data


def test_external_weights_are_read_only_from_inside_the_folder(net, tmp_path):
    def reading(location, **more):
        path = net("(float[2,8] x) => (y)", "y = MatMul(x, w)", w=(8, 4))
        data = with_external(path, location, **more)
        (tmp_path / "outside").write_bytes(data)
        (path.parent / "inside").write_bytes(bytes(16) + data)
        return import_file(path).constants["w"].tobytes() == data

    folder = tmp_path / "model"
    (folder / "near").symlink_to("inside")
    (folder / "far").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    assert reading("inside", offset=16) and reading("near", offset=16, length=128)
    for location in ("../outside", str(tmp_path / "outside"), "far", "up/outside"):
        with pytest.raises(InputError, match="outside the model's folder"):
            reading(location)
    for location, more, message in [
        ("pipe", {}, "not a regular file"),
        ("absent", {}, "'absent', which cannot be read"),
        ("inside", {"offset": 32, "length": 128}, "beyond the end"),
        ("inside", {"offset": 32}, "does not fit its shape"),
    ]:
        with pytest.raises(InputError, match=message):
            reading(location, **more)


def test_one_message_counts_all_that_is_unsupported(net):
    body = """a = own.Magic(x) b = own.Magic(a) c = Hardmax(x) d = Hardmax(c) e = Hardmax(d)
    f = AveragePool<kernel_shape=[2], dilations=[2]>(e) g = NonZero(w) unused = own.Other(x) y = Add(b, f)
    z = Gather(x, g)"""
    with pytest.raises(InputError) as caught:
        import_file(net("(float[n,3,8] x) => (y, z)", body, w=[0, 1]), batch=(1, 4))
    assert str(caught.value).splitlines()[1:] == [
        "  3 x Hardmax",
        "  2 x own.Magic",
        "  1 x AveragePool (node 5: an average with dilations is not supported)",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"give --dim batch=VALUE \(or --batch\), --dim tokens=VALUE, or in Python dims="),
        ({"batch": 2, "dims": {"token": 3}}, "no symbolic size 'token'; did you mean 'tokens'"),
        ({"batch": 2, "dims": {"tokens": (1, 3)}}, "only the batch"),
        ({"batch": (4, 2), "dims": {"tokens": 3}}, "give the least first"),
        ({"batch": 0}, "batch must be at least 1"),
        ({"dtype": "int8"}, "use float16, bfloat16 or float32"),
    ],
)
def test_bad_arguments(net, arguments, message):
    with pytest.raises(InputError, match=message):
        import_file(net("(float[batch,tokens] x) => (y)", "y = Relu(x)"), **arguments)


@pytest.mark.parametrize(
    "body",
    [
        "t = Concat<axis=0>(rest, n, two) u = Transpose<perm=[1,0,2]>(x) r = Reshape(u, t) "
        "y = Transpose<perm=[1,0,2]>(r)",
        "t = Concat<axis=0>(n, one, one) c = Expand(token, t) y = Concat<axis=1>(c, x)",
        "t = Concat<axis=0>(n, one, one) c = Tile(token, t) y = Concat<axis=1>(c, x)",
        "t = Concat<axis=0>(n, one) c = Tile(rows, t) f = Flatten<axis=2>(x) m = Mul(f, c) y = Reshape(m, s)",
        "t = Concat<axis=0>(one, n) c = Tile(rows, t) u = Transpose<perm=[1,0,2]>(x) f = Flatten<axis=2>(u) "
        "e = Shape(f) r = Reshape(c, e) m = Mul(f, r) o = Shape(u) v = Reshape(m, o) "
        "y = Transpose<perm=[1,0,2]>(v)",
        f"{PLACES} c = Concat<axis=-1>(places, at) y = GatherND(x, c)",
        f"{PLACES} m = Mul(places, four) a = Add(at, m) f = Flatten<axis=2>(x) y = Gather(f, a)",
        "c = ConstantOfShape<value=float[1]{2}>(s) y = Mul(c, x)",
        "y = Slice(x, zero, n, zero)",
        "count = Squeeze(n) items = Range(first, count, step) y = Gather(x, items)",
        "t = Concat<axis=0>(n, wider) y = Resize(x, , , t)",
    ],
)
def test_shape_arithmetic_is_right_for_every_batch_of_a_range(net, body):
    body = f"s = Shape(x) n = Slice(s, zero, one) {body}"
    path = net(
        "(float[batch,4,2] x) => (y)", body, token=(1, 1, 2), rows=(4, 2), wider=[4, 6], four=[4], **INDEX
    )
    imported = import_file(path, {"batch": range(1, 5)})
    for batch in imported.graph.batch_sizes:
        compare(path, imported, batch=batch)


@pytest.mark.parametrize(
    "body",
    [
        "f = Cast<to=1>(n) y = Div(x, f)",
        "y = ReduceMean(x, zero)",
        "y = Reshape(x, fixed)",
        "y = Slice(x, zero, n, one)",
        "y = Slice(x, zero, two, zero)",
        "y = Squeeze(x)",
        f"{PLACES} y = Add(at, places)",
        f"{PLACES} c = Concat<axis=-1>(places, at) y = Neg(c)",
        f"{PLACES} c = Concat<axis=-1>(at, places) y = GatherND(x, c)",
        f"{PLACES} m = Mul(places, two) a = Add(at, m) f = Flatten<axis=2>(x) y = Gather(f, a)",
    ],
)
def test_what_holds_for_one_batch_only_is_refused_for_a_range(net, body):
    body = f"s = Shape(x) n = Slice(s, zero, one) {body}"
    path = net("(float[batch,4,2] x) => (y)", body, fixed=[4, -1], **INDEX)
    with pytest.raises(InputError, match=r"It does import for one, such as 4"):
        import_file(path, batch=(1, 4))
    compare(path, import_file(path, batch=4))


def test_a_product_of_what_every_item_shares_is_the_same_for_every_item(net):
    """As attention pooling projects its query."""
    body = """s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, one) c = Tile(query, t)
    q = MatMul(c, w) y = Add(x, q)"""
    path = net("(float[batch,64] x) => (y)", body, query=(1, 64), w=(64, 64), **INDEX)
    compare(path, import_file(path, batch=(1, 8)), batch=3)


def test_a_product_of_constants_is_not_rounded_to_float16_for_a_range(net):
    """As the angles of a rotary embedding are made."""
    body = """s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, one, one) p = Tile(positions, t)
    angles = MatMul(p, rates) c = Cos(angles) y = Mul(x, c)"""
    positions = np.float32([[[3001], [4001]]])
    path = net("(float[batch,2,4] x) => (y)", body, positions=positions, rates=(1, 4), **INDEX)
    compare(path, import_file(path, batch=(1, 3), dtype="float16"), 2e-3, batch=2)


def test_a_product_of_shapes_is_a_shape_for_a_range(net):
    body = "s = Shape(x) t = MatMul(s, m) y = Reshape(x, t)"
    path = net("(float[batch,4,2] x) => (y)", body, m=[[1, 0], [0, 2], [0, 0]])
    compare(path, import_file(path, batch=(1, 3)), batch=2)


def test_rotary_tables_that_are_wider_than_what_turns_are_refused(net):
    body = "y = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, one, table, table)"
    with pytest.raises(InputError, match="must have 2 columns, not 4"):
        import_file(net("(float[1,2,3,8] x) => (y)", body, table=(9, 4), **INDEX))


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_assignments_to_slices(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    from bench.models.exports import export

    class Head(torch.nn.Module):
        def forward(self, x):
            y = x.sigmoid()
            y[..., :2] = y[..., :2] * 2 - 0.5
            y[:, 1::2, 3:] = x[:, :2, :2]
            return y

    path = export(Head().eval(), {"x": torch.zeros(3, 4, 5)}, tmp_path / "net.onnx", dynamo)
    imported = import_file(path, batch=(1, 3))
    for batch in (1, 3):
        compare(path, imported, batch=batch)


def test_a_scatter_to_other_than_a_grid_is_refused(net):
    path = net("(float[3,3] x) => (y)", "y = ScatterND(x, at, new)", at=[[0, 0], [1, 1]], new=(2,))
    with pytest.raises(InputError, match="must form a grid"):
        import_file(path)


def test_weights_that_are_standardised_by_a_batch_norm_in_training(net):
    body = """n, m, v = BatchNormalization<training_mode=1>(w, gain, shift, mean, variance)
    r = Reshape(n, filters) y = Conv(x, r)"""
    vectors = dict.fromkeys(("gain", "shift", "mean", "variance"), (4,))
    path = net("(float[2,2,5] x) => (y)", body, w=(1, 4, 6), filters=[4, 2, 3], **vectors)
    compare(path, imported := import_file(path))
    assert operations(imported) == {"conv_fprop": 1}


def test_an_infinite_quantisation_scale_is_refused(net):
    body = "q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)"
    with pytest.raises(InputError, match="quantise only the products"):
        import_file(net("(float[2,3] x) => (y)", body, scale=np.inf, zero=np.int8(0)))


def test_functions_and_constant_conditions_are_written_out(net):
    square = '<domain: "own", opset_import: ["": 20]> Square (a) => (b) { b = Mul(a, a) }'
    body = """s = Shape<start=1>(x) c = Equal(s, two) h = own.Square(x) y = If(c) <
    then_branch = a () => (float[?,?] t) { t = Sin(h) },
    else_branch = b () => (float[?,?] e) { e = Hardmax(h) }>"""
    path = net("(float[n,2] x) => (y)", body, functions=square, **INDEX)
    imported = import_file(path, batch=(1, 2))
    assert operations(imported) == {"mul": 1, "sin": 1}
    compare(path, imported)


@pytest.mark.parametrize(
    "body", ["y, at = MaxPool<kernel_shape=[2]>(x)", "y, mask = Dropout(x)", "dead = Hardmax(x) y = Relu(x)"]
)
def test_what_is_unsupported_and_unused_leaves_no_trace(net, body):
    path = net("(float[2,3,4] x) => (y)", body, 11)
    imported = import_file(path)
    assert list(imported.graph.input_tensors) == ["x"]
    compare(path, imported)


def test_odd_names_and_inputs_and_outputs_that_do_nothing(net):
    signature = '(float[2,3] "a/b:0", float[3] "w 1", int64[1] unused) => ("é\\\\", same, "a/b:0", "w 1")'
    body = '"é\\\\" = Add("a/b:0", "w 1") same = Identity("a/b:0")'
    imported = import_file(net(signature, body, **{"w 1": (3,)}))
    assert imported.graph.output_names == ("é\\", "same", "a/b:0_out", "w 1")
    assert "is called 'a/b:0_out'" in imported.notes[0]
    x = np.arange(6, dtype="f").reshape(2, 3)
    total, same, through, w = on_twin(imported, {"a/b:0": x, "unused": np.zeros(1, int)})
    assert (total == x + w).all() and (same == x).all() and (through == x).all() and w.any()


@pytest.mark.parametrize(("opset", "body"), [(9, "y = Softmax(x)"), (11, "y = LogSoftmax<axis=1>(x)"),
    (9, "y = Pad<pads=[0,0,1,0,0,0,2,1], value=2.0>(x)"), (10, "y = Clip<min=-1.0, max=0.5>(x)"),
    (9, "y = Slice<starts=[1], ends=[9], axes=[2]>(x)"), (9, 'y = Upsample<mode="linear">(x, up)'),
    (10, "y = Resize(x, up)"), (10, "y = Resize(x, down)"), (11, "a, y = Split<axis=3, split=[1,4]>(x)"),
    (11, "y = ReduceSum<axes=[1], keepdims=0>(x)"), (9, "y = Dropout<ratio=0.5>(x)"),
    (9, "y = MaxPool<kernel_shape=[3,3], pads=[0,0,1,2], strides=[2,2]>(x)"),
    (10, 'y = AveragePool<kernel_shape=[2,3], auto_pad="SAME_UPPER">(x)')])  # fmt: skip
def test_the_forms_of_older_opsets(net, opset, body):
    scales = {"up": np.float32([1, 1, 2, 1.5]), "down": np.float32([1, 1, 0.7, 0.6])}
    path = net("(float[2,3,10,5] x) => (y)", body, opset, **scales)
    compare(path, import_file(path))


def test_an_opset_that_is_too_old_is_named(net):
    with pytest.raises(InputError, match="opset 6, and opsets from 9 on"):
        import_file(net("(float[2] x) => (y)", "y = Add(x, x)", 6))


@settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.integers(0, 10**4), st.integers(0, 255), min_size=1, max_size=2))
def test_any_damage_gives_a_graph_or_an_input_error(net, changes):
    body = """c = Conv<pads=[1,1], strides=[2]>(x, w) s = Shape(c) n = Slice(s, zero, one)
    t = Concat<axis=0>(n, rest) r = Reshape(c, t) y = Softmax<axis=1>(r)"""
    path = net("(float[n,1,6] x) => (float[n,6] y)", body, w=(2, 1, 3), **INDEX)
    data = bytearray(path.read_bytes())
    for place, byte in changes.items():
        data[place % len(data)] = byte
    path.write_bytes(data)
    try:
        assert import_file(path, batch=(1, 2), dtype="float16").graph.output_names
    except InputError as error:
        assert str(error).startswith(str(path))


def test_nodes_may_come_in_any_order_but_not_in_a_circle(net):
    signature = "(float[2,4] x) => (float[2,3] y)"
    path = net(signature, "h = MatMul(c, w) y = Relu(h) c = Abs(x)", w=(4, 3))
    compare(path, import_file(path))
    with pytest.raises(InputError, match="no earlier node makes its input 'c'"):
        import_file(net(signature, "h = MatMul(c, w) y = Relu(h) c = Abs(y)", w=(4, 3)))


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("scale", [0.1, 1 / 3, 0.4, 2 / 3, 1.1, 1.25, 4 / 3, 1.6, 3])
def test_nearest_pixels_with_a_scale_that_float32_rounds(net, scale, coordinates, rounding):
    options = f'mode="nearest", coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    signature, scales = "(float[1,1,1,60] x) => (float[1,1,1,?] y)", np.float32([1, 1, 1, scale])
    path = net(signature, f'y = Resize<{options}>(x, "", scales)', scales=scales)
    compare(path, import_file(path), 0)


@pytest.mark.parametrize(
    ("opset", "node", "shape"),
    [
        (9, "Unsqueeze<axes=[2,0]>", (4, 4)),
        (11, "Unsqueeze<axes=[-2,-1]>", (4,)),
        (11, "Squeeze<axes=[-2,-1]>", (1, 4, 1, 1)),
        (11, "Squeeze", (1, 4, 1)),
        (11, "Hardmax", (2, 3, 4)),
        (9, "Hardmax<axis=0>", (3, 4)),
        (10, 'MaxPool<kernel_shape=[2,2],strides=[2,2],auto_pad="SAME_LOWER">', (1, 2, 5, 5)),
        (10, "MaxPool<kernel_shape=[2,2],pads=[0,1,0,1]>", (1, 2, 5, 5)),
        (10, "AveragePool<kernel_shape=[2],strides=[2],ceil_mode=1,count_include_pad=1>", (1, 2, 5)),
    ],
)
def test_operators_mean_the_same_for_constants(net, opset, node, shape):
    path = net("(float[1] x) => (y)", f"c = {node}(w) y = Add(x, c)", opset, w=shape)
    compare(path, import_file(path))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_old_resize_that_grows_one_axis_and_shrinks_another(net, mode):
    scales = np.float32([1, 1, 1.5, 0.7])
    path = net("(float[2,3,6,6] x) => (y)", f'y = Resize<mode="{mode}">(x, s)', 10, s=scales)
    compare(path, import_file(path))


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"PK\x03\x04" + bytes(26) + b"net/data.pkl", "a file that PyTorch saved"),
        (b"\x10" + bytes(7) + b'{"w": {}}', "a safetensors file"),
        (b"cudnn-tuner model\0\0\0", "a saved model"),
        (b"<!DOCTYPE html>", "a web page"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, data, kind):
    (path := tmp_path / "net.onnx").write_bytes(data)
    with pytest.raises(InputError, match=f"it is {kind}.*; give an ONNX file"):
        import_file(path)
