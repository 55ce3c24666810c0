"""JSON and TOML: lists of entries, each either named fields or a whole problem."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.arguments import choice, integer, suggestion
from tuner.graphs.decoding import from_json
from tuner.graphs.describe import describe
from tuner.graphs.errors import InputError
from tuner.graphs.nodes import FORMAT as GRAPH_FORMAT
from tuner.graphs.problem import AnyProblem
from tuner.graphs.readers.fields import items_from_fields
from tuner.graphs.readers.frontend import read_frontend
from tuner.graphs.readers.graph import read_graph
from tuner.graphs.readers.reading import MAX_AXES, MAX_NESTING, Reading
from tuner.graphs.readers.spellings import OPS, TF32_REMARK, field_names, whole_number
from tuner.graphs.workload import Item

FORMAT = "cudnn-tuner-workload"
VERSION = 2  # written only for problems that version 1 cannot hold

_LISTS = ("problems", "problem", *OPS)
_DEFAULTS = ("dtype", "layout", "batch", "direction", "out_dtype", "scale")
# `problems --json` also prints the last four, which follow from the problem.
_ENTRY_KEYS = {"name", "count", "problem", "op", "dtype", "flops", "description"}
# An unclosed string matches too, or each quotation mark in it would start another scan.
_TOML_TEXT = re.compile(
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+(?:"{3,5})?|"(?:[^"\\\n]++|\\.)*+"?|\'\'\'.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*+''',
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"\.(?:[^.\n,=]*+\.){{{MAX_NESTING - 1}}}")
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
# A vast size or rank is refused before any arithmetic is done with it.
_VAST = re.compile(rb"[\[,:]-?[0-9]{19}|\[(?:-?[0-9]++,){%d}" % MAX_AXES)
_ENTRY_HEADER = re.compile(r"\s*\[\[\s*(\w+)\s*\]\]")


def read_json(text: str, reading: Reading) -> None:
    _check_nesting(_json_brackets(text))
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: this is not valid JSON ({error.msg})") from None
    except ValueError as error:
        raise InputError(f"this is not valid JSON ({error})") from None
    if isinstance(document, dict) and document.get("format") == GRAPH_FORMAT:
        return read_graph(text, reading)
    if isinstance(document, dict) and document.keys() >= {"context", "nodes", "tensors"}:
        # Its reader looks for the key that the frontend writes first.
        return read_frontend(json.dumps({"context": None} | document), reading)
    is_listing = isinstance(document, dict) and (
        isinstance(document.get("problem"), list) or document.keys() & {"format", "version", "problems", *OPS}
    )
    if not is_listing:
        document = {"problems": document if isinstance(document, list) else [document]}
    _read_document(document, {}, reading)


def read_toml(text: str, reading: Reading) -> None:
    structure = _TOML_TEXT.sub("", text)
    _check_nesting(re.sub(r"[^][{}]+", "", structure), has_deep_key=bool(_DEEP_KEY.search(structure)))
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"this is not valid TOML: {error}") from None
    lines: dict[str, list[int]] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if header := _ENTRY_HEADER.match(line):
            lines.setdefault(header[1], []).append(number)
    _read_document(document, lines, reading)


def _json_brackets(text: str) -> str:
    """The brackets outside strings."""
    marks = text.replace("\\\\", "").replace('\\"', "").encode().translate(None, _NOT_MARKS)
    return "".join(marks.replace(b'""', b"").decode().split('"')[::2])


def _check_nesting(brackets: str, has_deep_key: bool = False) -> None:
    """The parsers recurse, so the depth is checked before they run."""
    if has_deep_key or any(map(MAX_NESTING.__lt__, accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)))):
        raise InputError(f"a workload may nest at most {MAX_NESTING} levels deep")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key[:40]!r} is given twice in one object")
    return values


def _read_document(document: dict[str, Any], lines: dict[str, list[int]], reading: Reading) -> None:
    _check_header(document.pop("format", FORMAT), document.pop("version", VERSION))
    stated = document.pop("defaults", {})
    if not isinstance(stated, dict):
        raise InputError(f"defaults must be a table of {', '.join(_DEFAULTS)}")
    for key in filter(document.__contains__, _DEFAULTS):
        if stated.setdefault(key, document[key]) != document.pop(key):
            raise InputError(f"the default {key} is given both at the top and under defaults; keep one")
    changes = {choice("the default", key, _DEFAULTS): value for key, value in stated.items()}
    for key, value in changes.items():
        text = _text(key, value)
        changes[key] = whole_number(key, text, 1) if key == "batch" else text
    if str(changes.get("dtype")).lower() == "tf32":
        changes["dtype"] = "float32"
        reading.remark(TF32_REMARK)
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
    version = integer('"version"', version if isinstance(version, int | str) else None, least=1)
    if version > VERSION:
        raise InputError(
            f"this is {FORMAT} version {version}, and this release reads up to version {VERSION}; "
            "upgrade cudnn-tuner"
        )


def _items(key: str, entry: object, name: str, reading: Reading) -> list[Item]:
    if not isinstance(entry, dict):
        raise InputError(f"an entry must hold fields such as m, n and k, not be a {type(entry).__name__}")
    if "problem" in entry:
        return [_whole_problem(entry)]
    pairs = [*([("op", key)] if key in OPS else []), *entry.items()]
    names = field_names(tuple([word for word, _ in pairs]))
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
    for key in entry.keys() - _ENTRY_KEYS:
        raise InputError(f"unknown key {key[:40]!r} beside a whole problem; use name, count and problem")
    try:
        problem = _decoded(msgspec.json.encode(entry["problem"]))
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(f"the problem is not valid: {error}") from None
    for key in ("op", "dtype"):
        if entry.get(key, actual := getattr(problem, key)) != actual:
            raise InputError(f"{key} contradicts the problem's own, {actual!r}; leave it out")
    name = _text("name", entry["name"] if "name" in entry else describe(problem))
    return Item(name, problem, whole_number("count", _text("count", entry.get("count", 1)), 1))


@lru_cache(maxsize=4096)
def _decoded(data: bytes) -> AnyProblem:
    if _VAST.search(data):
        raise InputError(f"its lists may hold at most {MAX_AXES} numbers, each of at most 18 digits")
    problem = from_json(data, AnyProblem)
    if msgspec.json.encode(problem) != data:
        for key in _unknown_keys(msgspec.json.decode(data), problem):
            raise InputError(f"it has the unknown key {key[:40]!r}; correct it or leave it out")
    return problem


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
