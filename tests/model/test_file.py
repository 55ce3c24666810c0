from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import tuner
from tests.problems import kernels_of, problems_of
from tuner.cache.format import encode
from tuner.cache.vetting import objection
from tuner.graphs.model.schedule import schedule
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome, Trial
from tuner.model.file import VERSION, preamble, read_model, write_model
from tuner.model.parts import inherited_limits
from tuner.model.untuned import digest

# A convolution's winner on an H200, then max pooling and a batch norm. Every release must open it.
FIXTURE = Path(__file__).with_name("version1.model")


def test_a_version_1_file_opens_and_holds_all_that_its_graph_needs():
    saved = read_model(FIXTURE)
    planned = schedule(tuner.Graph.from_json(saved.graph), version=saved.version)
    assert planned.outputs["y"].shape == (32, 64, 28, 28)
    assert tuple(entry.key.problem for entry in saved.decoded_entries()) == problems_of(planned)
    assert list(saved.kernels) == [digest(work) for work in kernels_of(planned)]
    assert np.frombuffer(saved.constants["mean"], np.float32).tolist() == list(range(64))


def test_an_untuned_plan_stays_untuned_and_needs_no_trust():
    saved = read_model(FIXTURE)
    (entry,) = saved.decoded_entries()
    choice = Trial(entry.winner.candidate, Outcome.TIMED, "untuned: as the first release wrote it too")
    untuned = replace(entry, winner=choice, baseline=choice, tuned=False)
    (opened,) = replace(saved, entries=(encode(untuned),)).decoded_entries()
    assert entry.tuned and not opened.tuned
    assert objection(opened, trusted=False) is None
    assert objection(replace(opened, tuned=True), trusted=False) == "its times are not possible ones"


def test_writing_replaces_the_file_whole_or_not_at_all(tmp_path):
    saved, path = read_model(FIXTURE), tmp_path / "a.model"
    path.write_bytes(b"older")
    write_model(path, saved)
    assert read_model(path) == saved
    (tmp_path / "folder").mkdir()
    for target in (tmp_path / "folder", tmp_path / "missing" / "a.model"):
        with pytest.raises(tuner.InputError, match="cannot be saved"):
            write_model(target, saved)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.model", "folder"]


def test_any_damage_is_refused_before_a_gpu_is_needed(tmp_path):
    data, path = FIXTURE.read_bytes(), tmp_path / "a.model"
    places = [*range(48), *range(48, len(data), 499), len(data) - 1]
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places)
    for damaged in (*flipped, *(data[:at] for at in places), data + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(tuner.InputError, match=r"is damaged|is not a saved model"):
            tuner.Model.load(path)


def test_a_newer_file_a_missing_one_and_bad_arguments_are_named(tmp_path):
    newer = tmp_path / "newer.model"
    newer.write_bytes(preamble(VERSION + 1) + FIXTURE.read_bytes()[len(preamble()) :])
    graph = tuner.Graph.from_json(read_model(FIXTURE).graph)
    for attempt, message in [
        (lambda: tuner.Model.load(newer), "upgrade"),
        (lambda: tuner.Model.load(tmp_path / "missing"), "cannot be read"),
        (lambda: tuner.Model.load(3), "path of a file"),
        (lambda: tuner.Model.load(FIXTURE, trust="no"), "True or False"),
        (lambda: tuner.Model(graph, num_runtimes=0), "num_runtimes must be at least 1"),
        (lambda: tuner.Model(graph, allocator="malloc"), "allocator must be"),
        (lambda: tuner.Model(graph, buckets=[1]), "min_batch"),
        (lambda: tuner.Model(graph, budgit=1), "unknown setting"),
        (lambda: tuner.Model("resnet50"), "tuner.Graph"),
    ]:
        with pytest.raises(tuner.InputError, match=message):
            attempt()


def test_a_loaded_model_keeps_its_limits_unless_others_are_set():
    saved = Limits(max_workspace_bytes=100, allow_tf32=True)
    assert inherited_limits(saved, Limits(), {}) == saved
    assert inherited_limits(saved, Limits(5, deterministic=True), {"allow_tf32": False}) == Limits(
        5, None, True
    )
