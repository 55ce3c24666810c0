"""Notes of the problems that missed: one small file each, under `missed/`, until they are stored.

A note is named for its problem and limits. Where an entry exists but does not build, it is named for that
entry's key instead, so that it speaks for no other GPU's entry.
"""

import contextlib
import hashlib
import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tuner.cache.entry import Key
from tuner.cache.files import names_in, publish, warn
from tuner.cache.format import has_first_key
from tuner.graphs.decoding import from_json
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits

VERSION = 2
FOLDER = "missed"
MOST_NOTES = 1024

_NOTE = re.compile(r"[0-9a-f]{32}\.json")
_MOST_NAME_CHARACTERS = 200


class _Header(Struct):
    version: int


class _Note(Struct):
    version: int
    item: Item
    limits: Limits


def _version(problem: AnyProblem, limits: Limits) -> int:
    return 1 if has_first_key(problem, limits) else VERSION


def write(path: Path, item: Item, limits: Limits, shared: bool) -> None:
    if os.path.exists(path):
        return
    if len(names_in(path.parent)) >= MOST_NOTES:
        warn(
            f"{path.parent} holds {MOST_NOTES} untuned problems, so no more are noted; "
            "run `cudnn-tuner tune --missed`"
        )
        return
    name = item.name[:_MOST_NAME_CHARACTERS].encode(errors="replace").decode()
    note = _Note(_version(item.problem, limits), replace(item, name=name), limits)
    try:
        publish(path, msgspec.json.encode(note), shared)
    except OSError as error:
        warn(
            f"untuned problems are not noted in {path.parent.parent}: {error.strerror or error}; "
            "choose a cache folder that is writable and has room"
        )


def read(path: Path) -> tuple[Item, Limits] | None:
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Header).version) <= VERSION:
            found = from_json(data, _Note)
            return found.item, found.limits
        warn(f"note {path} has format version {version} and this release reads version {VERSION}")
    except FileNotFoundError:
        pass
    except (OSError, ValueError, msgspec.DecodeError) as error:
        warn(f"note {path} cannot be read ({error}); remove it")
    return None


def note_paths(cache_folder: Path) -> list[Path]:
    folder = cache_folder / FOLDER
    return [folder / name for name in names_in(folder) if _NOTE.fullmatch(name)]


def clear(cache_folder: Path, key: Key) -> None:
    for path in (problem_path(cache_folder, key.problem, key.limits), key_path(cache_folder, key)):
        with contextlib.suppress(OSError):
            path.unlink()


def key_path(cache_folder: Path, key: Key) -> Path:
    return cache_folder / FOLDER / f"{key.digest}.json"


def problem_path(cache_folder: Path, problem: AnyProblem, limits: Limits) -> Path:
    # The version is part of the name, so that one release never clears another's notes.
    digest = hashlib.sha256(msgspec.json.encode((_version(problem, limits), problem, limits))).hexdigest()[
        :32
    ]
    return cache_folder / FOLDER / f"{digest}.json"
