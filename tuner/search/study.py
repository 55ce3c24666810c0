"""The optuna study, and the sampler that feeds it candidates."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.search.ledger import Ledger

TRIAL_ATTRIBUTE = "trial"

_verbosity_lock = threading.Lock()


@contextmanager
def quiet() -> Iterator[None]:
    """Keep optuna from announcing each study."""
    with _verbosity_lock:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
        try:
            yield
        finally:
            optuna.logging.set_verbosity(verbosity)


class CandidateSampler(optuna.samplers.BaseSampler):
    """Samples the parameters of a candidate that has already passed the screen.

    optuna's own samplers repeat points and learn nothing from a config that fails to build, which is what
    nearly every independent draw of knobs does.
    """

    def __init__(self, seed: int) -> None:
        self.params: dict[str, Any] = {}
        self._otherwise = optuna.samplers.RandomSampler(seed % 2**32)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        if param_name in self.params:
            return self.params.pop(param_name)
        return self._otherwise.sample_independent(study, trial, param_name, param_distribution)


class CandidateStudy:
    """Runs each candidate as a trial of a study that minimises microseconds.

    The parameters are `formulation`, `FORMULATION.STAGE.engine` and `FORMULATION.STAGE.ENGINE.KNOB`: a
    name cannot change its range within a study, and each engine has its own.
    """

    def __init__(self, ledger: Ledger, seed: int) -> None:
        self._ledger = ledger
        self._sampler = CandidateSampler(seed)
        self._distributions: dict[str, BaseDistribution] = {
            "formulation": CategoricalDistribution(list(ledger.formulations))
        }
        with quiet():
            self.study = optuna.create_study(
                sampler=self._sampler,
                pruner=optuna.pruners.NopPruner(),
                study_name=ledger.problem.key[:16],
                direction="minimize",
            )

    def run(self, candidate: Candidate, cutoff_us: float | None) -> Trial:
        self._sampler.params = self._params(candidate)
        asked = self.study.ask({name: self._distributions[name] for name in self._sampler.params})
        trial = self._ledger.run(candidate, cutoff_us)
        asked.set_user_attr("outcome", trial.outcome.value)
        asked.set_user_attr(TRIAL_ATTRIBUTE, msgspec.json.encode(trial).decode())
        if trial.outcome is Outcome.TIMED:
            self.study.tell(asked, trial.time_us)
        else:
            self.study.tell(asked, state=TrialState.FAIL)
        return trial

    def _params(self, candidate: Candidate) -> dict[str, Any]:
        params: dict[str, Any] = {"formulation": candidate.formulation}
        spaces = self._ledger.spaces(candidate.formulation)
        for position, (config, space) in enumerate(zip(candidate.configs, spaces, strict=True)):
            stage = f"{candidate.formulation}.{position}"
            params[name := f"{stage}.engine"] = config.engine
            if name not in self._distributions:
                self._distributions[name] = CategoricalDistribution([engine.id for engine in space.engines])
            for knob, value in config.knobs:
                params[name := f"{stage}.{config.engine}.{knob}"] = value
                if name not in self._distributions:
                    self._distributions[name] = _knob_range(space, config.engine, knob, value)
        return params


def _knob_range(space: KnobSpace, engine: int, name: str, value: int) -> IntDistribution:
    """The advertised range, widened to hold the heuristics' values."""
    values = [value, *(v for config in space.listed(engine) if (v := config.get(name)) is not None)]
    for knob in space.engine(engine).knobs:
        if knob.name == name:
            values += [knob.minimum, knob.maximum, *knob.values]
    return IntDistribution(min(values), max(values))
