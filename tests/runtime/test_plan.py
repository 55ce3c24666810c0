import pytest

import tuner
from tests.runtime.reference import assert_matches, conv, randn

pytestmark = pytest.mark.gpu


def block():
    g = tuner.Graph()
    x = g.input("x", (2, 16, 9, 9), "float16", layout="nhwc")
    w = g.input("w", (16, 16, 3, 3), "float16", layout="nhwc")
    bias = g.input("bias", (16,), "float16")
    g.output("y", g.leaky_relu(g.add(g.bias(g.scale(g.conv(x, w, padding=1), 0.25), bias), x), 0.2))
    return g


def test_a_loaded_plan_runs_by_name_by_position_and_in_place():
    with pytest.raises(tuner.CacheMissError):
        tuner.load(block())
    result = tuner.tune(block())
    plan = tuner.load(block())
    assert plan.winner == result.winner

    x, w, bias = randn(2, 16, 9, 9, channels_last=True), randn(16, 16, 3, 3, channels_last=True), randn(16)
    summed = conv(x, w, padding=1) * 0.25 + bias[:, None, None] + x
    expected = summed.maximum(summed * 0.2)
    assert_matches(plan(x=x, w=w, bias=bias), expected)
    assert_matches(plan(x.contiguous(), w, bias), expected)
    for out in (randn(2, 16, 9, 9, channels_last=True), randn(2, 16, 9, 9)):
        assert plan(x, w, bias, y=out) is out
        assert_matches(out, expected)

    for arguments, message in [
        ({"x": x, "w": w}, "no array was passed for bias"),
        ({"x": x, "w": w, "bias": bias, "z": x}, "unexpected z"),
        ({"x": x[:1], "w": w, "bias": bias}, "x has shape"),
        ({"x": x, "w": w.float(), "bias": bias}, "w has dtype"),
    ]:
        with pytest.raises(tuner.InputError, match=message):
            plan(**arguments)
