"""Asking the real cuDNN about its runtime-compiled engines, which it lists only where a driver loads.

`run` starts this module in a process whose driver is a stand-in. Code is compiled there, and nothing runs.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from tuner.errors import CudaError, UnsupportedError
from tuner.graphs.formulations import formulations
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.limits import Limits
from tuner.providers.cudnn.catalogue import Catalogue
from tuner.providers.registry import Providers

_HANDS_OUT = "(void** made) { static long thing[64]; *made = thing; return 0; }"
_BODIES = dict.fromkeys(("cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction"), _HANDS_OUT)
_BODIES |= dict.fromkeys(("cuFuncSetAttribute", "cuKernelSetAttribute"), "() { return 0; }")
_FAILS = "() { return 34; }"  # as a stub library does


def run(folder, function):
    """Call a function of a test module in such a process."""
    headers = [header for path in sys.path for header in Path(path).glob("nvidia/*/include/cuda.h")]
    if not headers or not shutil.which("gcc"):
        pytest.skip("a stand-in for the driver needs gcc and cuda.h")
    names = set(re.findall(r"\bcu[A-Z]\w+", headers[0].read_text()))
    code = "".join(f"int {name}{_BODIES.get(name, _FAILS)}\n" for name in names)
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        folder / "libcuda.so.1",
        "-x",
        "c",
        "-",
    ]
    subprocess.run(command, input=code, text=True, check=True)
    result = subprocess.run(
        [sys.executable, "-m", __name__, f"{function.__module__}:{function.__name__}"],
        env=os.environ | {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]


providers_of = cache(Providers.for_profile)


def allowed(card, stage, limits=Limits()):  # noqa: B008
    """The listed configs of a stage that may run and are not declined, each with its engine."""
    providers = providers_of(card)
    space = providers.space(stage)
    denials = Denials(stage, space, providers.platform, limits)
    for config in space.heuristics + space.fallbacks:
        if not denials.reason(config) and isinstance(providers.screen(stage, config), int):
            yield config, space.engine(config.engine)


def first_served(card, problem):
    """The name of a formulation that cuDNN and our CUDA C kernels serve by themselves, or None."""
    for each in formulations(problem):
        is_built_in = all(stage.traits.provider in ("cudnn", "kernels") for stage in each.stages)
        if is_built_in and all(next(allowed(card, stage), None) for stage in each.stages):
            return each.name
    return None


def decline_engines_that_ask_the_driver():
    describe = Catalogue._engine

    def declining(catalogue, number):
        with suppress(CudaError):
            return describe(catalogue, number)
        raise UnsupportedError("describing an engine", "it does not apply, or needs a real driver")

    Catalogue._engine = declining


if __name__ == "__main__":
    from pkgutil import resolve_name

    decline_engines_that_ask_the_driver()
    resolve_name(sys.argv[1])()
