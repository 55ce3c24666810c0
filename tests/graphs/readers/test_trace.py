import gzip

import pytest

from tests.graphs.readers.samples import TRACE
from tests.graphs.readers.sources import labels, read, read_and_warnings, rows
from tuner.graphs.errors import InputError
from tuner.graphs.readers import files

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture
def traced(tmp_path):
    def trace(work, name="trace.json", record_shapes=True):
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=record_shapes, acc_events=True
        ) as profile:
            work()
        profile.export_chrome_trace(str(tmp_path / name))
        return tmp_path / name

    return trace


def problems(*sources, **defaults):
    return [item.problem for item in read(*sources, **defaults)]


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_two_training_steps_count_each_product_twice(traced, name):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 6, 1, groups=2), nn.Flatten(), nn.Linear(120, 5)
    )
    path = traced(lambda: [net(torch.ones(2, 3, 8, 9)).square().sum().backward() for _ in range(2)], name)
    assert [row[1:] for row in rows(read(path))] == [
        ("conv 2x3x8x9 k4 3x3 s2 p1 fp32 nchw +bias", 2),
        ("conv 2x4x4x5 k6 1x1 g2 fp32 nchw +bias", 2),
        ("matmul m2 n5 k120 nt fp32 +bias", 2),
        ("matmul m2 n120 k5 nn fp32", 2),
        ("matmul m5 n120 k2 tn fp32", 2),
        ("dgrad 2x4x4x5 k6 1x1 g2 fp32 nchw", 2),
        ("wgrad 2x4x4x5 k6 1x1 g2 fp32 nchw", 2),
        ("wgrad 2x3x8x9 k4 3x3 s2 p1 fp32 nchw", 2),
    ]


def test_a_transposed_convolution_and_its_gradients(traced):
    layer, x = nn.ConvTranspose1d(4, 6, 3, 2, 1, output_padding=1), torch.ones(2, 4, 8, requires_grad=True)
    words = "conv_transpose n=2 c=4 w=8 k=6 s=3 stride=2 pad=1 output_padding=1 bias=1 dtype=fp32 layout=nchw"
    assert problems(traced(lambda: layer(x).sum().backward())) == problems(words, direction="all")


def test_autocast_gives_the_dtype_that_ran(traced):
    x = torch.ones(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        path = traced(
            lambda: (nn.Conv2d(4, 6, 3, bias=False)(x), torch.mm(torch.ones(2, 4), torch.ones(4, 3)))
        )
    assert [row[1:] for row in rows(read(path))] == [
        ("conv 2x4x8x8 k6 3x3 bf16 nhwc", 1),
        ("matmul m2 n3 k4 nn bf16", 1),
    ]


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda t: t(2, 9)[:, :4] @ t(3, 4).T, "lda=9 trans_b=1"),
        (lambda t: t(2, 8)[:, ::2] @ t(1, 1).expand(4, 3), ""),
        (lambda t: torch.bmm(t(5, 2, 4), t(4, 3).expand(5, 4, 3)), "batch=5 batch_b=1"),
        (lambda t: torch.baddbmm(t(1, 2, 3), t(1, 2, 4), t(1, 4, 3)), "residual=1"),
        (lambda t: torch.addmm(t(3), t(2, 4), t(4, 3), beta=0, out=t(2, 3)), ""),
        (lambda t: torch._addmm_activation(t(3), t(2, 4), t(4, 3)), "bias=1 activation=relu"),
    ],
)
def test_matmuls_keep_what_blas_would_see(traced, work, words):
    [item] = read(traced(lambda: work(torch.ones)))
    assert ([item.problem], item.count) == (problems(f"matmul m=2 n=3 k=4 dtype=fp32 {words}"), 1)


def test_a_result_of_another_dtype(traced):
    a, b = (torch.ones(shape, dtype=torch.bfloat16, device="meta") for shape in ((2, 4), (4, 3)))
    assert labels(traced(lambda: torch.mm(a, b, out_dtype=torch.float32))) == ["matmul m2 n3 k4 nn bf16>fp32"]


def test_products_that_are_left_out_are_counted(traced):
    x, m = torch.ones(1, 2, 8, 8), torch.ones(2, 2)
    attention = nn.functional.scaled_dot_product_attention
    path = traced(lambda: (m @ m, m.long() @ m.long(), m[:0] @ m, m.to_sparse() @ m, attention(x, x, x)))
    items, warnings = read_and_warnings(path, direction="all")
    assert len(items) == 1
    for text in (
        "unsupported dtype (1 long",
        "no elements",
        "1 aten::_scaled_dot",
        "sparse aten::",
        "changes nothing",
    ):
        assert text in warnings


def test_a_trace_without_shapes_says_how_to_record_them(traced):
    with pytest.raises(InputError, match=r"aten::mm has no shapes.*record_shapes=True"):
        read(traced(lambda: torch.ones(2, 2) @ torch.ones(2, 2), record_shapes=False))


def test_older_traces(saved):
    items, warnings = read_and_warnings(saved(TRACE))
    assert [row[1] for row in rows(items)] == ["conv 2x4x8 k6 3 s2 p1 fp16 nwc", "matmul m2 n3 k4 nn fp32"]
    assert "no strides" in warnings
    items, warnings = read_and_warnings(saved(TRACE.replace("Concrete Inputs", "Other")))
    assert len(items) == 1
    assert "no stride or padding in the trace" in warnings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TRACE[:200], "not a whole torch.profiler trace"),
        ('{"traceEvents": [{"name": "gemm_kernel"}]}', "no PyTorch operators"),
        (gzip.compress(TRACE.encode())[:-20], "gzipped, but cut short"),
        (gzip.compress(b" " * 2**21), "at most 1 MiB, unpacked"),
    ],
    ids=["cut", "kernels", "cut gzip", "large gzip"],
)
def test_bad_traces(saved, monkeypatch, content, message):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 2**20)
    with pytest.raises(InputError, match=message):
        read(saved(content))


def test_products_that_other_operators_hold_are_counted_and_not_misread(traced):
    functional, one = nn.functional, torch.ones(())
    a, b = (torch.ones(rows, 16).to(torch.float8_e4m3fn) for rows in (32, 48))
    scale, lstm, m = (one, functional.ScalingType.TensorWise), nn.LSTM(8, 16), torch.ones(2, 2)
    path = traced(lambda: (m @ m, functional.scaled_mm(a, b.t(), *scale, *scale), lstm(torch.ones(5, 2, 8))))
    items, warnings = read_and_warnings(path)
    assert len(items) == 1
    assert "aten::_scaled_mm_v2" in warnings and "rnn_layer" in warnings


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_torch_compile_traces_does_not_count(traced, dynamic):
    torch.compiler.reset()
    layer = torch.compile(nn.Linear(20, 3), backend="aot_eager", dynamic=dynamic)
    items, warnings = read_and_warnings(traced(lambda: layer(torch.ones(2, 20)).square().sum().backward()))
    assert [row[1:] for row in rows(items)] == [
        ("matmul m2 n3 k20 nt fp32 +bias", 1),
        ("matmul m3 n20 k2 tn fp32", 1),
    ]
    assert not warnings


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda t: torch.vmap(torch.mm)(t(7, 2, 4), t(7, 4, 3)), "m=2 batch=7"),
        (lambda t: torch.vmap(nn.Linear(4, 3))(t(7, 2, 4)), "m=14 trans_b=1"),
        (lambda t: torch.vmap(torch.baddbmm)(t(7, 5, 2, 3), t(7, 5, 2, 4), t(7, 5, 4, 3)), "m=2 batch=35"),
    ],
)
def test_a_product_under_vmap_has_the_whole_batch(traced, work, words):
    [item] = read(traced(lambda: work(torch.ones)))
    assert ([item.problem], item.count) == (problems(f"matmul n=3 k=4 dtype=fp32 {words}"), 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_product_of_nested_tensors_is_counted_as_skipped(traced):
    m = torch.ones(2, 2)
    nested = torch.nested.nested_tensor([m, torch.ones(3, 3)])
    items, warnings = read_and_warnings(traced(lambda: (m @ m, torch.bmm(nested, nested))))
    assert [item.count for item in items] == [1]
    assert "1 nested or symbolic aten::bmm" in warnings
