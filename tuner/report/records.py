"""Totals, and how values look as JSON, in the commands' output and in reports alike."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict

from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.trials import Trial
from tuner.result import TuneFailure, TuneResult, time_of
from tuner.text import format_time


class Totals(Struct, frozen=True):
    """Times are weighted by counts. The fields' names are keys of the JSON."""

    geometric_mean_speedup: float | None
    total_baseline_us: float
    total_tuned_us: float

    @classmethod
    def of(cls, results: Sequence[TuneResult]) -> Self:
        mean = geometric_mean(result.speedup for result in results) if results else None
        baseline_us = sum(result.count * time_of(result.baseline) for result in results)
        return cls(mean, baseline_us, sum(result.count * result.time_us for result in results))

    def __str__(self) -> str:
        before, after = self.total_baseline_us, self.total_tuned_us
        return f"{format_time(before)} -> {format_time(after)} ({before / after:.2f}x)"


def problem_json(name: str, problem: AnyProblem, count: int) -> dict[str, Any]:
    return {
        "name": name or describe(problem),
        "op": problem.op,
        "dtype": problem.dtype,
        "count": count,
        "flops": problem.flops,
        "description": describe(problem),
    }


def config_json(config: EngineConfig) -> dict[str, Any]:
    return {"engine": config.engine, "knobs": dict(config.knobs)}


def trial_json(trial: Trial) -> dict[str, Any]:
    fields = asdict(trial)
    del fields["candidate"]
    configs = [config_json(config) for config in trial.candidate.configs]
    return {"formulation": trial.candidate.formulation, "configs": configs, **fields}


def status_of(result: TuneResult | TuneFailure) -> str:
    return "failed" if isinstance(result, TuneFailure) else result.source


def result_json(result: TuneResult | TuneFailure) -> dict[str, Any]:
    fields = problem_json(result.name, result.problem, result.count) | {"status": status_of(result)}
    if isinstance(result, TuneFailure):
        return fields | {"error": str(result.error)}
    return fields | {
        "baseline_us": result.baseline.time_us,
        "tuned_us": result.time_us,
        "speedup": result.speedup,
        "tflops": result.tflops,
        "winner": trial_json(result.winner),
        "baseline": trial_json(result.baseline),
        "trials": len(result.trials),
        "outcomes": dict(Counter(trial.outcome.value for trial in result.trials)),
        "elapsed_s": result.elapsed_s,
    }
