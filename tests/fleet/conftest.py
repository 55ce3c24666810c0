import pytest

from tuner.measure.recording import SHIPPED_RECORDING, read_recording


@pytest.fixture(scope="session")
def recording():
    return read_recording(SHIPPED_RECORDING)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_TEST_FOLDER", str(tmp_path))
    return tmp_path
