import hashlib
import json
from pathlib import Path

import msgspec
from msgspec.structs import replace

import tuner
from tests.problems import problems_of
from tuner.cache import open_cache
from tuner.graphs.model.schedule import schedule
from tuner.model.file import read_model
from tuner.model.parts import is_tuned_as_released
from tuner.settings import resolve

# Graphs, each with a digest of the tasks that the first release made of it.
RECORDED = Path(__file__).with_name("version1_tasks.jsonl")


def test_the_first_releases_graphs_give_its_tasks():
    for row in map(json.loads, RECORDED.read_text().splitlines()):
        planned = schedule(tuner.Graph.from_json(json.dumps(row["graph"])), version=1)
        works = msgspec.json.encode([task.work for task in planned.tasks])
        assert hashlib.sha256(works).hexdigest()[:16] == row["tasks"]


def test_a_graph_keeps_the_first_releases_tasks_while_only_those_are_cached(monkeypatch):
    g = tuner.Graph()
    x, w = g.input("x", (2, 8, 4, 4), "float16"), g.input("w", (8, 8, 3, 3), "float16", constant=True)
    g.output("y", g.conv(g.relu(g.conv(x, w, padding=1)), w))
    (entry,) = read_model(Path(__file__).parents[2] / "model" / "version1.model").decoded_entries()
    monkeypatch.setattr("tuner.model.parts.live_platform", lambda ordinal: entry.key.platform)
    settings, answers = resolve(), []
    for version in (1, 2):
        for problem in problems_of(schedule(g, version=version)):
            key = replace(entry.key, problem=problem, limits=settings.limits)
            open_cache(settings).write(replace(entry, key=key))
            answers.append(is_tuned_as_released([g], settings, 0))
    assert answers == [False, True, True, False]
