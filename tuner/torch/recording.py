"""`record`: the problems of a real run, as a workload to tune offline."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from tuner import torch_compat as compat
from tuner.errors import InputError, UnavailableError
from tuner.graphs.describe import describe
from tuner.graphs.operations import matmul_problem, with_epilogue
from tuner.graphs.problem import AnyProblem
from tuner.graphs.readers import write_workload
from tuner.graphs.tensor import Tensor, packed
from tuner.graphs.workload import Item
from tuner.torch.norms import AnyOp
from tuner.torch.ops import DTYPES, LayerOp, conv_geometry

_aten: Any = torch.ops.aten
_lock = threading.Lock()
_counts: dict[object, Counter[AnyProblem]] = {}  # for each recording in progress


def is_active() -> bool:
    return bool(_counts)


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the convolutions and linear products that run in the block, with their counts, to `path`.

    Backward passes are included. The model may be optimized, compiled or neither, and on any device.
    Everything runs in PyTorch meanwhile, and nothing is tuned. If the block raises, nothing is written.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be the name of a file, not {path!r}")
    file = Path(path).absolute()
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise InputError(f"{file} cannot be written; name a file in a writable folder")
    if is_active():
        raise InputError("a recording is already in progress; end it before starting another")
    if not compat.CAN_RECORD:
        raise UnavailableError(
            f"nothing can be recorded with PyTorch {torch.__version__}; upgrade cudnn-tuner"
        )
    watcher = _Watcher()
    counts = _counts.setdefault(watcher, Counter())
    try:
        with watcher:
            yield
    finally:
        with _lock:
            del _counts[watcher]
    write_workload([Item(describe(problem), problem, count) for problem, count in counts.items()], file)


def note_op(op: AnyOp) -> None:
    with suppress(InputError):
        _note(op.problem())


def _note(problem: AnyProblem) -> None:
    with _lock:
        for counts in _counts.values():
            counts[problem] += 1


class _Watcher(compat.DispatchMode or object):  # type: ignore[misc]
    """It sits below autograd and autocast, so it sees gradients, and the dtypes that really run."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):  # a higher-order operator
            return func(*args, **kwargs)
        # Under inference mode, operators such as conv2d and linear arrive whole.
        if func.namespace == "aten" and compat.can_decompose(func):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        with suppress(InputError):
            _note_call(func.overloadpacket, args)
        return result


def _note_call(operator: Any, args: tuple[Any, ...]) -> None:
    if operator in (_aten.convolution, compat.inner_convolution):
        x, w, bias, *fields = args
        note_op(_conv_op(x, w, *fields[:6])._replace(bias=bias is not None))
    elif operator is _aten.convolution_backward:
        _, x, w, _, *fields, wanted = args
        for direction, needed in zip(("dgrad", "wgrad"), wanted, strict=False):
            if needed:
                note_op(_conv_op(x, w, *fields).bare(direction))
    elif operator is _aten.mm:
        _note(matmul_problem(*map(_matrix, args[:2])))
    elif operator in (_aten.addmm, compat.addmm_activation):
        problem = matmul_problem(*map(_matrix, args[1:3]))
        is_bias = args[0].shape == problem.out.shape[1:]
        _note(with_epilogue(problem, packed(args[0].shape, problem.dtype)) if is_bias else problem)


def _conv_op(x: torch.Tensor, w: torch.Tensor, *fields: Any) -> LayerOp:
    stride, padding, dilation, transposed, output_padding, groups = fields
    geometry = conv_geometry(w.shape[2:], stride, padding, dilation, groups, transposed, output_padding)
    return LayerOp("fprop", geometry.laid_out_for(x, w), tuple(x.shape), tuple(w.shape), x.dtype)


def _matrix(tensor: torch.Tensor) -> Tensor:
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
        raise InputError(f"no plan takes a {tensor.layout} tensor of {tensor.dtype}")
    by_columns = tensor.stride(0) == 1 and tensor.stride(1) > 1
    return packed(tensor.shape, DTYPES[tensor.dtype], (1, 0) if by_columns else (0, 1))
