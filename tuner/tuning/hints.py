"""The winners of a problem's nearest cached neighbours, which a search tries early."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import inf, log2
from pathlib import Path

from tuner.cache import Cache, Entry, Key, Summary
from tuner.cache.files import names_in
from tuner.cache.format import DamagedEntryError, NewerEntryError, read_summary
from tuner.cache.store import SUFFIX, read_file
from tuner.knob_spaces.trials import Candidate

_HINTS = 4
_MOST_READ = 24


def hints_for(cache: Cache, key: Key, unstored: Iterable[Entry] = ()) -> tuple[Candidate, ...]:
    """Nearest first, beginning with the same problem under other keys.

    Their engines may belong to another device or cuDNN, so each is adapted, screened and timed like any
    other candidate.
    """
    fused = bool(key.problem.epilogue)  # cuDNN numbers the engines of fused graphs apart
    near = islice(_by_distance(cache, key, unstored), _MOST_READ)
    winners = (each.winner.candidate for each in near if bool(each.key.problem.epilogue) == fused)
    return tuple(dict.fromkeys(islice(winners, _HINTS)))


def _by_distance(cache: Cache, key: Key, unstored: Iterable[Entry]) -> Iterator[Summary | Entry]:
    family, own, _ = cache.path(key).relative_to(cache.folder).parts
    sizes = _log_sizes(own)

    def distance(name: str) -> tuple[float, bool, str]:
        other = _log_sizes(name)
        steps = (
            sum(abs(a - b) for a, b in zip(sizes, other, strict=True)) if len(other) == len(sizes) else inf
        )
        return steps, name != own, name

    found: list[tuple[str, Iterable[Summary | Entry]]] = [
        (name, _summaries(layer / family / name))
        for layer in cache.layers
        for name in names_in(layer / family)
    ]
    for entry in unstored:
        if (folder := cache.path(entry.key).parent).parent.name == family and entry.key != key:
            found.append((folder.name, [entry]))
    for name, neighbours in sorted(found, key=lambda each: distance(each[0])):
        if distance(name)[0] < inf:
            yield from neighbours


def _log_sizes(folder_name: str) -> list[float]:
    return [log2(int(size)) for size in re.findall(r"[1-9][0-9]*", folder_name.rpartition("-")[0])]


def _summaries(folder: Path) -> Iterator[Summary]:
    for name in names_in(folder):
        if name.endswith(SUFFIX):
            with suppress(OSError, DamagedEntryError, NewerEntryError):  # whoever needs it will be told
                yield read_file(folder / name, read_summary)
