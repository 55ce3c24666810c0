import inspect

import pytest

pytest.importorskip("torch")

import torch
from torch._inductor import compile_fx

from tuner.torch.backend import backend


@pytest.mark.skipif(
    "name" not in inspect.signature(torch.compile).parameters, reason="this PyTorch has no name"
)
def test_a_name_reaches_inductor_and_an_unknown_argument_is_ignored(monkeypatch):
    names, real = [], compile_fx.compile_fx

    def watched(*arguments, **keywords):
        names.append(keywords.get("compile_region_name"))
        return real(*arguments, **keywords)

    def as_later_releases_call_it(module, inputs):
        return backend(module, inputs, name="x", novelty=1)

    monkeypatch.setattr(compile_fx, "compile_fx", watched)
    layer, x = torch.nn.Linear(8, 8, bias=False), torch.randn(4, 8)
    with pytest.warns(RuntimeWarning, match="ignores novelty"), torch.no_grad():
        torch.testing.assert_close(torch.compile(layer, backend=as_later_releases_call_it)(x), layer(x))
    assert names[0] == "x"
