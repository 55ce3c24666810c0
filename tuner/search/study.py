"""Candidates as optuna's parameters, and trials as optuna's trials.

The parameters are `formulation`, `FORMULATION.STAGE.engine` and `FORMULATION.STAGE.ENGINE.KNOB`: a name
cannot change its choices within a study, and each engine has its own.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.search.state import SearchState
from tuner.search.trial_log import TrialLog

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


def new_study(log: TrialLog, sampler: BaseSampler, storage: InMemoryStorage | None = None) -> optuna.Study:
    with quiet():
        pruner, name = optuna.pruners.NopPruner(), log.problem.key[:16]
        return optuna.create_study(storage=storage, sampler=sampler, pruner=pruner, study_name=name)


def encoded(trial: Trial) -> str:
    return msgspec.json.encode(trial).decode()


def trial_of(frozen: FrozenTrial) -> Trial | None:
    """None if it was never run, or something else added it to the study."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(str(frozen.user_attrs.get(TRIAL_ATTRIBUTE)), type=Trial)
    return None


def params_of(candidate: Candidate) -> dict[str, Any]:
    params: dict[str, Any] = {"formulation": candidate.formulation}
    for position, config in enumerate(candidate.configs):
        params[f"{candidate.formulation}.{position}.engine"] = config.engine
        params |= {f"{candidate.formulation}.{position}.{config.engine}.{k}": v for k, v in config.knobs}
    return params


def enqueue(study: optuna.Study, state: SearchState, candidate: Candidate) -> optuna.Trial:
    params = params_of(candidate)
    for stage in state.formulation(candidate.formulation).stages:
        engine = candidate.configs[position := stage.positions[0]].engine
        for knob in stage.choices(engine) if engine in stage.engines else ():
            params.setdefault(f"{candidate.formulation}.{position}.{engine}.{knob}", None)
    study.enqueue_trial(params)
    suggest(asked := study.ask(), state, params)
    return asked


def suggest(
    asked: optuna.Trial, state: SearchState, enqueued: dict[str, Any] | None = None
) -> Candidate | None:
    """Has the sampler choose a formulation, and each stage's engine and knobs. None if there is no engine."""

    def choose(name: str, choices: Sequence[Any]) -> Any:
        if not choices or (enqueued and enqueued[name] not in choices):
            return None  # a stored trial may lie outside what is on offer
        return asked.suggest_categorical(name, choices)

    if not enqueued:
        _ = asked.relative_params  # a sampler has its say even where each parameter has only one choice
    name, configs = choose("formulation", state.names), {}
    for stage in state.formulation(name).stages:
        prefix = f"{name}.{stage.positions[0]}"
        if (engine := choose(f"{prefix}.engine", list(stage.engines))) is None:
            return None
        knobs = {k: choose(f"{prefix}.{engine}.{k}", values) for k, values in stage.choices(engine).items()}
        config = EngineConfig.of(engine, {knob: value for knob, value in knobs.items() if value is not None})
        configs.update(dict.fromkeys(stage.positions, config))
    return Candidate(name, tuple(configs[position] for position in sorted(configs)))


def finished_study(log: TrialLog, sampler: BaseSampler | None) -> optuna.Study:
    """The study that users get and that is stored: the candidates that were run, with knobs as integers."""
    storage = InMemoryStorage()  # written directly, as `add_trial` copies deeply
    study = new_study(log, sampler or RandomSampler(), storage)
    study_id = storage.get_study_id_from_name(study.study_name)
    ranges: dict[str, BaseDistribution] = {}
    for candidate in log.ran[len(log.restored) :]:
        trial, id = log.trials[candidate], storage.create_new_trial(study_id)
        for name, value in params_of(candidate).items():
            values = ranges.get(name) or ranges.setdefault(name, _range(log, name, value))
            storage.set_trial_param(id, name, values.to_internal_repr(value), values)
        storage.set_trial_user_attr(id, "outcome", trial.outcome.value)
        storage.set_trial_user_attr(id, TRIAL_ATTRIBUTE, encoded(trial))
        ending = (TrialState.COMPLETE, [trial.time_us]) if trial.time_us else (TrialState.FAIL, None)
        storage.set_trial_state_values(id, *ending)
    return study


def _range(log: TrialLog, name: str, value: int) -> BaseDistribution:
    """A knob's is the advertised one, widened to hold the heuristics' values."""
    if name == "formulation":
        return CategoricalDistribution(list(log.formulations))
    formulation, position, engine, *knob = name.split(".")
    space = log.spaces(formulation)[int(position)]
    if not knob:
        return CategoricalDistribution([each.id for each in space.engines])
    values = [value, *(dict(config.knobs).get(knob[0], value) for config in space.listed(int(engine)))]
    for each in (each for each in space.engine(int(engine)).knobs if each.name == knob[0]):
        values += [each.minimum, each.maximum, *each.values]
    return IntDistribution(min(values), max(values))
