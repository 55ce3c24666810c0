"""A saved graph as a workload: its one problem, or those that a model of it would run."""

from tuner.graphs.builder import Graph
from tuner.graphs.errors import InputError
from tuner.graphs.model.schedule import schedule
from tuner.graphs.problem import AnyProblem
from tuner.graphs.readers.reading import NO_PRODUCT, Reading
from tuner.graphs.workload import Item


def read_graph(text: str, reading: Reading) -> None:
    graph, batch = Graph.from_json(text), reading.defaults.batch
    if graph.batch_sizes:
        graph = graph.with_batch(batch or graph.batch_sizes[-1])
    elif batch:
        reading.remark("--batch changes nothing, as the graph's batch size is fixed")
    if reading.defaults.direction != "fprop":
        reading.remark("--direction changes nothing, as a graph states its own operations")
    try:
        problem = graph.problem()
    except InputError:
        _read_tasks(graph, reading)
    else:
        reading.add(Item(reading.name, problem))


def _read_tasks(graph: Graph, reading: Reading) -> None:
    reading.unit = "task"
    for number, task in enumerate(schedule(graph).tasks, start=1):
        if isinstance(task.work, AnyProblem):
            reading.add(Item(f"{reading.name}:{number}", task.work))
        else:
            reading.skip(number, NO_PRODUCT)
