"""The check that comes after a command's input has been read, and before its work on the GPU."""

from importlib.util import find_spec

from tuner.errors import DOCTOR, UnavailableError
from tuner.knob_spaces.platform import Platform
from tuner.providers.platform import live_platform

_WITHOUT_A_GPU = """Without a GPU you can still:
  see engines and knob ranges   cudnn-tuner engines WORKLOAD --device h100
  replay a recorded search      cudnn-tuner tune --replay FILE, or cudnn-tuner demo"""


def usable_gpu() -> Platform:
    platform = live_platform()
    if find_spec("cupy") is None:
        raise UnavailableError(f"CuPy is not installed. {DOCTOR}")
    return platform


def require_gpu() -> Platform:
    try:
        return usable_gpu()
    except UnavailableError as error:
        raise UnavailableError(f"{error}\n{_WITHOUT_A_GPU}") from error
