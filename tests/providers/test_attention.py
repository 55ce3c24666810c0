import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from tests.gpu import why_no_gpu
from tests.model.meanings import array_at, run_attention, run_fused
from tests.providers.attentions import CASES, attention
from tuner.cuda.driver import on_device
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.model.fused_builder import FusedBuilder
from tuner.providers.cudnn.attention import AttentionPlanner

# cuDNN compiles without a GPU, but looks these up in the driver, and wants it to load the result.
LOADS = "LibraryLoadData LibraryGetKernel KernelGetFunction"
FAILS = """
    CtxGetCurrent CtxGetLimit CtxPopCurrent CtxPushCurrent DeviceGet DeviceGetCount DriverGetVersion
    GetErrorName GetErrorString KernelGetAttribute KernelSetAttribute LaunchCooperativeKernel LaunchKernel
    LaunchKernelEx LibraryLoadFromFile LibraryUnload LinkAddData LinkComplete LinkCreate LinkDestroy
    OccupancyMaxPotentialClusterSize StreamGetCtx
"""
DRIVER = "".join(f"int cu{name}(void** made) {{ *made = made; return 0; }}" for name in LOADS.split())
DRIVER += "".join(f"int cu{name}() {{ return 34; }}" for name in FAILS.split())


def test_what_no_card_fuses_is_named():
    good = CASES["padded"]
    assert [work.objection() for work in CASES.values()] == [None] * len(CASES)
    for work, words in [
        (attention(1, 1, 8, 8, 64, "float32"), "only float16"),
        (attention(1, 1, 8, 8, 512), "head size 512"),
        (attention(1, 1, 8, 8, 12), "head size 12"),
        (replace(good, k=replace(good.k, strides=(7104, 32, 196, 1))), "aligned"),
        (replace(good, mask=replace(good.mask, shape=(3, 1, 37, 1))), "mask"),
        (replace(good, scale=0.0), "scale"),
    ]:
        assert words in work.objection()


@pytest.mark.skipif(not why_no_gpu() or not shutil.which("gcc"), reason="needs gcc, and no real driver")
def test_cudnn_builds_plans_that_take_just_the_pointers_in_order(tmp_path):
    command = ["gcc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    wanted = ["h100:padded", "a100:grouped", "l40s:wide_mask", "h100:one_query", "t4:padded"]
    command = [sys.executable, "-m", "tests.providers.attentions", *wanted]
    printed = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": paths}, timeout=300)
    *built, old = json.loads(printed).values()
    assert built == [[1, 2, 3, 4, 5]] * 3 + [[1, 2, 3, 4]] and "SM80" in old


def memory_for(work):
    """The mask hides some keys of each row. One row is all -inf, and one all the lowest value."""
    random = np.random.default_rng(0)
    memory = [np.zeros(tensor.span_bytes, np.uint8) for tensor in work.tensors]
    for at, tensor in zip(memory[:3], work.tensors, strict=False):
        array_at(at, tensor)[...] = random.normal(size=tensor.shape)
    if mask := work.mask:
        given = np.zeros_like(memory[3])
        rows, lowest = array_at(given, mask).reshape(-1, mask.shape[3]), DTYPES[mask.dtype].least
        rows[...] = random.choice([0, -1, lowest, -np.inf], rows.shape)
        rows[0], rows[-1] = -np.inf, lowest
        b = FusedBuilder(mask.shape)
        b.store(b.additive_mask(b.load(mask, 0), mask.dtype), mask, 1)
        run_fused(b.finish()[0], [given, memory[3]])
    return memory


@pytest.mark.parametrize("name", CASES)
def test_the_meaning_is_pytorchs(name):
    torch = pytest.importorskip("torch")
    work = CASES[name]
    run_attention(work, memory := memory_for(work))
    arrays = (array_at(*each).astype(np.float32) for each in zip(memory, work.tensors, strict=True))
    q, k, v, *mask, found = map(torch.from_numpy, arrays)
    later = torch.full((q.shape[2], k.shape[2]), -torch.inf if work.causal else 0.0).triu(1)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, later + sum(mask), enable_gqa=True)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_restored_plan_computes_the_meaning(name):
    import cupy

    work, planner = CASES[name], AttentionPlanner.for_device(0)
    if planner.platform.device.architecture < 80:
        pytest.skip("the fused engine needs Ampere")
    memory = memory_for(work)
    with on_device(0):
        plan = planner.restore(None, planner.compile_attention(work))
        buffers = [*map(cupy.asarray, memory[:-1]), cupy.full(memory[-1].size, 0xFF, np.uint8)]
        workspace = cupy.full(plan.workspace_bytes + 1, 0xFF, np.uint8)
        plan.launch([each.data.ptr for each in buffers], workspace.data.ptr, 0)
        found = buffers[-1].get()
    run_attention(work, memory)
    np.testing.assert_allclose(
        *(array_at(at, work.out).astype(float) for at in (found, memory[-1])), atol=0.03
    )
