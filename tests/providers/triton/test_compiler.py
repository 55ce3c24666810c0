"""Real compiles: what the interpreter cannot show about the code and its launch."""

import os
import re
import struct
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tests.cards import CARDS
from tests.problems import problem
from tests.providers.triton.cases import CASES, H100, stage_of
from tuner.errors import CudaError, UnsupportedError
from tuner.knob_spaces.engines import EngineConfig
from tuner.program import NULL, WORKSPACE
from tuner.providers.registry import Providers
from tuner.providers.triton.compiler import compile_kernel, triton_compile
from tuner.providers.triton.shortlist import tiling_for
from tuner.providers.triton.source import sources

pytest.importorskip("triton")

PLAIN = {"TILE_M": 64, "TILE_N": 64, "TILE_K": 32, "WARPS": 4, "STAGES": 3, "SPLIT_K": 1, "SWAP_AB": 0}


def source_of(given, engine=0, **knobs):
    tiling = tiling_for(given, H100, EngineConfig.of(engine, PLAIN | knobs))
    return sources(tiling, given.epilogue, dependent_launch=True)[0]


def parameter_bytes(cubin):
    """From the cubin's own EIATTR_PARAM_CBANK record: a symbol, an offset and this size."""
    (size,) = set(re.findall(rb"\x04\x0a\x08\x00.\x00\x00\x00..(..)", cubin, re.DOTALL))
    return struct.unpack("<H", size)[0]


@pytest.mark.parametrize(
    "words",
    [
        "conv n=3 c=40 h=9 w=11 k=72 kernel=3 pad=1 dtype=bfloat16",
        "conv n=3 c=72 h=9 w=11 k=40 kernel=3 pad=1 stride=2 direction=dgrad",
        "conv n=3 c=40 h=9 w=11 k=72 kernel=3 pad=1 direction=wgrad",
        "conv n=3 c=54 h=12 w=14 k=50 kernel=1 layout=nchw direction=wgrad",
        "conv_transpose n=3 c=72 h=6 w=12 k=24 kernel=2 stride=2 layout=nchw",
    ],
)
def test_aligned_operands_are_copied_16_bytes_at_a_time_and_multiplied_by_wgmma(words):
    ptx = triton_compile(source_of(problem(words)), 90).asm["ptx"]
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (\w+)", ptx)) == {"0x10"}
    assert "ld.global" not in ptx
    assert "wgmma.mma_async" in ptx
    assert ptx.index("griddepcontrol.wait") < ptx.index("cp.async")


@pytest.mark.parametrize(
    "words",
    ["matmul m=64 n=64 k=1120", "conv n=4 c=64 h=9 w=9 k=256 kernel=1 stride=2 direction=dgrad"],
)
def test_a_loop_whose_length_varies_keeps_its_wgmmas_asynchronous(words, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    triton_compile(source_of(problem(words), SPLIT_K=3), 90)
    log = capsys.readouterr().out
    assert "0 bytes spill stores" in log and "serialized" not in log


def test_an_odd_channels_first_image_is_moved_singly_with_threads_along_its_pixels():
    compiled = triton_compile(source_of(problem("conv n=3 c=64 h=7 w=7 k=64 kernel=1 layout=nchw")), 90)
    ir = compiled.asm["ttgir"]
    layouts = re.findall(r"tt\.(?:load|store) .*x!tt\.ptr<f16>, (#blocked\d*)>", ir)
    assert len(layouts) == 2
    for name in layouts:
        assert re.search(rf"{name} = .*sizePerThread = \[1, 1\], threadsPerWarp = \[1, 32\]", ir)
    assert set(re.findall(r"(?:ld|st)\.global\.([\w.]+)", compiled.asm["ptx"])) == {"b16"}


@pytest.mark.parametrize("name", ["float32", "tiny_batched"])
def test_the_float32_engine_uses_no_tensor_cores(name):
    tiling = tiling_for(CASES[name], H100, EngineConfig(1))
    ptx = triton_compile(sources(tiling, (), dependent_launch=False)[0], 90).asm["ptx"]
    assert not re.search(r"mma|tf32", ptx)


@pytest.mark.parametrize("card", ["a100", "l40s", "h100", "b200", "rtx5090"])
def test_each_architecture_gets_cubins_that_take_the_arguments_of_their_launch(card):
    stage = stage_of(problem("conv n=1 c=40 h=7 w=9 k=64 kernel=3 bias=1 activation=gelu dtype=bfloat16"))
    config = EngineConfig.of(0, PLAIN | {"SPLIT_K": 2})
    sequence = Providers.for_profile(card).provider_for(stage).compile(stage, config)

    assert sequence.workspace_bytes == 2 * 4 * stage.problem.out.elements
    assert [launch.kernel.grid for launch in sequence.launches] == [(2, 1, 1), (5, 1, 1)]
    for launch in sequence.launches:
        assert [each.base for each in launch.arguments] == [0, 1, 2, 3, WORKSPACE, NULL, NULL]
        assert parameter_bytes(launch.kernel.code) == 8 * len(launch.arguments)
        assert launch.kernel.name.encode() in launch.kernel.code
        assert launch.kernel.block == (128, 1, 1)
        assert launch.kernel.dependent == (CARDS[card].architecture >= 90)


def test_shared_memory_is_checked_again_after_compiling():
    source = source_of(CASES["batch_1"])
    needed = compile_kernel(source, H100).shared_memory_bytes
    with pytest.raises(UnsupportedError, match=f"needs {needed} bytes of shared memory"):
        compile_kernel(source, replace(H100, shared_memory_bytes=needed - 1))


def test_a_failure_of_the_compiler_is_a_cuda_error():
    source = source_of(CASES["batch_1"])
    with pytest.raises(CudaError, match="Triton raised"):
        compile_kernel(source._replace(code=source.code.replace("tl.dot", "tl.no_such_function")), H100)


def test_only_the_compiler_process_imports_triton_and_it_leaves_no_file(tmp_path):
    script = """
import sys
from tests.providers.triton.cases import CASES, stage_of
from tuner.measure.compiling import CompilePool
from tuner.providers.registry import Providers
stage, providers = stage_of(CASES["small_batched"]), Providers.for_profile("h100")
config = providers.provider_for(stage).space(stage).heuristics[0]
pool = CompilePool(0, providers.platform, 0)
print(type(pool.submit(stage, config).result(120)).__name__, "triton" in sys.modules)
pool.stop()
"""
    home, temporary = tmp_path / "home", tmp_path / "temporary"
    home.write_text("a file, so that not even root can write below it")
    temporary.mkdir()
    environment = os.environ | {"HOME": str(home), "TMPDIR": str(temporary)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["KernelSequence", "False"]
    assert list(temporary.iterdir()) == []
