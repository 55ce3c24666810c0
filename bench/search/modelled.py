"""The default sampler with one of optuna's model-based samplers in place of its moves within an engine."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from math import log
from unittest.mock import patch

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution

from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.ladders import is_amount
from tuner.search import proposers
from tuner.search.samplers import sampler_for

REPEATS = 24  # in a row, after which the model has nothing new to offer


def modelled_knobs(sampler: str) -> AbstractContextManager[object]:
    class Modelled(proposers.EngineProposer):
        _draws: Iterator[EngineConfig] | None = None

        def _moves(self) -> Iterator[EngineConfig]:
            if self._engine.id not in self.stage.ranked or not self._engine.knobs:
                return super()._moves()
            self._draws = self._draws or self._asked()
            return self._draws

        def _asked(self) -> Iterator[EngineConfig]:
            """A study of this engine's knobs, by their positions, with the screen as a constraint."""
            knobs, stage = self._engine.knobs, self.stage
            ranges = {
                k.name: IntDistribution(0, len(k.values) - 1)
                if is_amount(k.name)
                else CategoricalDistribution(range(len(k.values)))
                for k in knobs
            }
            study = optuna.create_study(sampler=sampler_for(sampler, self._state.rng.getrandbits(32)))
            told: set[EngineConfig] = set()

            def tell(asked: optuna.Trial, config: EngineConfig, builds: bool) -> None:
                asked.set_constraint("screen", not builds)
                known = config if builds else stage.ranked[self._engine.id][-1]
                study.tell(asked, log(self.formulation.time_with(stage, known)))

            repeats = 0
            while repeats < REPEATS and self._engine.id in stage.ranked:
                for config in [c for c in stage.ranked[self._engine.id] if c not in told]:
                    told.add(config)
                    study.enqueue_trial(
                        {
                            k.name: k.values.index(v) if (v := config.get(k.name)) in k.values else 0
                            for k in knobs
                        }
                    )
                    tell(study.ask(ranges), config, builds=True)
                asked = study.ask(ranges)
                config = EngineConfig.of(
                    self._engine.id, {k.name: k.values[asked.params[k.name]] for k in knobs}
                )
                repeats = repeats + 1 if config in stage.drawn else 0
                if not repeats and self._state.log.admit(self.formulation.changed(stage, config)):
                    study.tell(asked, state=optuna.trial.TrialState.FAIL)  # it is told once it has a time
                else:
                    tell(asked, config, builds=False)  # a repeat too, or the model would offer nothing else
                if self._state.left_s <= 0:
                    return
                yield config

    return patch.object(proposers, "EngineProposer", Modelled)
