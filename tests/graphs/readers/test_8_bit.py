"""8-bit entries in every format. Each is held against the same problem in words."""

import json

import pytest

from tests.graphs.readers.samples import CUTLASS, FRONTEND
from tests.graphs.readers.sources import labels, read, read_and_warnings
from tuner.graphs.errors import InputError
from tuner.graphs.operations import conv_problem, matmul_problem
from tuner.graphs.readers import workload_text
from tuner.graphs.scaling import scaled_problem
from tuner.graphs.tensor import channels_last, packed

LINEAR = "matmul m=32 n=48 k=64 trans_b=1"
CONV = "conv n=2 c=16 h=9 w=9 k=32 kernel=3"
LAYERS = (
    f"{CONV} dtype=int8",
    f"{CONV} dtype=s8 out_dtype=int8 scale=per-channel bias=1 residual=1 activation=relu out_scale=tensor",
    f"{LINEAR} dtype=e5m2:e4m3 out_dtype=bf16 scale=rowwise+column bias=1",
    f"{LINEAR} dtype=fp8 batch=3 scale=row",
    f"{LINEAR} dtype=bf16 out_dtype=fp8 scale=tensor",
    LINEAR,
)


def problems(*sources, **defaults):
    return [item.problem for item in read(*sources, **defaults)]


def test_words_give_the_problems_of_the_one_shot_functions():
    x, w = (packed(shape, "int8", channels_last(4)) for shape in ((2, 16, 9, 9), (32, 16, 3, 3)))
    vector, one, plain = packed((32,), "float32"), packed((), "float32"), conv_problem(x, w)
    steps = {"scale": vector, "bias": vector, "activation": "relu", "out_scale": one, "out_dtype": "int8"}
    requantised = scaled_problem(plain, residual=packed(plain.out.shape, "int8", channels_last(4)), **steps)
    product = matmul_problem(packed((32, 64), "float8_e5m2"), packed((64, 48), "float8_e4m3fn", (1, 0)))
    scales = packed((32, 1), "float32"), packed((48,), "float32")
    linear = scaled_problem(product, scale=scales, bias=packed((48,), "bfloat16"), out_dtype="bfloat16")
    assert problems(*LAYERS[:3]) == [plain, requantised, linear]
    assert problems(f"{CONV} dtype=int8 bias=1")[0].out.dtype == "float32"


@pytest.mark.parametrize("format", ["csv", "json"])
def test_a_saved_workload_reads_back_whatever_the_options(saved, format):
    items = read(*LAYERS)
    assert read(saved(workload_text(items, format)), out_dtype="fp16", scale="tensor") == items


def test_only_a_workload_that_the_first_release_cannot_read_has_the_newer_version():
    assert [json.loads(workload_text(read(each), "json"))["version"] for each in LAYERS[-2:]] == [2, 1]


def test_the_options_fill_in_only_8_bit_rows(saved):
    table = saved("m,n,k,dtype,out_dtype\n2,3,4,,\n2,3,4,fp16,\n2,3,4,e4m3,fp32\n2,3,500000,,\n")
    items, warnings = read_and_warnings(table, dtype="int8", out_dtype="int8", scale="channel")
    assert [item.problem for item in items] == problems(
        "matmul m=2 n=3 k=4 dtype=int8 out_dtype=int8 scale=channel",
        "matmul m=2 n=3 k=4",
        "matmul m=2 n=3 k=4 dtype=fp8 scale=channel",
    )
    assert "skipped 1 line" in warnings and "line 5" in warnings  # its sum could overflow


def test_columns_that_hold_the_values_of_scales_are_ignored(saved):
    items, warnings = read_and_warnings(saved("m,n,k,dtype,scale,scale_a\n2,3,4,int8,0.5,0.1\n"))
    assert items[0].problem == problems("matmul m=2 n=3 k=4 dtype=int8")[0]
    assert "ignored the columns 'scale', 'scale_a'" in warnings


def test_gradients_are_left_out_with_a_warning(saved):
    lines = [f"{CONV} dtype=int8", f"{CONV} dtype=fp8 direction=wgrad", f"{CONV} dtype=fp8 transposed=1"]
    items, warnings = read_and_warnings(saved("\n".join(lines)), direction="all")
    assert [item.problem for item in items] == problems(lines[0])
    assert "skipped 2 lines: 8 bits are only for forward" in warnings and "gradients are left out" in warnings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{CONV} dtype=int8 scale=row", "only a matmul has a scale for each row"),
        (f"{LINEAR} dtype=int8 scale=chanel", "did you mean 'channel'"),
        (f"{LINEAR} dtype=int8:fp8", "only FP8 can be mixed"),
        (f"{LINEAR} dtype=int8 out_dtype=int32 bias=1", "exact sum"),
        (f"{LINEAR} dtype=int8 direction=dgrad", "only for forward"),
        (f"{LINEAR} scale=row direction=dgrad", "scales belong to the forward pass"),
        ("group_norm n=1 c=8 w=4 groups=2 dtype=int8", "only for forward convolutions and matmuls"),
    ],
)
def test_bad_words(words, message):
    with pytest.raises(InputError, match=message):
        read(words)


def test_networks_have_the_scales_of_real_models():
    assert labels("resnet50", dtype="int8")[0] == "conv 32x3x224x224 k64 7x7 s2 p3 int8 nhwc +channel_scale"
    assert labels("llama3-8b", dtype="fp8")[0].endswith("nt e4m3>bf16 +tensor_scale +tensor_scale")
    assert labels("bert-base", dtype="int8", out_dtype="int32")[0].endswith("nt int8>int32")
    assert labels("bert-base", dtype="fp8", scale="row")[0].endswith("e4m3>bf16 +row_scale")
    kinds = {(each.op, each.dtype) for each in problems("unet3d", dtype="int8")}
    assert kinds == {("conv_fprop", "int8"), ("conv_dgrad", "float16")}
    with pytest.raises(InputError, match="only for the forward pass"):
        read("resnet50", dtype="int8", direction="all")


def logged(types, options):
    a, b, c, d = (f"R_{each}" for each in types.split())
    return (
        f"[cublasLt][7][Trace][cublasLtMatmul] A=0X1 Adesc=[type={a} rows=64 cols=48 ld=64] "
        f"Bdesc=[type={b} rows=64 cols=32 ld=64] Cdesc=[type={c} rows=48 cols=32 ld=48] "
        f"Ddesc=[type={d} rows=48 cols=32 ld=48] computeDesc=[transa=OP_T {options}] beta=0"
    )


SCALES = "aScalePointer=0x7f00 bScalePointer=0x7f10"
ROW_WISE = f"{LINEAR} dtype=e5m2:e4m3 out_dtype=bf16 scale=row+channel bias=1"
SCALED_GEMM = "ScaledGemmTunableOp_Float8_e4m3fn{}_TN,tn_48_32_64"


@pytest.mark.parametrize(
    ("text", "words", "warning"),
    [
        (
            SCALED_GEMM.format("_Float8_e5m2_BFloat16") + "_ld_64_64_48_rw_1_bias_BFloat16,Default,0.1",
            ROW_WISE,
            "",
        ),
        (
            SCALED_GEMM.format("uz_Float8_e4m3fnuz_Float8_e4m3fnuz"),
            f"{LINEAR} dtype=fp8 out_dtype=fp8 scale=tensor+tensor",
            "",
        ),
        (logged("8I 8I 32I 32I", "aScalePointer=0x0"), f"{LINEAR} dtype=int8", ""),
        (
            logged(
                "8F_E4M3 8F_E5M2 16BF 16BF",
                f"{SCALES} aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F epilogue=EPILOGUE_BIAS",
            ),
            ROW_WISE,
            "",
        ),
        (
            logged("8F_E4M3 8F_E4M3 16F 8F_E4M3", f"{SCALES} dScalePointer=0x7f20 fastAccumulationFlag=1"),
            f"{LINEAR} dtype=fp8 out_dtype=fp8 scale=tensor+tensor out_scale=tensor",
            "--fast-accumulation",
        ),
        (
            logged("8I 8I 32I 32I", "") + "\n" + logged("8F_E4M3 8F_E4M3 16F 16F", "aScaleMode=VEC32_UE8M0"),
            f"{LINEAR} dtype=int8",
            "scales VEC32_UE8M0",
        ),
        ("MIOpenDriver convint8 -n 2 -c 16 -H 9 -W 9 -k 32", f"{CONV} dtype=int8 layout=nchw", "gradients"),
        (
            "convint8 -n 2 -Z 1\nconvfp8 -n 2 -c 16 -H 9 -W 9 -k 32 -F 1",
            f"{CONV} dtype=fp8 out_dtype=fp8 layout=nchw",
            "convint8 with --tensor_vect",
        ),
        (
            "--dt=u8:s8:u8 --dir=FWD_B --attr-scales=wei:per_oc+dst:common:2 --attr-post-ops=relu "
            "mb2ic16ih9oc32kh3",
            f"{CONV} dtype=int8 out_dtype=int8 scale=channel bias=1 activation=relu out_scale=tensor",
            "u8 is read as int8",
        ),
        ("--cfg=s8s8s32 --dir=FWD_B mb2ic16ih9oc32kh3", f"{CONV} dtype=int8 bias=1", "read as float32"),
        ("--matmul --dt=f8_e4m3:f8_e5m2:f32 --wtag=ba 32x64:64x48", f"{LINEAR} dtype=e4m3:e5m2", ""),
        (
            CUTLASS.splitlines()[0]
            + "\n1,CUTLASS,gemm,x,y,32,48,64,fe4m3:row,fe5m2:column,f16:row,f16:row,0,1,1",
            f"{LINEAR} dtype=e4m3:e5m2 out_dtype=fp16",
            "",
        ),
        (
            CUTLASS.splitlines()[0]
            + "\n1,CUTLASS,gemm,x,y,48,32,64,fe4m3:row,fe5m2:column,f16:column,f16:column,0,1,1",
            f"{LINEAR} dtype=e5m2:e4m3 out_dtype=fp16",
            "",
        ),
        (
            "matmul m=48 n=32 k=64 trans_a=1 layout=column_major dtype=e4m3:e5m2",
            f"{LINEAR} dtype=e5m2:e4m3",
            "",
        ),
    ],
    ids=range(14),
)
def test_other_tools(saved, text, words, warning):
    items, warnings = read_and_warnings(saved(text))
    assert [item.problem for item in items] == problems(words)
    assert warning in warnings and ("skipped" in warnings) == ("scales" in warning or "vect" in warning)


@pytest.mark.parametrize(("dtype", "label"), [("FP8_E4M3", "e4m3>fp32"), ("INT8", "int8>fp32")])
def test_a_frontend_graph(saved, dtype, label):
    (found,) = labels(saved(FRONTEND.replace("BFLOAT16", dtype)))
    assert found.endswith(f"{label} nhwc +scale")


def test_a_trace_of_pytorchs_own_calls(tmp_path):
    torch = pytest.importorskip("torch")
    a, b, one = torch.ones(32, 64), torch.ones(48, 64).t(), torch.ones(())
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        torch._int_mm(a.char(), b.char())
        a, b, bias = a.to(torch.float8_e5m2), b.to(torch.float8_e4m3fn), torch.ones(48, dtype=torch.bfloat16)
        torch._scaled_mm(a, b, one, one, bias, out_dtype=torch.bfloat16, use_fast_accum=True)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    items, warnings = read_and_warnings(tmp_path / "trace.json")
    tensor_wise = ROW_WISE.replace("row+channel", "tensor+tensor")
    assert [item.problem for item in items] == problems(f"{LINEAR} dtype=int8", tensor_wise)
    assert "--fast-accumulation" in warnings


@pytest.mark.parametrize("source", [LINEAR, CONV, "bert-base"])
def test_a_result_dtype_goes_with_operands_that_take_the_option(source):
    found = problems(source, dtype="bf16", out_dtype="float32")
    assert {(each.dtype, each.out.dtype) for each in found} == {("bfloat16", "float32")}
    assert problems(f"{LINEAR} dtype=fp16", out_dtype="float32")[0].out.dtype == "float16"
