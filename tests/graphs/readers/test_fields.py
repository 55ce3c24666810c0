import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graphs.readers.sources import labels, read
from tuner.graphs.builder import Graph
from tuner.graphs.describe import describe
from tuner.graphs.errors import InputError
from tuner.graphs.readers.spellings import FIELDS, OPS
from tuner.graphs.workload import Defaults

CONV = "conv n=2 c=4 h=8 w=9 k=6 r=3 s=3"
TABLE = """n,c,h,w,k,r,s,pad_h,pad_w,stride_h,stride_w
4,1,40,70,32,5,20,0,1,2,3
8,16,7,7,8,1,1,3,3,2,2
4,1,40,70,32,5,20,0,1,2,3
"""


@pytest.mark.parametrize(
    ("line", "label"),
    [
        (CONV, "conv 2x4x8x9 k6 3x3 fp16 nhwc"),
        ("conv c=4 w=9 k=6 s=2 pad=same layout=nchw", "conv 1x4x9 k6 2 p0:1 fp16 ncw"),
        ("conv c=4 d=5 h=8 w=9 k=6 t=1 r=2 s=3 stride=1x2x3", "conv 1x4x5x8x9 k6 1x2x3 s1x2x3 fp16 ndhwc"),
        (f"{CONV} pad=1 pad_w=0:2 dilation=2 g=2 DTYPE=bf16", "conv 2x4x8x9 k6 3x3 p1x0:2 d2 g2 bf16 nhwc"),
        (
            f"{CONV} bias=1 residual=yes activation=silu",
            "conv 2x4x8x9 k6 3x3 fp16 nhwc +bias +residual +silu",
        ),
        (f"{CONV} activation=Hard_Swish", "conv 2x4x8x9 k6 3x3 fp16 nhwc +hardswish"),
        (f"{CONV} activation=clamp:-1.5:", "conv 2x4x8x9 k6 3x3 fp16 nhwc +clamp"),
        (f"{CONV} direction=wgrad", "wgrad 2x4x8x9 k6 3x3 fp16 nhwc"),
        (CONV.replace("conv", "conv_dgrad"), "dgrad 2x4x8x9 k6 3x3 fp16 nhwc"),
        (f"{CONV} transposed=1 stride=2 output_padding=1x0", "dgrad 2x6x18x19 k4 3x3 s2 fp16 nhwc"),
        ("conv c=1 h=8 w=8 k=4 r=3 s=3 layout=nchw", "conv 1x1x8x8 k4 3x3 fp16 nchw"),
        ("matmul m = 2, n = 3, k = 4", "matmul m2 n3 k4 nn fp16"),
        ("matmul m=2 n=3 k=4 batch=5 trans_a=1 dtype=float32 bias=1", "matmul b5 m2 n3 k4 tn fp32 +bias"),
    ],
)
def test_one_problem_in_words(line, label):
    assert labels(line) == [label]


def test_defaults_fill_in_only_what_is_unsaid():
    defaults = {"dtype": "bf16", "layout": "nchw", "batch": 7, "direction": "dgrad"}
    assert labels("conv c=4 w=9 k=6 s=2", **defaults) == ["dgrad 7x4x9 k6 2 bf16 ncw"]
    assert labels(f"{CONV} dtype=half layout=nhwc direction=fprop", **defaults) == labels(CONV)


def test_gradients_are_named_and_have_no_epilogue():
    items = read(f"{CONV} bias=1 name='my layer' count=3", direction="all")
    assert [(item.name, item.problem.op, len(item.problem.epilogue), item.count) for item in items] == [
        ("my layer", "conv_fprop", 1, 3),
        ("my layer/dgrad", "conv_dgrad", 0, 3),
        ("my layer/wgrad", "conv_wgrad", 0, 3),
    ]


def test_the_gradients_of_a_transposed_convolution():
    forward, dgrad, wgrad = (item.problem for item in read(f"{CONV} transposed=1 stride=2", direction="all"))
    assert (dgrad.op, dgrad.a, dgrad.out) == ("conv_fprop", forward.out, forward.a)
    assert (wgrad.op, wgrad.out) == ("conv_wgrad", forward.b)


def test_a_broadcast_operand_has_a_gradient_for_each_product():
    assert labels("matmul m=2 n=3 k=4 batch=5 batch_b=1 direction=wgrad") == ["matmul b5 m4 n3 k2 tn fp16"]


def test_the_gradients_of_a_linear_layer():
    assert labels("matmul m=2 n=3 k=4 trans_b=1", direction="all") == [
        "matmul m2 n3 k4 nt fp16",
        "matmul m2 n4 k3 nn fp16",
        "matmul m3 n4 k2 tn fp16",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{CONV} strde=2", "unknown key 'strde'; did you mean 'stride'"),
        (f"{CONV} n=3", "'n' is given twice"),
        (f"{CONV} pad", "'pad' has no value"),
        (f"{CONV} pad=1,2", "as in pad=2x1"),
        (f"{CONV} pad_d=1", "pad_d does not apply to a 2-D convolution"),
        (f"{CONV} batch=3", "n and batch both give"),
        (f"{CONV} groups=4", "groups=4 must divide"),
        (f"{CONV} dilation=5", "more than the padded input"),
        (f"{CONV} output_padding=1", "only to a transposed"),
        (f"{CONV} bias=2", "bias must be 0 or 1"),
        (f"{CONV} bias=1 direction=dgrad", "belong to the forward pass"),
        (f"{CONV} name='open", "left open"),
        ("conv_wgrad c=4 w=9 k=6 s=2 direction=dgrad", "contradicts"),
        ("conv c=4 h=8 k=6 r=3", "give w, s"),
        ("matmul m=0 n=3 k=4", "m must be at least 1"),
        ("matmull m=2 n=3 k=4", "did you mean 'matmul'"),
        ("m=2 n=3 k=4", "starts with its operation"),
        ("conv", "in quotes"),
        ("resnet-50", "did you mean 'resnet50'"),
        ("missing.csv", "missing.csv: no such file"),
        (".", "cannot be read"),
    ],
)
def test_bad_sources_are_refused_with_the_cause(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


@pytest.mark.parametrize(
    "defaults",
    [{"dtype": "int32"}, {"scale": "block"}, {"layout": "hwcn"}, {"batch": 0}, {"direction": "up"}],
)
def test_bad_defaults_are_refused(defaults):
    with pytest.raises(InputError, match=next(iter(defaults))):
        Defaults(**defaults)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        TABLE.replace(",", "; ").upper(),
        TABLE.replace("\n", ",\n").replace("32", "32.0") + ',,,\n\n# a 3" filter\n',
    ],
)
def test_a_table_of_convolutions_however_it_was_saved(saved, content):
    assert [(item.name, describe(item.problem), item.count) for item in read(saved(content))] == [
        ("layers:2", "conv 4x1x40x70 k32 5x20 s2x3 p0x1 fp16 nhwc", 2),
        ("layers:3", "conv 8x16x7x7 k8 1x1 s2 p3 fp16 nhwc", 1),
    ]


def test_a_table_of_matmuls_is_row_major(saved):
    items = read(saved("m,n,k,trans_a,trans_b\n2,3,4,0,0\n2,3,4,1,0\n2,3,4,0,1\n"))
    assert [(item.problem.a.strides, item.problem.b.strides) for item in items] == [
        ((4, 1), (3, 1)),
        ((1, 2), (3, 1)),
        ((4, 1), (1, 4)),
    ]


def test_a_table_may_mix_operations_and_sources_merge(saved):
    table = saved("name,m,n,k,c,w,s,count\n#1,2,3,4,,,,5\nstem,,2,6,4,9,3,\n")
    items = read(table, "matmul m=2 n=3 k=4")
    assert [(item.name, item.problem.op, item.count) for item in items] == [
        ("#1", "matmul", 6),
        ("stem", "conv_fprop", 1),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no problem"),
        ("2,3,4\n", "line 1: the table has no header"),
        ("m,n,k,trans_aa\n2,3,4,1\n", "line 1: unknown column 'trans_aa'; did you mean 'trans_a'"),
        ("m,n,k\n\n2,3\n", "line 3: the row has 2 cells"),
        ("m,n,k\n2,1,024,4\n", "line 2: the row has 4 cells"),
        ("m,n,k\n2,1.000,4\n", "line 2: n is '1.000'"),
        ("m,n,k\n,3,4\n", "line 2: a matmul needs m, n, k; give m"),
        ("m,n,k\n#N/A,3,4\n", "line 2: m is '#N/A'"),
        ('m,n,k\n"2,3,4\n', "not valid CSV"),
        ("name,m,n,k\nTotal,2,3,4\n", "line 2: .* totals"),
        (TABLE.replace("\n8,", "\n,"), "line 3: n is empty"),
        (TABLE.replace("2,2\n", "2,\n"), "line 3: stride_w is empty"),
        (TABLE.replace(",stride_w", ""), "line 1: the column stride_w is missing"),
        (b"\x7fELF\x02\x00\x00", "neither text nor"),
        ('{"m": 2', "line 1: this is not valid JSON"),
    ],
)
def test_bad_files_are_refused_with_the_file_and_the_cause(saved, content, message):
    with pytest.raises(InputError, match=f"layers.csv: .*{message}"):
        read(saved(content))


def test_a_graph_file_is_read_as_it_is(saved):
    problem = read(f"{CONV} activation=relu")[0].problem
    [item] = read(saved(Graph.from_problem(problem).to_json(), "block.json"), dtype="fp32", direction="all")
    assert (item.name, item.problem) == ("block", problem)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(OPS)),
    st.sampled_from([{"m": 2, "n": 3, "k": 4}, {"c": 4, "h": 8, "w": 8, "k": 4, "r": 3, "s": 3}]),
    st.dictionaries(
        st.sampled_from(FIELDS),
        st.sampled_from(["0", "1", "2", "-1", "1x2", "0:1", "same", "all", "9" * 19]) | st.text(max_size=4),
        max_size=2,
    ),
)
def test_any_line_gives_problems_or_an_input_error(op, sizes, changes):
    line = " ".join([op, *(f"{key}={value}" for key, value in (sizes | changes).items())])
    try:
        assert all(labels(line))
    except InputError as error:
        assert str(error).startswith(line)
