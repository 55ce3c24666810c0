import pytest

from tests.graphs.readers.sources import read, read_and_warnings, rows
from tests.problems import problems_of
from tuner.graphs.builder import Graph
from tuner.graphs.errors import InputError
from tuner.graphs.model.schedule import schedule


def mlp(layers, min_batch=None):
    g = Graph()
    x = g.input("x", (8, 16), "float16", min_batch=min_batch)
    for number in range(layers):
        x = g.relu(g.matmul(x, g.input(f"w{number}", (16, 16), "float16", constant=True)))
    g.output("y", x)
    return g


def test_a_graph_of_many_operations_gives_the_problems_of_its_model(saved):
    items = read(saved(mlp(3).to_json()))
    assert rows(items) == [("layers:1", "matmul m8 n16 k16 nt fp16 +relu", 3)]
    assert (items[0].problem,) == problems_of(schedule(mlp(3)))


@pytest.mark.parametrize("layers", [1, 2])
def test_the_batch_is_picked_from_the_range(saved, layers):
    path = saved(mlp(layers, min_batch=2).to_json())
    assert [read(path, batch=batch)[0].problem.out.shape for batch in (None, 4)] == [(8, 16), (4, 16)]
    with pytest.raises(InputError, match="outside the graph's range of 2 to 8"):
        read(path, batch=9)


def test_what_has_no_effect_is_told(saved):
    g = mlp(1)
    g.output("z", g.relu(g.input("other", (4, 4), "float16")))
    _, warnings = read_and_warnings(saved(g.to_json()), batch=4, direction="all")
    assert "skipped 1 task: no convolution or matmul (task 2)" in warnings
    assert "--batch changes nothing" in warnings
    assert "--direction changes nothing" in warnings
