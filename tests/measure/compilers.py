"""A compiler process that starts only if COMPILER_STARTS is set, and that any engine but 0 kills."""

import os
import signal

from tuner.errors import CudaError
from tuner.graphs.stages import Stage
from tuner.knob_spaces.engines import EngineConfig


class Compiler:
    def __init__(self) -> None:
        if not os.environ.get("COMPILER_STARTS"):
            raise CudaError("cuDevicePrimaryCtxRetain", "CUDA_ERROR_DEVICE_UNAVAILABLE")

    def compile(self, stage: Stage, config: EngineConfig) -> str:
        if config.engine:
            os.kill(os.getpid(), signal.SIGKILL)
        return "CUDNN_STATUS_NOT_SUPPORTED"
