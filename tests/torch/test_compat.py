"""PyTorch's private names are in one module, and a release that lacks them still runs models rightly."""

import ast
import importlib.util
import pkgutil
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

from tuner import torch_compat

PACKAGE = Path(torch_compat.__file__).parent
PYTORCHS_NAMES = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.Conv2d(1, 1, 1))}
NAMED_TUPLES = {"_replace", "_fields"}


def private_names(source):
    """Attributes, imports and dotted strings that start with one underscore, other than on `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            yield from re.findall(r"^_[^_]\w*", node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for path in (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names):
                yield from re.findall(r"^torch\b.*\._[^_].*", path)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"^torch\b[\w.]*[.:]_[^_].*", node.value)
            if re.fullmatch(r"_[^_]\w+", node.value) and node.value in PYTORCHS_NAMES:
                yield node.value


def test_no_other_module_names_anything_private_of_pytorchs():
    assert {"_current_level", "torch._ops:OpOverload"} <= set(
        private_names(Path(torch_compat.__file__).read_text())
    )
    found = set()
    for path in set(PACKAGE.rglob("*.py")) - {Path(torch_compat.__file__)}:
        source, inside = path.read_text(), PACKAGE / "torch" in path.parents
        if inside or re.search(r'"torch[".]|(import|from) torch\b', source):
            ours = set(re.findall(r"(?:self\.|def |array\.)(_\w+)(?: =|:|\()", source)) | NAMED_TUPLES
            found |= {(path.name, name) for name in private_names(source) if name not in ours}
    assert found == {("threads.py", "_DummyThread")}  # Python's own


def imported_again():
    spec = importlib.util.find_spec(torch_compat.__name__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def lacks(path):
    raise AttributeError(path)


@pytest.fixture
def public(monkeypatch):
    """The module as it is where PyTorch has none of the names."""
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="lacks torch"):
        patch.setattr(pkgutil, "resolve_name", lacks)
        return imported_again()


def test_the_installed_release_has_every_name():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "PyTorch .* lacks")
        compat = imported_again()
        assert compat.inductor() and compat.CAN_RECORD and compat.CAN_REWRITE and not compat.intercepted()
        compat.reset_inductors_graphs(), compat.inductors_threads(), compat.uncompiled(torch.nn.ReLU())


@pytest.mark.parametrize("on", [False, True])
def test_the_public_ways_give_the_same_answers(public, on):
    with torch.backends.cudnn.flags(enabled=on, benchmark=not on, deterministic=on, allow_tf32=on):
        for name in ("cudnn_enabled", "cudnn_deterministic", "cudnn_benchmark", "all_deterministic"):
            assert getattr(public, name)() == getattr(torch_compat, name)()
        for kind in ("conv", "matmul"):
            assert public.fp32_precision("cuda", kind) == torch_compat.fp32_precision("cuda", kind)
        public.set_cudnn_benchmark(on)
        assert torch_compat.cudnn_benchmark() == on
    x = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last if on else torch.contiguous_format)
    assert public.memory_format_of(x) == torch_compat.memory_format_of(x)
    before = x._version
    public.increment_version((x,))
    assert x._version == before + 1
    with torch.autocast("cpu"), public.no_autocast():
        assert (x @ x.mT).dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_the_public_ways_on_a_gpu(public):
    x = public.empty_strided_cuda((2, 4), (1, 2), torch.float16)
    assert (x.stride(), x.dtype, x.get_device()) == ((1, 2), torch.float16, public.current_device())
    assert public.storage_at(x.data_ptr(), x.device, x.nbytes).data_ptr() == x.data_ptr()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert public.current_stream(0) == torch_compat.current_stream(0) != 0


SCRIPT = """
import pkgutil, warnings, torch
from torch import nn

def lacks(path, real=pkgutil.resolve_name):
    return real("torch:absent" if path.startswith("torch") else path)

pkgutil.resolve_name = lacks
with warnings.catch_warnings(record=True, action="always") as caught:
    import tuner.torch
    from tuner.torch.backend import backend

    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Linear(3, 2)), torch.randn(2, 2, 5, 5)
    expected = model(x)
    for _ in range(2):
        torch.compiler.reset()
        for run in (torch.compile(model, backend=backend), tuner.torch.optimize(model, x)):
            torch.testing.assert_close(run(x), expected)
            assert {row.runs for row in tuner.torch.summary(run)} == {"PyTorch"}
    try:
        tuner.torch.record("unwritten.json").__enter__()
    except tuner.UnavailableError:
        print(*(each.message for each in caught if " lacks " in str(each.message)), sep="\\n")
"""


def test_without_any_of_them_models_run_after_one_warning_for_each():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    lines = done.stdout.splitlines()
    assert len(set(lines)) == len(lines) > 30, done.stderr
    assert any("torch._C._is_tracing, so optimized layers are left to PyTorch" in line for line in lines)
