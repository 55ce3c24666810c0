"""Tables as other tools and their users write them."""

import pytest

from tests.graphs.readers.samples import CUTLASS
from tests.graphs.readers.sources import labels, read, read_and_warnings, rows
from tuner.graphs.errors import InputError

SCALE_SIM = (
    "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, Strides,\n"
)


@pytest.mark.parametrize(
    ("table", "label", "warning"),
    [
        ("m,n,k,dtype,output_dtype\n2,3,4,half,torch.float32", "matmul m2 n3 k4 nn fp16>fp32", ""),
        ("m,n,k,in_dtype,outdtype\n2,3,4,bf16,bf16", "matmul m2 n3 k4 nn bf16", ""),
        ("c,w,k,s,out_dtype,direction\n4,9,6,3,fp32,wgrad", "wgrad 1x4x9 k6 3 fp16>fp32 nwc", ""),
        ("m,n,k,a_t,b_t,fp32 time (usec)\n2,3,4,0,1,9", "matmul m3 n2 k4 tn fp16", "DeepBench's headings"),
        ("m,n,k,a_t,b_t,layout\n2,3,4,0,1,row_major", "matmul m2 n3 k4 nt fp16", "DeepBench's headings"),
        ("m,n,k,transA,transB\n2,3,4,N,T", "matmul m2 n3 k4 nt fp16", "taken as row-major"),
        ("m,n,k,lda,bias,layout\n2,3,4,2,2,column_major", "matmul m3 n2 k4 nn fp16 +bias", ""),
        ("m,n,k,kernel,GROUP_SIZE_M\n2,3,4,tiled,8", "matmul m2 n3 k4 nn fp16", "'kernel', 'GROUP_SIZE_M'"),
        ("c,w,k,s,kernelId,group_idx\n4,9,6,3,7,2", "conv 1x4x9 k6 3 fp16 nwc", "'kernelId', 'group_idx'"),
        ("c,w,k,s,bias\n4,9,6,3,[6]", "conv 1x4x9 k6 3 fp16 nwc +bias", ""),
        ("m,n,k,bias\n2,3,4,None", "matmul m2 n3 k4 nn fp16", ""),
        (SCALE_SIM + "wide, 8, 9, 1, 3, 4, 6, 2,", "conv 1x4x8x9 k6 1x3 s2 fp16 nhwc", ""),
        (SCALE_SIM + "DP_1, 8, 9, 3, 3, 4, 2, 1,", "conv 1x4x8x9 k8 3x3 g4 fp16 nhwc", ""),
    ],
)
def test_a_row_and_what_is_said_about_it(saved, table, label, warning):
    items, warnings = read_and_warnings(saved(table))
    assert [row[1] for row in rows(items)] == [label]
    assert warning in warnings if warning else not warnings


def test_a_second_dtype_that_differs_is_not_ignored(saved):
    items, warnings = read_and_warnings(
        saved("m,n,k,dtype,weights\n2,3,4,bf16,bf16\n2,3,5,bf16,int4\n2,3,6,bf16,fp32")
    )
    assert [item.problem.sum_length for item in items] == [4]
    assert "unsupported dtype (1 int4" in warnings
    assert "a second dtype, in a column other than out_dtype (1 fp32; line 4)" in warnings


@pytest.mark.parametrize("table", ['m,n,k,why\n1,2,3,"\n4,5,6,"\n', 'm;why;n;k\n1;";2;3\n4;";5;6\n'])
def test_ditto_marks_do_not_hide_rows(saved, table):
    with pytest.raises(InputError, match=r"line 2: .*spans lines.*ditto marks"):
        read(saved(table))


def test_cutlass_matmuls_count_once_however_many_kernels_ran(saved):
    items, warnings = read_and_warnings(saved(CUTLASS))
    assert rows(items) == [
        ("layers:2", "matmul b5 m3 n2 k4 tt fp16>fp32 +residual", 1),
        ("layers:4", "matmul m2 n3 k4 tn bf16", 1),
    ]
    assert "unsupported dtype (1 s4" in warnings
    assert "not read (1 spgemm" in warnings


def test_cutlass_convolutions(saved):
    table = """OperationKind,Operation,conv_kind,n,h,w,c,k,r,s,p,q,g,pad_h,pad_w,Activation,Filter,Output
conv2d,one,fprop,2,8,9,4,6,3,3,8,7,1,1,0,f16:nhwc,f16:nhwc,f16:nhwc
conv2d,two,wgrad,2,8,9,4,6,3,3,8,7,1,1,0,f16:nhwc,f32:nhwc,f16:nhwc"""
    assert labels(saved(table), layout="nchw") == [
        "conv 2x4x8x9 k6 3x3 p1x0 fp16 nhwc",
        "wgrad 2x4x8x9 k6 3x3 p1x0 fp16>fp32 nhwc",
    ]
