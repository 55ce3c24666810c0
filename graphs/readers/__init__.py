"""Reads workloads: a built-in network's name, a file, or one problem in words."""

import codecs
import os
import warnings
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path

from graphs.builder import Graph
from graphs.errors import InputError
from graphs.networks import NETWORKS, network_items
from graphs.readers.fields import OPS
from graphs.readers.line import EXAMPLES, read_line
from graphs.readers.table import read_table
from graphs.workload import Defaults, Item, merged

MAX_FILE_BYTES = 64 * 2**20


def read_workloads(
    sources: Sequence[str], defaults: Defaults, warn: Callable[[str], None] = warnings.warn
) -> list[Item]:
    """The distinct problems of all `sources`, in the order in which they first come."""
    items: list[Item] = []
    for source in sources:
        try:
            items += _read_source(source, defaults)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    return merged(items)


def _read_source(source: str, defaults: Defaults) -> list[Item]:
    network = source.lower().replace("_", "-")
    if source in NETWORKS or (network in NETWORKS and not os.path.isfile(source)):
        return network_items(network, defaults)
    # Unlike Path.exists, this does not raise for a line that is too long to be a file's name.
    if os.path.exists(source):
        return _read_file(Path(source), defaults)
    if "=" in source and not source.lower().endswith((".csv", ".json")):
        return read_line(source, defaults)
    if source.lower() in OPS:
        raise InputError(f"put the whole problem in quotes, as in {EXAMPLES}")
    close = get_close_matches(network, NETWORKS, n=1, cutoff=0.7)
    raise InputError(
        f"no such file or built-in network; did you mean {close[0]!r}?"
        if close
        else f"no such file or built-in network ({', '.join(NETWORKS)}); a problem in words is {EXAMPLES}"
    )


def _read_file(path: Path, defaults: Defaults) -> list[Item]:
    text = _read_text(path)
    if text.lstrip().startswith(("{", "[")):
        return [Item(path.stem, Graph.from_json(text).problem())]
    return read_table(text, path.stem, defaults)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"a workload file may have at most {MAX_FILE_BYTES >> 20} MiB; split it")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(
            "it is not UTF-8 text; save it as a CSV table in UTF-8, or write it with Graph.to_json"
        )
    return text
