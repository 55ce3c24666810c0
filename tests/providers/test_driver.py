import subprocess
import sys

import pytest
from cuda.bindings.driver import CUresult

from tuner.cuda.driver import compute_mode, failure, why_not_shared

FORK = """
import os, cupy, tuner
from tests.problems import problem
graph = tuner.Graph.from_problem(problem("matmul m=64 n=64 k=64"))
{parent}
if not os.fork():
    try:
        tuner.knob_space(graph)
    except tuner.TunerError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_the_status_of_a_forked_child_comes_with_advice():
    assert "spawn" in str(failure("cuCtxPushCurrent", CUresult.CUDA_ERROR_NOT_INITIALIZED))
    assert "spawn" not in str(failure("cuCtxPushCurrent", CUresult.CUDA_ERROR_INVALID_VALUE))


@pytest.mark.gpu
@pytest.mark.parametrize("parent", ["cupy.cuda.alloc(8)", "tuner.knob_space(graph)"])
def test_a_forked_child_is_told_to_use_spawn(parent):
    command = [sys.executable, "-c", FORK.format(parent=parent)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "start the child with spawn" in done.stdout, done.stderr


@pytest.mark.gpu
def test_a_gpu_on_which_searches_are_tested_is_shared():
    assert (compute_mode(0), why_not_shared(0)) == ("DEFAULT", "")
