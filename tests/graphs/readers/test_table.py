import gc

import pytest

from tests.graphs.readers.sources import labels, read, read_and_warnings, rows
from tuner.graphs.errors import InputError
from tuner.graphs.readers import reading

CONV = "conv 8x1024x14x12 k64 3x3 s2 p1 bf16 nhwc"


@pytest.mark.parametrize(
    "content",
    [
        "Batch,In Channels,Height,Width,outChannels,kernel_size,stride,padding,Precision\n"
        '8,"1,024",14,12,64,"(3, 3)",2,1,torch.bfloat16',
        "sep=;\nmb;ic;ih;iw;oc;kh;kw;sh;sw;ph;pw;dt\n8,0;1 024;14;12;64;3;3;2;2;1;1;BF16",
        "# n,c,h,w,k,r,s,u,v,pad,dtype\n8.000000000000000000e+00,1024,14,12,64,3,3,2,2,1,bf16",
        "| n | c | h | w | k | kernel | stride | pad | type |\n"
        "|---|--|-|-|-|-|-|-|-|\n|8|1024|14|12|64|3x3|2|1|bf16|",
        "```\nN,C,H,W,K,R,S,P,Q,pad,stride,dtype\n8,1024,14,12,64,3,3,7,6,1,2,bf16\n```",
        "n,c,h,w,k,r,s,pad,stride,dtype\r8,1024,14,12,64,3,3,1,2,bf16".encode("utf-16-le"),
        "name,n,c,h,w,k,r,s,pad,stride,dtype\ncafé,8,1024,14,12,64,3,3,1,2,bf16".encode("cp1252"),
    ],
)
def test_other_names_and_spellings(saved, content):
    assert labels(saved(content)) == [CONV]


def test_all_that_is_left_out_is_counted(saved):
    table = """Layers of our model, second draft

,op,m,n,k,dtype,time_ms,Notes
0,matmul,2,3,4,half,0.1,"from MIOpenDriver conv -n 1
# and more"
1,softmax,,,,half,0.1,
2,matmul,2,3,4,int4,0.1,
3,gemm,2,3,4,float4_e2m1fn,0.1,
,op,m,n,k,dtype,time_ms,Notes
4,matmul,2,3,4,tf32,0.1,
"""
    items, warnings = read_and_warnings(saved(table))
    assert rows(items) == [
        ("layers:4", "matmul m2 n3 k4 nn fp16", 1),
        ("layers:10", "matmul m2 n3 k4 nn fp32", 1),
    ]
    assert [line.split(": ", 1)[1] for line in warnings.splitlines()] == [
        "skipped 1 line: text above the header (line 1)",
        "skipped 1 line: no convolution or matmul (1 softmax; line 6)",
        "skipped 2 lines: unsupported dtype (1 int4, 1 float4_e2m1fn; the first is line 7)",
        "skipped 1 line: the header again (line 9)",
        "ignored the columns '', 'time_ms', 'Notes'",
        "tf32 is read as float32; pass --allow-tf32 to let it be computed in TF32",
    ]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("strde", "2", "line 1: .*did you mean 'stride'"),
        ("gruops", "2", "did you mean 'groups'"),
        ("pda", "1", "did you mean 'pad'"),
        ("bais", "1", "did you mean 'bias'"),
        ("pad_left", "1", "did you mean 'pad'"),
        ("p", "1", "a padding or a size"),
        ("l", "2", "may be a size"),
        ("in_channels", "4", "'c' is given twice"),
        ("kernel", "3", "both give the filter's size"),
        ("out_w", "9", "line 2: out_w is 9, but the rest gives 7"),
        ("dtype", "flaot16", "line 2: dtype 'flaot16'"),
        ("dtype", "uint8", "no problem to tune; skipped 1 line: unsupported dtype"),
        ("op", "cnov", "line 2: .*did you mean 'conv'"),
        ("count", "0", "count must be at least 1"),
        ("n", "-2", "n must be at least 1"),
        ("n", "2.5", "n is '2.5'"),
        ("n", "1.23E+05", "whole number"),
        ("n", "9" * 18, "too large"),
    ],
)
def test_what_could_change_the_problem_is_refused(saved, column, value, message):
    with pytest.raises(InputError, match=message):
        read(saved(f"c,w,k,s,{column}\n4,9,6,3,{value}\n"))


def test_the_limits_on_size_and_count(saved, monkeypatch):
    path = saved("m,n,k\n1,1,1\n2,2,2\n1,1,1\n3,3,3\nnever read\n")
    monkeypatch.setattr(reading, "MAX_PROBLEMS", 2)
    with pytest.raises(InputError, match=r"line 5: .* at most 2 distinct problems"):
        read(path)
    with path.open("r+b") as file:
        file.truncate(reading.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="at most 256 MiB"):
        read(path)


@pytest.mark.parametrize(
    ("column", "value", "field"),
    [
        ("mode", "trans", "transposed"),
        ("type", "depthwise", "groups"),
        ("pass", "backward", "direction"),
        ("phase", "wgrad", "direction"),
        ("input", "torch.float32", "dtype"),
        ("order", "NCHW", "layout"),
    ],
)
def test_a_column_whose_values_change_the_problem_is_not_ignored(saved, column, value, field):
    with pytest.raises(InputError, match=f"line 1: the column '{column}' holds '{value}'.*'{field}'"):
        read(saved(f"c,w,k,s,{column}\n4,9,6,3,\n4,9,6,3,{value}\n"))


def test_such_a_column_is_ignored_beside_the_one_that_settles_it(saved):
    assert labels(saved("m,n,k,dtype,accumulate\n2,3,4,CUDNN_DATA_HALF,fp32")) == ["matmul m2 n3 k4 nn fp16"]


def test_a_type_that_cannot_be_tuned_is_not_read_as_the_default(saved):
    with pytest.raises(InputError, match="no problem to tune; skipped 2 lines: unsupported dtype"):
        read(saved("m,n,k,type\n2,3,4,int4\n2,3,5,fp64\n"))


def test_transposes_as_blas_names_them(saved):
    assert labels(saved("m,n,k,opA,opB\n2,3,4,N,T")) == ["matmul m2 n3 k4 nt fp16"]


@pytest.mark.parametrize("op", ["fc", "aten::addmm", "depthwise"])
def test_a_product_under_another_name_is_not_skipped(saved, op):
    with pytest.raises(InputError, match=r"line 3: op .* is not known"):
        read(saved(f"op,m,n,k\ngemm,2,3,4\n{op},2,3,5"))


def test_rows_that_differ_only_in_their_sizes(saved):
    table = "n,c,w,k,s,stride,pad,out_w\n1,2,8,4,3,2,same,4\n5,6,9,7,3,2,same,5\n"
    assert labels(saved(table)) == ["conv 1x2x8 k4 3 s2 p0:1 fp16 nwc", "conv 5x6x9 k7 3 s2 p1 fp16 nwc"]
    with pytest.raises(InputError, match="line 4: out_w is 5, but the rest gives 6"):
        read(saved(table + "5,6,11,7,3,2,same,5"))


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_garbage_collector_is_left_as_it_was(saved, switch):
    switch()
    with pytest.raises(InputError):
        read(saved("m,n,k\n0,0,0"))
    is_enabled = gc.isenabled()
    gc.enable()
    assert is_enabled == (switch is gc.enable)
