"""What `doctor` looks at. Each part is probed alone, so that one missing part does not hide the others."""

import ctypes
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TypeVar

from msgspec import Struct

from tuner.cuda.driver import SHARE_GPU, call, capability, compute_mode, device_name
from tuner.cuda.loader import loaded_file
from tuner.errors import DOCTOR, InputError, UnavailableError
from tuner.providers.cudnn.library import backend, cuda_library, cuda_major, dotted, frontend, nvrtc_version
from tuner.settings import CACHE_VARIABLE, resolve

_MAJORS = (12, 13)
_LEAST_CUDNN = (9, 19)
_LEAST_CAPABILITY = (7, 5)  # Turing, the oldest that CUDA 13 compiles for
_GET_DRIVER = "install NVIDIA's driver (Ubuntu: sudo ubuntu-drivers install; Docker: run with --gpus all)"
_T = TypeVar("_T")


class Diagnosis(Struct, frozen=True):
    name: str
    ok: bool
    detail: str
    fix: str = ""


class Gpu(Struct, frozen=True):
    name: str
    capability: tuple[int, int]
    compute_mode: str


def machine_checks() -> tuple[list[Diagnosis], int]:
    """The checks, and the CUDA major that their fixes install for."""
    _try(frontend)  # first, so that the copy of cuDNN under test is the one that the frontend picks
    driver_version = _try(_driver_version)
    built_for = {"cuDNN": _try(_cudnn_major), "CuPy": _try(_cupy_major)}
    majors = {name: major for name, major in built_for.items() if major}
    driver_major = driver_version // 1000 if driver_version else None
    major = _wanted_major(majors, driver_major)
    # From CUDA 13 on, NVIDIA's packages carry the major in their version and not in their name.
    cuda = (lambda name: f"{name}-cu12") if major == 12 else (lambda name: f"'{name}=={major}.*'")
    loaded = majors.get("cuDNN", major)
    checks = [
        _check("driver", _driver, _GET_DRIVER),
        _check("GPU", _gpus, "use a machine with an NVIDIA GPU and its driver; check CUDA_VISIBLE_DEVICES"),
        *gpu_checks(_try(_read_gpus) or []),
        _check("cuda-bindings", _bindings, f"pip install 'cuda-bindings=={major}.*'"),
        _check("CuPy", _cupy, f"pip install 'cupy-cuda{major}x[ctk]'"),
        _check("cuDNN", _cudnn, f"pip install nvidia-cudnn-cu{major} --upgrade"),
        _check("frontend", _frontend, "pip install nvidia-cudnn-frontend"),
        _check("cuBLASLt", lambda: _cublaslt(loaded), f"pip install {cuda('nvidia-cublas')}"),
        _check("CUDA runtime", lambda: _cudart(loaded), f"pip install {cuda('nvidia-cuda-runtime')}"),
        _check("NVRTC", lambda: nvrtc_version(loaded), f"pip install {cuda('nvidia-cuda-nvrtc')}"),
        _check("CUDA headers", _headers, f"pip install {cuda('nvidia-cuda-runtime')}"),
        triton_check(),
    ]
    if majors:
        checks.append(majors_check(majors, driver_major))
    return checks, major


def gpu_checks(gpus: list[Gpu]) -> list[Diagnosis]:
    """Whether each visible GPU is new enough, and lets a search's processes share it."""
    if not gpus:
        return []
    least = "{}.{}".format(*_LEAST_CAPABILITY)
    capabilities = ", ".join("{}.{}".format(*gpu.capability) for gpu in gpus)
    modes = ", ".join(gpu.compute_mode for gpu in gpus)
    new_enough = all(gpu.capability >= _LEAST_CAPABILITY for gpu in gpus)
    shared = all(gpu.compute_mode == "DEFAULT" for gpu in gpus)
    get_newer = f"use a GPU of compute capability {least} or later; hide others with CUDA_VISIBLE_DEVICES"
    share = f"{SHARE_GPU} (a search needs several processes on the GPU; cached plans need only one)"
    return [
        Diagnosis("capability", new_enough, capabilities, "" if new_enough else get_newer),
        Diagnosis("compute mode", shared, modes, "" if shared else share),
    ]


def majors_check(majors: dict[str, int], driver_major: int | None) -> Diagnosis:
    """The libraries must be built for one CUDA major, and the driver must be at least as new."""
    detail = ", ".join(f"{name} for CUDA {major}" for name, major in majors.items())
    if driver_major:
        detail += f", driver up to CUDA {driver_major}"
    wanted = _wanted_major(majors, driver_major)
    packages = {"cuDNN": "nvidia-cudnn-cu{}", "CuPy": "cupy-cuda{}x"}
    if not (wrong := {name: major for name, major in majors.items() if major != wanted}):
        return Diagnosis("CUDA majors", True, detail)
    old = " ".join(packages[name].format(major) for name, major in wrong.items())
    new = " ".join(packages[name].format(wanted) for name in wrong)
    return Diagnosis("CUDA majors", False, detail, f"pip uninstall -y {old} && pip install {new}")


def triton_check() -> Diagnosis:
    """Searches go on without it, so only one that is installed and does not load is a fault."""
    if _try(lambda: find_spec("triton")) is None:
        return Diagnosis("Triton", True, "not installed, so searches leave out the Triton kernel")
    return _check(
        "Triton", lambda: import_module("triton").__version__, "pip install --force-reinstall triton"
    )


def cache_check(given: str | None) -> Diagnosis:
    fix = f"name a writable folder with --cache or {CACHE_VARIABLE}"
    try:
        folder = resolve(cache=given).cache
    except InputError as error:
        return Diagnosis("cache folder", False, str(error), fix)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return Diagnosis("cache folder", False, f"{folder} cannot be written: {error.strerror}", fix)
    return Diagnosis("cache folder", True, f"{folder}{'' if nearest == folder else ' (not made yet)'}")


def _wanted_major(majors: dict[str, int], driver_major: int | None) -> int:
    installed = next(iter(majors.values()), _MAJORS[-1])
    return max(_MAJORS[0], min(installed, driver_major or installed))


# Importing a broken native library can raise anything, and reporting it is this module's whole job.
def _check(name: str, probe: Callable[[], str], fix: str) -> Diagnosis:
    try:
        return Diagnosis(name, True, probe())
    except Exception as error:
        lines = [line for line in str(error).removesuffix(DOCTOR).splitlines() if line.strip("= ")]
        return Diagnosis(name, False, lines[0].strip() if lines else type(error).__name__, fix)


def _try(probe: Callable[[], _T]) -> _T | None:
    with suppress(Exception):
        return probe()
    return None


def _driver_version() -> int:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError("not installed: libcuda.so.1 does not load") from None
    version = ctypes.c_int()
    if status := library.cuDriverGetVersion(ctypes.byref(version)):
        raise UnavailableError(f"cuDriverGetVersion gave status {status}")
    return version.value


def _driver() -> str:
    version = _driver_version()
    if version < _MAJORS[0] * 1000:
        raise UnavailableError(
            f"too old: it runs CUDA {version // 1000}, and {_MAJORS[0]} or later is needed"
        )
    return f"up to CUDA {version // 1000}.{version % 1000 // 10}"


def _read_gpus() -> list[Gpu]:
    ordinals = range(call("cuDeviceGetCount"))
    return [Gpu(device_name(each), capability(each), compute_mode(each)) for each in ordinals]


def _gpus() -> str:
    if not (gpus := _read_gpus()):
        raise UnavailableError("the driver sees none")
    return ", ".join(gpu.name for gpu in gpus)


def _require(module: str) -> None:
    if _try(lambda: find_spec(module)) is None:
        raise UnavailableError("not installed")


def _bindings() -> str:
    _require("cuda.bindings")
    import_module("cuda.bindings.driver")
    return import_module("cuda.bindings").__version__


def _cupy() -> str:
    _require("cupy")
    _only_one("cupy", *(f"cupy-cuda{major}x" for major in _MAJORS))
    with warnings.catch_warnings(action="ignore"):
        return import_module("cupy").__version__


def _cupy_major() -> int:
    with warnings.catch_warnings(action="ignore"):
        return import_module("cupy").cuda.driver.get_build_version() // 1000


def _only_one(*packages: str) -> None:
    installed = [name for name in packages if any(metadata.distributions(name=name))]
    if len(installed) > 1:
        raise UnavailableError(f"they overwrite each other, so first: pip uninstall -y {' '.join(installed)}")


def _cudnn_library() -> ctypes.CDLL:
    if _try(backend) is None:
        # The frontend does this where it is installed.
        _try(lambda: import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudnn"))
    return backend()


def _cudnn() -> str:
    _only_one(*(f"nvidia-cudnn-cu{major}" for major in _MAJORS))
    return supported_cudnn(dotted(_cudnn_library().cudnnGetVersion()))


def supported_cudnn(version: str) -> str:
    if tuple(map(int, version.split("."))) < _LEAST_CUDNN:
        least, path = "{}.{}".format(*_LEAST_CUDNN), loaded_file("libcudnn.so.9")
        raise UnavailableError(f"too old: {path} is {version}, and {least} or later is needed")
    return version


def _cudnn_major() -> int:
    _cudnn_library()
    return cuda_major()


def _frontend() -> str:
    _require("cudnn")
    # It cannot load without cuDNN, cuBLASLt and the runtime, which have checks of their own.
    if _try(lambda: (_cublaslt(_cudnn_major()), _cudart(_cudnn_major()))) is None:
        return metadata.version("nvidia-cudnn-frontend")
    return frontend().__version__


def _cublaslt(major: int) -> str:
    return dotted(cuda_library("cublasLt", major).cublasLtGetVersion())


def _cudart(major: int) -> str:
    version = ctypes.c_int()
    if status := cuda_library("cudart", major).cudaRuntimeGetVersion(ctypes.byref(version)):
        raise UnavailableError(f"cudaRuntimeGetVersion gave status {status}")
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _headers() -> str:
    folder = import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    if folder is None:
        raise UnavailableError("not installed, and CuPy compiles its kernels with them")
    return str(folder)
