import pytest

import tuner


@pytest.fixture(autouse=True)
def short_searches(private_cache):
    tuner.configure(budget=0.05)


@pytest.fixture
def xw():
    """Arrays for the plan of `staged`."""
    from tests.runtime import staged
    from tests.runtime.reference import randn

    return randn(*staged.X, channels_last=True), randn(*staged.W, channels_last=True)


@pytest.fixture
def direct_launches(monkeypatch):
    """The streams of the launches that were not replays. Threads left by other tests do not stop captures."""
    from tuner.execution.executable import Executable
    from tuner.runtime import cached_graphs

    streams, launch = [], Executable.launch

    def counted(self, pointers, workspace, constants, stream, handle=None, once=False):
        if not once:
            streams.append(stream)
        launch(self, pointers, workspace, constants, stream, handle, once)

    monkeypatch.setattr(Executable, "launch", counted)
    monkeypatch.setattr(cached_graphs, "may_capture_unasked", lambda: True)
    return streams
