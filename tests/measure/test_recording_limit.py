import gzip
import tracemalloc

import pytest

import tuner
from tuner.measure import recording
from tuner.measure.recording import SHIPPED_RECORDING, read_recording, write_recording


def test_a_recording_that_unpacks_to_gigabytes_is_refused_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MOST_UNPACKED_BYTES", 2**22)
    path = tmp_path / "large.json.gz"
    path.write_bytes(gzip.compress(b" " * 2**24) * 256)
    tracemalloc.start()
    try:
        with pytest.raises(
            tuner.InputError, match=f"large.json.gz unpacks to more than the limit of {2**22}"
        ):
            read_recording(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_none_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    shipped = read_recording(SHIPPED_RECORDING)
    monkeypatch.setattr(recording, "MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(tuner.InputError, match="fewer problems"):
        write_recording(tmp_path / "new.json.gz", shipped)
    assert not list(tmp_path.iterdir())
