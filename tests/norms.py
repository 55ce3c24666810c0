"""Data for norms, and our norm kernels run on the CPU."""

import numpy as np

from tests.emulator import emulate
from tests.interpreter import DTYPES, run_stage, view
from tests.oracle import evaluate_norm
from tuner.graphs import dtypes
from tuner.graphs.stages import KernelNorm, Ref
from tuner.program import NULL, WORKSPACE
from tuner.providers.registry import Providers


def random_arrays(problem, centre=0.0, seed=0):
    """The inputs by name. Channels differ in mean, and a backward pass gets the true statistics."""
    random = np.random.default_rng(seed)
    arrays = {name: random.normal(0.5, 1, tensor.shape) for name, tensor in problem.named_inputs.items()}
    arrays["x"] += centre + random.normal(0, 1, problem.x.shape[:2] + (1,) * (problem.x.rank - 2))
    arrays = {name: array.astype(DTYPES[problem.named_inputs[name].dtype]) for name, array in arrays.items()}
    if problem.dy:
        x = arrays["x"].astype(np.float64).reshape(problem.x.shape[0], problem.groups, -1)
        axes = (0, 2) if problem.over_batch else 2
        for name, values in (("mean", x.mean(axes)), ("rstd", (x.var(axes) + 1e-5) ** -0.5)):
            arrays[name][...] = values
    return arrays


def emulate_norm(stage, config, buffers):
    division = Providers.for_profile("h100").provider_for(stage).division(stage, config)
    extra = [np.full(division.workspace_bytes, 0xFF, np.uint8), np.zeros(0, np.uint8)]
    bases = dict(enumerate(stage.refs)) | {WORKSPACE: Ref(len(buffers)), NULL: Ref(len(buffers) + 1)}
    for source in division.sources():
        emulate(source, buffers + extra, [bases[argument.base] for argument in division.arguments])


def run_formulation(problem, formulation, arrays, config=None):
    """The outputs by name. With a config our kernels are emulated, and without one all is NumPy."""
    sizes = [*(tensor.span_bytes for tensor in problem.tensors), *formulation.scratch_bytes]
    buffers = [np.full(size, 0xFF, np.uint8) for size in sizes]
    views = {n: view(buffers, Ref(at), t) for at, (n, t) in enumerate(problem.named_tensors.items())}
    for name, array in arrays.items():
        views[name][...] = array
    for stage in formulation.stages:
        if config and isinstance(stage, KernelNorm):
            emulate_norm(stage, config, buffers)
        else:
            run_stage(stage, buffers)
    for name, array in arrays.items():
        assert views[name].tobytes() == array.tobytes(), f"{name} was written to"
    return {name: views[name].astype(np.float64) for name in problem.named_outputs}


def assert_outputs(problem, arrays, outputs, slack=2e-6):
    """Each is within a rounding of the exact value, and `slack` of the largest."""
    for name, exact in evaluate_norm(problem, arrays.values()).items():
        dtype = dtypes.DTYPES[problem.named_outputs[name].dtype]
        allowed = slack * np.abs(exact).max() + dtype.smallest
        np.testing.assert_allclose(outputs[name], exact, dtype.roundoff * 1.01, allowed, err_msg=name)
