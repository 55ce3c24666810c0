"""What a process has loaded once it has planned and compiled."""

import re
from pathlib import Path

from tests.problems import problem
from tuner.providers.cudnn.library import backend, frontend
from tuner.providers.cudnn.lowering import frontend_graph, lower
from tuner.providers.cudnn.planner import Planner
from tuner.providers.kernels import compile_cubin


class Libraries:
    def used(self) -> dict:
        planner, layer = Planner.for_profile("h100"), problem("conv n=8 c=64 h=28 w=28 k=64 r=3 s=3")
        # Without sm_version, the frontend asks the CUDA runtime.
        graph = frontend_graph(lower(layer), device_property=planner._target["device_property"])
        graph.create_execution_plans([frontend().heur_mode.A])
        engines = len(planner.space(layer).engines)
        compile_cubin('extern "C" __global__ void empty() {}', 90)
        maps = Path("/proc/self/maps").read_text()
        return {
            "files": sorted(set(re.findall(r"/\S+/lib(?:cudnn_|cublasLt|cudart|nvrtc)\S+", maps))),
            "frontend_sees": frontend().backend_version(),
            "we_see": backend().cudnnGetVersion(),
            "engines": engines,
        }
