"""`problems` on an ONNX file that `build` could run."""

import numpy as np
import pytest

from tests.onnx_models import written

SIGNATURE = "(float[2,8,9,9] x) => (float[2,4,7,7] y)"


@pytest.mark.parametrize("options", [("-o", "net.csv"), ("--csv", "-o", "net.csv")])
def test_it_is_written_as_csv_layer_by_layer(cli, options):
    written(cli.folder / "net.onnx", SIGNATURE, "h = Conv(x, w) y = Relu(h)", w=(4, 8, 3, 3))
    assert "layer by layer" in cli("problems", "net.onnx", *options).stderr
    assert "conv 2x8x9x9 k4 3x3 fp32 nhwc +relu" in cli("problems", "net.csv").stdout


def test_dtypes_that_the_list_does_not_have_are_remarked_on(cli):
    body = "w = DequantizeLinear(q, scale) y = Conv(x, w)"
    written(cli.folder / "net.onnx", SIGNATURE, body, q=np.ones((4, 8, 3, 3), np.int8), scale=0.5)
    assert "--dtype int8 changes nothing" in cli("problems", "net.onnx", "--dtype", "int8").stderr
    assert "listed in floating point" in cli("problems", "net.onnx", "--layout", "nchw").stderr
