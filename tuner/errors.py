"""The exceptions and warnings that users may catch."""

from tuner.graphs.errors import InputError as InputError
from tuner.graphs.errors import TunerError as TunerError

DOCTOR = "Run `cudnn-tuner doctor` to see what to install."


class UnavailableError(TunerError, RuntimeError):
    """There is no usable GPU, or a library is missing."""


class CacheMissError(TunerError, LookupError):
    """The cache holds no plan for a problem, and searching is not allowed."""


class NoCandidateError(TunerError, RuntimeError):
    """No candidate builds, fits the limits and gives the right result."""


class WorkerError(TunerError, RuntimeError):
    """The measuring process failed for a reason other than a candidate."""


class CudaError(TunerError, RuntimeError):
    """A call into CUDA or cuDNN failed."""

    def __init__(self, call: str, status: str) -> None:
        super().__init__(call, status)
        self.call = call
        self.status = status

    def __str__(self) -> str:
        return f"{self.call} failed: {self.status}"


class UnsupportedError(CudaError):
    """A provider declines a stage or a config."""


class OutOfMemoryError(CudaError, MemoryError):
    """The device has too little free memory."""


class CacheWarning(UserWarning):
    """A cache entry could not be read or written. The computation goes on without it."""
