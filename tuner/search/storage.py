"""Studies in optuna's own storage, where optuna-dashboard opens them and a later search goes on."""

import hashlib
import re
import warnings

import msgspec
import optuna
from sqlalchemy.exc import SQLAlchemyError

from tuner.cache import Key
from tuner.errors import InputError
from tuner.graphs.describe import describe
from tuner.search.study import quiet, trial_of
from tuner.search.trial_log import TrialLog

_FAILURES = (SQLAlchemyError, optuna.exceptions.OptunaError, OSError)
_EXAMPLE = "sqlite:///studies.db"


class StudyStorage:
    """A search runs on a study in memory, and the database is read before it and written after it."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise InputError(f"study_storage must be a database URL such as {_EXAMPLE}, not {url!r}")
        self._url = url
        try:
            with quiet():
                self._storage = optuna.storages.RDBStorage(url)
        except (*_FAILURES, ImportError, RuntimeError, ValueError) as error:
            raise InputError(f"{self._failure('opened', error)}; give a URL such as {_EXAMPLE}") from None

    def restore(self, log: TrialLog, replayed: bool) -> optuna.Study:
        """The stored study of the log's problem, whose trials the log is given."""
        try:
            with quiet():
                study = optuna.create_study(
                    storage=self._storage,
                    study_name=_name(log, replayed),
                    direction="minimize",
                    load_if_exists=True,
                )
            stored = study.get_trials(deepcopy=False)
        except _FAILURES as error:
            raise InputError(f"{self._failure('used', error)}; give one that is writable") from None
        for trial in filter(None, map(trial_of, stored)):
            log.restore(trial)
        return study

    def save(self, searched: optuna.Study, stored: optuna.Study) -> optuna.Study:
        """Add a search's trials to the stored study, and give the study that holds the most."""
        try:
            stored.add_trials(searched.get_trials(deepcopy=False))
        except (*_FAILURES, ValueError) as error:
            warnings.warn(f"{self._failure('written', error)}; the winner is kept", stacklevel=2)
            return searched
        return stored

    def _failure(self, verb: str, error: Exception) -> str:
        cause = str(error.__cause__ or error).partition("\n")[0]
        text = f"the study storage {self._url!r} cannot be {verb}: {cause}"
        return re.sub(r"://\S*@", "://***@", text)  # a URL may hold a password


def _name(log: TrialLog, replayed: bool) -> str:
    """Times are comparable only under one key, and a candidate means something only with its formulation."""
    key = Key(log.problem, log.runner.platform, log.limits)
    digest = hashlib.sha256(msgspec.json.encode((key, log.formulations))).hexdigest()[:16]
    # A stored study is found by its name, which has never held the result's dtype.
    label = re.sub(r">\w+", "", describe(log.problem))
    return f"{'replayed: ' * replayed}{label[:300]} [{digest}]"
