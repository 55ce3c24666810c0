import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import optuna
import pytest

import tuner
from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PROBLEM, SyntheticRunner, given
from tuner.errors import InputError
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.measure.recording import SHIPPED_RECORDING, read_recording
from tuner.search.budget import Budget
from tuner.search.request import Request, run_search
from tuner.search.storage import StudyStorage


def searched(url, trials, limits=None, sampler=None, **options):
    runner = SyntheticRunner(others={"fast": 0.9}, **options)
    request = Request(limits or Limits(), Budget(trials=trials), storage=StudyStorage(url), sampler=sampler)
    return run_search(runner, Item("layer", PROBLEM), request, "searched"), runner


def test_a_second_search_goes_on_and_times_nothing_twice(tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    first, before = searched(url, 6, faults={FIRST_CHOICE: Outcome.CRASHED})
    first.study.add_trial(optuna.trial.create_trial(value=0.001))
    second, after = searched(url, 20)
    assert (len(before.ran), len(after.ran)) == (6, 20)
    assert not set(before.ran) & set(after.ran)
    assert 1 < second.time_us < first.time_us
    (name,) = optuna.get_all_study_names(url)
    assert len(optuna.load_study(study_name=name, storage=url).trials) == 27

    _, other = searched(url, 2, Limits(allow_tf32=True))
    assert other.ran[0] == FIRST_CHOICE
    assert len(optuna.get_all_study_names(url)) == 2


def test_one_sampler_goes_on_from_the_trials_of_another(tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    ran = [c for sampler in (None, "tpe", "random", None) for c in searched(url, 12, sampler=sampler)[1].ran]
    assert len(set(ran)) == len(ran) == 48
    assert len(optuna.load_study(study_name=None, storage=url).trials) == 48


def test_the_default_sampler_draws_on_stored_trials(tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    far = given(4, TILE_SIZE=6, STAGES=3, SPLIT_K=13)  # next to the optimum, and far from every list
    request = Request(Limits(), Budget(), config=far.configs[0], storage=StudyStorage(url))
    run_search(SyntheticRunner(others={"fast": 0.9}), Item("layer", PROBLEM), request, "searched")
    resumed, afresh = (searched(each, 40)[1].ran for each in (url, f"sqlite:///{tmp_path}/empty.db"))
    assert resumed.index(OPTIMUM) < [*afresh, OPTIMUM].index(OPTIMUM)


@pytest.mark.parametrize("sampler", [None, "tpe"])
def test_a_study_stored_by_the_first_release_goes_on(tmp_path, sampler):
    dump = gzip.decompress((Path(__file__).parent / "fixtures" / "study-v1.sql.gz").read_bytes())
    with closing(sqlite3.connect(tmp_path / "old.db")) as database:
        database.executescript(dump.decode())
    graph = tuner.Graph.from_problem(read_recording(SHIPPED_RECORDING).items[2].problem)
    url = f"sqlite:///{tmp_path}/old.db"
    result = tuner.tune(graph, trials=5, sampler=sampler, replay=SHIPPED_RECORDING, study_storage=url)
    assert len({str(trial.params) for trial in result.study.trials}) == len(result.study.trials) == 35


@pytest.mark.parametrize("url", ["", "studies.db", "nosuch://me:secret@/db", "sqlite:///{}/absent/a.db", 7])
def test_a_bad_url_is_bad_input_and_shows_no_password(url, tmp_path):
    with pytest.raises(InputError, match="such as sqlite") as caught:
        StudyStorage(url.format(tmp_path) if isinstance(url, str) else url)
    assert "secret" not in str(caught.value)
