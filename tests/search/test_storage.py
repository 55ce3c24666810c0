import optuna
import pytest

from tests.search.synthetic import FIRST_CHOICE, PROBLEM, SyntheticRunner
from tuner.errors import InputError
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.search.budget import Budget
from tuner.search.request import Request, carry_out
from tuner.search.storage import StudyStorage


def searched(url, trials, limits=None, **options):
    runner = SyntheticRunner(others={"fast": 0.9}, **options)
    request = Request(limits or Limits(), Budget(trials=trials), storage=StudyStorage(url))
    return carry_out(runner, Item("layer", PROBLEM), request, "searched")[0], runner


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


@pytest.mark.parametrize("url", ["", "studies.db", "nosuch://me:secret@/db", "sqlite:///{}/absent/a.db", 7])
def test_a_bad_url_is_bad_input_and_shows_no_password(url, tmp_path):
    with pytest.raises(InputError, match="such as sqlite") as caught:
        StudyStorage(url.format(tmp_path) if isinstance(url, str) else url)
    assert "secret" not in str(caught.value)
