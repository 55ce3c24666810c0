"""The device and the libraries that engine ids and timings belong to."""

from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec

from msgspec import Struct

from tuner.graphs.stages import Stage


class Device(Struct, frozen=True):
    """A kind of GPU. Equal cards compare equal: there is no ordinal or bus id here."""

    name: str
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory_bytes: int  # the most that one block can ask for
    l2_bytes: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int


class Libraries(Struct, frozen=True):
    """Versions, each written `major.minor.patch`."""

    cudnn: str
    cublaslt: str
    frontend: str


class Platform(Struct, frozen=True):
    device: Device
    libraries: Libraries


def optional_libraries(stages: Iterable[Stage]) -> tuple[tuple[str, str], ...]:
    """Those that the stages use beyond `Libraries`, each with its version here."""
    names = sorted({stage.traits.library for stage in stages if stage.traits.library})
    return tuple((name, version) for name in names if (version := installed_version(name)))


def absent_libraries(stages: Iterable[Stage]) -> list[str]:
    """Those that building the stages needs, and that are not installed."""
    names = {stage.traits.library for stage in stages}
    return sorted(name for name in names if name and find_spec(name) is None)


@cache
def installed_version(package: str) -> str | None:
    """Without importing the package."""
    from importlib import metadata  # slow to import, and most winners use no optional library

    return next((each.version for each in metadata.distributions(name=package)), None)
