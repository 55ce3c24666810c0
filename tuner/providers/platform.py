"""Describing a device, live or from a profile, and the libraries in use."""

import json
from functools import cache
from pathlib import Path
from typing import Self

from tuner.cuda.driver import capability, device_attribute, device_name, driver
from tuner.errors import InputError, NoCandidateError
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.platform import Device, Libraries, Platform
from tuner.providers.cudnn.library import cublaslt, dotted, frontend

_PROFILES = Path(__file__).parents[1] / "data" / "devices"

# Later cuDNN releases refuse a profile without these, and earlier ones do not write them.
_LATER_KEYS = {"smCountOrigin": 0, "oversizedSharedMemoryPerBlock": 0, "memoryBusWidth": 5120}

# For each of Device's numbers: the driver's attribute and the profile's key.
_FIELDS = {
    "multiprocessors": ("MULTIPROCESSOR_COUNT", "multiProcessorCount"),
    "shared_memory_bytes": ("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", "maxSharedMemoryPerBlockOptin"),
    "l2_bytes": ("L2_CACHE_SIZE", "l2CacheSize"),
    "clock_khz": ("CLOCK_RATE", "smClockRateKHz"),
    "memory_clock_khz": ("MEMORY_CLOCK_RATE", "memClockRateKHz"),
    "memory_bus_bits": ("GLOBAL_MEMORY_BUS_WIDTH", "memoryBusWidth"),
}


@cache
def libraries() -> Libraries:
    cudnn = frontend()
    return Libraries(
        dotted(cudnn.backend_version()), dotted(cublaslt().cublasLtGetVersion()), cudnn.__version__
    )


def current_ordinal() -> int:
    """The calling thread's current device, or 0 before it has chosen one."""
    status, device = driver().cuCtxGetDevice()
    return 0 if status else int(device)


def live_platform(ordinal: int | None = None) -> Platform:
    return _live_platform(current_ordinal() if ordinal is None else ordinal)


@cache
def _live_platform(ordinal: int) -> Platform:
    name, (major, minor) = device_name(ordinal), capability(ordinal)
    numbers = {field: device_attribute(source, ordinal) for field, (source, _) in _FIELDS.items()}
    return Platform(Device(name, 10 * major + minor, **numbers), libraries())


def read_profile(source: str | Path) -> str:
    """The JSON of a shipped profile, by name, or of a file."""
    shipped = {path.stem: path for path in sorted(_PROFILES.glob("*.json"))}
    path = shipped.get(str(source).lower(), Path(source))
    try:
        profile = json.dumps(_LATER_KEYS | json.loads(path.read_bytes()))
        profile_device(profile)
    except OSError as error:
        raise InputError(
            f"device {str(source)!r} is not {', '.join(shipped)} or a readable file ({error.strerror}); "
            "the profiles other than h100 and h200 are written from specifications"
        ) from None
    except KeyError as error:
        raise InputError(f"device profile {path} lacks the key {error}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"device profile {path} is not cuDNN's device properties as JSON: {error}") from None
    return profile


def profile_device(profile: str) -> Device:
    values = json.loads(profile)
    numbers = {field: int(values[key]) for field, (_, key) in _FIELDS.items()}
    return Device(values["deviceName"], int(values["deviceVer"]) // 10, **numbers)


def require_dtypes(problem: AnyProblem, device: Device) -> None:
    """Refuse 8-bit operands where the card has no tensor cores for them. Our kernels write 8 bits on any."""
    row = DTYPES[problem.dtype]
    if row.is_8_bit and device.architecture < row.tensor_cores_since:
        own, needed = (f"{each // 10}.{each % 10}" for each in (device.architecture, row.tensor_cores_since))
        raise NoCandidateError(
            f"{device.name} (compute capability {own}) cannot multiply {problem.dtype}, which needs {needed} "
            "or later; convert the operands to float16, which holds them exactly"
        )


class OnDevice:
    """What works for one device: a GPU that is here, one that a cuDNN profile describes, or only its kind."""

    def __init__(self, platform: Platform, ordinal: int | None = None, profile: str | None = None) -> None:
        self.platform, self.ordinal, self.profile = platform, ordinal, profile

    @classmethod
    def for_device(cls, ordinal: int) -> Self:
        return cls(live_platform(ordinal), ordinal, None)

    @classmethod
    def for_profile(cls, source: str | Path) -> Self:
        """Without a GPU, for a shipped profile such as `h100` or the device that a JSON file describes."""
        profile = read_profile(source)
        return cls(Platform(profile_device(profile), libraries()), None, profile)
