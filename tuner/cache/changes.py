"""What changed between the key that is asked for and the keys that are cached."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from tuner.cache.entry import Key, Summary, outdated
from tuner.cache.store import Cache
from tuner.cache.vetting import is_cut_short
from tuner.graphs.describe import describe
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device, Libraries, Platform

_LIBRARY_NAMES = {"cudnn": "cuDNN", "cublaslt": "cuBLASLt", "frontend": "cuDNN frontend"}
_PROBLEM_PARTS = {
    "a": "strides",
    "b": "strides",
    "out": "output",
    "conv": "geometry",
    "epilogue": "fused steps",
}


class Miss(Struct, frozen=True):
    """`changed` holds any of "problem", "device", "libraries", "limits" and "alignment"."""

    changed: tuple[str, ...]
    reason: str

    @property
    def stale(self) -> bool:
        return bool(self.changed) and set(self.changed) <= {"device", "libraries"}


def explain_miss(cache: Cache, key: Key) -> Miss:
    """How `key` differs from the nearest one that is cached."""
    others = (other for other in cache.same_shapes(key.problem) if other.key != key or outdated(other.winner))
    ranked = [(other.key.problem != key.problem, list(_changes(other, key))) for other in others]
    if not ranked:
        return Miss((), "it is not cached under any key")
    _, changes = min(ranked, key=lambda each: (each[0], len(each[1])))
    parts = tuple(dict.fromkeys(part for part, _ in changes))
    return Miss(parts, "the nearest entry was tuned for " + "; ".join(text for _, text in changes))


def stale_items(cache: Cache, platform: Platform) -> list[tuple[Item, Limits]]:
    """The problems, with their limits, that have a clean entry only for other devices or libraries."""
    here: set[Key] = set()
    elsewhere: dict[Key, Item] = {}
    for summary in cache.summaries():
        key = summary.key
        if key.platform != platform or outdated(summary.winner):
            elsewhere.setdefault(
                replace(key, platform=platform), Item(summary.name, key.problem, summary.count)
            )
        elif not summary.winner.noisy:
            here.add(key)
    return [(item, key.limits) for key, item in elsewhere.items() if key not in here]


def missed_items(cache: Cache, platform: Platform) -> list[tuple[Item, Limits]]:
    """The problems that were noted, and those with a noisy or cut-short entry: no workload names them."""
    here = (each for each in cache.summaries() if each.key.platform == platform)
    flawed = (each for each in here if each.winner.noisy or is_cut_short(each.winner))
    return cache.missed() + [(Item(s.name, s.key.problem, s.count), s.key.limits) for s in flawed]


def platform_changes(
    then: Platform, device: Device | None, libraries: Libraries | None
) -> Iterator[tuple[str, str]]:
    """Each part of the key that differs, and how. What is not known, as None, is not compared."""
    if device and device.name != then.device.name:
        yield "device", f"{then.device.name}, not {device.name}"
    elif device:
        for name, old, new in _differing(then.device, device):
            yield "device", f"a device with {name}={old}, not {new}"
    if libraries:
        for name, old, new in _differing(then.libraries, libraries):
            yield "libraries", f"{_LIBRARY_NAMES.get(name, name)} {old}, not {new}"


def _changes(summary: Summary, now: Key) -> Iterator[tuple[str, str]]:
    then = summary.key
    if then.problem != now.problem:
        parts = {_PROBLEM_PARTS.get(name, name) for name, _, _ in _differing(then.problem, now.problem)}
        yield "problem", f"{describe(then.problem)}, which differs in its {', '.join(sorted(parts))}"
    yield from platform_changes(then.platform, now.platform.device, now.platform.libraries)
    yield from (("libraries", text) for text in outdated(summary.winner))
    for name, old, new in _differing(then.limits, now.limits):
        yield "limits", f"{name.removesuffix('_bytes')}={old}, not {new}"
    if then.alignment_bytes != now.alignment_bytes:
        yield "alignment", f"pointers aligned to {then.alignment_bytes} bytes, not {now.alignment_bytes}"


def _differing(then: Struct, now: Struct) -> list[tuple[str, object, object]]:
    return [
        (name, old, getattr(now, name)) for name, old in asdict(then).items() if old != getattr(now, name)
    ]
