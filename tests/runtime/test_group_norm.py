"""`tuner.group_norm` up to its plan, with a simulated driver and the stages run by NumPy."""

import pytest

import tuner
from tuner.runtime import oneshot

torch = pytest.importorskip("torch")
from tests.runtime.simulated import OnGpu, find_on_host  # noqa: E402


def test_calls_that_differ_only_in_which_parameter_they_give_are_kept_apart(machine, monkeypatch):
    monkeypatch.setattr(oneshot, "find", find_on_host)
    monkeypatch.setattr(oneshot, "_allocator", machine)
    torch.manual_seed(0)
    x, vector, out = (torch.randn(shape).as_subclass(OnGpu) for shape in ((2, 6, 5), (6,), (2, 6, 5)))
    for weight, bias in [(None, None), (vector, None), (None, vector), (vector, vector)] * 2:
        assert tuner.group_norm(x, 3, weight, bias, 0.1, "tanh", out) is out
        torch.testing.assert_close(out, torch.nn.functional.group_norm(x, 3, weight, bias, 0.1).tanh())
    with pytest.raises(tuner.InputError, match="activation"):
        tuner.group_norm(x, 3, activation="softmax")
    tuner.set_allocator(None)  # forgets the launchers, which hold the simulated driver
    oneshot._executables.clear()
