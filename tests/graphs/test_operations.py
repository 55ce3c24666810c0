from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.graphs import operations as ops
from tuner.graphs.errors import InputError
from tuner.graphs.problem import Step
from tuner.graphs.tensor import Tensor, channels_first, channels_last, packed

examples = settings(max_examples=150, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def first(*shape):
    return packed(shape, "float16")


def last(*shape):
    return packed(shape, "float16", channels_last(len(shape)))


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def axes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    n, c, k, groups = (draw(st.integers(1, 3)) for _ in range(4))
    geometry = {"stride": axes(1, 3), "padding": axes(0, 2), "dilation": axes(1, 3), "groups": groups}
    return (n, c * groups, *axes(1, 8)), (k * groups, c, *axes(1, 3)), geometry


@examples
@given(convolutions())
def test_convolutions_and_gradients_have_pytorchs_shapes(torch, case):
    x, w, geometry = case
    conv = getattr(torch.nn.functional, f"conv{len(x) - 2}d")
    try:
        y = tuple(conv(torch.zeros(x), torch.zeros(w), **geometry).shape)
    except RuntimeError:
        with pytest.raises(InputError, match="more than the padded input"):
            ops.conv_problem(first(*x), first(*w), **geometry)
        return
    assert ops.conv_problem(first(*x), first(*w), **geometry).out.shape == y
    assert ops.conv_dgrad_problem(first(*y), first(*w), x, **geometry).out.shape == x
    assert ops.conv_wgrad_problem(first(*x), first(*y), w, **geometry).out.shape == w


@examples
@given(convolutions())
def test_same_padding_gives_the_input_size_over_the_stride(case):
    x, w, geometry = case
    problem = ops.conv_problem(first(*x), first(*w), **geometry | {"padding": "same"})
    assert problem.out.shape[2:] == tuple(-(-n // s) for n, s in zip(x[2:], geometry["stride"], strict=True))
    assert all(
        b - a in (0, 1) for a, b in zip(problem.conv.pre_padding, problem.conv.post_padding, strict=True)
    )


def test_transposed_convolutions_have_pytorchs_values(torch):
    functional, compared = torch.nn.functional, 0
    for size, taps, stride, padding, dilation in product((4, 7), (2, 3), (1, 2, 3), (0, 1, 2), (1, 2, 3)):
        x, w = torch.randn(2, 4, size, dtype=torch.float64), torch.randn(4, 3, taps, dtype=torch.float64)
        for extra in range(max(stride, dilation)):
            arguments = (first(*x.shape), first(*w.shape), stride, padding, extra, dilation, 2)
            expected = functional.conv_transpose1d(x, w, None, stride, padding, extra, 2, dilation)
            if extra >= stride + padding:
                with pytest.raises(InputError, match="no input reaches"):
                    ops.conv_transpose_problem(*arguments)
                continue
            problem = ops.conv_transpose_problem(*arguments)
            image = torch.zeros(problem.out.shape, dtype=torch.float64, requires_grad=True)
            padded = functional.pad(image, (*problem.conv.pre_padding, *problem.conv.post_padding))
            functional.conv1d(padded, w, None, stride, 0, dilation, 2).backward(x)
            torch.testing.assert_close(image.grad, expected)
            compared += 1
    assert compared > 200


@examples
@given(*[st.lists(st.integers(1, 3), min_size=2, max_size=4)] * 2)
def test_matmuls_have_pytorchs_shapes(torch, a, b):
    try:
        expected = tuple((torch.zeros(a) @ torch.zeros(b)).shape)
    except RuntimeError:
        with pytest.raises(InputError):
            ops.matmul_problem(first(*a), first(*b))
    else:
        assert ops.matmul_problem(first(*a), first(*b)).out == first(*expected)


@pytest.mark.parametrize(
    ("padding", "before", "after"),
    [
        (2, (2, 2), (2, 2)),
        ([2], (2, 2), (2, 2)),
        ((1, 2), (1, 2), (1, 2)),
        (((0, 1), 2), (0, 2), (1, 2)),
        ("valid", (0, 0), (0, 0)),
        ("same", (1, 1), (1, 2)),
    ],
)
def test_forms_of_padding(padding, before, after):
    conv = ops.conv_problem(first(1, 2, 8, 8), first(2, 2, 3, 4), padding=padding).conv
    assert (conv.pre_padding, conv.post_padding) == (before, after)


@pytest.mark.parametrize(
    ("x", "w", "order"),
    [
        (last(2, 3, 8, 8), first(4, 3, 3, 3), channels_last),
        (first(2, 3, 8, 8), last(4, 3, 3, 3), channels_first),
        (last(2, 3, 1, 1), first(4, 3, 3, 3), channels_first),
        (first(2, 1, 8, 8), first(4, 1, 3, 3), channels_last),
    ],
)
def test_the_result_follows_the_first_clear_layout(x, w, order):
    assert ops.conv_problem(x, w, padding=2).out.is_packed(order(4))


def test_a_weight_gradient_follows_dy_where_x_fits_both_layouts():
    problem = ops.conv_wgrad_problem(last(2, 3, 1, 1), first(2, 4, 3, 3), (4, 3, 3, 3), padding=2)
    assert problem.out == first(4, 3, 3, 3)


def test_out_gives_its_strides():
    out = Tensor((4, 6), (16, 1), "float16")
    assert ops.matmul_problem(first(4, 5), first(5, 6), out).out == out


def test_an_epilogue_is_bias_then_residual_then_activation():
    conv = ops.conv_problem(last(2, 4, 4, 4), last(4, 4, 1, 1))
    problem = ops.with_epilogue(conv, first(4), conv.out, "leaky_relu")
    assert [t.shape for t in problem.inputs[2:]] == [(1, 4, 1, 1), (2, 4, 4, 4)]
    assert problem.epilogue[2] == Step("leaky_relu", value=0.01)
    matmul = ops.matmul_problem(first(4, 4, 4), first(4, 4))
    assert ops.with_epilogue(matmul, first(4)).inputs[2].shape == (1, 1, 4)


X, W, Y = first(2, 4, 8, 8), first(6, 4, 3, 3), first(2, 6, 6, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv_problem(first(4, 8), W), r"x \(4, 8\) must have 3, 4 or 5"),
        (lambda: ops.conv_problem(X, first(6, 4, 3)), r"w \(6, 4, 3\) must have 4 axes"),
        (lambda: ops.conv_problem(X, packed(W.shape, "float32")), "w has dtype float32"),
        (lambda: ops.conv_problem(X, W, stride=0), "stride must be at least 1"),
        (lambda: ops.conv_problem(X, W, stride=1.5), "stride must be an integer"),
        (lambda: ops.conv_problem(X, W, dilation=(1, 1, 1)), "dilation .* has 3 entries"),
        (lambda: ops.conv_problem(X, W, padding=-1), "padding must be at least 0"),
        (lambda: ops.conv_problem(X, W, padding="sam"), "did you mean 'same'"),
        (lambda: ops.conv_problem(X, W, padding=[(1, 2, 3), 1]), "padding .* pair"),
        (lambda: ops.conv_problem(X, W, groups=3), "groups=3 must divide"),
        (lambda: ops.conv_problem(X, W, out=X), "out has shape"),
        (lambda: ops.conv_problem(X, W, out=packed(Y.shape, "float32")), "out has dtype"),
        (lambda: ops.conv_problem(X, W, out=Tensor(Y.shape, (0, 36, 6, 1), "float16")), "out has strides"),
        (lambda: ops.conv_dgrad_problem(Y, W, (8, 8)), "input_shape .* must have 4 entries"),
        (lambda: ops.conv_dgrad_problem(Y, W, (2, 4, 9, 9)), "dy has shape .* input_shape"),
        (lambda: ops.conv_wgrad_problem(X, Y, (6, 5, 3, 3)), "weight_shape .* do not go together"),
        (lambda: ops.conv_transpose_problem(X, W), "w .* on axis 0"),
        (lambda: ops.conv_transpose_problem(Y, W, output_padding=1), "output_padding 1 must be below"),
        (lambda: ops.conv_transpose_problem(Y, W, padding=4), "leaves no output"),
        (lambda: ops.conv_transpose_problem(Y, W, padding="same"), "not defined for a transposed"),
        (lambda: ops.matmul_problem(first(4, 4), first(4)), r"b \(4,\) must have at least 2"),
        (lambda: ops.with_epilogue(ops.conv_problem(X, W), bias=first(4)), r"bias .* needs \(6,\)"),
        (lambda: ops.with_epilogue(ops.conv_problem(X, W), residual=X), "residual has shape"),
        (lambda: ops.with_epilogue(ops.conv_problem(X, W), activation="rellu"), "did you mean 'relu'"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(InputError, match=message):
        call()
