"""The ways to compute a norm: our kernels or cuDNN's, on its own tensors or on packed copies."""

from collections.abc import Iterator

from msgspec.structs import replace

from tuner.graphs.formulations.sketch import Indices, Place
from tuner.graphs.norm import Norm
from tuner.graphs.stages import AS_GIVEN, CudnnNorm, Formulation, Gather, KernelNorm, Ref
from tuner.graphs.tensor import packed


def norm_formulations(problem: Norm) -> Iterator[Formulation]:
    problem = replace(problem, constants=())
    yield Formulation(AS_GIVEN, (KernelNorm(problem, tuple(map(Ref, range(len(problem.tensors))))),))
    if not problem.is_packed:
        yield _on_copies("packed", problem, KernelNorm)
    elif _suits_cudnn(problem):
        yield _on_copies("cudnn", problem, CudnnNorm, "float32")


def _suits_cudnn(problem: Norm) -> bool:
    """It has batch and instance norm with a weight and a bias, and fuses only ReLU, into batch norm."""
    if problem.groups != problem.x.shape[1] or not (problem.weight and problem.bias):
        return False
    if problem.epilogue and not (problem.over_batch and problem.epilogue[-1].kind == "relu"):
        return False
    if problem.op == "norm_bprop":
        return not problem.residual  # for which it needs a mask of bits from its own forward pass
    return problem.statistics == 2 or (problem.statistics == 3 and problem.over_batch)


def _on_copies(
    name: str, problem: Norm, kind: type[KernelNorm | CudnnNorm], parameter_dtype: str | None = None
) -> Formulation:
    """One stage on packed tensors. Those that are not as it needs them go through scratch."""
    fields = {}
    for field in ("x", "out", "dy", "residual", "weight", "bias"):
        if tensor := getattr(problem, field):
            dtype, order = (parameter_dtype, None) if tensor.rank == 1 else (None, problem.layout)
            fields[field] = packed(tensor.shape, dtype or tensor.dtype, order)
    inner = replace(problem, **fields)
    before, after, refs, scratch_bytes = [], [], [], []  # type: ignore[var-annotated]
    for number, (given, needed) in enumerate(zip(problem.tensors, inner.tensors, strict=True)):
        own = used = Place(given, Ref(number))
        if given.dtype != needed.dtype or not given.has_strides(needed.strides):
            used = Place(needed, Ref(len(problem.tensors) + len(scratch_bytes)))
            scratch_bytes.append(needed.size_bytes)
            if number < len(problem.inputs):
                before.append(_copy(used, own))
            else:
                after.append(_copy(own, used))
        refs.append(used.ref)
    return Formulation(name, (*before, kind(inner, tuple(refs)), *after), tuple(scratch_bytes))


def _copy(target: Place, source: Place) -> Gather:
    indices = Indices()
    at = [indices.axis(size) for size in target.shape]
    return indices.stage(target.tensor, source.tensor, at, (), source.ref, target.ref)
