"""Reports for other programs: a CSV table and JSON."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from tuner.report.records import problem_json, result_json
from tuner.report.sections import Section, Tuned
from tuner.report.stages import stage_texts
from tuner.text import candidate_text, limits_text, plain

_VERSION = 1
_COLUMNS = (
    *("name", "description", "op", "dtype", "count", "flops", "status"),
    *("baseline_us", "tuned_us", "speedup", "tflops", "floor_us", "workspace_bytes", "shared_memory_bytes"),
    *("formulation", "candidate", "trials", "elapsed_s", "device", "cudnn", "limits", "section", "error"),
    "noisy",
)


def json_text(sections: Sequence[Section]) -> str:
    report = {"version": _VERSION, "sections": [_section_json(section) for section in sections]}
    return json.dumps(msgspec.to_builtins(report), indent=2) + "\n"


def csv_text(sections: Sequence[Section]) -> str:
    file = io.StringIO()
    # Quotes keep a name with a semicolon in one cell where a spreadsheet splits on semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    for number, section in enumerate(sections, start=1):
        shared: dict[str, Any] = {"section": number}
        if conditions := section.conditions:
            shared["device"] = conditions.platform.device.name
            shared["cudnn"] = conditions.platform.libraries.cudnn
            shared["limits"] = limits_text(conditions.limits)
        for record in (*map(_tuned_row, section.tuned), *_untuned_json(section)):
            row = record | shared
            writer.writerow(_cell(row.get(column)) for column in _COLUMNS)
    text = file.getvalue()
    # Excel reads UTF-8 only after a byte-order mark, which other readers would rather not meet.
    return text if text.isascii() else "\ufeff" + text


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return "'" + text if is_formula else text


def _section_json(section: Section) -> dict[str, Any]:
    conditions = section.conditions
    return {
        "replayed": conditions and conditions.replayed,
        "platform": conditions and conditions.platform,
        "limits": conditions and asdict(conditions.limits),
        "alignment_bytes": conditions and conditions.alignment_bytes,
        **asdict(section.totals),
        "total_floor_us": section.floor_us,
        "results": [*map(_tuned_json, section.tuned), *_untuned_json(section)],
    }


def _tuned_json(tuned: Tuned) -> dict[str, Any]:
    return result_json(tuned.result) | {
        "trials": sum(tuned.outcomes.values()),
        "outcomes": tuned.outcomes,
        "elapsed_s": tuned.elapsed_s,
        "floor_us": tuned.floor_us,
        "stages": stage_texts(tuned.stages, tuned.result.problem),
    }


def _tuned_row(tuned: Tuned) -> dict[str, Any]:
    winner = tuned.result.winner
    return _tuned_json(tuned) | {
        "workspace_bytes": winner.workspace_bytes,
        "shared_memory_bytes": winner.shared_memory_bytes,
        "noisy": int(winner.noisy),
        "formulation": winner.candidate.formulation,
        "candidate": candidate_text(winner.candidate),
    }


def _untuned_json(section: Section) -> Iterator[dict[str, Any]]:
    yield from map(result_json, section.failed)
    for item in section.missing:
        yield problem_json(item.name, item.problem, item.count) | {"status": "missing"}
