"""The numbers behind the page's plots. `plots.js` draws them."""

from typing import Any

from tuner.graphs.describe import describe
from tuner.knob_spaces.floor import peak_bandwidth, peak_flops
from tuner.report.analysis import by_engines, engines_text, knob_effects, timed
from tuner.report.sections import Section, Tuned
from tuner.result import time_of
from tuner.text import candidate_text, plain

_ENGINES_SHOWN = 8
_ENGINES_WITH_KNOBS = 3  # a knob of a slow engine did not matter, however much it moved that engine
_KNOBS_SHOWN = 8


def section_numbers(section: Section) -> dict[str, Any]:
    if section.conditions is None:
        return {"problems": []}
    device, allow_tf32 = section.conditions.platform.device, section.conditions.limits.allow_tf32
    roofs: dict[float, list[str]] = {}
    for dtype in sorted({each.result.problem.dtype for each in section.tuned}):
        roofs.setdefault(peak_flops(device, dtype, allow_tf32), []).append(dtype)
    return {
        "terabytes_per_s": peak_bandwidth(device) / 1e12,
        "roofs": [{"name": ", ".join(dtypes), "tflops": peak / 1e12} for peak, dtypes in roofs.items()],
        "problems": [_problem_numbers(each) for each in section.tuned],
    }


def _problem_numbers(tuned: Tuned) -> dict[str, Any]:
    result, trials, groups = tuned.result, timed(tuned.trials), by_engines(tuned.trials)
    winning = engines_text(result.winner.candidate)
    engines = sorted(groups, key=lambda name: name != winning)[:_ENGINES_SHOWN]
    places = {name: place for place, name in enumerate(engines)}
    effects = [
        effect for name in engines[:_ENGINES_WITH_KNOBS] for effect in knob_effects(name, groups[name])
    ]
    return {
        "name": plain(result.name or describe(result.problem)),
        "count": result.count,
        "flops": result.problem.flops,
        "traffic_bytes": result.problem.traffic_bytes,
        "baseline_us": time_of(result.baseline),
        "tuned_us": result.time_us,
        "baseline_workspace_bytes": result.baseline.workspace_bytes or 0,
        "tuned_workspace_bytes": result.winner.workspace_bytes or 0,
        "engines": [plain(name) for name in engines],
        "knobs": [
            {
                "name": plain(effect.knob),
                "engine": places[effect.engines],
                "ratio": effect.ratio,
                "comparisons": effect.comparisons,
            }
            for effect in effects[:_KNOBS_SHOWN]
        ],
        "trials": {
            "time_us": [round(time_of(trial), 3) for trial in trials],
            "workspace_bytes": [trial.workspace_bytes or 0 for trial in trials],
            "dropped": [int(trial.dropped) for trial in trials],
            "engine": [places.get(engines_text(trial.candidate), -1) for trial in trials],
            "candidate": [plain(candidate_text(trial.candidate)) for trial in trials],
        },
    }
