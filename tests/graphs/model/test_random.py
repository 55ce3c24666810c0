import pytest

pytest.importorskip("torch")
from tests.graphs.random_graphs import assert_close, random_graph
from tests.model.twin import run_schedule
from tuner.graphs.model.schedule import schedule

MOVING = ("reshape", "transpose", "slice", "concat", "expand", "take", "add", "bias", "matmul", "conv")


@pytest.mark.parametrize("only", [None, MOVING], ids=["every operation", "views"])
def test_a_schedule_computes_what_its_graph_means(only):
    for seed in range(60):
        graph, arrays = random_graph(seed, 8, only)
        assert_close(graph, arrays, run_schedule(schedule(graph), arrays, arrays))
