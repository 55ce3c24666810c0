"""ONNX's own test cases for every operator that is claimed. Each is right or is refused, and never wrong."""

import warnings
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import pytest

from tests.onnx_models import on_twin, onnx
from tuner.errors import InputError
from tuner.graphs.importer import import_file
from tuner.graphs.importer.operators import AS_FUNCTIONS, OPERATORS

CLAIMED = sorted(name for name in (*OPERATORS, *AS_FUNCTIONS, "If") if onnx.defs.has(name))
# They take only constants, so their cases are run with constants for all inputs.
OF_CONSTANTS = ("Constant", "ConstantOfShape", "Range", "If")


@cache
def cases():
    """A case registers itself as its module is imported. Those of other operators take long to make."""
    package = import_module("onnx.backend.test.case.node")
    names = [name.lower() for name in CLAIMED]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for module in iter_modules(package.__path__):
            if any(name.startswith(module.name.removesuffix("op").replace("_", "")) for name in names):
                import_module(f"{package.__name__}.{module.name}")
    return [case for case in package._NodeTestCases if "_expanded" not in case.name]


def array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def outcome(case, path, computed):
    """With the first `computed` inputs given at run time, and the others as constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = {each.name: array(x) for each, x in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    for name in list(inputs)[computed:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
    path.write_bytes(model.SerializeToString())
    try:
        imported = import_file(path)
    except InputError as error:
        assert "not valid" not in str(error), case.name
        return False
    for found, expected in zip(on_twin(imported, inputs), map(array, case.data_sets[0][1]), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case.name
        rtol = 2e-2 if expected.dtype.itemsize == 2 else case.rtol
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, 1e-5, err_msg=case.name)
    return True


@pytest.mark.parametrize("operator", CLAIMED)
def test_each_case_is_right_or_refused_and_some_are_right(operator, tmp_path):
    passed = 0
    for case in cases():
        graph = case.model.graph
        if graph.node[0].op_type == operator and all(x.type.HasField("tensor_type") for x in graph.input):
            counts = {0} if operator in OF_CONSTANTS else {len(graph.input), 1}
            passed += any([outcome(case, tmp_path / "case.onnx", count) for count in counts])
    assert passed
