"""What the package holds on to, seen from a new process."""

import pytest

from tests.programs import run


def test_the_first_search_does_not_keep_its_callers_variables():
    result = run("""
        import gc, weakref, numpy
        from tuner.graphs.workload import Item
        from tuner.knob_spaces.limits import Limits
        from tuner.measure.recording import SHIPPED_RECORDING, read_recording
        from tuner.settings import resolve
        from tuner.tuning.searches import tune_all

        def caller():
            activations = numpy.zeros(8)
            item = read_recording(SHIPPED_RECORDING).items[0]
            print(next(tune_all([item], resolve(), replay=SHIPPED_RECORDING, trials=3)).source)
            return weakref.ref(activations)

        held = caller()
        gc.collect()
        print(held())
    """)
    assert result.stdout.split() == ["replayed", "None"]


def test_a_plan_that_is_never_freed_leaves_quietly_after_the_exit_handlers():
    pytest.importorskip("cudnn")
    result = run("""
        import atexit, ctypes
        atexit.register(lambda: print(len(plan.serialize()) > 0))
        from tests.search.synthetic import PROBLEM
        from tuner.providers.cudnn.planner import Planner

        planner = Planner.for_profile("h200")
        plan = planner.build(PROBLEM, planner.space(PROBLEM).heuristics[0])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(plan))
    """)
    assert (result.stdout, result.stderr) == ("True\n", "")
