"""The real libraries write what is read here. They open their logs once, so those come from a new process."""

import json
import os
import subprocess
import sys

import pytest

from tests.graphs.readers.samples import CONV, CUBLASLT, FRONTEND
from tests.graphs.readers.sources import labels, read, read_and_warnings, rows
from tuner.graphs.errors import InputError
from tuner.providers.cudnn.library import frontend

PROBLEMS = [
    f"{CONV} pad=0:1 stride=2x1 dilation=1x2 groups=2 bias=1 activation=leaky_relu slope=0.2",
    f"{CONV} direction=dgrad stride=2 layout=nchw dtype=bf16",
    f"{CONV} direction=wgrad groups=2 out_dtype=fp32",
    "matmul m=8 n=16 k=32 trans_b=1 ldc=24 residual=1 activation=silu",
    "matmul m=8 n=16 k=32 batch=3 activation=gelu_tanh dtype=fp32",
    *(f"{CONV} activation={name}" for name in ("relu", "relu6", "clamp:-1:0.5", "clamp::2", "clamp:1:")),
]
BUILD_GRAPHS = """
import sys
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults
from tuner.providers.cudnn.lowering import frontend_graph, lower
from tuner.providers.cudnn.planner import Planner

planner = Planner.for_profile("h100")
for item in read_workloads(sys.argv[1:], Defaults()):
    print(frontend_graph(lower(item.problem), **planner._target))
"""
# Without a GPU the search fails, but only after it is logged.
SEARCH_KERNELS = """
from ctypes import byref, c_int, c_int64, c_void_p, create_string_buffer, sizeof
from tuner.providers.cudnn.library import cublaslt, frontend

frontend()  # loads NVIDIA's libraries

def made(kind, *arguments, attributes=()):
    handle = c_void_p()
    getattr(cublaslt(), f"cublasLt{kind}Create")(byref(handle), *arguments)
    for key, value in attributes:
        getattr(cublaslt(), f"cublasLt{kind}SetAttribute")(handle, key, byref(value), c_int64(sizeof(value)))
    return handle

def matrix(rows, columns, leading, offset, order):
    attributes = [(1, c_int(order)), (5, c_int(5)), (6, c_int64(offset))]
    return made("MatrixLayout", 14, *map(c_int64, (rows, columns, leading)), attributes=attributes)

for order, epilogue, sizes in (
    (0, 36, [(32, 16, 32, 0), (32, 8, 40, 320), (16, 8, 16, 128)]),
    (1, 2, [(32, 8, 8, 256), (32, 16, 16, 512), (8, 16, 16, 128)]),
):
    a, b, c = (matrix(*each, order) for each in sizes)
    product = made("MatmulDesc", 68, 0, attributes=[(3, c_int(1)), (7, c_int(epilogue))])
    cublaslt().cublasLtMatmulAlgoGetHeuristic(
        made(""), product, a, b, c, c, made("MatmulPreference"), 1, create_string_buffer(999), byref(c_int())
    )
"""


def printed(program, *arguments, **variables):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout


def problems(*sources):
    return [(item.problem, item.count) for item in read(*sources)]


def test_the_frontends_json_and_log_give_back_the_problems(saved, tmp_path):
    log = tmp_path / "frontend.log"
    graphs = printed(BUILD_GRAPHS, *PROBLEMS, CUDNN_FRONTEND_LOG_INFO="1", CUDNN_FRONTEND_LOG_FILE=str(log))
    assert problems(saved(graphs)) == problems(log) == problems(*PROBLEMS)


def test_what_the_python_graph_prints(saved):
    cudnn = frontend()
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, compute_data_type=cudnn.data_type.FLOAT)
    x, w = graph.tensor([2, 4, 8, 9], [288, 72, 9, 1]), graph.tensor([6, 4, 3, 3], [36, 9, 3, 1])
    y = graph.conv_fprop(x, w, padding=[1, 1], stride=[1, 1], dilation=[1, 1])
    y = graph.leaky_relu(graph.bias(y, graph.tensor([1, 6, 1, 1], [6, 1, 1, 1])), negative_slope=0.2)
    graph.exp(y).set_output(True)
    items, warnings = read_and_warnings(saved(repr(graph)))
    assert (
        items[0].problem
        == read(f"{CONV} pad=1 layout=nchw bias=1 activation=leaky_relu slope=0.2")[0].problem
    )
    assert "1 node: no convolution or matmul (1 POINTWISE; node 4 of the graph at line 1)" in warnings


def test_a_clipped_relu_that_the_python_graph_prints(saved):
    cudnn = frontend()
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, compute_data_type=cudnn.data_type.FLOAT)
    y = graph.matmul(graph.tensor([1, 2, 4], [8, 4, 1]), graph.tensor([1, 4, 3], [12, 3, 1]))
    graph.relu(y, lower_clip=0.0, upper_clip=6.0).set_output(True).set_data_type(cudnn.data_type.FLOAT)
    assert problems(saved(repr(graph))) == problems("matmul m=2 n=3 k=4 activation=relu6 out_dtype=fp32")


def test_a_graph_in_an_error_message_with_nothing_inferred(saved):
    [item] = read(saved(f"Failed to build\nwith the json: {FRONTEND} and so on"))
    assert rows([item]) == [("layers:2", "conv 2x4x8x9 k6 3x3 s2x1 p0:1x1 g2 bf16>fp32 nhwc +scale", 1)]
    assert item.problem.epilogue[0].value == 0.5


def test_a_graph_that_was_saved_again_in_another_order(saved):
    reordered = json.dumps(dict(reversed(json.loads(FRONTEND).items())))
    assert problems(saved(reordered)) == problems(saved(FRONTEND))


def test_what_cublaslt_logs_of_batches_orders_and_epilogues(saved):
    assert problems(saved(printed(SEARCH_KERNELS, CUBLASLT_LOG_LEVEL="5"))) == problems(
        "matmul m=8 n=16 k=32 batch=5 batch_b=1 trans_b=1 lda=40 dtype=bf16 bias=1 activation=gelu_tanh",
        "matmul m=8 n=16 k=32 batch=5 trans_a=1 dtype=bf16 activation=relu",
    )


def test_a_cublaslt_log_counts_calls_and_not_searches(saved):
    search = CUBLASLT.replace("[Trace][cublasLtMatmul]", "[Api][cublasLtMatmulAlgoGetHeuristic]")
    wide = CUBLASLT.replace("R_16F rows=3", "R_32F rows=3").replace("beta=0", "beta=1")
    log = [
        search,
        CUBLASLT,
        CUBLASLT.replace("LtMatmul", "LtHSHMatmul"),
        wide,
        CUBLASLT.replace("16F", "64F"),
    ]
    items, warnings = read_and_warnings(saved("".join(log)))
    words = "matmul m=2 n=3 k=4 trans_b=1 lda=8 bias=1 activation=relu"
    assert [(i.problem, i.count) for i in items] == problems(
        words, words, f"{words} residual=1 out_dtype=fp32"
    )
    assert "unsupported dtype (1 R_64F; line 5)" in warnings


def test_a_log_of_both_libraries_says_so(saved):
    path = saved(FRONTEND + CUBLASLT)
    assert "again with --format cublaslt" in read_and_warnings(path)[1]
    assert labels(path, format="cublaslt") == labels(saved(CUBLASLT, "alone"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FRONTEND[:300], "line 1: this graph is cut short"),
        (FRONTEND.replace('"W": "filter"', '"W": "lost"'), "no tensor 'lost'"),
        (FRONTEND.replace("BFLOAT16", "FP4_E2M1"), "unsupported dtype"),
        (CUBLASLT[:200], "line 1: the descriptor of D is missing"),
    ],
    ids=["cut graph", "tensor", "dtype", "cut line"],
)
def test_bad_records(saved, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text))


def test_calls_that_share_a_line_are_all_read(saved):
    calls = [
        CUBLASLT.replace(" outOfPlace=0", ""),
        CUBLASLT.replace("EPILOGUE_RELU_BIAS", "EPILOGUE_DEFAULT"),
    ]
    apart = labels(saved("".join(calls), "apart"))
    assert labels(saved("".join(map(str.strip, calls)))) == apart and len(apart) == 2
