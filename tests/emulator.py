"""Runs a kernel's own code on the CPU, stopping at any access that is misaligned or outside its buffer."""

import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

_HEADER = Path(__file__).with_suffix(".h")
_FLAGS = ("-std=c++20", "-w", "-pipe", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all")
_DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+) (\w+)\[\];")
_WAITS = re.compile(r"__syncthreads|__syncwarp|__shfl")


class KernelFault(AssertionError):
    """The kernel did something that would be an error on a GPU."""


def emulate(source, buffers, refs):
    """Run a KernelSource with the pointers of `refs` as its arguments. The uint8 `buffers` are updated."""
    if reason := _unavailable():
        pytest.skip(reason)
    pointers = (f"emulator::Pointer{{emulator::buffers[{r.buffer}] + {r.offset_bytes}}}" for r in refs)
    grid, block = ("{{{}, {}, {}}}".format(*sizes) for sizes in (source.grid, source.block))
    waits = int(bool(_WAITS.search(source.code)))
    code = _DYNAMIC_SHARED.sub(r"\n#define \2 ((\1*)emulator::dynamic_shared)\n", source.code)
    if "load_matrices" in code:
        code = f'#include "{_HEADER.with_name("emulator_mma.h")}"\n{code}'
    code += f"""
        int main(int argc, char** argv) {{
            const auto call = [] {{ {source.name}({", ".join(pointers)}); }};
            return emulator::run(argc, argv, call, {grid}, {block}, {source.shared_memory_bytes}, {waits});
        }}"""
    result = _build_and_run(code, buffers)
    if result.returncode:
        raise KernelFault(result.stderr[:4000])


@cache
def _unavailable():
    if not shutil.which("g++"):
        return "the kernel emulator needs g++"
    try:
        log = _build_and_run("int main() {}", []).stderr
    except RuntimeError as error:
        log = str(error)
    return log and f"the kernel emulator needs g++ 12 or later with working sanitizers: {log[:300]}"


def _build_and_run(code, buffers):
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "kernel")
        command = ["g++", *_FLAGS, "-include", _HEADER, "-o", program, "-x", "c++", "-"]
        built = subprocess.run(command, input=code, capture_output=True, text=True)
        if built.returncode:
            raise RuntimeError(built.stderr[:4000])
        paths = [Path(folder, str(number)) for number in range(len(buffers))]
        for path, buffer in zip(paths, buffers, strict=True):
            buffer.tofile(path)
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0:redzone=256"}
        result = subprocess.run(
            [program, *paths], capture_output=True, text=True, env=environment, timeout=120
        )
        for path, buffer in zip(paths, buffers, strict=True):
            buffer[:] = np.fromfile(path, np.uint8)
        return result
