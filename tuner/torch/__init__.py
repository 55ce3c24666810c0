"""Tuned plans for PyTorch models: `optimize` for eager code, and `torch.compile(backend="cudnn_tuner")`."""

from importlib.metadata import EntryPoint

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "tuner.torch needs PyTorch; install it with: pip install 'cudnn-tuner[torch]'", name="torch"
    ) from None

from tuner.torch.eager.modules import optimize, undo
from tuner.torch.recording import record
from tuner.torch.summaries import summary
from tuner.torch_compat import add_backend

__all__ = ["optimize", "record", "summary", "undo"]

# A checkout that is not installed has no entry point.
add_backend(EntryPoint("cudnn_tuner", "tuner.torch.backend:backend", "torch_dynamo_backends"))
