"""Which files a caller and its worker load, in real processes.

OTHER_CUDNN may name the folder of a second cuDNN release. Without it, a copy of the first stands in.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tuner.providers.cudnn.library import cuda_major, frontend, loaded

ROOT = Path(__file__).parents[2]
PRELUDE = """
import ctypes, json, os, sys
import tuner
from tests.providers.services import Libraries
from tuner.measure.worker import Worker
worker = Worker("tests.providers.services:Libraries")
"""


def run(code, python=(sys.executable,), **variables):
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    command = [*python, "-c", PRELUDE + code]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def path_of(name):
    frontend()
    return Path(loaded().files[name][0])


def copied(source, target):
    """The large libraries are links, and the rest are files of their own."""
    target.mkdir()
    for path in source.glob("libcudnn*.so.9"):
        (os.symlink if path.stat().st_size > 2**25 else shutil.copy)(path, target / path.name)
    return target


@pytest.fixture
def installed():
    return path_of("libcudnn.so.9").parent


@pytest.fixture
def other(installed, tmp_path):
    return copied(Path(os.environ.get("OTHER_CUDNN", installed)), tmp_path / "other")


def test_pips_libraries_are_enough():
    if not any(metadata.distributions(name="cuda-toolkit")):
        pytest.skip("CUDA does not come from pip")
    loader = re.search(r"/\S+/ld-\S*\.so\S*", Path("/proc/self/maps").read_text())[0]
    found = run(
        "print(json.dumps(Libraries().used()))",
        (loader, "--inhibit-cache", Path(sys.executable).with_name("python3")),  # ours may be a script
        **dict.fromkeys(("LD_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME"), ""),
    )
    assert found["engines"] > 0
    assert any("libcudart" in path for path in found["files"])


@pytest.mark.parametrize(
    ("first", "on_path", "on_path_later"),
    [
        ("installed", "other", "other"),
        ("other", "installed", "installed"),
        ("other", None, None),
        (None, "other", None),
        (None, None, "other"),
    ],
)
def test_the_worker_has_its_callers_libraries(first, on_path, on_path_later, installed, other):
    folders = {"installed": installed, "other": other}

    def search_path(name):
        return os.pathsep.join(filter(None, (str(folders.get(name, "")), os.environ.get("LD_LIBRARY_PATH"))))

    # As PyTorch does when it is imported.
    load = f"ctypes.CDLL('{folders[first]}/libcudnn.so.9')" if first else ""
    caller, worker = run(
        f"""
{load}
used = Libraries().used()
os.environ["LD_LIBRARY_PATH"] = {search_path(on_path_later)!r}
print(json.dumps([used, worker.call("used", returns=dict, timeout_s=120)]))
""",
        LD_LIBRARY_PATH=search_path(on_path),
    )
    assert caller == worker
    assert caller["frontend_sees"] == caller["we_see"]
    assert caller["engines"] > 0
    for name in (
        "cudnn_graph",
        "cudnn_heuristic",
        "cudnn_engines_precompiled",
        "cublasLt",
        "cudart",
        "nvrtc",
    ):
        assert sum(f"/lib{name}.so" in path for path in caller["files"]) == 1, name


REFUSAL = """
try:
    worker.start()
except tuner.UnavailableError as error:
    print(json.dumps(str(error)))
"""


def test_a_worker_that_is_given_another_library_does_not_start(tmp_path):
    frontend()
    name = f"libcudart.so.{cuda_major()}"
    own, forced = path_of(name), shutil.copy(path_of(name), tmp_path)
    message = run(f"Libraries().used(); os.environ['LD_PRELOAD'] = {forced!r}{REFUSAL}")
    assert f"its {name} is {forced}, and its caller's {own}" in message


@pytest.mark.parametrize(("upgrade", "words"), [(True, "has changed since"), (False, "No such file")])
def test_a_library_that_is_replaced_under_the_caller_is_noticed(upgrade, words, other):
    path = other / "libcudnn.so.9"
    message = run(
        f"""
Libraries().used()
code = open('{path}', 'rb').read()
os.unlink('{path}')
if {upgrade}:
    with open('{path}', 'wb') as file:
        file.write(code + bytes(8))
{REFUSAL}""",
        LD_PRELOAD=str(path),
    )
    assert words in message and str(path) in message and "Start the program again" in message
