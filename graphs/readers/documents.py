"""JSON and TOML: lists of entries, each either named fields or a whole problem."""

import json
import re
import tomllib
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from graphs.arguments import MAX_INTEGER, choice, integer, suggestion
from graphs.builder import Graph
from graphs.describe import describe
from graphs.errors import InputError
from graphs.nodes import FORMAT as GRAPH_FORMAT
from graphs.problem import Problem
from graphs.readers.fields import items_from_fields
from graphs.readers.reading import MAX_AXES, MAX_NESTING, Reading
from graphs.readers.spellings import OPS, field_names
from graphs.workload import Item

FORMAT = "cudnn-tuner-workload"
VERSION = 1

_LISTS = ("problems", "problem", *OPS)
_DEFAULTS = ("dtype", "layout", "batch", "direction")
# `problems --json` prints these beside the problem that they follow from.
_DERIVED = ("op", "dtype", "flops", "description")
# An unclosed string matches too, or each quotation mark in it would start another scan.
_NOT_STRUCTURE = re.compile(
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+(?:"{3,5})?|"(?:[^"\\\n]++|\\.)*+"?|\'\'\'.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*+''',
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"\.(?:[^.\n,=]*+\.){{{MAX_NESTING - 1}}}")
_ENTRY_HEADER = re.compile(r"\s*\[\[\s*(\w+)\s*\]\]")


def read_json(text: str, reading: Reading) -> None:
    _check_nesting(text)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: this is not valid JSON ({error.msg})") from None
    except ValueError as error:
        raise InputError(f"this is not valid JSON ({error})") from None
    if isinstance(document, dict) and document.get("format") == GRAPH_FORMAT:
        reading.add(Item(reading.name, Graph.from_json(text).problem()))
        return
    if not isinstance(document, dict) or document.keys().isdisjoint(("format", "version", "problems", *OPS)):
        document = {"problems": document if isinstance(document, list) else [document]}
    _read_document(document, {}, reading)


def read_toml(text: str, reading: Reading) -> None:
    _check_nesting(text)
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"this is not valid TOML: {error}") from None
    lines: dict[str, list[int]] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if header := _ENTRY_HEADER.match(line):
            lines.setdefault(header[1], []).append(number)
    _read_document(document, lines, reading)


def _check_nesting(text: str) -> None:
    """The parsers recurse, so the depth is checked before they run."""
    structure = _NOT_STRUCTURE.sub("", text)
    depths = accumulate(1 if each in "[{" else -1 for each in re.sub(r"[^][{}]+", "", structure))
    if any(depth > MAX_NESTING for depth in depths) or _DEEP_KEY.search(structure):
        raise InputError(f"a workload may nest at most {MAX_NESTING} levels deep")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise InputError(f"the key {key[:40]!r} is given twice in one object")
        values[key] = value
    return values


def _read_document(document: dict[str, Any], lines: dict[str, list[int]], reading: Reading) -> None:
    _check_header(document.pop("format", FORMAT), document.pop("version", VERSION))
    stated = document.pop("defaults", {})
    if not isinstance(stated, dict):
        raise InputError(f"defaults must be a table of {', '.join(_DEFAULTS)}")
    stated |= {key: document.pop(key) for key in _DEFAULTS if key in document}
    changes = {choice("the default", key, _DEFAULTS): value for key, value in stated.items()}
    for key, value in changes.items():
        changes[key] = value if key == "batch" else _text(key, value)
    reading.defaults = replace(reading.defaults, **changes)
    for key, entries in document.items():
        if key not in _LISTS:
            raise InputError(f"unknown key {key[:40]!r}; {suggestion(key[:40], (*_LISTS, 'defaults'))}")
        document[key] = entries if isinstance(entries, list) else [entries]
    has_lines = all(len(lines.get(key, ())) == len(entries) for key, entries in document.items())
    listed = [(key, entry) for key, entries in document.items() for entry in entries]
    places = (
        [line for key in document for line in lines.get(key, ())] if has_lines else range(1, len(listed) + 1)
    )
    reading.unit = "line" if has_lines else "entry"
    for place, (key, entry) in sorted(zip(places, listed, strict=True), key=lambda pair: pair[0]):
        reading.take(place, _items, key, entry, f"{reading.name}:{place}", reading)


def _check_header(format: object, version: object) -> None:
    if format != FORMAT:
        raise InputError(f'this is neither a workload nor a graph: "format" must be "{FORMAT}"')
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"this is {FORMAT} version {version}, and this release reads up to version {VERSION}; "
            "upgrade cudnn-tuner"
        )
    if version != VERSION:
        raise InputError(f'"version" must be {VERSION}, not {version!r:.40}')


def _items(key: str, entry: object, name: str, reading: Reading) -> list[Item]:
    if not isinstance(entry, dict):
        raise InputError(f"an entry must hold named fields such as m, n and k, not {entry!r:.40}")
    if "problem" in entry:
        return [_whole_problem(entry)]
    pairs = [*([("op", key)] if key in OPS else []), *entry.items()]
    names = field_names([word for word, _ in pairs], "key")
    fields = {field: _text(field, value) for field, (_, value) in zip(names, pairs, strict=True)}
    return items_from_fields(fields, reading, name)


def _text(field: str, value: object, separators: str = "x:") -> str:
    """A value as it is written in words: [1, [0, 1]] is "1x0:1"."""
    if isinstance(value, list) and value and separators:
        return separators[0].join(_text(field, each, separators[1:]) for each in value)
    if isinstance(value, str):
        # JSON can spell half a character, which no file or terminal takes.
        return value.encode(errors="replace").decode()
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 100):
        return str(value)
    if value is None:
        return ""
    raise InputError(f"{field} must be a word, a number below 2**63 or a list of numbers")


def _whole_problem(entry: dict[str, Any]) -> Item:
    for key in entry:
        choice("the key", key, ("name", "count", "problem", *_DERIVED))
    _check_numbers(entry["problem"])
    try:
        problem = msgspec.convert(entry["problem"], Problem)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"the problem is not valid: {error}") from None
    if unknown := next(_unknown_keys(entry["problem"], problem), None):
        raise InputError(f"the problem has the unknown key {unknown[:40]!r}; correct it or leave it out")
    for key in ("op", "dtype"):
        if entry.get(key, actual := getattr(problem, key)) != actual:
            raise InputError(f"{key} is {entry[key]!r:.40}, but that of the problem is {actual!r}")
    name = _text("name", entry.get("name", describe(problem)))
    return Item(name, problem, integer("count", entry.get("count", 1), least=1))


def _check_numbers(value: object) -> None:
    """Refuse a vast size or rank before any arithmetic is done with it."""
    if isinstance(value, dict):
        for each in value.values():
            _check_numbers(each)
    elif isinstance(value, list) and value:
        if not all(type(each) is int for each in value):
            for each in value:
                _check_numbers(each)
        elif len(value) > MAX_AXES or max(value) > MAX_INTEGER:
            raise InputError(f"a problem's lists may hold at most {MAX_AXES} numbers, each below 2**63")
    elif isinstance(value, int) and abs(value) > MAX_INTEGER:
        raise InputError("a problem's numbers must be below 2**63")


def _unknown_keys(given: Any, decoded: object) -> Iterator[str]:
    """msgspec passes over these, and a misspelt "epilogue" would change the problem."""
    if isinstance(decoded, Struct):
        for key, value in given.items():
            if key not in decoded.__struct_fields__:
                yield key
            elif key == "epilogue":
                for step, read in zip(value, getattr(decoded, key), strict=True):
                    yield from _unknown_keys(step, read)
            elif isinstance(value, dict):
                yield from _unknown_keys(value, getattr(decoded, key))
