"""Workloads that use much of what the readers take."""

TOML = """# Our layers
[defaults]
dtype = "bf16"
batch = 4

[[conv]]
name = "stem [[1]]"
in_channels = 3
h = 8
w = 9
k = 6
kernel = 3
stride = [2, 1]
pad = [[0, 1], 1]
bias = true

[[matmul]]
m = 2
n = 3
k = 4
count = 5
"""
CONV = "conv n=2 c=4 h=8 w=9 k=6 r=3 s=3"
UNUSUAL = [
    f"{CONV} pad=0:1 stride=2x1 dilation=1x2 groups=2 bias=1 residual=1 activation=leaky_relu slope=0.2",
    f"{CONV} transposed=1 stride=3 pad=1 output_padding=2x1 activation=gelu",
    f"{CONV} layout=nhwc:nchw:nchw",
    "conv c=1 w=9 k=4 s=3 layout=nchw",
    "matmul m=1 n=3 k=4 bias=1 residual=1",
    "matmul m=2 n=3 k=4 batch_a=5x1 batch_b=6 trans_a=1",
    "matmul m=2 n=3 k=4 batch_a=1",
    "matmul m=2 n=3 k=4 dtype=bf16 out_dtype=fp32 bias=1",
    "matmul m=2 n=3 k=4 batch=5 trans_b=1 lda=8 ldb=16 ldc=32",
]
CUTLASS = """Problem,Provider,OperationKind,Operation,gemm_kind,m,n,k,A,B,C,D,beta,split_k_slices,batch_count
1,CUTLASS,gemm,small_tiles,universal,2,3,4,f16:row,f16:row,f32:column,f32:column,1,2,5
1,CUTLASS,gemm,large_tiles,universal,2,3,4,f16:row,f16:row,f32:column,f32:column,1,2,5
2,CUTLASS,gemm,no_addend,universal,2,3,4,bf16:column,bf16:row,void:row,bf16:row,0,1,1
3,CUTLASS,gemm,four_bits,universal,2,3,4,s4:row,s4:column,f16:row,f16:row,0,1,1
4,CUTLASS,spgemm,sparse,universal,2,3,4,f16:row,f16:column,f16:row,f16:row,0,1,1
"""
CUBLASLT = (
    "[2026-02-03 10:00:00][cublasLt][7][Trace][cublasLtMatmul] A=0X100 Adesc=[type=R_16F rows=4 cols=3 ld=4] "
    "B=0X200 Bdesc=[type=R_16F rows=4 cols=2 ld=8] C=0X300 Cdesc=[type=R_16F rows=3 cols=2 ld=3] D=0X300 "
    "Ddesc=[type=R_16F rows=3 cols=2 ld=3] computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T "
    "epilogue=EPILOGUE_RELU_BIAS biasPointer=0x400] algo=[algoId=6] workSpace=0X0 beta=0 outOfPlace=0\n"
)
# Version 1, before the frontend has inferred anything.
FRONTEND = """{"context": {"io_data_type": "BFLOAT16"}, "json_version": "1.0", "nodes": [
{"tag": "CONV_FPROP", "inputs": {"X": "image", "W": "filter"}, "outputs": {"Y": "sum"},
 "pre_padding": [0, 1], "post_padding": [1, 1], "stride": [2, 1], "dilation": [1, 1]},
{"tag": "POINTWISE", "mode": "MUL", "inputs": {"IN_0": "sum", "IN_1": "half"}, "outputs": {"OUT_0": "y"}}],
"tensors": {"image": {"data_type": null, "dim": [2, 4, 8, 9], "stride": [288, 1, 36, 4]},
"filter": {"data_type": "NOT_SET", "dim": [6, 2, 3, 3], "stride": [18, 1, 6, 2]},
"half": {"dim": [1], "stride": [1], "pass_by_value": {"index": 3, "value": "3F000000"}},
"sum": {"dim": [], "stride": [], "is_virtual": true}, "y": {"data_type": "FLOAT", "dim": [], "stride": []}}}
"""
# As PyTorch wrote it before it recorded strides.
TRACE = """{"traceEvents": [{"name": "aten::_convolution", "pid": 1, "tid": "1", "ts": 5, "dur": 9, "args": {
"Input Dims": [[2, 4, 8], [6, 4, 3], [], [], [], [], [], [], []],
"Input type": ["c10::Half", "c10::Half", "", "ScalarList", "ScalarList", "ScalarList", "Scalar", "ScalarList",
"Scalar"], "Concrete Inputs": ["", "", "", "[2]", "[1]", "[1]", "False", "[0]", "1"]}},
{"name": "aten::cudnn_convolution", "pid": 1, "tid": "1", "ts": 5, "dur": 8},
{"name": "aten::mm", "pid": 1, "tid": "2", "ts": 6, "dur": 1,
"args": {"Input Dims": [[2, 4], [4, 3]], "Input type": ["float", "float"]}}]}
"""
