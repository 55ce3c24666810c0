"""How the values that several commands show look, as text and as JSON. Reports show them the same way."""

from tuner.report.records import config_json, problem_json, trial_json
from tuner.text import candidate_text, label, limits_text, noisy_mark, platform_text

__all__ = [
    "candidate_text",
    "config_json",
    "label",
    "limits_text",
    "noisy_mark",
    "platform_text",
    "problem_json",
    "trial_json",
]
