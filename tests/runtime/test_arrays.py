"""Kinds of array, odd views, streams and bad arguments."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy
import ml_dtypes
import numpy as np
import pytest

import tuner
from tests.runtime.reference import assert_matches, conv, randn, torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def layer():
    return randn(2, 8, 9, 9, channels_last=True), randn(16, 8, 3, 3, channels_last=True)


class Foreign:
    """An array that speaks only DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_results_come_back_as_the_same_kind(layer):
    x, w = layer
    expected = conv(x, w)
    for _ in range(2):
        result = tuner.conv(cupy.from_dlpack(x), cupy.from_dlpack(w))
        assert isinstance(result, cupy.ndarray)
        assert_matches(torch.from_dlpack(result), expected)
    result = tuner.conv(x.cpu().numpy(), w.cpu().numpy())
    assert isinstance(result, np.ndarray)
    assert_matches(torch.from_numpy(result).cuda(), expected)
    assert_matches(torch.from_dlpack(tuner.conv(Foreign(x), Foreign(w))), expected)
    assert_matches(tuner.conv(x, cupy.from_dlpack(w)), expected)

    out = np.empty(expected.shape, np.float16)
    assert tuner.conv(x, w, out=out) is out
    assert_matches(torch.from_numpy(out).cuda(), expected)


def test_bfloat16_in_numpy_and_cupy():
    a = np.arange(64, dtype=np.float32).reshape(8, 8).astype(ml_dtypes.bfloat16)
    eye = np.eye(8, dtype=ml_dtypes.bfloat16)
    assert (tuner.matmul(a, eye) == a).all()
    assert (tuner.matmul(cupy.asarray(a), cupy.asarray(eye)).get() == a).all()
    assert (tuner.matmul(cupy.asarray(a), eye).get() == a).all()


def test_odd_views(layer):
    x, w = layer
    misaligned = randn(x.numel() + 1)[1:].as_strided(x.shape, x.stride())
    views = (x, misaligned, randn(2, 12, 18, 11)[:, 2:10, ::2, 1:10], x[:1].expand(2, -1, -1, -1))
    for view in views:
        assert_matches(tuner.conv(view, w), conv(view, w))
    backwards = cupy.from_dlpack(x)[:, :, ::-1]
    assert_matches(torch.from_dlpack(tuner.conv(backwards, cupy.from_dlpack(w))), conv(x.flip(2), w))


def test_out_may_be_strided_misaligned_or_an_input():
    a, b = randn(16, 16), randn(16, 16)
    expected = a.double() @ b.double()
    for start in (0, 1):
        whole = torch.zeros(16, 32, device="cuda", dtype=torch.float16)
        out = whole[:, start : start + 16]
        assert tuner.matmul(a, b, out=out) is out
        assert_matches(out, expected)
        assert not whole[:, start + 16 :].any() and not whole[:, :start].any()
    assert_matches(tuner.matmul(a, b, out=a), expected)


def test_empty_arrays(layer):
    x, w = layer
    dy = randn(0, 16, 7, 7)
    assert tuner.conv(x[:0], w).shape == (0, 16, 7, 7)
    assert tuner.conv_dgrad(dy, w, (0, 8, 9, 9)).shape == (0, 8, 9, 9)
    assert torch.equal(tuner.conv_wgrad(x[:0], dy, w.shape), torch.zeros_like(w))
    assert tuner.matmul(cupy.empty((0, 4), "float32"), cupy.empty((4, 3), "float32")).shape == (0, 3)
    bias = randn(8)
    assert torch.equal(tuner.matmul(randn(4, 0), randn(0, 8), bias), bias.expand(4, 8))
    with pytest.raises(tuner.InputError, match=r"x \(0, 4, 9, 9\)"):
        tuner.conv(x[:0, :4], w)


def test_work_goes_on_the_current_stream(layer):
    x, w = layer
    tuner.conv(x, w)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    for library in (torch, cupy):
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            arrays = [each if library is torch else cupy.from_dlpack(each) for each in (late, w)]
            late.zero_()
            torch.cuda._sleep(100_000_000)  # on any other stream, the convolution would read zeros
            late.copy_(x)
            result = tuner.conv(*arrays)
        stream.synchronize()
        assert_matches(torch.from_dlpack(result), conv(x, w))


def test_calls_from_new_threads_and_inside_a_capture(layer):
    x, w = layer
    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(lambda _: tuner.conv(x, w, stride=[1, 1]), range(8)):
            assert_matches(result, conv(x, w))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tuner.conv(x, w)
    x.normal_()
    graph.replay()
    assert_matches(result, conv(x, w))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: {"w": w.cpu()}, "w is on cpu"),
        (lambda x, w: {"w": w.float()}, "w has dtype float32"),
        (lambda x, w: {"x": x.double()}, "x has dtype float64"),
        (lambda x, w: {"w": w[:, :4]}, "w .* must have 8 channels"),
        (lambda x, w: {"w": torch._neg_view(w)}, "w is negated lazily"),
        (lambda x, w: {"w": None}, "w is a NoneType"),
        (lambda x, w: {"bias": randn(3)}, "bias has shape"),
        (lambda x, w: {"out": randn(2, 16, 9, 9)}, "out has shape"),
        (lambda x, w: {"out": randn(1, 16, 7, 7).expand(2, -1, -1, -1)}, "out has strides"),
        (lambda x, w: {"activation": "elu"}, "activation"),
    ],
)
def test_a_bad_argument_is_named(layer, change, message):
    x, w = layer
    with pytest.raises(tuner.InputError, match=message):
        tuner.conv(**{"x": x, "w": w} | change(x, w))


def test_on_miss(layer, private_cache):
    x, w = layer
    tuner.configure(on_miss="error")
    with pytest.raises(tuner.CacheMissError):
        tuner.conv(x, w)
    tuner.configure(on_miss="heuristic")
    assert_matches(tuner.conv(x, w), conv(x, w))
    assert not list(private_cache.rglob("*.entry"))


def test_a_new_process_runs_from_the_cache_without_optuna():
    tuner.matmul(randn(32, 32), randn(32, 32), activation="silu")
    script = (
        "import sys, numpy, tuner\n"
        "tuner.configure(on_miss='error')\n"
        "ones = numpy.ones((32, 32), 'float16')\n"
        "result = tuner.matmul(ones, ones, activation='silu')\n"
        "print(result.min(), {'optuna', 'typer', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "32.0 set()\n"
