"""Random graphs as whole models: constants, arrays of every dtype, buckets, saving and loading."""

import pytest

import tuner
from tests.graphs.random_graphs import assert_close, random_graph


@pytest.mark.parametrize("seed", range(12))
def test_a_saved_model_of_a_random_graph_computes_its_meaning(options, seed, tmp_path):
    graph, arrays = random_graph(seed, batched=seed % 2 == 0)
    constants = {name: arrays[name] for name, each in graph._inputs.items() if each.constant}
    with tuner.Model(graph, buckets=graph.batch_sizes and [3], **options) as model:
        model.set_constants(constants)
        model.save(tmp_path / "random.model")
    if graph.batch_sizes:
        arrays |= {name: arrays[name][:2] for name in graph._batched_names() & arrays.keys()}
        graph = graph.with_batch(2)
    with tuner.Model.load(tmp_path / "random.model", **options) as model:
        results = model.run_with_outputs_on_host({n: a for n, a in arrays.items() if n not in constants})
        assert_close(graph, arrays, results)
