# The public names. `__init__.py` reads `__all__` from here, and accepts only relative `from` imports.
import typing

from .errors import CacheMissError as CacheMissError
from .errors import CacheWarning as CacheWarning
from .errors import CudaError as CudaError
from .errors import InputError as InputError
from .errors import NoCandidateError as NoCandidateError
from .errors import OutOfMemoryError as OutOfMemoryError
from .errors import TunerError as TunerError
from .errors import UnavailableError as UnavailableError
from .errors import WorkerError as WorkerError
from .graphs.builder import Graph as Graph
from .knob_spaces.engines import Engine as Engine
from .knob_spaces.engines import EngineConfig as EngineConfig
from .knob_spaces.engines import Knob as Knob
from .knob_spaces.space import KnobSpace as KnobSpace
from .knob_spaces.trials import Candidate as Candidate
from .knob_spaces.trials import Outcome as Outcome
from .knob_spaces.trials import Trial as Trial
from .model.benchmark import Benchmark as Benchmark
from .model.model import Model as Model
from .model.run import Run as Run
from .result import TuneResult as TuneResult
from .runtime.allocators import Allocator as Allocator
from .runtime.allocators import TrackingAllocator as TrackingAllocator
from .runtime.functions import conv as conv
from .runtime.functions import conv_dgrad as conv_dgrad
from .runtime.functions import conv_transpose as conv_transpose
from .runtime.functions import conv_wgrad as conv_wgrad
from .runtime.functions import group_norm as group_norm
from .runtime.functions import matmul as matmul
from .runtime.oneshot import set_allocator as set_allocator
from .runtime.plan import BoundPlan as BoundPlan
from .runtime.plan import Plan as Plan
from .runtime.plan import load as load
from .settings import configure as configure
from .tuning.searches import tune as tune
from .tuning.spaces import knob_space as knob_space

__version__: str

def __getattr__(name: str) -> typing.Any: ...  # `tuner.torch`
