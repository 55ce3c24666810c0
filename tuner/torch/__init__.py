"""Tuned plans for PyTorch models: `optimize` for eager code, and `torch.compile(backend="cudnn_tuner")`."""

from importlib.metadata import EntryPoint

try:
    from torch._dynamo.backends import registry as _registry
except ModuleNotFoundError as error:
    if error.name not in ("torch", "torch._dynamo"):
        raise
    raise ModuleNotFoundError(
        "tuner.torch needs PyTorch; install it with: pip install 'cudnn-tuner[torch]'", name="torch"
    ) from None

from tuner.torch.eager.modules import optimize, undo
from tuner.torch.recording import record
from tuner.torch.summaries import summary

__all__ = ["optimize", "record", "summary", "undo"]

# A checkout that is not installed has no entry point. `register_backend` will not do: PyTorch calls it
# too once the real entry point has imported this package, and refuses a name that comes twice.
_registry._BACKENDS.setdefault(
    "cudnn_tuner", EntryPoint("cudnn_tuner", "tuner.torch.backend:backend", "torch_dynamo_backends")
)
