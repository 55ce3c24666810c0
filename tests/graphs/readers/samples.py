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
    "matmul m=2 n=3 k=4 batch=5 trans_b=1 lda=8 ldb=16 ldc=32",
]
