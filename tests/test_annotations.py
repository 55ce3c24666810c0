"""Editors, documentation tools and validators read the public names' signatures at run time."""

import inspect
import subprocess
import sys
import typing

import pytest


@pytest.mark.parametrize("module_name", ["tuner", "tuner.torch"])
def test_every_public_signature_and_annotation_can_be_read(module_name):
    module = pytest.importorskip(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        members = inspect.getmembers(value) if inspect.isclass(value) else []
        methods = [getattr(each, "fget", None) or getattr(each, "__func__", each) for _, each in members]
        for each in (value, *filter(inspect.isfunction, methods)):
            assert set(typing.get_type_hints(each)) >= set(inspect.get_annotations(each))
            # Python has no signature for the constructor of its own exceptions.
            if not (inspect.isclass(each) and issubclass(each, Exception)):
                inspect.signature(each)


def test_reading_a_results_signature_does_not_import_optuna():
    code = (
        "import inspect, sys, tuner\n"
        "print('study' in inspect.signature(tuner.TuneResult).parameters, 'optuna' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "True False\n"
