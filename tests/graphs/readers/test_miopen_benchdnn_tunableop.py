import pytest

from tests.graphs.readers.sources import labels, read, read_and_warnings, rows
from tuner.graphs.errors import InputError

SIZES = "-n 2 -c 4 -H 8 -W 9 -k 6"


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ("conv -F 1", "conv 100x3x32x32 k32 3x3 fp32 nchw"),
        (
            f'"MIOpenDriver.exe convbfp16 {SIZES} -y 1 -x 2 -p 1 -q 0 -u 2 -v 1 -j 3 -g 2 -F 4 -w 1 -s 1"',
            "wgrad 2x4x8x9 k6 1x2 s2x1 p1x0 d1x3 g2 bf16 nchw",
        ),
        (f"convfp16 {SIZES} -_ 3 -! 7 -@ 2 -# 2 -F 2", "dgrad 2x4x7x8x9 k6 2x3x3 s2x1x1 fp16 ncdhw"),
        (f"conv {SIZES} --conv_stride_d 0 --out_layout NHWC --forw 1", "conv 2x4x8x9 k6 3x3 fp32 nhwc"),
        (f"conv {SIZES} -I NHWC \\\n -F 1 -b 1 # first", "conv 2x4x8x9 k6 3x3 fp32 mixed +bias"),
        (f"conv {SIZES} -z same -y 4 -F 1 > out.txt", "conv 2x4x8x9 k6 4x3 p1 fp32 nchw"),
        (f"conv {SIZES} -m trans -g 2 -u 2 -Y 1 -F 1", "dgrad 2x6x18x11 k4 3x3 s2x1 g2 fp32 nchw"),
        (
            f"[LogCmdConvolution] MIOpenDriver conv {SIZES} -m trans -g 2 -F 1",
            "dgrad 2x12x10x11 k4 3x3 g2 fp32 nchw",
        ),
    ],
)
def test_a_miopen_command(saved, line, label):
    assert labels(saved(line)) == [label]


@pytest.mark.parametrize("joint", [" && ", "; ", " ; ", " > out.txt & "])
def test_every_miopen_command_of_a_line_is_read(saved, joint):
    line = joint.join(f"./MIOpenDriver conv -n {n} -F 1" for n in (2, 3)) + " # MIOpenDriver conv -n 4"
    assert [item.problem.x.shape[0] for item in read(saved(line))] == [2, 3]


def test_a_miopen_log_counts_calls_and_not_searches(saved):
    log = f"""[12:00:01] epoch 1
MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver convfp16 {SIZES} -F 1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 {SIZES} -F 1
MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm -n 2
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convint4 {SIZES}
\x1b[32mMIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 {SIZES}\x1b[0m
MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver conv {SIZES} -F 1
"""
    items, warnings = read_and_warnings(saved(log))
    assert [(item.name, item.count) for item in items] == [
        ("layers:3", 2),
        ("layers:6/dgrad", 1),
        ("layers:6/wgrad", 1),
        ("layers:7", 1),
    ]
    assert "2 lines: no convolution command (1 bnorm; the first is line 1)" in warnings
    assert "unsupported dtype (1 convint4; line 5)" in warnings
    assert "already counted (line 2)" in warnings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ic4ih8oc6kh3sh2", ["conv 2x4x8x8 k6 3x3 s2 fp16 nhwc"]),
        ("ic4oc6_ih8iw9kh3kw3sh2", ["conv 2x4x8x9 k6 3x3 s2x1 fp16 nhwc"]),
        ("g2mb3ic4oc6id8kd3dd1", ["conv 3x4x8x8x8 k6 3x3x3 d2 g2 fp16 ndhwc"]),
        ("ic4oc6iw9ow9kw5", ["conv 2x4x9 k6 5 p2 fp16 nwc"]),
        ("ic4oc6ih8oh4kh3sh2ph0", ["conv 2x4x8x8 k6 3x3 s2 p0:1 fp16 nhwc"]),
        ("ic4oc6ih8oh4kh3sh2ph1", ["conv 2x4x8x8 k6 3x3 s2 p1 fp16 nhwc"]),
        ("ic4oc6iw8ow10kw2pw0", ["conv 2x4x8 k6 2 p0:3 fp16 nwc"]),
        ("--dt=bf16:bf16:f32 2x4:4x3", ["matmul m2 n3 k4 nn bf16>fp32"]),
        (
            "--strides=:: 2x4:4x3 --strides=:1x4: 2x4:4x3",
            ["matmul m2 n3 k4 nn fp16", "matmul m2 n3 k4 nt fp16"],
        ),
        ("ic4oc6ih8oh4kh1sh2", ["conv 2x4x8x8 k6 1x1 s2 fp16 nhwc"]),
        (
            "--conv --dt=bf16:bf16:bf16 --stag=abx --mb=5 --dir=FWD_B,\\\n BWD_W\n"
            "mb1ic4oc6iw9kw3 --reset ic4oc6iw9kw3",
            ["conv 5x4x9 k6 3 bf16 ncw +bias", "wgrad 5x4x9 k6 3 bf16 ncw", "conv 2x4x9 k6 3 fp16 nwc"],
        ),
        (
            "5x2x4:1x4x3:5x2x3 1x2x4:1x4x3",
            ["matmul b5 m2 n3 k4 nn fp16 broadcast", "matmul m2 n3 k4 nn fp16"],
        ),
        (
            "--matmul --wtag=ba --bia-dt=f16 --attr-post-ops=relu 2x4:4x3",
            ["matmul m2 n3 k4 nt fp16 +bias +relu"],
        ),
    ],
)
def test_benchdnn_descriptors(saved, text, expected):
    assert labels(saved(text)) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("--deconv ic4oc6iw4ow8kw4sw2", "conv_transpose n=2 c=4 k=6 w=4 s=4 stride=2 pad=1"),
        ("--deconv g2ic4oc6iw4kw3sw2pw1", "conv_transpose n=2 c=4 k=6 w=4 s=3 stride=2 pad=1 groups=2"),
        (
            "--deconv --dir=BWD_D ic4oc6iw4ow8kw3sw2pw1",
            "conv_transpose n=2 c=4 k=6 w=4 s=3 stride=2 pad=1 output_padding=1 direction=dgrad",
        ),
        ("--strides=99x9x1::99x7x1 1x2x4:1x4x3", "matmul m=2 n=3 k=4 lda=9 ldc=7"),
    ],
)
def test_benchdnn_says_what_words_do(saved, text, words):
    assert read(saved(text))[0].problem == read(words)[0].problem


@pytest.mark.parametrize("line", ["['MIOpenDriver', 'conv', '-n', '2', '-c', '4']", "order: n, c, h, w"])
@pytest.mark.parametrize("log", ["{0}\n{1}\n", "{1}\n{0}\n", "{0}\n{1}\n{0}\n"])
def test_a_log_with_a_line_like_a_header_is_no_table(saved, line, log):
    assert labels(saved(log.format(line, "MIOpenDriver conv -F 1"))) == labels("conv -F 1")


def test_benchdnn_names_counts_and_includes(saved):
    saved('# ic1oc1iw1kw1\nic4oc6iw9kw3n"net:one*4" # twice\n2x4:4x3_n"net:two"', "shapes")
    items, warnings = read_and_warnings(saved("--dt=f32,s4 --batch=shapes\n--pool ic4iw9kw3"), batch=7)
    assert rows(items) == [
        ("net:one", "conv 7x4x9 k6 3 fp32 nwc", 4),
        ("net:two", "matmul m2 n3 k4 nn fp32", 1),
    ]
    assert "2 lines: unsupported dtype (2 s4; the first is line 2 of shapes)" in warnings
    assert "(1 pool; line 2)" in warnings


def test_tunableop_is_column_major(saved):
    text = """Validator,PT_VERSION,2.5.0
GemmAndBiasTunableOp_Half_TN,tn_96_40_32_ld_32_32_96,Default,0.25
GemmAndBiasTunableOp_Half_TN,tn_96_40_32
GemmStridedBatchedTunableOp_BFloat16_NT,nt_8_5_6_B_3_ld_24_5_8,Gemm_Rocblas_7,inf
GemmTunableOp_c10::complex<float>_NN,nn_2_2_2
ScaledGemmTunableOp_Float4_e2m1fn_x2_Float4_e2m1fn_x2_Half_TN,tn_16_16_16_ld_16_16_16_rw_0_bias_None
"""
    items, warnings = read_and_warnings(saved(text))
    assert rows(items) == [
        ("layers:2", "matmul m40 n96 k32 nt fp16 +bias", 2),
        ("layers:4", "matmul b3 m5 n8 k6 tn bf16 strided", 1),
    ]
    assert [tensor.strides for tensor in items[1].problem.tensors] == [(30, 1, 5), (144, 24, 1), (40, 8, 1)]
    assert "skipped 2 lines: unsupported dtype" in warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conv -n 2 --in_chanels 4", "did you mean '--in_channels'"),
        ("conv -n 2 -c", "-c has no value"),
        ("conv -n 2 -n 3", "both 2 and 3"),
        ("conv -n 0", "--batchsize must be at least 1"),
        ("conv -r 1", "pad_val"),
        ("conv -g 2", "must divide"),
        ("conv -H 2", "more than the padded input"),
        ("ic4oc6ih8oh20kh3ph1", "oh20 does not follow"),
        ("ic4oc6ih3oh9kh3sh3ph0", "look like a transposed convolution; put --deconv"),
        ("ic4oc6ih4oh8kh4sh2", "look like a transposed convolution"),
        ("--strides=8x1 2x4:4x3", "three parts"),
        ("ic4oc6ih8iw8kh3", "needs both iw and kw"),
        ("ic4oc6ih8kh3zz1", "'zz1' does not start with a key"),
        ("2x4:5x3", "4 columns"),
        ("--dirr=BWD_D ic4oc6ih8kh3", "did you mean --dir"),
        ("--batch=layers.csv", "may nest 32 deep"),
        ("--batch=missing", "missing: it cannot be read"),
        ("GemmTunableOp_float_TN,taT_m62_n38_k96", "no signature"),
        ("GemmTunableOp_float_TN,nn_2_3_4", "disagree"),
        ("GemmTunableOp_float_TN,tn_2_3_4_ld_3_4_2", "leading dimension of B is 3"),
    ],
)
def test_bad_lines_are_refused_with_the_file_the_line_and_the_cause(saved, text, message):
    with pytest.raises(InputError, match=f"layers.csv: line 2: .*{message}"):
        read(saved(f"# a comment\n{text}\n"))


def test_the_format_can_be_forced(saved):
    with pytest.raises(InputError, match="line 1: 'm,' does not start"):
        read(saved("m,n,k\n2,3,4"), format="benchdnn")
    assert labels(saved("conv -F 1\nm,n,k\n2,3,4"), format="miopen") == labels("conv -F 1")
