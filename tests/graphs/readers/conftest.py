import pytest


@pytest.fixture
def saved(tmp_path):
    """Every format is saved as a .csv unless told otherwise, so that only its content can tell it."""

    def save(content, name="layers.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save
