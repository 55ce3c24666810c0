"""The process-wide settings, and the checks on what users put in them."""

import functools
import inspect
import numbers
import os
import re
import sys
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, ParamSpec

import platformdirs
from msgspec import Struct

from tuner import memo
from tuner.errors import InputError
from tuner.knob_spaces.limits import Limits

CACHE_VARIABLE = "CUDNN_TUNER_CACHE"
READ_ONLY_CACHES_VARIABLE = "CUDNN_TUNER_READ_ONLY_CACHES"
PROGRESS_VARIABLE = "CUDNN_TUNER_PROGRESS"
ON_MISS = ("tune", "heuristic", "error", "adaptive")

_SIZE = re.compile(r"([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*([a-z]*)")
_UNIT_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_MOST_BYTES = 2**63 - 1  # cuDNN counts bytes in an int64

_P = ParamSpec("_P")


class Settings(Struct, frozen=True):
    cache: Path
    on_miss: str
    budget_s: float
    limits: Limits
    read_only_caches: tuple[Path, ...] = ()
    shared_cache: bool = False
    total_budget_s: float | None = None
    progress: bool = True
    budget_chosen: bool = False  # whether `budget_s` is the user's, and not the default
    on_miss_chosen: bool = False

    @property
    def on_miss_in_pytorch(self) -> str:
        """Everywhere else, "adaptive" is the same as "tune"."""
        return self.on_miss if self.on_miss_chosen else "adaptive"


_lock = threading.RLock()
_chosen: dict[str, Any] = {}  # the arguments that `configure` has been given so far
_current: Settings | None = None


def _remembering(function: Callable[_P, None]) -> Callable[_P, None]:
    """Fill in omitted arguments from earlier calls, so that the signature can show the real defaults."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
        global _chosen
        given = signature.bind(*args, **kwargs).arguments
        # Paths are made absolute now, before the working directory can change.
        if given.get("cache") is not None:
            given["cache"] = _folder(given["cache"])
        if given.get("read_only_caches") is not None:
            given["read_only_caches"] = _read_only_folders(given["read_only_caches"])
        with _lock:
            chosen = given if _flag("reset", given.pop("reset", False)) else _chosen | given
            bound = signature.bind(**chosen)
            earlier, _chosen = _chosen, chosen
            try:
                function(*bound.args, **bound.kwargs)
            except BaseException:
                _chosen = earlier
                raise

    return call


@_remembering
def configure(
    cache: str | os.PathLike[str] | None = None,
    on_miss: str = "tune",
    budget: float = 2.0,
    max_workspace: int | str | None = None,
    max_shared_memory: int | str | None = None,
    deterministic: bool = False,
    allow_tf32: bool = False,
    *,
    cold_l2: bool = False,
    fast_accumulation: bool = False,
    read_only_caches: Sequence[str | os.PathLike[str]] | None = None,
    shared_cache: bool = False,
    total_budget: float | None = None,
    progress: bool | None = None,
    reset: bool = False,
) -> None:
    """Change this process's settings. An argument that is left out keeps the value it has.

    A call with an invalid argument changes nothing.

    Args:
        cache: The cache folder. None means `CUDNN_TUNER_CACHE`, else the user's cache directory.
        on_miss: What to do about a problem that is not cached: "tune", "heuristic", "error" or
            "adaptive". Until it is set, `tuner.torch` takes "adaptive": after a model's first call, new
            shapes run in PyTorch and are tuned once they recur. Elsewhere "adaptive" is the same as "tune".
        budget: The seconds that the search may spend on one problem.
        max_workspace: Bytes, or text such as "256MiB". None means a share of the free memory.
        max_shared_memory: Bytes for one block, or text such as "96KiB". None means the device's limit.
        deterministic: Accept only candidates whose results repeat bit for bit.
        allow_tf32: Let float32 problems be computed in TF32.
        cold_l2: Time candidates with the L2 cache emptied before every run.
        fast_accumulation: Let FP8 products be summed in the tensor cores' accumulator of about 14 bits.
        read_only_caches: Folders to look in after `cache`, which are never written. None means those in
            `CUDNN_TUNER_READ_ONLY_CACHES`, separated as in `PATH`.
        shared_cache: Open the cache to its folder's group: members may read and write what is made there.
        total_budget: The seconds for all the missing problems of one model together. None means 25, or
            no limit if `budget` is given. In PyTorch it covers a model's first call.
        progress: Show long waits on standard error. None means yes, unless `CUDNN_TUNER_PROGRESS` is 0.
        reset: Return every argument that is left out to its default.
    """
    global _current
    _current = _checked(locals(), _chosen)
    memo.forget()


def current() -> Settings:
    """The settings in force."""
    if _current is None:
        configure()
    assert _current is not None
    return _current


def resolve(**overrides: Any) -> Settings:
    """The settings for one call: `configure`'s arguments over those in force. None overrides nothing."""
    settings = current()
    arguments: dict[str, Any] = {
        "cache": settings.cache,
        "on_miss": settings.on_miss,
        "budget": settings.budget_s,
        "max_workspace": settings.limits.max_workspace_bytes,
        "max_shared_memory": settings.limits.max_shared_memory_bytes,
        "deterministic": settings.limits.deterministic,
        "allow_tf32": settings.limits.allow_tf32,
        "cold_l2": settings.limits.cold_l2,
        "fast_accumulation": settings.limits.fast_accumulation,
        "read_only_caches": settings.read_only_caches,
        "shared_cache": settings.shared_cache,
        "total_budget": settings.total_budget_s,
        "progress": settings.progress,
    }
    if unknown := sorted(overrides.keys() - arguments.keys()):
        raise InputError(f"unknown setting {unknown[0]!r}; use one of {', '.join(arguments)}")
    given = {name: value for name, value in overrides.items() if value is not None}
    earlier = ["budget"] * settings.budget_chosen + ["on_miss"] * settings.on_miss_chosen
    return _checked(arguments | given, [*earlier, *given]) if given else settings


def parse_bytes(size: int | str, name: str = "a size") -> int:
    """A count of bytes from a number, or from text: KiB and K are 1024 bytes, and KB is 1000."""
    count: Any = size
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip().lower())
        if match and match[2] in _UNIT_BYTES:
            exact = Fraction(match[1]) * _UNIT_BYTES[match[2]]
            count = int(exact) if _UNIT_BYTES[match[2]] > 1 else exact
    if not _is_number(count) or not 0 <= count <= _MOST_BYTES or count != int(count):
        raise InputError(
            f"{name} must be a whole number of bytes from 0 to 2^63, or text such as '256MiB' "
            f"(B, KiB, MiB, GiB, KB, MB, GB), not {size!r}"
        )
    return int(count)


def _checked(given: Mapping[str, Any], chosen: Container[str]) -> Settings:
    """`given` has the arguments of `configure`, and `chosen` names those that the user set."""
    on_miss = given["on_miss"]
    if not isinstance(on_miss, str) or on_miss not in ON_MISS:
        raise InputError(f"on_miss must be one of {', '.join(map(repr, ON_MISS))}, not {on_miss!r}")
    budget_s = _seconds("budget", given["budget"])
    total_s = None if given["total_budget"] is None else _seconds("total_budget", given["total_budget"])
    workspace_bytes, shared_memory_bytes = (
        None if given[name] is None else parse_bytes(given[name], name)
        for name in ("max_workspace", "max_shared_memory")
    )
    names = ("deterministic", "allow_tf32", "cold_l2", "fast_accumulation")
    flags = {name: _flag(name, given[name]) for name in names}
    limits = Limits(workspace_bytes, shared_memory_bytes, **flags)
    if (cache := given["cache"]) is None:
        cache = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("cudnn-tuner", appauthor=False)
    if given["read_only_caches"] is None:
        listed = os.environ.get(READ_ONLY_CACHES_VARIABLE, "").split(os.pathsep)
        read_only = _read_only_folders([path for path in listed if path], READ_ONLY_CACHES_VARIABLE)
    else:
        read_only = _read_only_folders(given["read_only_caches"])
    shared = _flag("shared_cache", given["shared_cache"])
    progress = _progress_variable() if given["progress"] is None else _flag("progress", given["progress"])
    own = ("budget" in chosen, "on_miss" in chosen)
    return Settings(_folder(cache), on_miss, budget_s, limits, read_only, shared, total_s, progress, *own)


def _seconds(name: str, value: Any) -> float:
    if not _is_number(value) or not 0 < value <= sys.float_info.max:
        raise InputError(f"{name} must be a finite number of seconds above 0, not {value!r}")
    return float(value)


def _progress_variable() -> bool:
    if (text := os.environ.get(PROGRESS_VARIABLE, "")) not in ("", "0", "1"):
        raise InputError(f"{PROGRESS_VARIABLE} must be 0 or 1, not {text!r}")
    return text != "0"


def _read_only_folders(values: Any, name: str = "read_only_caches") -> tuple[Path, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"{name} must be a list of folders, or None for the default, not {values!r}")
    return tuple(_folder(value, f"each of {name}") for value in values)


def _folder(value: Any, name: str = "cache") -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"{name} must be the path of a folder, not {value!r}")
    folder = Path(os.path.expanduser(text)).absolute()
    if os.path.isfile(folder):
        raise InputError(f"{name} must be a folder, but {folder} is a file")
    return folder


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
