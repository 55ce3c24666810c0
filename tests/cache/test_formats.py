"""Files that the first release wrote must go on opening. Never write these fixtures again: add new ones."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import pytest

import tuner
from tests.cache.samples import entry, matmul
from tuner.cache import Cache, Key
from tuner.cache.bundle import import_bundle
from tuner.cache.format import VERSION, encode, preamble, read_entry
from tuner.cache.misses import note_paths
from tuner.cache.misses import read as read_note
from tuner.errors import CacheWarning, InputError
from tuner.graphs.operations import with_epilogue
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.measure.recording import read_recording
from tuner.settings import current
from tuner.tuning.searches import tune_all

FIXTURES = Path(__file__).parent / "fixtures"
ENTRY = (FIXTURES / "plan-v1.entry").read_bytes()
PLACE = "conv_fprop-float16-1x1/32x64x56x56-64x64x1x1-a58de4e271e59c41/6eb9c1ebf7d5a1c3c8c7bb1e7b9be104.entry"
NEWER_ENTRY = preamble(VERSION + 1) + ENTRY[len(preamble()) :]


def holding(folder, data):
    (folder / PLACE).parent.mkdir(parents=True)
    (folder / PLACE).write_bytes(data)
    return Cache(folder)


def fixture_key():
    """From the other fixtures, so that the digests and the folder's names are held too."""
    graph = tuner.Graph.from_json((FIXTURES / "graph-v1.json").read_text())
    return Key(graph.problem(), read_recording(FIXTURES / "recording-v1.json.gz").platform, Limits())


def test_the_graph_finds_the_entry(tmp_path):
    entry = holding(tmp_path, ENTRY).get(fixture_key())
    assert (entry.name, entry.key.platform.device.name) == ("resnet50/layer1.0.conv1", "NVIDIA H200")
    assert str(entry.winner.candidate) == "as_given: engine 58 WORKSPACE=0"
    assert entry.program.configs == entry.winner.candidate.configs
    assert (len(entry.trials), entry.needs_rebuild, entry.tuned) == (55, False, True)


def test_the_bundle_imports_without_trust(tmp_path):
    results = list(import_bundle(FIXTURES / "bundle-v1.zip", Cache(tmp_path)))
    assert [(each.name.removeprefix("resnet50/"), each.status) for each in results] == [
        ("layer1.0.conv1", "added"),
        ("conv1", "added"),
        ("fc", "added"),
    ]
    assert (tmp_path / PLACE).is_file()


def test_the_recording_replays():
    path = FIXTURES / "recording-v1.json.gz"
    (recorded,) = read_recording(path).problems
    (result,) = tune_all([recorded.item], current(), trials=5, replay=path)
    assert result.winner.candidate in {trial.candidate for trial in recorded.trials}


def test_a_newer_entry_is_refused_by_name_and_left_untouched(tmp_path):
    cache = holding(tmp_path, NEWER_ENTRY)
    with pytest.warns(CacheWarning, match=f"format version {VERSION + 1}"):
        assert cache.get(fixture_key()) is None
    first, *_ = import_bundle(FIXTURES / "bundle-v1.zip", cache, replace=True)
    assert first.status == "kept"
    assert f"format version {VERSION + 1}" in first.reason
    assert (tmp_path / PLACE).read_bytes() == NEWER_ENTRY


@pytest.mark.parametrize(("activation", "version"), [("relu", 1), ("relu6", 2), ("clamp::1", 2)])
def test_only_a_step_that_the_first_release_lacks_raises_the_version(tmp_path, activation, version):
    stored, cache = entry(with_epilogue(matmul(), activation=activation)), Cache(tmp_path)
    assert encode(stored).startswith(preamble(version))
    assert read_entry(io.BytesIO(encode(stored))).key == stored.key
    cache.note_missed(item := Item("layer", stored.key.problem), Limits())
    (note,) = note_paths(tmp_path)
    assert (json.loads(note.read_text())["version"], read_note(note)[0]) == (version, item)


def newer_json(text):
    return json.dumps(json.loads(text) | {"version": 99, "more": []}).encode()


def newer_bundle(path):
    with zipfile.ZipFile(FIXTURES / path.name) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, newer_json(old.read(name)) if name == "manifest.json" else old.read(name))


def newer_recording(path):
    path.write_bytes(gzip.compress(newer_json(gzip.decompress((FIXTURES / path.name).read_bytes()))))


def newer_graph(path):
    path.write_bytes(newer_json((FIXTURES / path.name).read_bytes()))


@pytest.mark.parametrize(
    ("name", "write", "read"),
    [
        ("bundle-v1.zip", newer_bundle, lambda path: list(import_bundle(path, Cache(path.parent / "cache")))),
        ("recording-v1.json.gz", newer_recording, read_recording),
        ("graph-v1.json", newer_graph, lambda path: tuner.Graph.from_json(path.read_text())),
    ],
)
def test_a_newer_file_is_refused_by_name_and_left_untouched(tmp_path, name, write, read):
    write(path := tmp_path / name)
    before = path.read_bytes()
    with pytest.raises(InputError, match=f"cudnn-tuner.{name.partition('-')[0]}.* version 99"):
        read(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
