"""Choosing a report's format by its name, and putting it on disk."""

import os
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from tuner.cache import Cache
from tuner.cache.files import replacing
from tuner.errors import InputError, UnavailableError
from tuner.report.exports import csv_text, json_text
from tuner.report.page import page_text
from tuner.report.sections import Section, sections_of_results
from tuner.result import TuneFailure, TuneResult

FilePath = str | os.PathLike[str]

_WRITERS = {".html": page_text, ".htm": page_text, ".csv": csv_text, ".json": json_text}


def check_report(path: FilePath, inputs: Iterable[FilePath] = ()) -> None:
    """Fail before any GPU time is spent on a report that could not be written, or would replace an input."""
    path = Path(path)
    writer = _WRITERS.get(path.suffix.lower())
    if writer is None:
        raise InputError(f"the name of the report {path} picks its format; end it in .html, .csv or .json")
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    replaceable = os.path.isfile(target) or not os.path.lexists(target)
    if not (replaceable and os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise InputError(f"the report {path} cannot be written; name a file in a folder that is writable")
    if any(os.path.realpath(each) == target for each in inputs):
        raise InputError(f"the report {path} would replace a file that is being read; give it another name")
    if writer is page_text and find_spec("plotly") is None:
        raise UnavailableError(
            "an HTML report needs plotly: pip install plotly (the `report` extra), or write .csv or .json"
        )


def write_report(
    results: Iterable[TuneResult | TuneFailure], path: FilePath, cache: Cache | None = None
) -> None:
    """Write an HTML page, a CSV table or JSON, as the suffix of `path` says.

    A result that came from a cache has no trials of its own. Give that `cache` for the report to show them.
    """
    write_sections(sections_of_results(results, cache), path)


def write_sections(sections: Sequence[Section], path: FilePath) -> None:
    """Replace the file in one step, so that a failure leaves an earlier report whole."""
    check_report(path)
    data = _WRITERS[Path(path).suffix.lower()](sections).encode()
    try:
        with replacing(Path(os.path.realpath(path))) as file:
            file.write(data)
    except OSError as error:
        raise InputError(f"the report {path} cannot be written: {error.strerror}") from None
