"""How the values that several commands show look, as text and as JSON."""

from typing import Any

from msgspec.structs import asdict

from graphs.describe import describe
from graphs.problem import Problem
from graphs.stages import AS_GIVEN
from knob_spaces.engines import EngineConfig
from knob_spaces.limits import Limits
from knob_spaces.platform import Platform
from knob_spaces.trials import Candidate, Trial
from tuner.cli.output import format_bytes, plain


def label(name: str, problem: Problem, count: int = 1) -> str:
    return plain(name or describe(problem)) + (f" (x{count})" if count > 1 else "")


def candidate_text(candidate: Candidate, knobs: bool = True) -> str:
    if candidate.formulation != AS_GIVEN:
        return str(candidate) if knobs else candidate.formulation
    return " | ".join(str(config) if knobs else f"engine {config.engine}" for config in candidate.configs)


def platform_text(platform: Platform) -> str:
    return f"{platform.device.name}, cuDNN {platform.libraries.cudnn}"


def limits_text(limits: Limits) -> str:
    sizes = (("workspace", limits.max_workspace_bytes), ("shared memory", limits.max_shared_memory_bytes))
    words = [f"{name} {format_bytes(size)}" for name, size in sizes if size is not None]
    words += ["deterministic"] * limits.deterministic + ["TF32"] * limits.allow_tf32
    return ", ".join(words) or "default"


def problem_json(name: str, problem: Problem, count: int) -> dict[str, Any]:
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
