from itertools import combinations
from math import prod

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tuner
from tests.problems import kernels_of, problems_of
from tuner.graphs.batches import bucket_sizes
from tuner.graphs.model.arena import Lifetime, arrange
from tuner.graphs.model.schedule import schedule
from tuner.graphs.model.weights import memory_image
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Gather
from tuner.providers.kernels import kernel_source, kernel_space

pytest.importorskip("torch")
from tests.model.twin import Twin, run_schedule

KINDS = ("conv", "bias", "norm", "relu", "tanh", "add", "mul", "max", "avg", "global", "concat", "reshape")
KINDS += ("group",)


def grow(twin, values, draw):
    """One more value, mostly from the latest, so that chains form."""
    x = values[-1] if draw(st.integers(0, 3)) else draw(st.sampled_from(values))
    shape, kind = x[0].shape, draw(st.sampled_from(KINDS + KINDS[:3]))
    if kind == "conv":
        if len(shape) == 2:
            y = twin.linear(x, draw(st.integers(1, 4)))
        else:
            groups = draw(st.sampled_from([1, shape[1]]))
            channels, size = groups * draw(st.integers(1, 3)), draw(st.sampled_from([1, 3]))
            y = twin.conv(x, channels, size, groups, draw(st.booleans()))
        y = twin.bias(y) if draw(st.booleans()) else y
        return twin.batch_norm(y) if draw(st.booleans()) else y
    if kind == "bias":
        return twin.bias(x)
    if kind == "norm":
        return twin.batch_norm(x, draw(st.booleans()), draw(st.booleans()))
    if kind == "group" and prod(shape[2:]) > 3:  # over fewer elements it magnifies float32's roundings
        groups = draw(st.sampled_from([1, shape[1]]))
        return twin.group_norm(x, groups, draw(st.booleans()), draw(st.booleans()))
    if kind in ("add", "mul", "concat"):
        other = draw(st.sampled_from([value for value in values if value[0].shape == shape]))
        parts = draw(st.permutations([x, other]))
        if kind == "concat":
            return twin.concat(parts, draw(st.integers(1, len(shape) - 1)))
        return twin.apply(kind, *parts)
    if kind == "reshape":
        return twin.flatten(x) if len(shape) > 2 else twin.reshape(x, (shape[0], -1, 1, 1))
    if kind in ("max", "avg") and len(shape) > 2:
        return twin.pool(
            x, kind, min(3, *shape[2:]), 2, int(min(shape[2:]) > 1), ceil_mode=draw(st.booleans())
        )
    if kind == "global" and len(shape) > 2:
        return twin.global_pool(x, draw(st.sampled_from(["max", "avg"])))
    return twin.apply("relu" if kind == "relu" else "tanh", x)


def assert_computes(graph, twin, batch=None):
    inputs = {name: array[:batch] for name, array in twin.inputs.items()}
    for name, found in run_schedule(schedule(graph), inputs, twin.constants).items():
        expected = twin.expected[name][:batch]
        assert found.shape == expected.shape
        tolerance = 1e-4 if found.dtype == np.float32 else 2e-3
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-4 * max(1, abs(expected).max()))


@settings(max_examples=150, deadline=None)
@given(st.data())
def test_any_graph_gives_pytorchs_results_at_any_batch(data):
    draw, twin = data.draw, Twin()
    shape = (3, draw(st.integers(1, 3)), *draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    values = [twin.input(shape, layout=draw(st.sampled_from(["nchw", "nhwc"])), min_batch=1)]
    for _ in range(draw(st.integers(1, 8))):
        values.append(grow(twin, values, draw))
        assume(values[-1][1].numel() < 5000)
    for x in [values[-1], *draw(st.lists(st.sampled_from(values[1:]), max_size=2))]:
        layout = draw(st.sampled_from([None, "nchw", "nhwc"])) if len(x[0].shape) > 2 else None
        twin.output(x, layout=layout, dtype=draw(st.sampled_from([None, "float16"])))
    graph = tuner.Graph.from_json(twin.graph.to_json())
    assert graph.key == twin.graph.key
    batch = draw(st.integers(1, 3))
    assert_computes(graph.with_batch(batch), twin, batch)
    for work in kernels_of(schedule(graph)):
        assert not isinstance(work, Gather) or kernel_source(work, kernel_space(work).heuristics[0])


@settings(max_examples=100, deadline=None)
@given(st.data(), st.sampled_from(["max", "avg"]), st.booleans(), st.booleans())
def test_pooling_follows_pytorch(data, kind, ceil_mode, count_include_pad):
    def pair(least, most):
        return data.draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    twin, size = Twin(), pair(1, 4)
    x = twin.input((2, 2, *pair(1, 7)))
    arguments = (size, pair(1, 3), tuple(data.draw(st.integers(0, n // 2)) for n in size))
    options = {"dilation": pair(1, 2)} if kind == "max" else {"count_include_pad": count_include_pad}
    try:
        y = twin.pool(x, kind, *arguments, ceil_mode=ceil_mode, **options)
    except RuntimeError:
        with pytest.raises(tuner.InputError, match="does not fit"):
            getattr(twin.graph, f"{kind}_pool")(x[0], *arguments, ceil_mode=ceil_mode, **options)
        return
    assume(y[1].isfinite().all())
    twin.output(y)
    assert_computes(twin.graph, twin)


def test_a_residual_block_becomes_the_problems_that_cudnn_fuses_and_repeats_share_them():
    twin = Twin("float16")
    x = twin.input((2, 8, 4, 4), layout="nhwc")
    for _ in range(6):
        inner = twin.apply("relu", twin.batch_norm(twin.bias(twin.conv(x, 8, 3))))
        x = twin.apply("relu", twin.apply("add", x, twin.batch_norm(twin.conv(inner, 8))))
    twin.output(x)
    planned = schedule(twin.graph)
    assert len(planned.tasks) == 12 and all(isinstance(task.work, Problem) for task in planned.tasks)
    first, second = problems_of(planned)
    assert [step.kind for step in first.epilogue] == ["add", "relu"]
    assert [step.kind for step in second.epilogue] == ["add", "add", "relu"]
    assert first.constants == second.constants == (1, 2)
    assert first.w.is_packed(first.x.order) and first.inputs[2].dtype == "float16"
    assert planned.arena_bytes == 3 * first.x.size_bytes


def test_a_graph_of_one_problem_is_scheduled_as_that_problem():
    twin = Twin("float16")
    twin.output(twin.apply("relu", twin.bias(twin.linear(twin.input((4, 8)), 16))), dtype="float32")
    assert problems_of(schedule(twin.graph)) == (twin.graph.problem(),)


def test_rows_of_one_item_stay_together_through_a_reshape():
    twin = Twin()
    x = twin.reshape(twin.input((4, 3, 5), min_batch=1), (12, 5))
    twin.output(twin.reshape(twin.linear(x, 2), (4, 6)))
    assert_computes(twin.graph.with_batch(3), twin, 3)


def test_folding_refuses_what_would_not_be_finite():
    twin = Twin("float16")
    twin.output(twin.batch_norm(twin.conv(twin.input((1, 2, 3, 3)), 2)))
    folded = schedule(twin.graph).weights[0]
    _, _, variance, weight, _ = twin.constants
    for name, value, message in [(weight, 1e9, "too large"), (variance, -1, f"{variance} is a variance")]:
        with pytest.raises(tuner.InputError, match=message):
            memory_image(folded, twin.constants | {name: np.full(2, value, np.float32)})


@given(st.lists(st.tuples(st.integers(1, 2000), st.integers(0, 9), st.integers(0, 4)), max_size=12))
def test_buffers_that_live_together_lie_apart(drawn):
    buffers = [Lifetime(size, first, first + length) for size, first, length in drawn]
    offsets, total = arrange(buffers)
    placed = list(zip(offsets, buffers, strict=True))
    assert all(at % 256 == 0 and at + buffer.size_bytes <= total for at, buffer in placed)
    for (a, one), (b, other) in combinations(placed, 2):
        if one.first <= other.last and other.first <= one.last:
            assert a + one.size_bytes <= b or b + other.size_bytes <= a


def test_buckets_are_powers_of_two_or_chosen_and_end_with_the_largest():
    assert bucket_sizes(range(3, 21)) == (4, 8, 16, 20)
    assert bucket_sizes(range(1, 33), [8, 1, 8]) == (1, 8, 32)
    assert bucket_sizes(None) == ()
    for sizes, chosen, message in [(range(2, 5), [1], "outside"), (None, [1], "min_batch")]:
        with pytest.raises(tuner.InputError, match=message):
            bucket_sizes(sizes, chosen)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x, c: g.concat([x, x], axis=0), "ties the batch"),
        (lambda g, x, c: g.reshape(x, (2, -1)), "ties the batch"),
        (lambda g, x, c: g.conv_wgrad(x, x, (2, 2, 1, 1)), "ties the batch"),
        (lambda g, x, c: g.conv(x, x), "ties the batch"),
        (lambda g, x, c: g.add(x, g.input("fixed", x.shape, "float16")), "ties the batch"),
        (lambda g, x, c: g.matmul(g.input("a", (3, 4), "float16"), g.flatten(x)), "ties the batch"),
        (lambda g, x, c: g.input("y", (8, 2), "float16", min_batch=1), "one range"),
        (lambda g, x, c: g.input("y", (4, 2), "float16", min_batch=5), "largest batch"),
        (lambda g, x, c: g.input("y", (4, 2), "float16", constant=True, min_batch=1), "one shape"),
        (lambda g, x, c: g.input("y", (4, 2), "float16", "column_major", min_batch=1), "axis 0"),
        (lambda g, x, c: g.with_batch(5), "outside"),
        (lambda g, x, c: g.reshape(x, (4, 7, -1)), "288 elements"),
        (lambda g, x, c: g.reshape(x, (-1, -1)), "elements"),
        (lambda g, x, c: g.flatten(x, 2, 1), "start_axis"),
        (lambda g, x, c: g.concat([]), "one or more"),
        (lambda g, x, c: g.concat([x, g.max_pool(x, 2)]), "differ only"),
        (lambda g, x, c: g.concat([x, x], axis=4), "not one of 4 axes"),
        (lambda g, x, c: g.max_pool(x, 2, padding=2), "half"),
        (lambda g, x, c: g.global_avg_pool(g.flatten(x)), "3, 4 or 5 axes"),
        (lambda g, x, c: g.batch_norm(x, c, g.input("v", (2,), "float32")), "variance.*constant=True"),
        (lambda g, x, c: g.batch_norm(g.flatten(x), c, c), "mean has shape"),
        (lambda g, x, c: g.batch_norm(x, c, c, eps=-1), "eps"),
        (lambda g, x, c: (g.output("y", g.max_pool(x, 2)), g.problem()), "tuner.Model"),
        (lambda g, x, c: schedule(g), "no output"),
    ],
)
def test_mistakes_are_named(build, message):
    g = tuner.Graph()
    x = g.input("x", (4, 2, 6, 6), "float16", min_batch=1)
    with pytest.raises(tuner.InputError, match=message):
        build(g, x, g.input("c", (2,), "float32", constant=True))
