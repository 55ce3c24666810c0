"""Properties of every graph: shapes, JSON, keys and ranges of batch sizes."""

import json
import random
from contextlib import suppress
from typing import get_args

import numpy as np
import pytest

from tests.graphs.meaning import evaluate, evaluate_nodes
from tests.graphs.random_graphs import LARGEST_BATCH, OPERATIONS, assert_close, random_graph
from tuner.graphs import nodes
from tuner.graphs.builder import Graph
from tuner.graphs.errors import InputError
from tuner.graphs.functions import kind_of


@pytest.fixture(scope="module")
def graphs():
    alone = [random_graph(0, 2, [name]) for name in OPERATIONS]
    return alone + [random_graph(seed, batched=seed % 3 > 0) for seed in range(90)]


def test_the_generator_reaches_every_kind_of_node(graphs):
    kinds = {type(node) for graph, _ in graphs for node in graph._document().nodes}
    assert set(get_args(nodes.Node)) - kinds == {nodes.ConvWgrad}


def test_every_value_has_the_shape_and_kind_that_were_inferred(graphs):
    for graph, arrays in graphs:
        tensors = graph._tensors()
        for source, array in evaluate_nodes(graph, arrays).items():
            assert (array.shape, array.dtype.kind) == (
                tensors[source].shape,
                kind_of(tensors[source].dtype)[0],
            )


def test_json_gives_the_same_graph_and_each_has_its_own_key(graphs):
    for graph, _ in graphs:
        again = Graph.from_json(graph.to_json())
        assert (again._document(), again._tensors(), again.key) == (
            graph._document(),
            graph._tensors(),
            graph.key,
        )
    assert len({graph.key for graph, _ in graphs}) == len(graphs)


def test_a_smaller_batch_gives_the_first_items_of_the_largest(graphs):
    moved = 0
    for graph, arrays in (each for each in graphs if each[0].batch_sizes):
        batched, whole = graph._batched_names(), evaluate(graph, arrays)
        moved += any(value.batch and value.batch.axis for value in graph._values.values())
        for batch in (1, 2):
            part = {name: array[:batch] if name in batched else array for name, array in arrays.items()}
            for name, result in evaluate(graph.with_batch(batch), part).items():
                rows = slice(len(whole[name]) // LARGEST_BATCH * batch) if name in batched else ()
                np.testing.assert_allclose(result, whole[name][rows], 1e-9, 1e-9)
    assert moved > 3


def test_a_changed_json_value_gives_a_graph_or_an_input_error(graphs):
    rng = random.Random(0)
    for graph, _ in graphs * 8:
        document = json.loads(graph.to_json())
        parent = rng.choice(document["nodes"])
        key = rng.choice(list(parent))
        if isinstance(parent[key], list) and parent[key] and rng.random() < 0.7:
            parent, key = parent[key], rng.randrange(len(parent[key]))
        parent[key] = rng.choice([None, -1, 0, 1, 3, 9, 2**70, 0.5, "", "x0", "mul", "int8", "bool", [], [0]])
        with suppress(InputError):
            assert Graph.from_json(json.dumps(document)).key


def test_the_comparison_notices_one_wrong_element(graphs):
    for graph, arrays in graphs[::5]:
        results = evaluate(graph, arrays)
        assert_close(graph, arrays, results)
        wrong = results["y0"] = np.array(results["y0"], np.float64)
        wrong.flat[-1] += 0.3 * abs(wrong).max() + 1e-4
        with pytest.raises(AssertionError):
            assert_close(graph, arrays, results)
