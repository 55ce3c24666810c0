"""Programs whose main thread starts their workers and returns, after which Python's own pools refuse work."""

import sys
from textwrap import dedent, indent

import pytest

from tests.programs import run

pytestmark = pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these start no thread then")

SEARCH = """
    from tuner.measure.recording import SHIPPED_RECORDING, read_recording
    from tuner.settings import resolve
    from tuner.tuning.searches import tune_all

    item = read_recording(SHIPPED_RECORDING).items[0]
    print(next(tune_all([item], resolve(), replay=SHIPPED_RECORDING, trials=3)).source)
"""


def run_late(code, first="import tuner"):
    body = indent(f"threading.main_thread().join()\n{dedent(code)}", "    ")
    return run(f"import threading\n{first}\ndef work():\n{body}\nthreading.Thread(target=work).start()")


def test_the_first_search_runs():
    result = run_late(SEARCH)
    assert result.stdout == "replayed\n", result.stderr


def test_a_search_says_when_the_package_was_imported_too_late():
    last_line = run_late(SEARCH, first="").stderr.splitlines()[-1]
    assert "UnavailableError" in last_line and "before the main thread returns" in last_line


def test_a_runner_starts():
    result = run_late("""
        from types import SimpleNamespace
        from tests.search.synthetic import PLATFORM
        from tuner.measure import gpu_runner

        gpu_runner.live_platform = lambda ordinal: PLATFORM
        gpu_runner.Worker = lambda *_: SimpleNamespace(call=lambda *_, **__: 0)
        gpu_runner.Turns = lambda ordinal: None
        print(gpu_runner.GpuRunner(0).compile_slots, gpu_runner.compile_cubin.cache_info().currsize)
    """)
    assert result.stdout == "1 1\n", result.stderr


def test_a_model_compiles_its_kernels_and_is_timed():
    result = run_late("""
        from tuner.graphs.formulations import formulations
        from tuner.graphs.stages import CudnnStage
        from tests.problems import problem
        from tuner.model.benchmark import time_threads
        from tuner.knob_spaces.limits import Limits
        from tuner.model.untuned import AttentionPlanner, Untuned

        offered = formulations(problem("matmul m=64 n=64 k=64 bias=1 activation=gelu"))
        ours = next(stage for each in offered for stage in each.stages if not isinstance(stage, CudnnStage))
        untuned = Untuned(AttentionPlanner.for_profile("h100"), Limits())
        untuned.compile([ours])
        (kernel,) = untuned.binaries.values()
        print(kernel.code[1:4].decode(), time_threads([int, int], 3).runs)
    """)
    assert result.stdout == "ELF 6\n", result.stderr


def test_a_comparison_with_pytorch_still_leaves_the_callers_autocast():
    pytest.importorskip("torch")
    code = """
        from unittest.mock import MagicMock
        from tuner.torch import measuring

        torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
        measuring.bench = lambda ordinal: (MagicMock(), None)
        measuring._costs = lambda works: {name: work() for name, work in works.items()}
        works = {"autocast": lambda: torch.is_autocast_enabled("cpu")}
        with torch.autocast("cpu"):
            print(measuring.measured(lambda device: works, 0, False)["autocast"])
    """
    result = run_late(code, first="import torch, tuner")
    assert result.stdout == "False\n", result.stderr
