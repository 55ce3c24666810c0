"""The operators that choose elements by index."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from tuner.graphs.arguments import axis_of, choice
from tuner.graphs.batches import Batch
from tuner.graphs.core import Value
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Constant, Draft, Operand, OwnIndices, varying
from tuner.graphs.importer.operators.movement import sliced
from tuner.graphs.tensor import Shape


def _gather(g: Draft, x: Value, indices: Operand, *, axis: int = 0) -> Value:
    axis = axis_of("axis", axis, len(x.shape))
    if isinstance(indices, OwnIndices) and indices.rows and x.batch == Batch(0, indices.rows) and not axis:
        items = g.reshape(x, (g.probes[-1], indices.rows, *x.shape[1:]))
        return _gather_nd(g, items, g.unsqueeze(indices.at, -1), batch_dims=1)
    if isinstance(indices, Value):
        return g.take(x, indices, axis)
    if x.batch and x.batch.axis == axis == 0:
        return _within_items(g, x, indices)
    if isinstance(indices, np.ndarray) and indices.size:
        at = _from_start(indices, x.shape[axis]).ravel()
        step = int(at[1] - at[0]) if at.size > 1 else 1
        if step and (np.diff(at) == step).all():  # a view, which costs nothing
            part = g.value(sliced(g, x, {axis: range(int(at[0]), int(at[-1]) + step, step)}))
            return g.reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return g.take(x, g.value(indices), axis)


def _within_items(g: Draft, x: Value, indices: Constant) -> Value:
    """Each item takes the same of its own rows. That is how `mask[arange(batch), ...]` is exported."""
    largest = g.probes[-1]
    rows = x.shape[0] // largest

    def own(batch: int, at: np.ndarray) -> tuple[Shape, list[int]]:
        if at.shape[:1] == (batch,):
            relative = _from_start(at, batch * rows).reshape(batch, -1) - rows * np.arange(batch)[:, None]
            if (relative == relative[0]).all() and 0 <= relative.min() <= relative.max() < rows:
                return at.shape[1:], relative[0].tolist()
        raise InputError("it chooses among the batch's items")

    shape, chosen = g.same(own, g.probes, g.arrays_by_batch(indices))
    items = g.reshape(x, (largest, rows, *x.shape[1:]))
    return _gather(g, items, np.array(chosen, np.int64).reshape(shape), axis=1)


def _gather_elements(g: Draft, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g.take_along(x, indices, axis)


def _gather_nd(g: Draft, x: Value, indices: Operand, *, batch_dims: int = 0) -> Value:
    """The indexed axes are merged into one."""
    is_own = x.batch == Batch(0, 1) and x.shape[0] == g.probes[-1] and not batch_dims
    if isinstance(indices, OwnIndices) and not indices.rows and is_own:
        indices, batch_dims = indices.at, 1
    end = batch_dims + indices.shape[-1]
    sizes, rest = x.shape[batch_dims:end], x.shape[end:]
    if not isinstance(indices, Value) and not batch_dims:

        def merged(shape: Shape, at: np.ndarray) -> np.ndarray:
            columns = map(_from_start, np.moveaxis(at, -1, 0), shape)
            return np.asarray(np.ravel_multi_index(tuple(columns), shape[:end]))

        flat = varying(list(map(merged, g.shapes_by_batch(x), g.arrays_by_batch(indices))))
        return _gather(g, g.reshape(x, (prod(sizes), *rest)), flat)
    if x.batch and batch_dims <= x.batch.axis < end:
        raise InputError("it chooses among the batch's items")
    columns = zip(g.split(g.value(indices), len(sizes), -1), sizes, strict=True)
    parts = [g.mul(g.apply("mod", at, size), prod(sizes[n + 1 :])) for n, (at, size) in enumerate(columns)]
    items, row = prod(x.shape[:batch_dims]), prod(rest)
    at = g.reshape(reduce(g.add, parts), (items, -1, 1) if batch_dims else indices.shape[:-1])
    if batch_dims:
        taken = g.take_along(g.reshape(x, (items, -1, row)), g.expand(at, (-1, -1, row)), 1)
    else:
        taken = g.take(g.reshape(x, (prod(sizes), *rest)), at)
    return g.reshape(taken, (*indices.shape[:-1], *rest))


def _scatter_nd(g: Draft, x: Value, indices: Operand, updates: Value, *, reduction: str = "none") -> Value:
    """An assignment to slices, such as `y[..., :2] = xy`: the indices are a grid of constants."""
    choice("reduction", reduction, ("none",))
    depth = indices.shape[-1]

    def grid(shape: Shape, at: np.ndarray) -> dict[int, list[int]]:
        """The indices along each axis that is not assigned as a whole."""
        columns = list(map(_from_start, at.reshape(-1, depth).T, shape))
        lines = [each[np.sort(np.unique(each, return_index=True)[1])] for each in columns]
        is_full = prod(map(len, lines)) == len(columns[0])
        if not is_full or not np.array_equal(
            columns, np.reshape(np.meshgrid(*lines, indexing="ij"), (depth, -1))
        ):
            raise InputError("its indices must form a grid, as those of an assignment to slices do")
        return {n: line.tolist() for n, line in enumerate(lines) if line.tolist() != list(range(shape[n]))}

    lines = g.same(grid, g.shapes_by_batch(x), g.arrays_by_batch(indices))
    y = g.reshape(updates, [len(lines[axis]) if axis in lines else n for axis, n in enumerate(x.shape)])
    assigned = np.ones((), bool)
    for axis, line in lines.items():
        sources = np.full(x.shape[axis], len(line))  # beyond the updates
        sources[line] = range(len(line))
        y = g.take(y, g.value(sources), axis)
        assigned = assigned & (sources < len(line)).reshape(-1, *[1] * (len(x.shape) - 1 - axis))
    return g.where(g.value(assigned), y, x)


def _one_hot(g: Draft, indices: Value, depth: np.ndarray, values: np.ndarray, *, axis: int = -1) -> Value:
    count, at = int(depth.item()), g.unsqueeze(g.cast(indices, "int64"), axis)
    after = len(at.shape) - 1 - axis_of("axis", axis, len(at.shape))
    at = g.where(g.less(at, 0), g.add(at, count), at) if g.opset >= 11 else at
    is_hot = g.equal(at, g.value(np.arange(count).reshape(-1, *[1] * after)))
    return g.where(is_hot, g.value(values[1, ...]), g.value(values[0, ...]))


def _from_start(indices: np.ndarray, size: int) -> np.ndarray:
    if (outside := (indices < -size) | (indices >= size)).any():
        raise InputError(f"its index {indices[outside][0]} is outside an axis of size {size}")
    return np.asarray(indices % size, np.int64)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "OneHot": _one_hot,
}
