"""Reads workloads: a built-in network's name, a file, standard input, or one problem in words."""

import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from tuner.graphs.errors import InputError
from tuner.graphs.foreign import refuse_text
from tuner.graphs.importer import require_onnx
from tuner.graphs.networks import NETWORKS, network_items
from tuner.graphs.readers import benchdnn, cublaslt, frontend, miopen, trace, tunableop
from tuner.graphs.readers.documents import read_json, read_toml
from tuner.graphs.readers.files import decoded, is_model, read_bytes
from tuner.graphs.readers.line import EXAMPLES, read_line, read_words
from tuner.graphs.readers.reading import Reading, check_count
from tuner.graphs.readers.spellings import OPS
from tuner.graphs.readers.table import find_header, read_table
from tuner.graphs.readers.writing import workload_text, write_workload
from tuner.graphs.workload import Defaults, Item, merged

__all__ = ["read_workloads", "workload_text", "write_workload"]

_READERS = {
    "csv": read_table,
    "tsv": read_table,
    "json": read_json,
    "toml": read_toml,
    "words": read_words,
    "miopen": miopen.read_miopen,
    "tunableop": tunableop.read_tunableop,
    "trace": trace.read_trace,
    "frontend": frontend.read_frontend,
    "cublaslt": cublaslt.read_cublaslt,
}
# Records of what ran, in whichever direction. No other format holds their signatures.
_RECORDS = {"trace": trace.SIGNATURE, "frontend": frontend.SIGNATURE, "cublaslt": cublaslt.SIGNATURE}
_FIRST_LINE = r"(?:\s*+#[^\n]*+)*+\s*+"
# What the first line that is no comment looks like.
_STARTS = {
    "toml": re.compile(
        _FIRST_LINE + r"(?:\[\[? *[A-Za-z_][\w.]* *\]\]? *(?:#|\n|$)|(?!sep=)\w+ *= *[\"'\[0-9])"
    ),
    "json": re.compile(r'\s*+(?:\{\s*+["}]|\[\s*+[][{])'),
    "words": re.compile(_FIRST_LINE + r"[A-Za-z_0-9]+ +\w+ ?= ?[^\s,;]+,? +\w+ ?="),
}
# What some line looks like, as a log or a script holds much else.
_SIGNATURES = {"tunableop": tunableop.SIGNATURE, "miopen": miopen.SIGNATURE, "benchdnn": benchdnn.SIGNATURE}
_SUFFIXES = (".csv", ".tsv", ".json", ".toml", ".txt", ".log", ".onnx", ".gz")


def read_workloads(
    sources: Sequence[str], defaults: Defaults, warn: Callable[[str], None] = warnings.warn
) -> list[Item]:
    """The distinct problems of all `sources`, in the order in which they first come.

    `warn` is told what was skipped, and how anything doubtful was taken.
    """
    if list(sources).count("-") > 1:
        raise InputError("standard input can be read only once; give one '-'")
    items: list[Item] = []
    for source in sources:
        label = "standard input" if source == "-" else source
        reading = Reading("stdin" if source == "-" else Path(source).stem, defaults)
        try:
            with _collector_paused():
                _read_source(source, reading)
            if not reading.items:
                raise InputError("; ".join(["it holds no problem to tune", *reading.warnings]))
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        for text in reading.warnings:
            warn(f"{label}: {text}")
        items += reading.items
    distinct = merged(items) if len(sources) > 1 else items
    check_count(len(distinct))
    return distinct


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A long list is a million new objects with no cycles, which the collector would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_source(source: str, reading: Reading) -> None:
    network = source.lower().replace("_", "-")
    if source in NETWORKS or (network in NETWORKS and not os.path.isfile(source)):
        items = network_items(network, reading.defaults)
    # Unlike Path.exists, this does not raise for a line that is too long to be a file's name.
    elif source == "-" or os.path.exists(source):
        return _read_file(None if source == "-" else Path(source), reading)
    elif miopen.SIGNATURE.search(source):
        return miopen.read_miopen(source, reading)
    elif "=" in source and not source.lower().endswith(_SUFFIXES):
        items = read_line(source, reading)
    else:
        raise InputError(_not_found(source, network))
    for item in items:
        reading.add(item)


def _not_found(source: str, network: str) -> str:
    if source.lower() in OPS:
        return f"put the whole problem in quotes, as in {EXAMPLES}"
    if close := get_close_matches(network, NETWORKS, n=1, cutoff=0.7):
        return f"no such file or built-in network; did you mean {close[0]!r}?"
    return f"no such file or built-in network ({', '.join(NETWORKS)}); a problem in words is {EXAMPLES}"


def _read_file(path: Path | None, reading: Reading) -> None:
    format = reading.defaults.format
    data = read_bytes(path, format)
    if is_model(data, format):
        require_onnx()
        from tuner.graphs.readers.onnx_model import read_onnx

        return read_onnx(data, path, reading)
    text = decoded(data)
    format = format or _recognised(text, path.suffix.lower()[1:] if path else "", reading)
    if format in _RECORDS and reading.defaults.direction != "fprop":
        reading.remark("--direction changes nothing, as the file states its own operations")
    try:
        if format == "benchdnn":
            benchdnn.read_benchdnn(text, reading, path.parent if path else Path())
        else:
            _READERS[format](text, reading)
    except InputError:
        if format not in _RECORDS and not reading.items:
            refuse_text(text)
        raise


def _recognised(text: str, suffix: str, reading: Reading) -> str:
    """The suffix only picks whose error it is when the content is like nothing."""
    if records := [format for format, pattern in _RECORDS.items() if pattern.search(text)]:
        if "trace" not in records and miopen.SIGNATURE.search(text):
            records.insert(0, "miopen")  # hipBLASLt logs as cuBLASLt does
        for other in records[1:]:
            reading.remark(
                f"it is read as --format {records[0]}; give it again with --format {other} for the rest"
            )
        return records[0]
    start = next((format for format, pattern in _STARTS.items() if pattern.match(text)), None)
    if start == "json" and text.rstrip().endswith(("}", "]")):
        return start
    # A title or a log's first line may look like the start of anything.
    if start == "toml" and re.search(r"^ *(?:\[\[|\w+ *= *\[)", text, re.MULTILINE):
        return start
    if start != "words" and (header := find_header(text)):
        return _signed(_outside_rows(text, *header)) or "csv"
    return _signed(text) or start or (suffix if suffix in _READERS else "csv")


def _signed(text: str) -> str | None:
    return next((format for format, pattern in _SIGNATURES.items() if pattern.search(text)), None)


def _outside_rows(text: str, header_line: int, delimiter: str) -> str:
    """A log may print what looks like a header, such as a list of arguments; a row may quote a command."""
    lines = text[: 2**20].split("\n")[:-1] if len(text) > 2**20 else text.split("\n")
    below = lines[header_line:]
    if not any(delimiter in line for line in below):
        return text
    return "\n".join(line for line in below if delimiter not in line and not line.lstrip().startswith("#"))
